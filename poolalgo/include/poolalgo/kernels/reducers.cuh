// Folding a span of items with a team of threads. The order of the work is fixed by the span and the team's size.
//
// A reducer has a `value`; `item(row, position)` to make one, and `moved(value, distance)` to add to that position;
// `operator()` to combine two, which may be one that `commutes`; and `follow(a, b)` for a `b` known to come later.
#pragma once

#include <poolalgo/kernels/lanes.cuh>
#include <poolalgo/kernels/segments.cuh>

namespace poolalgo::detail {

// The total of some items, or of none: a function has no identity to stand for that.
template <class Value>
struct partial {
  Value value;
  int present;

  template <class Combine>
  POOLALGO_DEVICE void add(const Combine& combine, const Value& later) {
    value = present ? combine(value, later) : later;
    present = true;
  }
  template <class Combine>
  POOLALGO_DEVICE void add(const Combine& combine, const partial& later) {
    if (later.present) add(combine, later.value);
  }
};

// Lane 0 of each team of neighbouring lanes gets the team's total. The whole warp must call it.
template <class Reducer, class Value>
POOLALGO_DEVICE partial<Value> fold_lanes(const Reducer& reducer, partial<Value> total, int team) {
  // A lane whose partner is in another team, or past the warp's end, gets a total that lane 0 never reads.
  for (int distance = 1; distance < team; distance *= 2) total.add(reducer, from_lane(total, threadIdx.x + distance));
  return total;
}

// Thread 0 gets the block's total. Two calls need a barrier between them.
template <int Threads, class Reducer, class Value>
POOLALGO_DEVICE partial<Value> fold_block(const Reducer& reducer, partial<Value> total) {
  constexpr int warps = Threads / 32;
  __shared__ partial<Value> of_warp[warps];
  total = fold_lanes(reducer, total, 32);
  if (lane_index() == 0) of_warp[threadIdx.x / 32] = total;
  __syncthreads();
  if (threadIdx.x >= 32) return total;
  return fold_lanes(reducer, threadIdx.x < warps ? of_warp[threadIdx.x] : partial<Value>{}, warps);
}

// Which of `units` units one member of a team takes: every `stride`th from `begin`. Neighbours read neighbouring
// units where the order is free, and otherwise each takes one run.
template <bool AnyOrder, class Index>
struct share {
  Index begin, end, stride;

  POOLALGO_DEVICE share(Index units, Index rank, Index team) : begin(rank), end(units), stride(AnyOrder ? team : 1) {
    if constexpr (!AnyOrder) {
      const Index each = divide_up(units, team);
      begin = rank * each;
      end = smaller(begin + each, units);
    }
  }
};

// One member's share of `count` totals that were stored earlier.
template <class Reducer, class Value>
POOLALGO_DEVICE partial<Value> fold_stored(const Reducer& reducer, const partial<Value>* stored, int count, int rank,
                                           int team) {
  const share<Reducer::commutes, int> mine(count, rank, team);
  partial<Value> total{};
#pragma unroll 4
  for (int i = mine.begin; i < mine.end; i += mine.stride) total.add(reducer, partial<Value>(stored[i]));
  return total;
}

// A `pack` that stays in whole words until an item is wanted, since each narrow item would take a register.
template <class T, int N>
struct alignas(pack<T, N>) word_pack {
  using Word = conditional<(sizeof(T) < 4 && sizeof(T) * N >= 4), u32, bits_of<T>>;
  static constexpr int per_word = sizeof(Word) / sizeof(T);
  Word words[N / per_word];

  POOLALGO_DEVICE T operator[](int u) const {
    return bit_cast<T>(bits_of<T>(words[u / per_word] >> u % per_word * 8 * sizeof(T)));
  }
};

// One member's share of the `items` of columns that are `n` long. Index must hold their number.
//
// It reads packs of Items, up to MaxLoads at a time. A pack starts at a multiple of Items wherever the columns lie in
// memory, so a view's alignment does not change a float sum.
template <int Items, int MaxLoads, class Index, class Reducer, class Input>
POOLALGO_DEVICE auto fold_items(const Reducer& reducer, const Input& input, i64 n, span items, Index rank, Index team) {
  using Value = typename Reducer::value;
  const auto follow = [&](const Value& a, const Value& b) { return reducer.follow(a, b); };
  const i64 base = items.begin & -Items;
  const Index begin = items.begin - base, end = items.end - base;
  auto in = input.stored();
  constexpr int Loads = larger(1, smaller(MaxLoads, 128 / larger(Items * in.row_bytes, 1)));
  for_each_index<in.size>([&]<int C>(constant<C>) { get<C>(in.pointers) += base; });
  const share<Reducer::commutes, Index> mine(divide_up<Index>(end, Items), rank, team);

  partial<Value> total{};
  Index next = mine.begin;
  const auto add_next = [&](bool is_inside, const auto& row_at) {
    const Index first = next * Items;
    partial<Value> found{};
    if (is_inside || (first >= begin && first + Items <= end)) {
#pragma unroll
      for (int u = 0; u < Items; ++u) found.add(follow, reducer.item(row_at(u), u));
    } else {
#pragma unroll
      for (int u = 0; u < Items; ++u) {
        if (first + u >= begin && first + u < end) found.add(follow, reducer.item(row_at(u), u));
      }
    }
    if (found.present) total.add(follow, reducer.moved(found.value, base + first));
    next += mine.stride;
  };
  const auto index_of = [&](int u) { return base + i64(next) * Items + u; };
  const auto packed = in_packs<word_pack, Items>(in);
  const Index loadable = in.aligned() ? Index(smaller<i64>(mine.end, u64(n - base) / Items)) : 0;
  const auto add_round = [&](bool is_inside) {
    decltype(packed.load(0)) loaded[Loads];
#pragma unroll
    for (int l = 0; l < Loads; ++l) {
      const Index at = next + l * mine.stride;
      loaded[l] = packed.load(is_inside ? at : smaller(at, loadable - 1));
    }
#pragma unroll
    for (int l = 0; l < Loads; ++l) {
      if (!is_inside && next >= loadable) break;
      add_next(is_inside, [&](int u) { return unpack(input, loaded[l], u, index_of(u)); });
    }
  };

  // Rounds that need no checks; rounds that do; and the columns' last few items, or all if they are not aligned.
  const Index inside = begin == 0 ? smaller(loadable, end / Items) - (Loads - 1) * mine.stride : 0;
#pragma unroll 1
  while (next < inside) add_round(true);
#pragma unroll 1
  while (next < loadable) add_round(false);
#pragma unroll 1
  while (next < mine.end) add_next(false, [&](int u) { return input.map(in.load(next * Items + u), index_of(u)); });
  return total;
}

}  // namespace poolalgo::detail
