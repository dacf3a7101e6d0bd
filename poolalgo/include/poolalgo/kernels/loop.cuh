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
  loop_progress progress;
  loop_condition condition;
};

// Within a run, a fault goes on stopping the replays.
POOLALGO_DEVICE void set_loop(loop_state* state, const loop_state& value) {
  const loop_progress before = state->progress;
  *state = value;
  if (before.run != value.progress.run) return;
  state->progress.stop = before.stop;
  state->progress.first = before.first;
}

POOLALGO_DEVICE void next_round(loop_state* state, u64 handle, u64 is_first) {
  loop_state now = *state;
  loop_progress& progress = now.progress;
  if (is_first && progress.stop) progress.first.publish(progress.record);  // So that a wait for this replay raises too.
  state->progress.rounds = progress.rounds = is_first ? 0 : progress.rounds + 1;
  cudaGraphSetConditional(handle, progress.rounds < progress.times && !progress.stop && now.condition.holds());
}

}  // namespace poolalgo::detail
