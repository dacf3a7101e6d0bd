#pragma once

#include <poolalgo/kernels/partition_point.cuh>
#include <poolalgo/kernels/sorted_keys.cuh>

namespace poolalgo::detail {

// A binary search whose steps depend on the length alone, so that a thread runs Items of them side by side and never
// leaves the table. Its time goes into loads that miss the L1 cache. So the keys that the first steps can meet are kept
// in shared memory, as a heap, and it ends at a leaf of Leaf neighbours, which is read at once. With no heap, there
// may be a table for each `per_table` queries.
template <int Items, int Leaf, bool Right, class Index, class Order, class Keys, class Queries, class Out>
POOLALGO_DEVICE void searchsorted(length sorted_rows, const Keys& sorted, length rows, i64 width, i64 per_table,
                                  i64 max_levels, const Queries& queries, const Order& order, Out* out) {
  using key = typename Order::key;
  extern __shared__ __align__(16) u8 dynamic_shared[];
  key* const heap = reinterpret_cast<key*>(dynamic_shared);
  const Index size = sorted_rows.get(), leaves = divide_up<i64>(size, Leaf);
  const i64 n = rows.get() * width, start = blockIdx.x * i64(blockDim.x * Items);
  if (start >= n) return;
  const auto key_before = [&](Index leaf) { return order(sorted.load(leaf * Leaf - 1)); };

  // A Vector may have too few keys for all the levels, or too few queries to pay for them.
  int levels = 0;
  for (Index left = leaves; left > 1 && levels < max_levels && (i64(gridDim.x) << levels) < n; left -= left / 2)
    ++levels;
  for (int node = threadIdx.x + 1; node < 1 << levels; node += blockDim.x) {
    Index low = 0, left = leaves;
    for (int bit = 30 - __clz(node); bit >= 0; --bit, left -= left / 2) low += node >> bit & 1 ? left / 2 : 0;
    heap[node] = key_before(low + left / 2);
  }
  __syncthreads();

  const auto is_before = [](const key& item, const key& query) {
    return Right ? !comes_before(query, item) : comes_before(item, query);
  };
  for (i64 first = start + threadIdx.x; first < n; first += grid_threads() * Items) {
    key query[Items];
    Index table[Items], low[Items], left = leaves;
    u32 node[Items];
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      const i64 i = first + u * blockDim.x < n ? first + u * blockDim.x : first;
      query[u] = order(queries.load(i));
      low[u] = table[u] = Leaf == 1 && per_table != 0 ? i / per_table * size : 0;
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
    for (; left > 1; left -= left / 2) {
#pragma unroll
      for (int u = 0; u < Items; ++u) low[u] += is_before(key_before(low[u] + left / 2), query[u]) ? left / 2 : 0;
    }

    bool are_whole = Leaf == 1 || sorted.stored().aligned();
#pragma unroll
    for (int u = 0; u < Items; ++u) are_whole &= low[u] - table[u] < size / Leaf;
    Index found[Items];
    if (are_whole) {
#pragma unroll
      for (int u = 0; u < Items; ++u) {
        const auto leaf = in_packs<pack, Leaf>(sorted.stored()).load(low[u]);
        found[u] = (low[u] - table[u]) * Leaf;
#pragma unroll
        for (int i = 0; i < Leaf; ++i)
          found[u] += is_before(order(unpack(sorted, leaf, i, low[u] * Leaf + i)), query[u]);
      }
    } else {
#pragma unroll
      for (int u = 0; u < Items; ++u) {
        const auto passed = [&](Index at) { return is_before(order(sorted.load(at)), query[u]); };
        found[u] = partition_point<Index>(low[u] * Leaf, smaller<i64>((low[u] + 1ll) * Leaf, size), passed);
      }
    }
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      if (first + u * blockDim.x < n) out[first + u * blockDim.x] = Out(found[u]);
    }
  }
}

}  // namespace poolalgo::detail
