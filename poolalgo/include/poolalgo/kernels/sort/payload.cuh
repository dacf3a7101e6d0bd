// How the on-chip sorts read keys and move rows. They sort radix keys of keys, each with its origin, and move the
// columns once at the end. Types are run-time values here, so one kernel serves every dtype and any columns.
#pragma once

#include <poolalgo/kernels/lanes.cuh>

namespace poolalgo::detail {

inline constexpr int radix = 256;

// The same value, of which the compiler knows nothing. That stops it from lifting what is computed from the value out
// of a loop, where an address for every item would not fit the registers.
template <class T>
POOLALGO_DEVICE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class Body>
POOLALGO_DEVICE void with_word_of(i64 size, Body body) {
  if (size == 4) return body(u32{});
  if (size == 8) return body(u64{});
  if (size == 2) return body(u16{});
  body(u8{});
}

// Keys of any type whose radix keys, as `key_order` makes them, fit a RadixKey.
template <class RadixKey>
struct any_keys {
  const void* data;
  i64 size;
  u64 flip;
  u64 infinity;  // 0 for integers.
  i64 promised_bits;
  fault_log faults;

  // Radix key u is of the key at `first + u * stride`. From `first + left` on they are the greatest, and so sort last.
  template <int Items>
  POOLALGO_DEVICE void load(RadixKey (&radix_keys)[Items], i64 first, int stride, int left) const {
    const auto read = [&]<class Word>(Word) {
      const Word* const keys = static_cast<const Word*>(data) + first;
#pragma unroll
      for (int u = 0; u < Items; ++u) radix_keys[u] = u * stride < left ? keys[u * stride] : 0;
    };
    if (size == sizeof(RadixKey)) {
      read(RadixKey{});
    } else if constexpr (sizeof(RadixKey) == 4) {
      size == 2 ? read(u16{}) : read(u8{});
    }
    if (infinity != 0) {
#pragma unroll
      for (int u = 0; u < Items; ++u)
        radix_keys[u] = float_radix_key<RadixKey>(radix_keys[u], RadixKey(1) << (8 * size - 1), infinity);
    }
#pragma unroll
    for (int u = 0; u < Items; ++u) radix_keys[u] = u * stride < left ? radix_keys[u] ^ RadixKey(flip) : ~RadixKey(0);
  }

  POOLALGO_DEVICE RadixKey radix_key_at(i64 index) const {
    RadixKey radix_key[1];
    load(radix_key, index, 1, 1);
    return radix_key[0];
  }

  // `used` has every bit that some key has. Returns whether the promise is kept.
  POOLALGO_DEVICE bool check_promise(u64 used) const {
    const bool is_kept = promised_bits >= 8 * size || used >> promised_bits == 0;
    if (!is_kept) faults.note(fault::bits, 64 - __clzll(used), promised_bits);
    return is_kept;
  }
};

struct payload_column {
  enum : i64 { moved, position, position_in_segment, integer_key, widened };  // The last from u32 to u64.
  i64 kind;
  i64 size;
  const void* source;
  void* target;

  POOLALGO_DEVICE i64 bytes_read() const { return kind == moved ? size : kind == widened ? 4 : 0; }
};

// The columns that a sort writes.
struct payload {
  static constexpr int most = 5;
  i64 count;
  payload_column column[most];

  // Row `begin + origins[u]` goes to `begin + first + place(u)`, for origins below n. `key(u)` gives an integer key
  // back from its radix key, which saves a read. `wait` parts all reads of a column from its writes, for a sort in
  // place.
  template <int Items, class Place, class Key, class Wait>
  POOLALGO_DEVICE void deliver(u32 begin, u32 n, const u32 (&origins)[Items], u32 first, Place place, Key key,
                               Wait wait) const {
#pragma unroll 1
    for (int c = 0; c < count; ++c) {
      const payload_column& each = column[c];
      with_word_of(each.size, [&]<class Word>(Word) {
        Word* const target = static_cast<Word*>(each.target) + opaque(begin + first);
        const u32 valid = opaque(n), base = opaque(each.kind == payload_column::position_in_segment ? 0 : begin);
        Word held[Items];
        if (each.kind == payload_column::moved) {
#pragma unroll
          for (int u = 0; u < Items; ++u) {
            held[u] = origins[u] < valid ? static_cast<const Word*>(each.source)[base + origins[u]] : 0;
          }
          wait();
        } else if (sizeof(Word) == 8 && each.kind == payload_column::widened) {
#pragma unroll
          for (int u = 0; u < Items; ++u) {
            held[u] = origins[u] < valid ? static_cast<const u32*>(each.source)[base + origins[u]] : 0;
          }
        } else {
#pragma unroll
          for (int u = 0; u < Items; ++u)
            held[u] = each.kind == payload_column::integer_key ? key(u) : base + origins[u];
        }
#pragma unroll
        for (int u = 0; u < Items; ++u) {
          if (origins[u] < valid) target[place(u)] = held[u];
        }
      });
    }
  }

  // Rows `first`, `first + step`, ... below `end` stay where they are.
  POOLALGO_DEVICE void leave(i64 first, i64 end, i64 step) const {
#pragma unroll 1
    for (int c = 0; c < count; ++c) {
      const payload_column& each = column[c];
      if (each.source == each.target) continue;
      with_word_of(each.size, [&]<class Word>(Word) {
#pragma unroll 4
        for (i64 i = first; i < end; i += step) {
          static_cast<Word*>(each.target)[i] = each.source != nullptr ? static_cast<const Word*>(each.source)[i]
                                               : each.kind == payload_column::position ? Word(i)
                                                                                       : Word(0);
        }
      });
    }
  }
};

}  // namespace poolalgo::detail
