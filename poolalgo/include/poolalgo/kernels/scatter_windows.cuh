// A scatter all over an array that outgrows the L2 cache makes the memory read and write a sector for each item. It is
// quicker to go through the indices once for each window of the array that the cache holds, while its sectors fill up.
#pragma once

#include <cuda/annotated_ptr>

#include <poolalgo/kernels/cache_hints.cuh>
#include <poolalgo/kernels/indexing.cuh>
#include <poolalgo/kernels/repeats.cuh>

namespace poolalgo::detail {

// One block. Windows only cost time if the indices are local, or go to few places: so it samples a stretch of them, and
// tells whether that touches more lines than the cache has.
template <int Threads, class Index>
POOLALGO_DEVICE void sample_spread(const Index* indices, i64 n, i64 item_bytes, i64 cache_bytes, u32* is_spread) {
  constexpr int own = 4096 / Threads;
  const u32 lines = cache_bytes / line_bytes, stretch = smaller<i64>(n, 8 * lines);
  u64 sampled[own];
#pragma unroll
  for (int u = 0; u < own; ++u) {
    const i64 row = (n - stretch) / 2 + draw_below(stretch, u * Threads + threadIdx.x + 1);
    sampled[u] = u64(indices[row]) * item_bytes / line_bytes;
  }
  const bool fits = has_fewer_values<Threads>(sampled, lines);
  if (threadIdx.x == 0) *is_spread = !fits;
}

// Moves the items whose places are among the `size` from `first`. Unless they are spread, the first window takes all.
// A window persists in the cache until the next launch, so one more, past the end, must follow.
template <int Threads, int Items, class Indices, class T>
POOLALGO_DEVICE void scatter_window(const Indices& indices, const u32* is_spread, i64 first, i64 size,
                                    streamed<T> values, T* out) {
  const i64 limit = indices.limit.get();
  if (*is_spread && first != 0) stop_persisting(out + first - size, out + smaller(first, limit));
  if (first >= (*is_spread ? limit : 1)) return;

  // A sector that is written in part has to be read. The first blocks ask for the whole window, which memory gives
  // sooner in order than at random.
  constexpr i64 share = (64 << 10) / sizeof(T);
  const i64 own = first + blockIdx.x * share, end = smaller(first + size, limit);
  if (*is_spread && own < end) prefetch_rows<Threads>(columns<T>{out}, own, smaller(share, end - own));

  const u64 reach = *is_spread ? size : limit;
  using property = cuda::access_property;
  T* const to = cuda::associate_access_property(out, *is_spread ? property(property::persisting{}) : property());
  const auto is_inside = [&](i64 place) { return u64(place - first) < reach; };
  for_each_place<Items>(
      indices, 1, [&](i64 i, i64 place) { return is_inside(place) ? values.load(i).first : T{}; },
      [&](i64, i64 place, T item) {
        if (is_inside(place)) to[place] = item;
      });
}

}  // namespace poolalgo::detail
