// A scatter that combines the values of equal indices with what is there.
#pragma once

#include <poolalgo/kernels/atomics.cuh>
#include <poolalgo/kernels/indexing.cuh>

namespace poolalgo::detail {

// Leaves each run of lanes with one place to its first lane, so that sorted or equal indices cost few atomics.
template <class T, class Combine>
POOLALGO_DEVICE void combine_runs(i64& place, T& value, const Combine& combine) {
  const u32 lane = lane_index();
  const bool is_first = __shfl_up_sync(all_lanes, place, 1) != place || lane == 0;
  const u32 firsts = __ballot_sync(all_lanes, is_first);
  if (__popc(firsts) > 16) return;  // Runs this short would not repay the shuffles.
  const u32 later = firsts >> lane >> 1, followers = later != 0 ? __ffs(later) - 1 : 31 - lane;
  for (u32 step = 1; step < 32; step *= 2) {
    const conditional<sizeof(T) == 8, u64, u32> bits = bit_cast<bits_of<T>>(value);
    const T next = bit_cast<T>(__shfl_down_sync(all_lanes, bits, step));
    if (step <= followers) value = combine(value, next);
  }
  if (!is_first) place = nowhere;
}

// A place that the whole grid contends for would make it crawl. Such a place is likely to be among a block's first
// items, so those claim slots in shared memory, where the block then combines all that it has for them.
template <int Items, int Slots, atomic Op, class Indices, class Values, class T, class Function>
POOLALGO_DEVICE void scatter_combine(const Indices& indices, i64 width, const Values& values, T* out,
                                     const Function& function) {
  __shared__ u64 owners[Slots];
  __shared__ __align__(8) T partials[Slots];
  const auto combine = [&](T a, T b) { return static_cast<T>(function(row<T, T>{a, {b}}).first); };
  constexpr u64 vacant = u64(nowhere);
  const auto slot_of = [](i64 place) { return (u32(place) ^ u32(place) / Slots ^ u32(place) / Slots / Slots) % Slots; };
  for (int slot = threadIdx.x; slot < Slots; slot += blockDim.x) owners[slot] = vacant;
  __syncthreads();

  bool has_claimed = false;
  const auto prepare = [&](i64(&places)[Items], T(&held)[Items]) {
#pragma unroll
    for (int u = 0; u < Items; ++u) combine_runs(places[u], held[u], combine);
    if (has_claimed) return;
    has_claimed = true;
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      if (places[u] == nowhere || atomicCAS(&owners[slot_of(places[u])], vacant, u64(places[u])) != vacant) continue;
      partials[slot_of(places[u])] = held[u];
      places[u] = nowhere;
    }
    __syncthreads();
  };
  const auto store = [&](i64, i64 place, T value) {
    if (place == nowhere) return;
    if (const u32 slot = slot_of(place); owners[slot] == u64(place)) {
      combine_shared<Op>(partials, slot, value, combine);
    } else {
      combine_into<Op>(out + place, value, combine);
    }
  };
  for_each_place<Items>(indices, width, [&](i64 i, i64) { return item_of(values, i); }, prepare, store);

  __syncthreads();
  for (int slot = threadIdx.x; slot < Slots; slot += blockDim.x) {
    if (owners[slot] != vacant) combine_into<Op>(out + owners[slot], partials[slot], combine);
  }
}

}  // namespace poolalgo::detail
