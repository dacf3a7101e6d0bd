#pragma once

#include <poolalgo/kernels/sorted_keys.cuh>

namespace poolalgo::detail {

// A binary search whose steps depend on the length alone, so that a thread runs Items of them side by side and never
// leaves the table. The keys that the first steps can meet are kept in shared memory, as a heap. With no levels
// of that, there is a table for each `per_table` queries.
template <int Items, int MaxLevels, bool Right, class Index, class Order, class Keys, class Queries, class Out>
POOLALGO_DEVICE void searchsorted(length sorted_rows, const Keys& sorted, length rows, i64 width, i64 per_table,
                                  const Queries& queries, const Order& order, Out* out) {
  using key = typename Order::key;
  __shared__ key heap[1 << MaxLevels];
  const Index size = sorted_rows.get();
  const i64 n = rows.get() * width, start = blockIdx.x * i64(blockDim.x * Items);
  if (start >= n) return;

  // No more levels than this block's queries pay for.
  int levels = 0;
  for (Index left = size; left > 1 && levels < MaxLevels && (i64(gridDim.x) << levels) < n; left -= left / 2) ++levels;
  for (int node = threadIdx.x + 1; node < 1 << levels; node += blockDim.x) {
    Index low = 0, left = size;
    for (int bit = 30 - __clz(node); bit >= 0; --bit, left -= left / 2) low += node >> bit & 1 ? left / 2 : 0;
    heap[node] = order(sorted.load(low + left / 2 - 1));
  }
  __syncthreads();

  const auto is_before = [](const key& item, const key& query) {
    return Right ? !comes_before(query, item) : comes_before(item, query);
  };
  for (i64 first = start + threadIdx.x; first < n; first += grid_threads() * Items) {
    key query[Items];
    Index table[Items], low[Items], left = size;
    u32 node[Items];
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      const i64 i = first + u * blockDim.x < n ? first + u * blockDim.x : first;
      query[u] = order(queries.load(i));
      low[u] = table[u] = MaxLevels == 0 ? i / per_table * size : 0;
      node[u] = 1;
    }
    for (int level = 0; level < levels; ++level, left -= left / 2) {
#pragma unroll
      for (int u = 0; u < Items; ++u) {
        const bool goes_right = is_before(heap[node[u]], query[u]);
        node[u] = 2 * node[u] + goes_right;
        low[u] += goes_right ? left / 2 : 0;
      }
    }
    while (left > 0) {
      const Index step = larger<Index>(left / 2, 1);
#pragma unroll
      for (int u = 0; u < Items; ++u) low[u] += is_before(order(sorted.load(low[u] + step - 1)), query[u]) ? step : 0;
      left -= step;
    }
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      if (first + u * blockDim.x < n) out[first + u * blockDim.x] = Out(low[u] - table[u]);
    }
  }
}

}  // namespace poolalgo::detail
