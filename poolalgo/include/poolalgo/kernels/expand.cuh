#pragma once

#include <poolalgo/kernels/lanes.cuh>
#include <poolalgo/kernels/partition_point.cuh>

namespace poolalgo::detail {

struct plain_ranks {
  POOLALGO_DEVICE i64 operator()(i64, i64 rank) const { return rank; }
};

// In a join, the row that is an owner's match of that rank, or -1. See `match_rows`.
struct matches {
  const i64* sorted_rows;  // 0 if each key has one row, which is then its start.
  const i32* starts;
  const u32* order;

  POOLALGO_DEVICE i64 operator()(i64 owner, i64 rank) const {
    const i64 start = starts[owner];
    return start >= 0 && *sorted_rows != 0 ? order[start + rank] : start;
  }
};

// Tiles are cut from the output, so one huge count spreads over the grid as many small ones do. Two warps find the
// owners at a tile's ends, and each item then searches between those. `ranked` maps an owner and a rank to what is
// written for the rank.
template <int Items, class Owner, class Rank, class Ranked>
POOLALGO_DEVICE void expand(length rows, const i64* offsets, Owner* owners, Rank* ranks, const Ranked& ranked,
                            const sink& to) {
  __shared__ i64 ends[2];
  const i64 count = rows.get(), tile_size = blockDim.x * Items;
  const i64 total = smaller<u64>(offsets[count], ~0ull >> 1), n = smaller(total, to.capacity);
  if (grid_thread() == 0) to.commit(total);

  for (i64 start = blockIdx.x * tile_size; start < n; start += gridDim.x * tile_size) {
    if (threadIdx.x < 64) {
      const i64 item = threadIdx.x < 32 ? start : smaller(start + tile_size, n) - 1;
      const i64 owner = warp_partition_point(0, count - 1, [&](i64 i) { return offsets[i + 1] <= item; });
      if (lane_index() == 0) ends[threadIdx.x / 32] = owner;
    }
    __syncthreads();
    const i64 first = start + threadIdx.x, low = ends[0], high = ends[1];
    __syncthreads();

    const i64* found[Items];
#pragma unroll
    for (int u = 0; u < Items; ++u) found[u] = offsets + low;
    for (i64 left = high - low + 1; left > 1; left -= left / 2) {
#pragma unroll
      for (int u = 0; u < Items; ++u) found[u] += found[u][left / 2] <= first + u * blockDim.x ? left / 2 : 0;
    }
    Rank held[Items];
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      if (const i64 item = first + u * blockDim.x; item < n)
        held[u] = Rank(ranked(found[u] - offsets, item - *found[u]));
    }
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      if (const i64 item = first + u * blockDim.x; item < n) {
        ranks[item] = held[u];
        owners[item] = Owner(found[u] - offsets);
      }
    }
  }
}

}  // namespace poolalgo::detail
