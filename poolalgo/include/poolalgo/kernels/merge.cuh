// Merge path: the output is cut into equal tiles, and a search finds how many items of each side lie before a cut.
#pragma once

#include <poolalgo/kernels/lanes.cuh>
#include <poolalgo/kernels/move.cuh>
#include <poolalgo/kernels/partition_point.cuh>
#include <poolalgo/kernels/sorted_keys.cuh>

namespace poolalgo::detail {

// Calls body(u, u * Threads) for each of this thread's items among a tile's first `count`. A merge is limited by its
// integer instructions, so a whole tile goes unchecked, and the body needs only constant offsets.
template <int Threads, int Items, class Body>
POOLALGO_DEVICE void for_own_items(int count, Body body) {
  if (count == Threads * Items) {
#pragma unroll
    for (int u = 0; u < Items; ++u) body(u, u * Threads);
  } else {
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      if (u * Threads < count - int(threadIdx.x)) body(u, u * Threads);
    }
  }
}

template <class Order, class Keys>
struct merge_sides {
  Order order;
  Keys a, b;
  length a_rows, b_rows;

  // How many of the first `cut` merged items come from `a`. A whole warp searches 32 ways, or else one thread.
  template <int Ways>
  POOLALGO_DEVICE i64 split(i64 cut) const {
    const auto is_taken = [&](i64 i) { return !comes_before(order(b.load(cut - 1 - i)), order(a.load(i))); };
    const i64 low = larger(cut - b_rows.get(), 0ll), high = smaller(cut, a_rows.get());
    return Ways == 32 ? warp_partition_point(low, high, is_taken) : wide_partition_point<Ways>(low, high, is_taken);
  }
};

// Where a tile's items come from. Numbered within the tile, those of `a` go first.
struct merge_tile {
  i64 a_start, b_start;
  int a_count, count;

  template <class T>
  POOLALGO_DEVICE const T* find(const T* a, const T* b, int item, i64 width = 1) const {
    const T* const from_a = a + a_start * width;
    const T* const from_b = b + (b_start - a_count) * width;
    return (item < a_count ? from_a : from_b) + item * width;
  }
};

struct no_values {};

template <class Columns>
struct narrow_values {
  Columns a, b, out;

  template <int Threads, int Items>
  POOLALGO_DEVICE void move(const merge_tile& tile, const u16* sources) const {
    for_each_index<Columns::size>([&]<int C>(constant<C>) {
      auto* const to = out.template column<C>() + tile.a_start + tile.b_start + threadIdx.x;
      bits_of<decltype(*to)> held[Items] = {};
      for_own_items<Threads, Items>(tile.count, [&](int u, int offset) {
        held[u] = *tile.find(a.template column<C>(), b.template column<C>(), sources[threadIdx.x + offset]);
      });
      for_own_items<Threads, Items>(tile.count, [&](int u, int offset) { to[offset] = held[u]; });
    });
  }
};

struct wide_values {
  u8 *a, *b, *out;
  i64 row_bytes;

  template <int Threads, int Items>
  POOLALGO_DEVICE void move(const merge_tile& tile, const u16* sources) const {
    with_widest_word(u64(a) | u64(b) | u64(out) | row_bytes, [&]<class Word>(Word) {
      const i64 width = row_bytes / sizeof(Word);
      Word* const to = reinterpret_cast<Word*>(out) + (tile.a_start + tile.b_start) * width;
      for (i64 i = threadIdx.x; i < tile.count * width; i += Threads) {
        to[i] = tile.find(reinterpret_cast<Word*>(a), reinterpret_cast<Word*>(b), sources[i / width], width)[i % width];
      }
    });
  }
};

template <int Ways, class Sides>
POOLALGO_DEVICE void merge_splits(const Sides& sides, i64 tile_size, i64 capacity, i64* splits) {
  const i64 n = smaller(sides.a_rows.get() + sides.b_rows.get(), capacity);
  for (i64 tile = grid_thread(); tile <= divide_up(n, tile_size); tile += grid_threads()) {
    splits[tile] = sides.template split<Ways>(smaller(tile * tile_size, n));
  }
}

