#pragma once

#include <poolalgo/kernels/common.cuh>

namespace poolalgo::detail {

// Whether this is the last of `blocks` blocks to get here; it then sees all that the others wrote before they did.
// Every thread must call it. `arrived` starts as zero, and the last arrival wraps it back to zero.
POOLALGO_DEVICE bool arrives_last(u32* arrived, u32 blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(arrived, blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

}  // namespace poolalgo::detail
