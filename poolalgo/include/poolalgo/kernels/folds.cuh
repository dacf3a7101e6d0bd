// Folding a span of items with a team of threads. The order of the work is fixed by the span and the team's size.
//
// A folder has a `value`, `item(row, index)` to make one, `operator()` to combine two, `commutes`, `follow(a, b)` for
// a `b` that is known to come later, and `finish(out, index, total, begin)`.
#pragma once

#include <poolalgo/kernels/segments.cuh>

namespace poolalgo::detail {

// The total of some items, or of none: a function has no identity to stand for that.
template <class Value>
struct partial {
  Value value;
  bool present;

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

// Lane `source % 32`'s copy of any value.
template <class T>
POOLALGO_DEVICE T shuffle(const T& value, int source) {
  u32 words[divide_up<int>(sizeof(T), 4)] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (u32& word : words) word = __shfl_sync(all_lanes, word, source);
  return bit_cast<T>(words);
}

// Lane 0 of each team of neighbouring lanes gets the team's total. The whole warp must call it.
template <class Folder, class Value>
POOLALGO_DEVICE partial<Value> fold_lanes(const Folder& folder, partial<Value> total, int team) {
  // A lane whose partner is in another team, or past the warp's end, gets a total that lane 0 never reads.
  for (int distance = 1; distance < team; distance *= 2) total.add(folder, shuffle(total, threadIdx.x + distance));
  return total;
}

// Thread 0 gets the block's total. Two calls need a barrier between them.
template <int Threads, class Folder, class Value>
POOLALGO_DEVICE partial<Value> fold_block(const Folder& folder, partial<Value> total) {
  constexpr int warps = Threads / 32;
  __shared__ partial<Value> of_warp[warps];
  total = fold_lanes(folder, total, 32);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
  __syncthreads();
  if (threadIdx.x >= 32) return total;
  return fold_lanes(folder, threadIdx.x < warps ? of_warp[threadIdx.x] : partial<Value>{}, warps);
}

// Which of `whole`'s units one member of a team takes: every `stride`th from `begin`. Neighbours read neighbouring
// units where the order is free, and otherwise each takes one stretch.
struct share {
  i64 begin, end, stride;

  POOLALGO_DEVICE static share of(span whole, i64 rank, i64 team, bool any_order) {
    if (any_order) return {whole.begin + rank, whole.end, team};
    const i64 each = divide_up(whole.size(), team), begin = whole.begin + rank * each;
    return {begin, smaller(begin + each, whole.end), 1};
  }
};

// One member's share of totals that were stored earlier.
template <class Folder, class Value>
POOLALGO_DEVICE partial<Value> fold_stored(const Folder& folder, const partial<Value>* stored, span whole, int rank,
                                           int team) {
  const share mine = share::of(whole, rank, team, Folder::commutes);
  partial<Value> total{};
#pragma unroll 8
  for (i64 i = mine.begin; i < mine.end; i += mine.stride) total.add(folder, partial<Value>(stored[i]));
  return total;
}

// Reads columns of `n` items in packs of Items, with Loads packs in flight. A pack starts at a multiple of Items
// wherever the columns lie in memory, so a view's alignment does not change a float sum.
template <int Items, int Loads, class... T>
struct pack_reader {
  using packs = row<pack<T, Items>...>;
  columns<T...> in;
  i64 n;

  // One member's share of the items in `items`.
  template <class Folder>
  POOLALGO_DEVICE auto fold(const Folder& folder, span items, i64 rank, i64 team) const {
    using Value = typename Folder::value;
    const auto follow = [&](const Value& a, const Value& b) { return folder.follow(a, b); };
    const auto packed = bit_cast<columns<pack<T, Items>...>>(in);
    const bool aligned = in.aligned();
    const span whole{i64(u64(items.begin) / Items), i64(u64(items.end + Items - 1) / Items)};
    const share mine = share::of(whole, rank, team, Folder::commutes);
    partial<Value> total{};
    for (i64 p = mine.begin; p < mine.end; p += Loads * mine.stride) {
      packs loaded[Loads];
      const i64 last = p + (Loads - 1) * mine.stride;
      if (aligned && last < mine.end && p * Items >= items.begin && (last + 1) * Items <= items.end) {
#pragma unroll
        for (int l = 0; l < Loads; ++l) loaded[l] = packed.load(p + l * mine.stride);
#pragma unroll
        for (int l = 0; l < Loads; ++l) {
          const i64 first = (p + l * mine.stride) * Items;
          Value value = folder.item(unpack(loaded[l], 0), first);
#pragma unroll
          for (int u = 1; u < Items; ++u) value = follow(value, folder.item(unpack(loaded[l], u), first + u));
          total.add(follow, value);
        }
        continue;
      }
#pragma unroll
      for (int l = 0; l < Loads; ++l) {
        const i64 at = p + l * mine.stride;
        if (at < mine.end) loaded[l] = aligned && (at + 1) * Items <= n ? packed.load(at) : load_singly(at * Items);
      }
#pragma unroll
      for (int l = 0; l < Loads; ++l) {
        const i64 at = p + l * mine.stride, first = at * Items;
        if (at >= mine.end) break;
        const int from = larger(items.begin - first, 0ll), to = smaller<i64>(items.end - first, Items);
        partial<Value> inside{};
#pragma unroll
        for (int u = 0; u < Items; ++u) {
          if (from <= u && u < to) inside.add(follow, folder.item(unpack(loaded[l], u), first + u));
        }
        total.add(follow, inside);
      }
    }
    return total;
  }

  POOLALGO_DEVICE static row<T...> unpack(const packs& loaded, int u) {
    row<T...> items;
    for_each_index<sizeof...(T)>([&]<int C>(constant<C>) { get<C>(items) = get<C>(loaded).items[u]; });
    return items;
  }

  POOLALGO_DEVICE packs load_singly(i64 first) const {
    packs loaded;
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      const row<T...> items = in.load(smaller(first + u, n - 1));
      for_each_index<sizeof...(T)>([&]<int C>(constant<C>) { get<C>(loaded).items[u] = get<C>(items); });
    }
    return loaded;
  }
};

}  // namespace poolalgo::detail
