// The end of a sort whose device-wide passes took only the top digits. Rows that tie on those lie in runs, and a block
// sorts as many whole runs at a time as its tile holds. It needs no passes for that: it deals the keys into bins by
// their value, about one to a bin, and each key then counts those of its bin that come before it.
#pragma once

#include <poolalgo/kernels/cache_hints.cuh>
#include <poolalgo/kernels/partition_point.cuh>
#include <poolalgo/kernels/sort/block.cuh>
#include <poolalgo/kernels/sort/lists.cuh>

namespace poolalgo::detail {

// Equal bins for the radix keys from `least` to `greatest`. The warps' counters hold their sizes, two to a word.
template <class RadixKey>
class value_bins {
 public:
  static constexpr u32 count = 2 * tile_warps * radix - 1;  // One more entry closes the last.
  static constexpr u32 crowded = 64;                        // Keys in a bin, from which on radix passes are quicker.

  POOLALGO_DEVICE value_bins(tile_storage& storage, RadixKey least, RadixKey greatest)
      : storage_(storage), least_(least), zeros_(__clzll(greatest - least) - (64 - bits)) {
    scale_ = (count << 16) / ((fraction(greatest) >> 16) + 1);
    own_words() = {};
  }

  POOLALGO_DEVICE u32 of(RadixKey key) const { return __umulhi(fraction(key), scale_); }

  // Returns how many the bin had.
  POOLALGO_DEVICE u16 add(u32 bin) const {
    return atomicAdd(&storage_.counters[0][0] + bin / 2, 1 << bin % 2 * 16) >> bin % 2 * 16;
  }

  // The whole block turns the sizes into starts. Returns whether any bin is crowded.
  POOLALGO_DEVICE bool find_starts() const {
    words sizes = own_words();
    u32 pairs = 0, any = 0;
    for (const u32 pair : sizes.items) pairs += pair, any |= pair;
    const u32 own = u16(pairs) + (pairs >> 16), through = sum_up_to_lane(own);
    if (lane_index() == 31) storage_.sums[threadIdx.x / 32] = through;
    const bool is_crowded = __syncthreads_or(any & ~((crowded - 1) * 0x10001));
    u32 start = through - own + sum_of_warp(lane_index() < threadIdx.x / 32 ? storage_.sums[lane_index()] : 0);
    for (u32& pair : sizes.items) {
      const u32 ends = (start + pair) * 0x10001;
      pair = start | ends << 16;
      start = ends >> 16;
    }
    own_words() = sizes;
    __syncthreads();
    return is_crowded;
  }

  POOLALGO_DEVICE u32 start(u32 bin) const { return reinterpret_cast<const u16*>(storage_.counters)[bin]; }

 private:
  static constexpr int bits = 8 * sizeof(RadixKey);
  using words = pack<u32, tile_warps * radix / tile_threads>;

  POOLALGO_DEVICE words& own_words() const { return reinterpret_cast<words*>(storage_.counters)[threadIdx.x]; }
  POOLALGO_DEVICE u32 fraction(RadixKey key) const { return (key - least_) << zeros_ >> (bits - 32); }