// `splits` is null in a small merge, whose blocks find their own.
template <int Threads, int Items, class Sides, class Keys, class Values>
POOLALGO_DEVICE void merge(const Sides& sides, const i64* splits, Keys out, const Values& values, const sink& to) {
  using key = typename Keys::row_type;
  constexpr int tile_size = Threads * Items;
  constexpr bool has_values = !is_same<Values, no_values>;
  __shared__ key keys[tile_size + Items + 1];  // Threads past the end merge too, and all read one item ahead.
  __shared__ u16 sources[has_values ? tile_size : 1];
  __shared__ i64 own_splits[2];
  const i64 total = sides.a_rows.get() + sides.b_rows.get(), n = smaller(total, to.capacity);
  if (grid_thread() == 0) to.commit(total);

  for (i64 number = blockIdx.x; number * tile_size < n; number += gridDim.x) {
    const i64 start = number * tile_size;
    const int count = smaller<i64>(tile_size, n - start);
    if (splits == nullptr && threadIdx.x < 64) {
      const i64 split = sides.template split<32>(threadIdx.x < 32 ? start : start + count);
      if (lane_index() == 0) own_splits[threadIdx.x / 32] = split;
    }
    __syncthreads();
    const i64 a_start = splits ? splits[number] : own_splits[0], a_end = splits ? splits[number + 1] : own_splits[1];
    // Unsorted sides can give splits that are out of order.
    const merge_tile tile{a_start, start - a_start, int(larger(0ll, smaller<i64>(a_end - a_start, count))), count};

    key held[Items] = {};
    for_each_index<Keys::size>([&]<int C>(constant<C>) {
      const auto* const from_a = sides.a.template column<C>() + tile.a_start + threadIdx.x;
      const auto* const from_b = sides.b.template column<C>() + (tile.b_start - tile.a_count) + threadIdx.x;
      const int a_left = tile.a_count - int(threadIdx.x);
      for_own_items<Threads, Items>(
          count, [&](int u, int offset) { get<C>(held[u]) = (offset < a_left ? from_a : from_b)[offset]; });
    });
#pragma unroll
    for (int u = 0; u < Items; ++u) keys[threadIdx.x + u * Threads] = held[u];
    __syncthreads();

    // Each thread finds its own cut in the tile, and merges Items from there.
    const int cut = smaller<int>(threadIdx.x * Items, count);
    int a = partition_point(larger(cut - (count - tile.a_count), 0), smaller(cut, tile.a_count), [&](int i) {
      return !comes_before(sides.order(keys[tile.a_count + cut - 1 - i]), sides.order(keys[i]));
    });
    int b = tile.a_count + cut - a;
    key a_key = keys[a], b_key = keys[b];
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      const bool takes_b = (b < count) & ((a >= tile.a_count) | comes_before(sides.order(b_key), sides.order(a_key)));
      const int taken = takes_b ? b : a;
      held[u] = takes_b ? b_key : a_key;
      if constexpr (has_values) sources[threadIdx.x * Items + u] = taken;
      const key next = keys[taken + 1];
      a = takes_b ? a : taken + 1;
      b = takes_b ? taken + 1 : b;
      a_key = takes_b ? a_key : next;
      b_key = takes_b ? next : b_key;
    }
    __syncthreads();
#pragma unroll
    for (int u = 0; u < Items; ++u) keys[threadIdx.x * Items + u] = held[u];
    __syncthreads();

    if constexpr (has_values) values.template move<Threads, Items>(tile, sources);
    for_each_index<Keys::size>([&]<int C>(constant<C>) {
      auto* const column = out.template column<C>() + start + threadIdx.x;
      for_own_items<Threads, Items>(count,
                                    [&](int, int offset) { column[offset] = get<C>(keys[threadIdx.x + offset]); });
    });
  }
}

}  // namespace poolalgo::detail
