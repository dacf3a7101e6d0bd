// A radix sort of a tile that one block holds in registers. CUB's takes its items per thread at compile time; here
// they are a run-time number, so that time follows the count, and digits that all keys share are skipped.
#pragma once

#include <poolalgo/kernels/sort/payload.cuh>

namespace poolalgo::detail {

inline constexpr int tile_threads = 512;
inline constexpr int tile_warps = tile_threads / 32;

// The lanes of the warp that have the same digit.
POOLALGO_DEVICE u32 lanes_with(u32 digit) {
  u32 same = all_lanes;
#pragma unroll
  for (u32 bit = 1; bit < radix; bit *= 2) {
    const u32 votes = __ballot_sync(all_lanes, digit & bit);
    same &= digit & bit ? votes : ~votes;
  }
  return same;
}

struct alignas(16) tile_storage {
  u32 counters[tile_warps][radix];
  u32 sums[tile_warps];
  u64 varying[tile_warps];
};

template <class RadixKey, int MaxItems>
struct sort_tile {
  static constexpr int origin_bits = 23;  // While ranking, the bits above hold an item's rank in its warp.
  static constexpr u32 no_origin = (1u << origin_bits) - 1;

  tile_storage& storage;
  const int items;  // For each thread, at most MaxItems. A warp holds one part of the tile, striped over its lanes.
  RadixKey radix_keys[MaxItems];
  u32 origins[MaxItems];

  // Item u is 32 * u further on.
  POOLALGO_DEVICE int first_position() const { return threadIdx.x / 32 * items * 32 + lane_index(); }
  // How far this thread's items reach, in a tile that starts at item `first` of n.
  POOLALGO_DEVICE int reach(u32 first, u32 n) const { return smaller<int>(n - first - first_position(), 32 * items); }
  POOLALGO_DEVICE RadixKey* staged_radix_keys() const {
    extern __shared__ __align__(16) u8 dynamic_shared[];
    return reinterpret_cast<RadixKey*>(dynamic_shared);
  }
  POOLALGO_DEVICE u32* staged_origins() const {
    return reinterpret_cast<u32*>(staged_radix_keys() + items * tile_threads);
  }

  // Takes the items from `first` on of the n that start at `begin`. Returns the bits in which any of the tile's
  // radix keys differs from that of item 0.
  POOLALGO_DEVICE RadixKey load(const any_keys<RadixKey>& keys, i64 begin, u32 first, u32 n) {
    const RadixKey reference = keys.radix_key_at(begin);
    const int left = reach(first, n);
    keys.load(radix_keys, begin + first + first_position(), 32, left);
    RadixKey differing = 0;
#pragma unroll
    for (int u = 0; u < MaxItems; ++u) {
      origins[u] = 32 * u < left ? first + first_position() + 32 * u : no_origin;
      if (32 * u < left) differing |= radix_keys[u] ^ reference;
    }
    const u64 of_warp = or_of_warp(differing);
    if (lane_index() == 0) storage.varying[threadIdx.x / 32] = of_warp;
    __syncthreads();
    const RadixKey varying = or_of_warp(RadixKey(storage.varying[lane_index() % tile_warps]));
    if (threadIdx.x == 0) keys.check_promise(varying | (reference ^ RadixKey(keys.flip)));
    return varying;
  }

  // Puts the tile in shared memory, ordered by the digit at `shift`; the caller adds the barrier. On the way, thread
  // d < radix calls `counted(count, start)` for digit d.
  template <class Counted>
  POOLALGO_DEVICE void stage(int shift, Counted counted) {
    // Each warp ranks its own items.
    u32* const counters = storage.counters[threadIdx.x / 32];
#pragma unroll
    for (int digit = 0; digit < radix; digit += 32) counters[digit + lane_index()] = 0;
    __syncwarp();
#pragma unroll
    for (int u = 0; u < MaxItems && u < items; ++u) {
      const u32 digit = u32(radix_keys[u] >> shift) % radix, same = lanes_with(digit);
      const u32 rank = counters[digit] + __popc(same & lanes_before());
      __syncwarp();
      if (same >> lane_index() == 1) counters[digit] = rank + 1;
      __syncwarp();
      origins[u] |= rank << origin_bits;
    }
    __syncthreads();

    // One thread for each digit turns the warps' counts into places in the tile.
    u32 count = 0, start = 0;
    if (threadIdx.x < radix) {
#pragma unroll
      for (int warp = 0; warp < tile_warps; ++warp) count += storage.counters[warp][threadIdx.x];
      start = sum_up_to_lane(count);
      if (lane_index() == 31) storage.sums[threadIdx.x / 32] = start;
    }
    __syncthreads();
    if (threadIdx.x < radix) {
      start += sum_of_warp(lane_index() < threadIdx.x / 32 ? storage.sums[lane_index()] : 0) - count;
      counted(count, start);
#pragma unroll
      for (int warp = 0; warp < tile_warps; ++warp) {
        const u32 of_warp = storage.counters[warp][threadIdx.x];
        storage.counters[warp][threadIdx.x] = start;
        start += of_warp;
      }
    }
    __syncthreads();

#pragma unroll
    for (int u = 0; u < MaxItems && u < items; ++u) {
      const u32 place = counters[u32(radix_keys[u] >> shift) % radix] + (origins[u] >> origin_bits);
      staged_radix_keys()[place] = radix_keys[u];
      staged_origins()[place] = origins[u] & no_origin;
    }
  }

  POOLALGO_DEVICE void unstage() {
#pragma unroll
    for (int u = 0; u < MaxItems && u < items; ++u) {
      radix_keys[u] = staged_radix_keys()[first_position() + 32 * u];
      origins[u] = staged_origins()[first_position() + 32 * u];
    }
  }
};

// Returns where the lowest digit that matters starts, and removes that digit from `varying`.
template <class RadixKey>
POOLALGO_DEVICE int take_digit(RadixKey& varying) {
  const int shift = __ffsll(varying) - 1;
  varying &= ~(RadixKey(radix - 1) << shift);
  return shift;
}

// Sorts the n rows from `begin`, for 0 < n <= MaxItems * tile_threads.
template <int MaxItems, class RadixKey>
POOLALGO_DEVICE void sort_in_block(tile_storage& storage, const any_keys<RadixKey>& keys, const payload& rows,
                                   u32 begin, u32 n) {
  sort_tile<RadixKey, MaxItems> tile{storage, int(divide_up<u32>(n, tile_threads))};
  for (RadixKey varying = tile.load(keys, begin, 0, n); varying != 0;) {
    tile.stage(take_digit(varying), [](u32, u32) {});
    __syncthreads();
    tile.unstage();
  }
  const auto key = [&](int u) { return tile.radix_keys[u] ^ RadixKey(keys.flip); };
  rows.deliver(
      begin, n, tile.origins, tile.first_position(), [](int u) { return 32 * u; }, key, [] { __syncthreads(); });
}

}  // namespace poolalgo::detail
