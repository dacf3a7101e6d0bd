// The control of device loops and branches: WHILE and IF nodes whose conditions these one-thread kernels set.
#pragma once

#include <poolalgo/kernels/common.cuh>

extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned int value);

namespace poolalgo::detail {

inline constexpr u64 quick_round_ns = 30'000;  // Longer rounds gain little from unrolling, and would delay a cancel.
inline constexpr u64 poll_ns = 200'000;        // Reading the mailbox crosses the bus, which takes a microsecond.

// True if the `size` bytes at `address` have any bit of `mask` set.
struct flag {
  const u8* address;
  u64 size;
  u64 mask;
  u64 is_made_by_loop;  // If so, it counts as true until a round has written it.

  POOLALGO_DEVICE bool holds(bool has_run = true) const {
    if (address == nullptr || (is_made_by_loop && !has_run)) return true;
    u64 word = 0;
#pragma unroll
    for (u64 i = 0; i < 8; ++i) word |= i < size ? static_cast<u64>(address[i]) << 8 * i : 0;
    return (word & mask) != 0;
  }
};

// A replay ends early when a Vector's count is above `most`, so that the host can make it larger.
struct count_limit {
  const i64* count;
  i64 most;
};

// In pinned host memory.
struct mailbox {
  u64 cancels;  // How often the host has cancelled.
  i64 rounds;
};

struct loop_settings {
  i64 start, times;  // The rounds that count as done already, and those to reach.
  flag condition;
  const count_limit* limits;
  i64 limit_count;
  volatile mailbox* host;  // Null for an inner loop.
  u64 cancels;             // Those before the replay was queued.
};

// An unrolled loop is three WHILE nodes: single rounds while they are slow, trips of several, and single ones again.
enum class pace : u64 { any, slow, quick };

struct loop_state {
  loop_progress progress;
  loop_settings settings;
  u64 is_quick, tested_at, polled_at, cancels_seen;
  i64 reported;
};
static_assert(sizeof(loop_state) <= 256, "see LOOP_STATE_WORDS in backends/loops.py");

POOLALGO_DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

POOLALGO_DEVICE bool user_goes_on(const loop_settings& settings, bool has_run) {
  bool goes_on = settings.condition.holds(has_run);
#pragma unroll 1
  for (i64 i = 0; i < settings.limit_count; ++i) goes_on &= *settings.limits[i].count <= settings.limits[i].most;
  return goes_on;
}

// Counts the trip that has ended, and returns whether one of `turns` rounds is to follow. `now` is a copy of the state.
POOLALGO_DEVICE bool plan_trip(loop_state* state, loop_state& now, i64 turns, pace wanted, bool is_first,
                               u64 poll_after) {
  loop_progress& progress = now.progress;
  const loop_settings& settings = now.settings;
  const bool is_inner = settings.host == nullptr;
  const u64 time = nanoseconds();
  if (is_first) {
    if (!is_inner && progress.stop) progress.first.publish(progress.record);  // So that a wait for this one raises too.
    progress.rounds = settings.start;
    now.is_quick = is_inner;
  } else if (progress.turns != 0) {
    progress.rounds += progress.turns;
    now.is_quick |= time - now.tested_at < quick_round_ns;
  }
  if (!is_inner && time - now.polled_at >= poll_after) {
    state->polled_at = now.polled_at = time;
    state->cancels_seen = now.cancels_seen = settings.host->cancels;
  }
  // A step that was recorded again has yet to write its result, so it gets one round in any case.
  const bool is_resuming = settings.start != 0 && progress.rounds == settings.start;
  const bool is_stopped = is_inner ? progress.outermost->stop != 0
                                   : progress.stop != 0 || (now.cancels_seen > settings.cancels && !is_resuming);
  const bool goes_on = settings.times - progress.rounds >= turns && !is_stopped &&
                       (wanted == pace::any || (wanted == pace::quick) == (now.is_quick != 0)) &&
                       user_goes_on(settings, progress.has_run);
  state->progress.rounds = progress.rounds;
  state->progress.turns = goes_on ? turns : 0;
  state->progress.has_run = progress.has_run | goes_on;
  state->is_quick = now.is_quick;
  state->tested_at = now.tested_at = time;
  return goes_on;
}

POOLALGO_DEVICE void report(loop_state* state, const loop_state& now, i64 rounds) {
  if (now.settings.host != nullptr && now.reported != rounds) now.settings.host->rounds = state->reported = rounds;
}

// Within a run, a fault goes on stopping the replays. A bare round has no kernel of these around it.
POOLALGO_DEVICE void set_loop(loop_state* state, const loop_settings& settings, u64 run, fault_record* record,
                              u64 is_bare) {
  loop_progress& progress = state->progress;
  if (progress.run != run) progress.stop = 0;
  progress.times = settings.times, progress.outermost = &progress, progress.run = run, progress.record = record;
  state->settings = settings;
  if (!is_bare) return;
  progress.rounds = progress.turns = progress.has_run = 1;
  report(state, *state, 1);
}

POOLALGO_DEVICE void next_trip(loop_state* state, u64 handle, i64 turns, u64 wanted, u64 is_first) {
  loop_state now = *state;
  const bool goes_on = plan_trip(state, now, turns, pace(wanted), is_first, is_first ? 0 : poll_ns);
  if (!goes_on || now.polled_at == now.tested_at) report(state, now, now.progress.rounds);
  cudaGraphSetConditional(handle, goes_on);
}

// Between two turns of a trip.
POOLALGO_DEVICE void next_turn(loop_state* state, i64 done) {
  const loop_state now = *state;
  if (done < now.progress.turns && !user_goes_on(now.settings, true)) state->progress.turns = done;
}

// Ahead of a single round with no WHILE node around it, whose kernels return at once if it is not to run.
POOLALGO_DEVICE void only_turn(loop_state* state) {
  loop_state now = *state;
  const bool runs = plan_trip(state, now, 1, pace::any, true, poll_ns);
  report(state, now, state->progress.rounds = runs);
}

// `next_trip` for the start of an inner loop. Its cap is at `given_times` unless that is null.
POOLALGO_DEVICE void enter_loop(loop_state* state, u64 handle, i64 turns, loop_progress* outermost, i64 times,
                                const i64* given_times, flag condition) {
  loop_state now = *state;
  now.settings = {0, given_times != nullptr ? *given_times : times, condition};
  state->settings = now.settings;
  state->progress.outermost = now.progress.outermost = outermost;
  cudaGraphSetConditional(handle, plan_trip(state, now, turns, pace::any, true, 0));
}

POOLALGO_DEVICE void branch(u64 handle, flag condition, u64 is_else) {
  cudaGraphSetConditional(handle, condition.holds() != is_else);
}

POOLALGO_DEVICE void require(flag condition, scalar<i64> text, const fault_log& faults) {
  if (!condition.holds()) faults.note(fault::required, text.get());
}

}  // namespace poolalgo::detail
