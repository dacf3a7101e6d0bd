#pragma once

#include <poolalgo/kernels/common.cuh>

namespace poolalgo::detail {

// MurmurHash3's finalizer (Appleby): each bit of `x` changes each bit of the result about half of the time.
POOLALGO_DEVICE u64 scramble(u64 x) {
  x = (x ^ x >> 33) * 0xff51afd7ed558ccdull;
  x = (x ^ x >> 33) * 0xc4ceb9fe1a85ec53ull;
  return x ^ x >> 33;
}

// A number below `limit` that seems random.
POOLALGO_DEVICE u32 draw_below(u32 limit, u64 seed) { return __umulhi(scramble(seed), limit); }

}  // namespace poolalgo::detail
