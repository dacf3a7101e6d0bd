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

struct loop_settings {
  loop_state* state;
  i64 times;
  loop_condition condition;
};

struct loop_test {
  loop_state* state;
  u64 handle;
  u64 is_first;
};

}  // namespace poolalgo::detail

// A single round runs with no loop around it, so its count is written here.
extern "C" __global__ void set_loop(poolalgo::detail::loop_settings settings) {
  *settings.state = {1, 0, settings.times, settings.condition};
}

extern "C" __global__ void next_round(poolalgo::detail::loop_test test) {
  poolalgo::detail::follow_previous_launch();
  poolalgo::detail::loop_state now = *test.state;
  if (test.is_first) test.state->stop = now.stop = 0;
  test.state->rounds = now.rounds = test.is_first ? 0 : now.rounds + 1;
  cudaGraphSetConditional(test.handle, now.rounds < now.times && !now.stop && now.condition.holds());
}
