// Finding where a predicate turns false: by a thread, or by a warp.
#pragma once

#include <poolalgo/kernels/lanes.cuh>

namespace poolalgo::detail {

// The first of low..high-1 for which `is_before` is false, or else `high`. Within those bounds on any input.
template <class Index, class Predicate>
POOLALGO_DEVICE Index partition_point(Index low, Index high, Predicate is_before) {
  while (low < high) {
    const Index middle = low + ((high - low) >> 1);
    if (is_before(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The same by a whole warp, which waits for memory a fifth as often.
template <class Predicate>
POOLALGO_DEVICE i64 warp_partition_point(i64 low, i64 high, Predicate is_before) {
  while (low < high) {
    const i64 step = (high - low + 31) >> 5, probe = low + lane_index() * step;
    const int passed = __popc(__ballot_sync(all_lanes, probe < high && is_before(probe)));
    if (passed == 0) break;
    high = smaller(high, low + passed * step);
    low += (passed - 1) * step + 1;
  }
  return low;
}

// As `partition_point`, but each wait for memory cuts the range into Ways parts.
template <int Ways, class Predicate>
POOLALGO_DEVICE i64 wide_partition_point(i64 low, i64 high, Predicate is_before) {
  while (high - low >= Ways) {
    const i64 step = (high - low) / Ways;
    int passed = 0;
#pragma unroll
    for (int k = 1; k < Ways; ++k) passed += is_before(low + k * step);
    if (passed < Ways - 1) high = low + (passed + 1) * step;
    low += passed * step + (passed > 0);
  }
  return partition_point(low, high, is_before);
}

}  // namespace poolalgo::detail
