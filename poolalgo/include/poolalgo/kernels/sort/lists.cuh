// The lists, kept on the device, of the runs that are too long for a warp.
#pragma once

#include <poolalgo/kernels/sort/payload.cuh>

namespace poolalgo::detail {

struct alignas(8) run {
  u32 begin, length;
};

// A run that takes device-wide passes. A flat sort is one job.
struct alignas(16) sort_job {
  u32 begin, length;
  u32 first_tile : 24;
  u32 crowded : 8;  // A bit for each digit in which many keys agree.
  u32 digits : 24;  // Three bits for each pass: the digit that it sorts by.
  u32 passes : 4;
  u32 steps : 4;  // The passes, and a plain copy if they would end in the wrong buffer.
};

// Zeros at the start of a sort.
struct sort_control {
  u64 jobs_and_tiles;  // In one word, so that one atomic gives a job its place and its tiles.
  u32 for_blocks, block_ticket;
  u32 steps;
  u32 cut;            // Digits below this one were left for `sort_ties`.
  u32 has_bad_input;  // Offsets out of order, or a key with more bits than were promised.
  u32 drawn, swept;   // Tiles, counted through all the steps.

  POOLALGO_DEVICE u32 jobs() const { return jobs_and_tiles >> 32; }
  POOLALGO_DEVICE u32 tiles() const { return static_cast<u32>(jobs_and_tiles); }
};
static_assert(sizeof(sort_control) == 40);

struct sort_lists {
  sort_control* control;
  run* for_blocks;
  sort_job* jobs;
  u32* job_of_tile;  // Null for a flat sort.
  u32* bins;         // [jobs][digits][radix]
  i64 digits;
  i64 tile;
  i64 max_for_a_block;

  POOLALGO_DEVICE u32 job_of(u32 tile_index) const { return job_of_tile == nullptr ? 0 : job_of_tile[tile_index]; }
  POOLALGO_DEVICE u32* bins_of(u32 job) const { return bins + i64(job) * digits * radix; }

  // The whole warp calls it for one run.
  POOLALGO_DEVICE void add_job(run rows) const {
    const u32 tiles = divide_up<u32>(rows.length, tile);
    const u64 claim = lane_index() == 0 ? atomicAdd(&control->jobs_and_tiles, 1ull << 32 | tiles) : 0;
    const u32 job = __shfl_sync(all_lanes, u32(claim >> 32), 0), first_tile = __shfl_sync(all_lanes, u32(claim), 0);
    if (lane_index() == 0) jobs[job] = {rows.begin, rows.length, first_tile};
    for (u32 i = lane_index(); i < digits * radix; i += 32) bins_of(job)[i] = 0;
    for (u32 i = lane_index(); job_of_tile != nullptr && i < tiles; i += 32) job_of_tile[first_tile + i] = job;
  }

  // The whole warp calls it; lanes with no run pass an empty one.
  POOLALGO_DEVICE void add(run rows) const {
    const bool for_a_block = rows.length != 0 && rows.length <= max_for_a_block;
    if (const u32 adding = __ballot_sync(all_lanes, for_a_block)) {
      const u32 first = __shfl_sync(all_lanes, lane_index() ? 0 : atomicAdd(&control->for_blocks, __popc(adding)), 0);
      if (for_a_block) for_blocks[first + __popc(adding & lanes_before())] = rows;
    }
    for (u32 adding = __ballot_sync(all_lanes, rows.length > max_for_a_block); adding != 0; adding &= adding - 1) {
      const int lane = __ffs(adding) - 1;
      add_job({__shfl_sync(all_lanes, rows.begin, lane), __shfl_sync(all_lanes, rows.length, lane)});
    }
  }
};

}  // namespace poolalgo::detail