  tile_storage& storage_;
  RadixKey least_;
  u32 zeros_, scale_;
};

struct taken_rows {
  u32 count;
  bool are_sorted;
};

// Of the `room` rows from `begin`, takes those whose radix keys are at most `greatest`, and sorts them unless a bin is
// crowded. They come first, and none is below `least`.
template <int MaxItems, class RadixKey>
POOLALGO_DEVICE taken_rows sort_up_to(tile_storage& storage, const any_keys<RadixKey>& keys, const payload& rows,
                                      u32 begin, u32 room, RadixKey least, RadixKey greatest) {
  extern __shared__ __align__(16) u8 dynamic_shared[];
  RadixKey* const binned = reinterpret_cast<RadixKey*>(dynamic_shared);
  u16* const binned_origins = reinterpret_cast<u16*>(binned + room);
  u16* const ranks = binned_origins + room;
  const u32 thread = opaque(threadIdx.x);
  const auto item = [&](int u) { return u * tile_threads + thread; };

  RadixKey radix_keys[MaxItems];
  keys.load(radix_keys, begin + thread, tile_threads, room - thread);
  __syncthreads();
  const value_bins<RadixKey> bins(storage, least, greatest);
  __syncthreads();
  u32 slots[MaxItems];
#pragma unroll
  for (int u = 0; u < MaxItems; ++u) {
    if (item(u) < room && radix_keys[u] <= greatest) slots[u] = bins.add(bins.of(radix_keys[u]));
  }
  __syncthreads();
  const bool is_crowded = bins.find_starts();
  const u32 n = bins.start(bins.count);
  if (is_crowded) return {n, false};
#pragma unroll
  for (int u = 0; u < MaxItems; ++u) {
    if (item(u) >= n) continue;
    const u32 place = bins.start(bins.of(radix_keys[u])) + slots[u];
    binned[place] = radix_keys[u], binned_origins[place] = item(u);
  }
  __syncthreads();

  // Neighbouring threads now take neighbouring keys, which keeps their reads and their rows' places close together.
  u32 origins[MaxItems];
#pragma unroll
  for (int u = 0; u < MaxItems; ++u) {
    origins[u] = n;
    if (item(u) >= n) continue;
    const RadixKey key = binned[item(u)];
    const u32 origin = origins[u] = binned_origins[item(u)], bin = bins.of(key), end = bins.start(bin + 1);
    u32 other = bins.start(bin), rank = other;
#pragma unroll 1
    do {
      rank += (binned[other] < key) | (binned[other] == key) & (binned_origins[other] < origin);
    } while (++other < end);
    ranks[item(u)] = rank;
  }
  const auto key = [&](int u) { return item(u) < n ? binned[item(u)] ^ RadixKey(keys.flip) : 0; };
  rows.deliver(begin, n, origins, 0, [&](int u) { return ranks[item(u)]; }, key, [] { __syncthreads(); });
  return {n, true};
}

// A block takes the runs that begin in its share of the rows, and lists those that no tile holds as jobs. Other blocks
// reorder their runs meanwhile, which changes nothing in the digits that tell runs apart.
template <int BinnedItems, int MaxItems, class RadixKey>
POOLALGO_DEVICE void sort_ties(length count, const sort_control* swept, const any_keys<RadixKey>& keys,
                               const payload& rows, const sort_lists& lists) {
  __shared__ tile_storage storage;
  if (swept->cut == 0) return;
  const RadixKey low = (RadixKey(1) << 8 * swept->cut) - 1;
  const u32 n = count.get(), room = smaller<u32>(BinnedItems * tile_threads, lists.max_for_a_block);
  const auto run_end = [&](u32 row) -> u32 {
    const RadixKey last = keys.radix_key_at(row) | low;
    const auto ties = [&](i64 other) { return keys.radix_key_at(other) <= last; };
    i64 reach = 32;
    while (row + reach < n && ties(row + reach)) reach *= 32;
    return warp_partition_point(row + 1, smaller<i64>(row + reach, n), ties);
  };

  const u32 first = u64(n) * blockIdx.x / gridDim.x, end = u64(n) * (blockIdx.x + 1) / gridDim.x;
  for (u32 begin = first == 0 ? 0 : run_end(first - 1); begin < end;) {
    const RadixKey least = keys.radix_key_at(begin) & ~low;
    const RadixKey last = keys.radix_key_at(end - 1) | low;
    const u32 size = smaller(room, n - begin), after = begin + size;
    const RadixKey beyond = after < n ? keys.radix_key_at(after) & ~low : 0;
    taken_rows taken;
    if (after < n && beyond == least) {
      taken = {run_end(after) - begin, false};
    } else {
      prefetch_bytes<tile_threads>(keys.data, after * keys.size, smaller(room, n - after) * keys.size);
      for (int c = 0; c < rows.count; ++c) {
        const i64 bytes = rows.column[c].bytes_read();
        prefetch_bytes<tile_threads>(rows.column[c].source, begin * bytes, size * bytes);
      }
      taken = sort_up_to<BinnedItems>(storage, keys, rows, begin, size, least, smaller<RadixKey>(last, beyond - 1));
    }
    if (taken.count > lists.max_for_a_block) {
      if (threadIdx.x < 32) lists.add_job({begin, taken.count});
    } else if (!taken.are_sorted) {
      __syncthreads();
      sort_in_block<MaxItems>(storage, keys, rows, begin, taken.count);
    }
    begin += taken.count;
  }
}

// Widens the positions that `sort_ties` did not: those of its jobs, or all if it had nothing to do.
POOLALGO_DEVICE void widen_rest(length count, const sort_control* swept, const sort_lists& lists, const u32* narrow,
                                u64* wide) {
  constexpr int items = 8;
  const bool takes_all = swept->cut == 0;
  const u32 n = count.get(), tiles = takes_all ? divide_up<u32>(n, lists.tile) : lists.control->tiles();
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const sort_job job = takes_all ? sort_job{0, n} : lists.jobs[lists.job_of(tile)];
    const u32 first = job.begin + (tile - job.first_tile) * lists.tile;
    const u32 end = smaller<u32>(first + lists.tile, job.begin + job.length);
    for (u32 row = first + threadIdx.x; row < end; row += items * blockDim.x) {
      u32 held[items];
#pragma unroll
      for (int u = 0; u < items; ++u) held[u] = row + u * blockDim.x < end ? narrow[row + u * blockDim.x] : 0;
#pragma unroll
      for (int u = 0; u < items && row + u * blockDim.x < end; ++u) wide[row + u * blockDim.x] = held[u];
    }
  }
}

}  // namespace poolalgo::detail
