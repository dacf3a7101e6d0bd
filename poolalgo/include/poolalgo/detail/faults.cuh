// How a kernel reports what only the GPU can see. backends/faults.py reads the record.
#pragma once

#include <poolalgo/detail/types.cuh>

namespace poolalgo::detail {

enum class fault : u64 {
  overflow = 1,
  index,
  offsets,
  unequal_counts,
  negative_count,
  edges,
  bits,
  required,
  range,
  weights,
  no_weight,
  share
};

// In pinned host memory. It holds the first fault since the host last cleared it.
struct fault_record {
  u64 kind_and_site;  // 0 while there is no fault.
  i64 value, bound;
  i64 round;  // Counted from 1; 0 outside a graph.
  u64 run;    // That of the graph's `loop_progress`.

  // The words may arrive in any order, and the host tells when all have. With a fence anywhere in a kernel, the
  // compiler would have each of its atomics wait for an answer.
  POOLALGO_DEVICE void publish(volatile fault_record* to) const {
    if (to != nullptr && to->kind_and_site == 0) copy_to(*to);
  }

  // A statement for each word: after a comma NVRTC reads it back, and the user's small kernels need more registers.
  POOLALGO_DEVICE void copy_to(volatile fault_record& to) const {
    to.value = value;
    to.bound = bound;
    to.round = round;
    to.run = run;
    to.kind_and_site = kind_and_site;
  }
};

// What a graph's kernels know of the loop around them. One trip of a loop may hold several rounds, its turns.
struct loop_progress {
  i64 rounds;  // Before this trip.
  i64 times;
  i64 turns;  // How many of this trip's are to run.
  u64 has_run;
  loop_progress* outermost;  // The replay's own loop. Only there do the members below count.
  u64 run;                   // Names the replays that one fault stops. It changes once the host has raised that fault.
  fault_record* record;
  u64 stop;
  fault_record first;  // The fault that set `stop`.
};

struct fault_log {
  fault_record* record;  // That of the stream, outside a graph.
  loop_progress* loop;   // Null outside a graph.
  u64 site;              // The call and the user's line; 0 when nobody listens.
  i64 turn;              // Counted from 1; 0 if the kernel runs whenever launched; -1 in another library's graph.

  POOLALGO_DEVICE bool is_skipped() const { return turn > 0 && turn > loop->turns; }

  // Reaching the record crosses the bus, so the threads of a launch first agree in device memory on one to do it. A
  // graph's launch has the same number in every replay, so there that thread gives its claim back.
  POOLALGO_DEVICE void note(fault kind, i64 value, i64 bound = 0) const {
    if (site == 0) return;
    const auto takes = [](u64* claim, u64 ours) {
      return *static_cast<volatile u64*>(claim) != ours && atomicExch(claim, ours) != ours;
    };
    fault_record noted{static_cast<u64>(kind) | site << 8, value, bound, 0, 0};
    if (loop != nullptr) {
      if (!takes(&loop->outermost->stop, 1)) return;
      loop->turns = larger(turn, 1ll);
      volatile loop_progress& replay = *loop->outermost;
      noted.round = smaller<i64>(replay.rounds + replay.turns, replay.times), noted.run = replay.run;
      noted.copy_to(replay.first);
      return noted.publish(replay.record);
    }
    static u64 noting_launches[65];
    u64 launch;
    asm("mov.u64 %0, %%gridid;" : "=l"(launch));
    u64* const claim = noting_launches + (turn < 0 ? 64 : launch % 64);
    if (!takes(claim, launch + 1)) return;
    noted.publish(record);
    if (turn < 0) atomicCAS(claim, launch + 1, 0ull);
  }
};

}  // namespace poolalgo::detail
