// Sorting many runs of any lengths with no word from the host: warps sort the short ones and list the rest, for
// single blocks or for device-wide passes.
#pragma once

#include <poolalgo/kernels/segments.cuh>
#include <poolalgo/kernels/sort/block.cuh>
#include <poolalgo/kernels/sort/warp.cuh>

namespace poolalgo::detail {

// Segments that overlap would overrun the lists, so with one bad offset nothing is sorted.
POOLALGO_DEVICE void check_offsets(const segments& split, sort_control* control) {
  const segment_list list = split.get();
  for (i64 i = grid_thread(); i < list.count; i += grid_threads()) {
    const span bounds = list.bounds(i);
    if (bounds.begin != list.unchecked(i) || bounds.end != list.unchecked(i + 1)) control->has_bad_input = 1;
  }
}

template <class RadixKey>
POOLALGO_DEVICE void check_bits(length count, const any_keys<RadixKey>& keys) {
  const i64 n = count.get();
  RadixKey used = 0;
  for (i64 i = grid_thread(); i < n; i += grid_threads()) used |= keys.radix_key_at(i) ^ RadixKey(keys.flip);
  keys.check_promise(used);
}

template <int Warps, int MaxItems, class RadixKey>
POOLALGO_DEVICE void sort_segments(const segments& split, const any_keys<RadixKey>& keys, const payload& rows,
                                   const sort_lists& lists) {
  __shared__ warp_storage<MaxItems> storage[Warps];
  const segment_list list = split.get();
  const i64 count = !list.are_rows() && lists.control->has_bad_input ? 0 : list.count;
  if (!list.are_rows()) {
    rows.leave(grid_thread(), count ? list.offset(0) : 0, grid_threads());
    rows.leave((count ? list.offset(count) : 0) + grid_thread(), list.items, grid_threads());
  }
  // A warp takes 32 segments at a time, or fewer where that would leave some warps with much more work than others.
  const i64 warps = grid_threads() / 32, batch = larger(1ll, smaller(count / (4 * warps), 32ll));
  for (i64 first = grid_thread() / 32 * batch; first < count; first += warps * batch) {
    const i64 i = first + lane_index();
    const span bounds = lane_index() < batch && i < count ? list.bounds(i) : span{};
    sort_runs(storage[threadIdx.x / 32], keys, rows, lists, {u32(bounds.begin), u32(bounds.size())});
  }
}

template <int MaxItems, class RadixKey>
POOLALGO_DEVICE void sort_listed(const any_keys<RadixKey>& keys, const payload& rows, const sort_lists& lists) {
  __shared__ tile_storage storage;
  __shared__ u32 next;
  const u32 count = lists.control->for_blocks;
  for (u32 i = blockIdx.x; i < count; i = next) {
    __syncthreads();
    if (threadIdx.x == tile_threads - 1) next = gridDim.x + atomicAdd(&lists.control->block_ticket, 1);
    const run work = lists.for_blocks[i];
    sort_in_block<MaxItems>(storage, keys, rows, work.begin, work.length);
  }
}

// Turns positions in the whole array into positions within the segment.
template <class Index>
POOLALGO_DEVICE void positions_in_segments(const segments& split, const u32* positions, Index* to) {
  const segment_list list = split.get();
  for (i64 i = grid_thread(); i < list.items; i += grid_threads()) {
    i64 low = 0, high = list.count;
    const bool inside = high > 0 && list.offset(0) <= i && i < list.offset(high);
    while (inside && high - low > 1) {
      const i64 middle = (low + high) / 2;
      (list.offset(middle) <= i ? low : high) = middle;
    }
    to[i] = inside ? positions[i] - list.offset(low) : 0;
  }
}

}  // namespace poolalgo::detail
