// The control of a device loop: a WHILE node whose condition these kernels set.
#pragma once

#include <poolalgo/kernels/common.cuh>

extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned int value);

namespace poolalgo::detail {

// The loop goes on while the `size` bytes at `address` have any bit of `mask` set.
struct loop_condition {
  const void* address;
  u64 size;
  u64 mask;

  POOLALGO_DEVICE bool holds() const {
    if (address == nullptr) return true;
    u64 word = 0;
    for (u64 i = 0; i < size; ++i) word |= static_cast<u64>(static_cast<const u8*>(address)[i]) << 8 * i;
    return (word & mask) != 0;
  }
};

struct loop_state {
  i64 rounds;
  u64 stop;  // Set by a fault.
  i64 times;
  loop_condition condition;
};

POOLALGO_DEVICE void set_loop(loop_state* state, const loop_state& value) { *state = value; }

POOLALGO_DEVICE void next_round(loop_state* state, u64 handle, u64 is_first) {
  loop_state now = *state;
  if (is_first) state->stop = now.stop = 0;
  state->rounds = now.rounds = is_first ? 0 : now.rounds + 1;
  cudaGraphSetConditional(handle, now.rounds < now.times && !now.stop && now.condition.holds());
}

}  // namespace poolalgo::detail
