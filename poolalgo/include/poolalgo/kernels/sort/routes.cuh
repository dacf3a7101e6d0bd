// Before the device-wide passes: count every digit of each job, and choose the passes that it needs.
#pragma once

#include <poolalgo/kernels/repeats.cuh>
#include <poolalgo/kernels/sort/lists.cuh>

namespace poolalgo::detail {

inline constexpr f32 crowded_agreement = 1.f / 16;  // The chance that two keys have the same digit.

// One warp. A flat sort of no more than `least` rows is left to `sort_cooperative`.
POOLALGO_DEVICE void start_flat_sort(length count, i64 least, i64 controls, const sort_lists& lists) {
  if (threadIdx.x < controls) lists.control[threadIdx.x] = {};
  __threadfence();
  __syncwarp();
  if (const i64 n = count.get(); n > least) lists.add_job({0, u32(n)});
}

// Each block takes a run of tiles, and clears their rows of the look-back table on the way.
template <int Threads, int Items, class RadixKey>
POOLALGO_DEVICE void count_digits(const any_keys<RadixKey>& keys, const sort_lists& lists, u8* lookback,
                                  i64 row_bytes) {
  __shared__ u32 bins[sizeof(RadixKey) * radix];
  const u32 tiles = lists.control->tiles(), digits = lists.digits;
  u32 tile = u64(tiles) * blockIdx.x / gridDim.x;
  const u32 last_tile = u64(tiles) * (blockIdx.x + 1) / gridDim.x;
  for (i64 i = tile * row_bytes / 16 + threadIdx.x; i < last_tile * row_bytes / 16; i += Threads) {
    reinterpret_cast<uint4*>(lookback)[i] = {};
  }
  RadixKey used = 0;
  while (tile < last_tile) {
    const u32 index = lists.job_of(tile);
    const sort_job job = lists.jobs[index];
    const u32 end = smaller<i64>(job.length, (last_tile - job.first_tile) * lists.tile);
    for (u32 i = threadIdx.x; i < digits * radix; i += Threads) bins[i] = 0;
    __syncthreads();
    for (u32 first = (tile - job.first_tile) * lists.tile; first < end; first += Threads * Items) {
      const int left = end - first - threadIdx.x;
      RadixKey radix_keys[Items];
      keys.load(radix_keys, job.begin + first + threadIdx.x, Threads, left);
#pragma unroll
      for (int u = 0; u < Items && u * Threads < left; ++u) {
        used |= radix_keys[u] ^ RadixKey(keys.flip);
#pragma unroll
        for (int d = 0; d < sizeof(RadixKey); ++d) {
          if (d < digits) atomicAdd(&bins[d * radix + u32(radix_keys[u] >> 8 * d) % radix], 1);
        }
      }
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < digits * radix; i += Threads) {
      if (bins[i] != 0) atomicAdd(lists.bins_of(index) + i, bins[i]);
    }
    tile = job.first_tile + divide_up<u32>(end, lists.tile);
  }
  if (!keys.check_promise(used)) lists.control->has_bad_input = 1;
}

// The highest digit from which up at most `longest` keys tie, going by the chance that two keys agree in each digit; 0
// unless that saves two passes.
POOLALGO_DEVICE int choose_cut(const f32 (&agreement)[8], u32 varying_digits, u32 n, int highest, u32 longest) {
  f32 ties = n;
  for (int digit = 7; digit >= 2; --digit) {
    ties *= agreement[digit];
    if (digit <= highest && ties <= longest) return __popc(varying_digits & ((1u << digit) - 1)) >= 2 ? digit : 0;
  }
  return 0;
}

// Digits that look random one by one can still go together, as in keys that share some thousands of prefixes. The
// block looks for equal prefixes in a sample: ties of over `longest` cost more to sort than a cut saves.
template <int Threads, class RadixKey>
POOLALGO_DEVICE bool has_long_ties(const any_keys<RadixKey>& keys, u32 n, int cut, u32 longest) {
  constexpr u32 own = 2048 / Threads;
  const u32 stride = n / (2 * own) + draw_below(n / (2 * own), threadIdx.x + 1);
  RadixKey prefixes[own];
  keys.load(prefixes, draw_below(n - (own - 1) * stride, threadIdx.x + 1 + Threads), stride, n);
  for (RadixKey& prefix : prefixes) prefix >>= 8 * cut;
  return has_fewer_values<Threads>(prefixes, f32(n) / longest);
}

// A block for each job and a warp for each digit. The counts become the places where each digit's rows start.
// `in_place` is 1 if some columns are sorted in place and 2 if all are. At most `tie_digits` are left to `sort_ties`.
template <class RadixKey>
POOLALGO_DEVICE void route_jobs(const any_keys<RadixKey>& keys, const sort_lists& lists, i64 in_place, i64 tie_digits) {
  __shared__ f32 agreement[8];
  __shared__ bool varies[8];
  const u32 digit = threadIdx.x / 32;
  for (u32 index = blockIdx.x; index < lists.control->jobs(); index += gridDim.x) {
    sort_job job = lists.jobs[index];
    u32 most = job.length;
    f32 squares = lane_index() == 0;
    if (digit < lists.digits) {
      auto* const bins = reinterpret_cast<pack<u32, 8>*>(lists.bins_of(index) + digit * radix) + lane_index();
      pack<u32, 8> counts = *bins;
      u32 sum = 0;
      most = 0, squares = 0;
      for (const u32 count : counts.items) {
        sum += count;
        most = larger(most, count);
        squares += (f32(count) / job.length) * (f32(count) / job.length);
      }
      u32 start = sum_up_to_lane(sum) - sum;
      for (u32& count : counts.items) {
        start += count;
        count = start - count;
      }
      *bins = counts;
    }
    for (int step = 1; step < 32; step *= 2) squares += __shfl_xor_sync(all_lanes, squares, step);
    const bool is_constant = __any_sync(all_lanes, most == job.length);
    __syncthreads();
    if (lane_index() == 0) agreement[digit] = squares, varies[digit] = !is_constant;
    __syncthreads();

    u32 varying_digits = 0;
    for (int d = 0; d < 8; ++d) {
      varying_digits |= varies[d] << d;
      job.crowded |= (agreement[d] > crowded_agreement) << d;
    }
    int cut = choose_cut(agreement, varying_digits, job.length, tie_digits, lists.max_for_a_block / 2);
    if (lists.control->has_bad_input) cut = 0;  // The passes will not leave the top digits in order.
    if (cut != 0 && has_long_ties<8 * 32>(keys, job.length, cut, lists.max_for_a_block * 3 / 4)) cut = 0;
    if (threadIdx.x != 0) continue;
    if (cut != 0) lists.control->cut = cut;
    for (int d = cut; d < 8; ++d) {
      if (varies[d]) job.digits |= d << 3 * job.passes++;
    }
    // Steps alternate between two buffers and end in the output, and the first must not write over its input.
    job.steps = job.passes == 0 ? in_place != 2 : job.passes + (in_place && job.passes % 2);
    lists.jobs[index] = job;
    atomicMax(&lists.control->steps, job.steps);
  }
}

}  // namespace poolalgo::detail
