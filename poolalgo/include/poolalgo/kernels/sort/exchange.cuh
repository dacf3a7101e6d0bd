// How the blocks of a cooperative grid hand each other counts and items. They meet at one barrier, at the start. After
// that every word carries a tag that changes with each use, and its reader polls the word itself: one trip through
// memory, where a barrier would add a fence, an atomic and a poll of its own.
#pragma once

#include <poolalgo/kernels/relaxed.cuh>
#include <poolalgo/kernels/sort/block.cuh>

namespace poolalgo::detail {

// Zeros before and after the kernel.
struct grid_barrier {
  u32 arrived, left;
  u64 varying;

  // What any block wrote before this, every block sees after it.
  POOLALGO_DEVICE void sync(u32 blocks) {
    __syncthreads();
    if (threadIdx.x == 0) {
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&arrived) : "memory");
      for (u32 seen = 0; seen < blocks;) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(&arrived) : "memory");
      }
    }
    __syncthreads();
  }
  POOLALGO_DEVICE void leave(u32 blocks) {
    if (threadIdx.x == 0 && atomicAdd(&left, 1) == blocks - 1) *this = {};
  }
};

// A lane adds up 8 neighbouring digits. This keeps the lanes on different banks.
POOLALGO_DEVICE u32 spread(u32 digit) { return digit % 8 * 32 + digit / 8; }

// Each block's count of each digit. Passes alternate between two tables: a block can be one pass ahead of another, but
// not two, since it needs the other's counts of that one.
struct count_exchange {
  static constexpr u32 batch = 3;  // The blocks that a warp polls at once.
  u16* counts;                     // [2][grid][radix], tagged in the top bit.

  POOLALGO_DEVICE u16* row(u32 pass, u32 block) const { return counts + (pass % 2 * gridDim.x + block) * radix; }
  POOLALGO_DEVICE static u32 tag(u32 pass) { return pass & 2 ? 0 : 0x8000; }

  // Before the barrier, as is the `send` of pass 0.
  POOLALGO_DEVICE void open() const {
    if (threadIdx.x < radix) row(1, blockIdx.x)[threadIdx.x] = 0;
  }
  POOLALGO_DEVICE void send(u32 pass, u32 digit, u32 count) const {
    store_relaxed(row(pass, blockIdx.x) + digit, count | tag(pass));
  }

  // Adds to offsets[spread(d)] the number of items that come before this block's items of digit d.
  POOLALGO_DEVICE void receive(u32 pass, u32 blocks, u32* offsets) const {
    if (threadIdx.x / 32 >= blocks) return;
    const u32 tags = tag(pass) * 0x10001;
    u32 all[8] = {}, earlier[8] = {};
    for (u32 first = threadIdx.x / 32; first < blocks; first += batch * tile_warps) {
      const auto* const from = reinterpret_cast<const pack<u64, 2>*>(row(pass, first)) + lane_index();
      u32 all_pairs[4], earlier_pairs[4];  // Two digits to a word: a batch's sums fit in 16 bits.
      for (u32 late = 1; late != 0; late &= 0x80008000) {
        pack<u32, 4> loaded[batch];
#pragma unroll
        for (u32 b = 0; b < batch; ++b) {
          const bool exists = first + b * tile_warps < blocks;
          loaded[b] = {tags, tags, tags, tags};
          if (exists) loaded[b] = bit_cast<pack<u32, 4>>(load_relaxed(from + b * tile_warps * radix / 8));
        }
        late = 0;
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          all_pairs[w] = earlier_pairs[w] = 0;
#pragma unroll
          for (u32 b = 0; b < batch; ++b) {
            const u32 pair = loaded[b].items[w] ^ tags;
            late |= pair;
            all_pairs[w] += pair;
            if (first + b * tile_warps < blockIdx.x) earlier_pairs[w] += pair;
          }
        }
      }
#pragma unroll
      for (int d = 0; d < 8; ++d) {
        all[d] += u16(all_pairs[d / 2] >> d % 2 * 16);
        earlier[d] += u16(earlier_pairs[d / 2] >> d % 2 * 16);
      }
    }
    // A prefix sum is linear, so each warp scans the blocks that it has read and the sums come out right.
    u32 of_lane = 0;
#pragma unroll
    for (int d = 0; d < 8; ++d) of_lane += all[d];
    u32 lower_digits = sum_up_to_lane(of_lane) - of_lane;
#pragma unroll
    for (int d = 0; d < 8; ++d) {
      atomicAdd(&offsets[spread(8 * lane_index() + d)], lower_digits + earlier[d]);
      lower_digits += all[d];
    }
  }
};

// The items between two passes. One place for each will do: its next writer needs counts that its reader sends only
// after it has read.
template <class RadixKey>
struct item_exchange {
  static constexpr bool is_wide = sizeof(RadixKey) == 8;
  static constexpr u32 tag_bit = 1u << 31, spare_bit = 1u << 30;
  u64* words;  // The radix key's low half over the tag, the radix key's bit 63 and the origin.
  u32* highs;  // The tag and bits 32 to 62 of a wide radix key.

  POOLALGO_DEVICE static u32 tag(u32 pass) { return pass % 2 ? 0 : tag_bit; }

  // Before the barrier.
  POOLALGO_DEVICE void open(u32 first, u32 end) const {
    for (u32 i = first + threadIdx.x; i < end; i += tile_threads) {
      words[i] = 0;
      if constexpr (is_wide) highs[i] = 0;
    }
  }
  POOLALGO_DEVICE void send(u32 pass, u32 to, RadixKey radix_key, u32 origin) const {
    if constexpr (is_wide) {
      store_relaxed(highs + to, (u32(radix_key >> 32) & ~tag_bit) | tag(pass));
      origin |= u32(radix_key >> 33) & spare_bit;
    }
    store_relaxed(words + to, u64(radix_key) << 32 | tag(pass) | origin);
  }
  // Item u comes from place `first + 32 * u`, as far as `left` reaches.
  template <int MaxItems>
  POOLALGO_DEVICE void receive(u32 pass, u32 first, int left, sort_tile<RadixKey, MaxItems>& tile) const {
    u64 word[MaxItems] = {};
    u32 high[MaxItems] = {};
    const u32 wanted = tag(pass);
    const auto is_late = [&](int u) { return ((u32(word[u]) ^ wanted) | (is_wide ? high[u] ^ wanted : 0)) & tag_bit; };
#pragma unroll
    for (int u = 0; u < MaxItems; ++u) {  // Padding has the greatest radix key, and is never late.
      word[u] = (~0ull << 32 | spare_bit | tile.no_origin | wanted) ^ (32 * u < left ? tag_bit : 0);
      high[u] = ~tag_bit | wanted;
    }
    for (u32 late = 1; late != 0;) {
#pragma unroll
      for (int u = 0; u < MaxItems && u < tile.items; ++u) {
        if (!is_late(u)) continue;
        word[u] = load_relaxed(words + first + 32 * u);
        if constexpr (is_wide) high[u] = load_relaxed(highs + first + 32 * u);
      }
      late = 0;
#pragma unroll
      for (int u = 0; u < MaxItems && u < tile.items; ++u) late |= is_late(u);
    }
#pragma unroll
    for (int u = 0; u < MaxItems; ++u) {
      tile.origins[u] = word[u] & tile.no_origin;
      tile.radix_keys[u] = word[u] >> 32;
      if constexpr (is_wide) tile.radix_keys[u] |= u64((high[u] & ~tag_bit) | (u32(word[u]) & spare_bit) << 1) << 32;
    }
  }
};

}  // namespace poolalgo::detail
