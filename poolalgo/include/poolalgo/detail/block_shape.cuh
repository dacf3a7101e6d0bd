// Where a thread stands in a block of any shape. The user's blocks may be 3-D, and may end in a partial warp.
#pragma once

#include <poolalgo/detail/types.cuh>

namespace poolalgo::detail {

POOLALGO_DEVICE int rank_in_block() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
POOLALGO_DEVICE int threads_in_block() { return blockDim.x * blockDim.y * blockDim.z; }
POOLALGO_DEVICE int rank_in_warp() { return rank_in_block() & 31; }
POOLALGO_DEVICE int threads_in_warp() { return smaller(32, threads_in_block() - (rank_in_block() & ~31)); }
POOLALGO_DEVICE u32 lanes_of_warp() { return ~0u >> (32 - threads_in_warp()); }

// How many of `lanes` come before this one.
POOLALGO_DEVICE int rank_among(u32 lanes) { return __popc(lanes & ((1u << rank_in_warp()) - 1)); }

}  // namespace poolalgo::detail
