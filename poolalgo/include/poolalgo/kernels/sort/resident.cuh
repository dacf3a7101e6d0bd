// A whole sort in one launch, for as many items as the GPU's registers hold: one tile for each block of a cooperative
// grid, with two grid barriers a digit where a device-wide sort spends a kernel and a memset.
#pragma once

#include <poolalgo/kernels/sort/block.cuh>

namespace poolalgo::detail {

// Zeros before and after the kernel.
struct meeting_point {
  u32 arrived, left;
  u64 varying;
};

struct grid_barrier {
  meeting_point* point;
  u32 blocks;
  u32 expected = 0;

  POOLALGO_DEVICE void wait() {
    __syncthreads();
    if (threadIdx.x == 0) {
      expected += blocks;
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&point->arrived) : "memory");
      for (u32 seen = 0; seen < expected;) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(&point->arrived) : "memory");
      }
    }
    __syncthreads();
  }
  POOLALGO_DEVICE void leave() const {
    if (threadIdx.x == 0 && atomicAdd(&point->left, 1) == blocks - 1) *point = {};
  }
};

template <class Image>
struct exchange {
  meeting_point* point;
  u16* counts;  // [blocks][radix]
  Image* images;
  u32* origins;
};

// A lane adds up 8 neighbouring digits. This keeps the lanes on different banks.
POOLALGO_DEVICE u32 spread(u32 digit) { return digit % 8 * 32 + digit / 8; }

// Adds to offsets[spread(d)] the number of items that come before this block's items of digit d.
POOLALGO_DEVICE void add_other_blocks(const u16* counts, u32 blocks, u32* offsets) {
  if (threadIdx.x / 32 >= blocks) return;
  constexpr int batch = 3;
  u32 all[8] = {}, earlier[8] = {};
  for (u32 first = threadIdx.x / 32; first < blocks; first += batch * tile_warps) {
    uint4 loaded[batch] = {};
#pragma unroll
    for (u32 b = 0, block = first; b < batch; ++b, block += tile_warps) {
      if (block < blocks) loaded[b] = __ldcg(reinterpret_cast<const uint4*>(counts + block * radix) + lane_index());
    }
#pragma unroll
    for (u32 b = 0, block = first; b < batch; ++b, block += tile_warps) {
      const auto row = bit_cast<pack<u16, 8>>(loaded[b]);
#pragma unroll
      for (int d = 0; d < 8; ++d) {
        all[d] += row.items[d];
        if (block < blockIdx.x) earlier[d] += row.items[d];
      }
    }
  }
  // A prefix sum is linear, so each warp scans the blocks that it has read and the sums come out right.
  u32 of_lane = 0;
#pragma unroll
  for (int d = 0; d < 8; ++d) of_lane += all[d];
  u32 lower_digits = sum_up_to_lane(of_lane) - of_lane;
#pragma unroll
  for (int d = 0; d < 8; ++d) {
    atomicAdd(&offsets[spread(8 * lane_index() + d)], lower_digits + earlier[d]);
    lower_digits += all[d];
  }
}

// Up to `alone` items go to block 0, and more than `most` are left to the sweeps. Blocks read each other's rows at
// the end, so a column that is sorted in place is first copied by `stash`, and `shared_rows` reads that copy.
template <int Most, class Image>
POOLALGO_DEVICE void sort_resident(length count, i64 alone, i64 most, i64 least_items, const any_keys<Image>& keys,
                                   const cargo& rows, const cargo& stash, const cargo& shared_rows,
                                   const exchange<Image>& between) {
  __shared__ tile_storage storage;
  __shared__ u32 offsets[radix];
  __shared__ Image grid_varying;
  const i64 n = count.get();
  if (n == 0 || n > most) return;
  if (n <= alone) {
    if (blockIdx.x == 0) sort_in_block<Most>(storage, keys, rows, 0, n);
    return;
  }
  const u32 items = larger<u32>(least_items, divide_up<u32>(n, gridDim.x * tile_threads));
  const u32 tile_size = items * tile_threads, first = blockIdx.x * tile_size;
  if (first >= n) return;
  grid_barrier barrier{between.point, divide_up<u32>(n, tile_size)};

  sort_tile<Image, Most> tile{storage, int(items)};
  const Image own_varying = tile.load(keys, 0, first, n);
  if (threadIdx.x == 0) atomicOr(&between.point->varying, u64(own_varying));
  stash.leave(first + threadIdx.x, smaller<i64>(first + tile_size, n), tile_threads);

  // Which digits vary is known only after a barrier, so the lowest is sorted on trust.
  Image varying = 0;
  for (int shift = 0;; shift = take_digit(varying)) {
    tile.stage(shift, [&](u32 of_digit, u32 start) {
      between.counts[blockIdx.x * radix + threadIdx.x] = of_digit;
      offsets[spread(threadIdx.x)] = -start;
    });
    barrier.wait();
    if (shift == 0 && threadIdx.x == tile_threads - 1) grid_varying = __ldcg(&between.point->varying);
    add_other_blocks(between.counts, barrier.blocks, offsets);
    tile.unstage();
    __syncthreads();
    if (shift == 0) varying = grid_varying & ~Image(radix - 1);

    const auto place = [&](int u) {
      return offsets[spread(u32(tile.images[u] >> opaque(shift)) % radix)] + tile.first_position() + 32 * u;
    };
    if (varying == 0) {
      const auto key = [&](int u) { return tile.images[u] ^ Image(keys.flip); };
      shared_rows.deliver(0, n, tile.origins, 0, place, key, [] {});
      return barrier.leave();
    }
#pragma unroll
    for (int u = 0; u < Most && u < tile.items; ++u) {
      if (tile.origins[u] >= n) continue;
      const u32 to = place(u);
      between.images[to] = tile.images[u];
      between.origins[to] = tile.origins[u];
    }
    barrier.wait();
    const int left = opaque(tile.reach(first, n)), own = opaque(first + tile.first_position());
#pragma unroll
    for (int u = 0; u < Most; ++u) {
      tile.images[u] = 32 * u < left ? __ldcg(between.images + own + 32 * u) : ~Image(0);
      tile.origins[u] = 32 * u < left ? __ldcg(between.origins + own + 32 * u) : tile.no_origin;
    }
  }
}

}  // namespace poolalgo::detail
