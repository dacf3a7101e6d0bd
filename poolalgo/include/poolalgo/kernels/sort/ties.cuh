// The end of a sort whose device-wide passes took only the top digits. Rows that tie on those lie in runs, and a block
// sorts as many whole runs at a time as its tile holds. It needs no passes for that: it deals the keys into bins by
// their value, about one to a bin, and each key then counts those of its bin that come before it.
#pragma once

#include <poolalgo/kernels/partition_point.cuh>
#include <poolalgo/kernels/prefetch.cuh>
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

// Of the `room` rows from `begin`, sorts those whose radix keys are at most `greatest`. They come first, and none is
// below `least`. Returns their number.
template <int MaxItems, class RadixKey>
POOLALGO_DEVICE u32 sort_up_to(tile_storage& storage, const any_keys<RadixKey>& keys, const payload& rows, u32 begin,
                               u32 room, RadixKey least, RadixKey greatest) {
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
  if (is_crowded) {
    sort_in_block<MaxItems>(storage, keys, rows, begin, n);
    return n;
  }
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
  const auto key = [&](int u) { return binned[item(u)] ^ RadixKey(keys.flip); };
  rows.deliver(begin, n, origins, 0, [&](int u) { return ranks[item(u)]; }, key, [] { __syncthreads(); });
  return n;
}

// A block takes the runs that begin in its share of the rows, and lists those that no tile holds as jobs. Other blocks
// reorder their runs meanwhile, which changes nothing in the digits that tell runs apart.
template <int MaxItems, class RadixKey>
POOLALGO_DEVICE void sort_ties(length count, const sort_control* swept, const any_keys<RadixKey>& keys,
                               const payload& rows, const sort_lists& lists) {
  __shared__ tile_storage storage;
  if (swept->cut == 0) return;
  const RadixKey low = (RadixKey(1) << 8 * swept->cut) - 1;
  const u32 n = count.get(), room = lists.max_for_a_block;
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
    RadixKey greatest = keys.radix_key_at(end - 1) | low;
    if (begin + room < n) {
      const RadixKey beyond = keys.radix_key_at(begin + room) & ~low;
      if (beyond == least) {
        const run tie{begin, run_end(begin + room) - begin};
        if (threadIdx.x < 32) lists.add_job(tie);
        begin += tie.length;
        continue;
      }
      greatest = smaller(greatest, beyond - 1);
      const u32 ahead = smaller(room, n - begin - room);
      prefetch_bytes<tile_threads>(keys.data, (begin + room) * keys.size, ahead * keys.size);
    }
    for (int c = 0; c < rows.count; ++c) {
      const payload_column& each = rows.column[c];
      if (each.kind != payload_column::moved) continue;
      prefetch_bytes<tile_threads>(each.source, begin * each.size, smaller(room, n - begin) * each.size);
    }
    begin += sort_up_to<MaxItems>(storage, keys, rows, begin, smaller(room, n - begin), least, greatest);
  }
}

}  // namespace poolalgo::detail
