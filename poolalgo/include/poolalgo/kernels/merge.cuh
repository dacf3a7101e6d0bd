// Merge path: the output is cut into equal tiles, and a search finds how many items of each side lie before a cut.
#pragma once

#include <poolalgo/kernels/move.cuh>
#include <poolalgo/kernels/sorted_keys.cuh>

namespace poolalgo::detail {

template <class Order, class Keys>
struct merge_sides {
  Order order;
  Keys a, b;
  length a_rows, b_rows;

  // How many of the first `cut` merged items come from `a`.
  template <bool ByWarp>
  POOLALGO_DEVICE i64 split(i64 cut) const {
    const auto is_taken = [&](i64 i) { return !comes_before(order(b.load(cut - 1 - i)), order(a.load(i))); };
    const i64 low = larger(cut - b_rows.get(), 0ll), high = smaller(cut, a_rows.get());
    return ByWarp ? warp_partition_point(low, high, is_taken) : partition_point(low, high, is_taken);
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
      auto* const to = out.template column<C>() + tile.a_start + tile.b_start;
      bits_of<decltype(*to)> held[Items];
#pragma unroll
      for (int u = 0, i = threadIdx.x; u < Items; ++u, i += Threads) {
        if (i < tile.count) held[u] = *tile.find(a.template column<C>(), b.template column<C>(), sources[i]);
      }
#pragma unroll
      for (int u = 0, i = threadIdx.x; u < Items; ++u, i += Threads) {
        if (i < tile.count) to[i] = held[u];
      }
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

template <class Sides>
POOLALGO_DEVICE void merge_splits(const Sides& sides, i64 tile_size, i64 capacity, i64* splits) {
  const i64 n = smaller(sides.a_rows.get() + sides.b_rows.get(), capacity);
  for (i64 tile = grid_thread(); tile <= divide_up(n, tile_size); tile += grid_threads()) {
    splits[tile] = sides.template split<false>(smaller(tile * tile_size, n));
  }
}

// `splits` is null in a small merge, whose blocks find their own.
template <int Threads, int Items, class Sides, class Keys, class Values>
POOLALGO_DEVICE void merge(const Sides& sides, const i64* splits, Keys out, const Values& values, const sink& to) {
  using key = typename Keys::row_type;
  constexpr int tile_size = Threads * Items;
  constexpr bool has_values = !is_same<Values, no_values>;
  __shared__ key keys[tile_size + 1];  // The merge reads one item ahead.
  __shared__ u16 sources[has_values ? tile_size : 1];
  __shared__ i64 own_splits[2];
  const i64 total = sides.a_rows.get() + sides.b_rows.get(), n = smaller(total, to.capacity);
  if (grid_thread() == 0) to.commit(total);

  for (i64 number = blockIdx.x; number * tile_size < n; number += gridDim.x) {
    const i64 start = number * tile_size;
    const int count = smaller<i64>(tile_size, n - start);
    if (splits == nullptr && threadIdx.x < 64) {
      const i64 split = sides.template split<true>(threadIdx.x < 32 ? start : start + count);
      if (threadIdx.x % 32 == 0) own_splits[threadIdx.x / 32] = split;
    }
    __syncthreads();
    const i64 a_start = splits ? splits[number] : own_splits[0], a_end = splits ? splits[number + 1] : own_splits[1];
    // Unsorted sides can give splits that are out of order.
    const merge_tile tile{a_start, start - a_start, int(larger(0ll, smaller<i64>(a_end - a_start, count))), count};

    key held[Items];
#pragma unroll
    for (int u = 0, i = threadIdx.x; u < Items; ++u, i += Threads) {
      for_each_index<Keys::size>([&]<int C>(constant<C>) {
        if (i < count) get<C>(held[u]) = *tile.find(sides.a.template column<C>(), sides.b.template column<C>(), i);
      });
    }
#pragma unroll
    for (int u = 0, i = threadIdx.x; u < Items; ++u, i += Threads) {
      if (i < count) keys[i] = held[u];
    }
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
      const bool takes_b = b < count && (a >= tile.a_count || comes_before(sides.order(b_key), sides.order(a_key)));
      held[u] = takes_b ? b_key : a_key;
      if constexpr (has_values) sources[threadIdx.x * Items + u] = takes_b ? b : a;
      a += !takes_b;
      b += takes_b;
      const key next = keys[takes_b ? b : smaller(a, tile_size)];
      a_key = takes_b ? a_key : next;
      b_key = takes_b ? next : b_key;
    }
    __syncthreads();
#pragma unroll
    for (int u = 0; u < Items; ++u) keys[threadIdx.x * Items + u] = held[u];
    __syncthreads();

    if constexpr (has_values) values.template move<Threads, Items>(tile, sources);
#pragma unroll
    for (int u = 0, i = threadIdx.x; u < Items; ++u, i += Threads) {
      if (i < count) out.store(start + i, keys[i]);
    }
  }
}

}  // namespace poolalgo::detail
