// What the lanes of a whole warp do together, in a one-dimensional block. detail/block_shape.cuh serves other blocks.
#pragma once

#include <poolalgo/kernels/common.cuh>

namespace poolalgo::detail {

inline constexpr u32 all_lanes = 0xffffffffu;

POOLALGO_DEVICE u32 lane_index() { return threadIdx.x % 32; }
POOLALGO_DEVICE u32 lanes_before() { return (1u << lane_index()) - 1; }

// `value` as lane `source % 32` has it.
template <class T>
POOLALGO_DEVICE T from_lane(const T& value, int source) {
  u32 words[divide_up<int>(sizeof(T), 4)] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (u32& word : words) word = __shfl_sync(all_lanes, word, source);
  return bit_cast<T>(words);
}

// Each lane's value combined with those of the `reach` lanes before it, always in the same order.
template <class T, class Op>
POOLALGO_DEVICE T scan_lanes(T value, const Op& op, int reach = lane_index()) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T earlier = from_lane(value, (threadIdx.x - step) % 32);
    if (step <= reach) value = op(earlier, value);
  }
  return value;
}

// `scan_lanes` for a plain sum, with no source lane to compute.
POOLALGO_DEVICE u32 sum_up_to_lane(u32 value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const u32 before = __shfl_up_sync(all_lanes, value, step);
    if (lane_index() >= step) value += before;
  }
  return value;
}

// Reductions that every lane gets. From sm_80 on each is one instruction.
#if __CUDA_ARCH__ >= 800
POOLALGO_DEVICE u32 sum_of_warp(u32 value) { return __reduce_add_sync(all_lanes, value); }
POOLALGO_DEVICE u32 min_of_warp(u32 value) { return __reduce_min_sync(all_lanes, value); }
POOLALGO_DEVICE u32 or_of_warp(u32 value) { return __reduce_or_sync(all_lanes, value); }
#else
template <class Op>
POOLALGO_DEVICE u32 reduce_lanes(u32 value, const Op& op) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) value = op(value, __shfl_xor_sync(all_lanes, value, step));
  return value;
}
POOLALGO_DEVICE u32 sum_of_warp(u32 value) {
  return reduce_lanes(value, [](u32 a, u32 b) { return a + b; });
}
POOLALGO_DEVICE u32 min_of_warp(u32 value) {
  return reduce_lanes(value, [](u32 a, u32 b) { return smaller(a, b); });
}
POOLALGO_DEVICE u32 or_of_warp(u32 value) {
  return reduce_lanes(value, [](u32 a, u32 b) { return a | b; });
}
#endif

POOLALGO_DEVICE u64 or_of_warp(u64 value) { return or_of_warp(u32(value)) | u64(or_of_warp(u32(value >> 32))) << 32; }

}  // namespace poolalgo::detail
