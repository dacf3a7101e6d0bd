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
    if (bounds.begin != list.unchecked(i) || bounds.end != list.unchecked(i + 1)) control->bad_offsets = 1;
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
  const i64 count = !list.are_rows() && lists.control->bad_offsets ? 0 : list.count;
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

// Finishes keys that are sorted by their digits from `swept->cut` up: each run that ties on those is a segment.
// Other warps reorder their runs meanwhile, which changes nothing in the digits that are read here.
template <int Warps, int MaxItems>
POOLALGO_DEVICE void sort_ties(length count, const sort_control* swept, const any_keys<u64>& keys, const payload& rows,
                               const sort_lists& lists) {
  constexpr int items = 8;
  __shared__ warp_storage<MaxItems> storage[Warps];
  __shared__ u32 queues[Warps][32 + 32 * items / 2];
  const int shift = 8 * swept->cut;
  if (shift == 0) return;
  const u32 n = count.get();
  u32* const queue = queues[threadIdx.x / 32];
  u32 queued = 0;
  for (i64 first = grid_thread() / 32 * 32 * items; first < n || queued > 0; first += grid_threads() * items) {
    // Queue the rows that tie with the next row and not with the one before.
    if (first < n) {
      u64 radix_keys[items];
      keys.load(radix_keys, first + lane_index(), 32, smaller<i64>(n - first - lane_index(), 32 * items));
      const u64 before = keys.radix_key_at(larger(first - 1, 0ll));
      const u64 after = keys.radix_key_at(smaller<i64>(first + 32 * items, n - 1));
      u32 tied_before = __shfl_sync(all_lanes, first > 0 && before >> shift == radix_keys[0] >> shift, 0);
#pragma unroll
      for (int u = 0; u < items; ++u) {
        const u32 i = first + 32 * u + lane_index();
        const u64 wrapped = u + 1 < items ? radix_keys[(u + 1) % items] : after;
        const u64 next = __shfl_sync(all_lanes, lane_index() == 0 ? wrapped : radix_keys[u], lane_index() + 1);
        const u32 tied = __ballot_sync(all_lanes, i + 1 < n && next >> shift == radix_keys[u] >> shift);
        const u32 heads = tied & ~(tied << 1 | tied_before);
        if (heads >> lane_index() & 1) queue[queued + __popc(heads & lanes_before())] = i;
        queued += __popc(heads);
        tied_before = tied >> 31;
      }
    }
    while (queued >= (first < n ? 32 : 1)) {
      const u32 taken = smaller(queued, 32u);
      queued -= taken;
      __syncwarp();
      run tie{};
      if (lane_index() < taken) {
        // Gallop, then bisect, to the run's end.
        tie = {queue[queued + lane_index()], 2};
        const u64 prefix = keys.radix_key_at(tie.begin) >> shift;
        const auto reaches = [&](i64 end) { return end <= n && keys.radix_key_at(end - 1) >> shift == prefix; };
        u32 step = 1;
        for (; reaches(i64(tie.begin) + tie.length + step); step *= 2) tie.length += step;
        while (step /= 2) tie.length += reaches(i64(tie.begin) + tie.length + step) ? step : 0;
      }
      __syncwarp();
      sort_runs(storage[threadIdx.x / 32], keys, rows, lists, tie);
    }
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
