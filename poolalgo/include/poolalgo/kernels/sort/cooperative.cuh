// A whole sort in one launch, for as many items as the GPU's registers hold: one tile for each block of a cooperative
// grid, with two exchanges a digit where a device-wide sort spends a kernel and a memset.
#pragma once

#include <poolalgo/kernels/sort/exchange.cuh>

namespace poolalgo::detail {

// Up to `alone` items go to block 0, and more than `most` are left to the sweeps. Blocks read each other's rows at
// the end, so a column that is sorted in place is first copied by `stash`, and `shared_rows` reads that copy.
template <int MaxItems, class RadixKey>
POOLALGO_DEVICE void sort_cooperative(length count, i64 alone, i64 most, i64 min_items, const any_keys<RadixKey>& keys,
                                      const payload& rows, const payload& stash, const payload& shared_rows,
                                      grid_barrier* barrier, const count_exchange& counts,
                                      const item_exchange<RadixKey>& between) {
  __shared__ tile_storage storage;
  __shared__ u32 offsets[radix];
  __shared__ RadixKey grid_varying;
  const i64 n = count.get();
  if (n == 0 || n > most) return;
  if (n <= alone) {
    if (blockIdx.x == 0) sort_in_block<MaxItems>(storage, keys, rows, 0, n);
    return;
  }
  const u32 items = larger<u32>(min_items, divide_up<u32>(n, gridDim.x * tile_threads));
  const u32 tile_size = items * tile_threads, first = blockIdx.x * tile_size, end = smaller<u32>(first + tile_size, n);
  if (first >= n) return;
  const u32 blocks = divide_up<u32>(n, tile_size);

  sort_tile<RadixKey, MaxItems> tile{storage, int(items)};
  const RadixKey own_varying = tile.load(keys, 0, first, n);
  if (threadIdx.x == 0) atomicOr(&barrier->varying, u64(own_varying));
  counts.open();
  between.open(first, end);
  stash.leave(first + threadIdx.x, end, tile_threads);

  // Which digits vary is known only after the barrier, so the lowest is sorted on trust.
  RadixKey varying = 0;
  for (int pass = 0, shift = 0;; ++pass, shift = take_digit(varying)) {
    tile.stage(shift, [&](u32 of_digit, u32 start) {
      counts.send(pass, threadIdx.x, of_digit);
      offsets[spread(threadIdx.x)] = -start;
    });
    if (pass == 0) {
      barrier->sync(blocks);
      if (threadIdx.x == tile_threads - 1) grid_varying = __ldcg(&barrier->varying);
    } else {
      __syncthreads();
    }
    counts.receive(pass, blocks, offsets);
    tile.unstage();
    __syncthreads();
    if (pass == 0) varying = grid_varying & ~RadixKey(radix - 1);

    const auto place = [&](int u) {
      return offsets[spread(u32(tile.radix_keys[u] >> opaque(shift)) % radix)] + tile.first_position() + 32 * u;
    };
    if (varying == 0) {
      const auto key = [&](int u) { return tile.radix_keys[u] ^ RadixKey(keys.flip); };
      shared_rows.deliver(0, n, tile.origins, 0, place, key, [] {});
      return barrier->leave(blocks);
    }
#pragma unroll
    for (int u = 0; u < MaxItems && u < tile.items; ++u) {
      if (tile.origins[u] < n) between.send(pass, place(u), tile.radix_keys[u], tile.origins[u]);
    }
    between.receive(pass, opaque(first + tile.first_position()), opaque(tile.reach(first, n)), tile);
  }
}

}  // namespace poolalgo::detail
