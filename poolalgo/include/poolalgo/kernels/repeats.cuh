// How many distinct values an array has, judged by the repeats in a sample.
#pragma once

#include <poolalgo/kernels/scramble.cuh>

namespace poolalgo::detail {

// Whether the block's samples, Own from each thread, seem drawn from fewer than `limit` values. Called once a kernel.
template <int Threads, int Own, class T>
POOLALGO_DEVICE bool has_fewer_values(const T (&sampled)[Own], f32 limit) {
  constexpr u32 samples = Threads * Own, slots = 8192;
  __shared__ u32 seen[slots], repeats;
  if (threadIdx.x == 0) repeats = 0;

  // Each sample leaves part of its hash and its number in a slot. Those that find the same hash there from another
  // sample are repeats. Where two hashes share a slot one loses, so some repeats are missed.
  const auto slot = [&](int u) -> u32& { return seen[draw_below(slots, sampled[u])]; };
  const auto mark = [&](int u) { return u32(scramble(sampled[u])) * samples + u * Threads + threadIdx.x; };
#pragma unroll
  for (int u = 0; u < Own; ++u) atomicExch(&slot(u), mark(u));
  __syncthreads();
  u32 found = 0;
#pragma unroll
  for (int u = 0; u < Own; ++u) found += (slot(u) ^ mark(u)) - 1 < samples - 1;
  atomicAdd(&repeats, found);
  __syncthreads();
  const f32 expected = samples + limit * expm1f(-f32(samples) / limit), share_found = 1 - 0.4f * samples / slots;
  return repeats > share_found * expected;
}

}  // namespace poolalgo::detail
