// Random numbers that depend only on the seed, the draw's number, the row, and how often the row has made that draw.
// expressions/philox.py is the same in NumPy.
#pragma once

#include <poolalgo/kernels/ufuncs.cuh>

namespace poolalgo::detail::ufunc {

struct philox_block {
  u32 a, b, c, d;

  // As four 32-bit words or two 64-bit ones.
  template <class T>
  POOLALGO_DEVICE bits_of<T> word(u32 i) const {
    if constexpr (sizeof(T) == 4) {
      return i & 2 ? (i & 1 ? d : c) : (i & 1 ? b : a);
    } else {
      return i & 1 ? u64(d) << 32 | c : u64(b) << 32 | a;
    }
  }
};

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
POOLALGO_DEVICE philox_block philox(philox_block x, u64 key) {
#pragma unroll
  for (u32 turn = 0; turn < 10; ++turn) {
    const u32 low_key = u32(key) + turn * 0x9E3779B9, high_key = u32(key >> 32) + turn * 0xBB67AE85;
    x = {__umulhi(x.c, 0xCD9E8D57) ^ x.b ^ low_key, x.c * 0xCD9E8D57, __umulhi(x.a, 0xD2511F53) ^ x.d ^ high_key,
         x.a * 0xD2511F53};
  }
  return x;
}

// One draw in a function, for one row. Neighbouring rows take their floats from one block, so where a thread has those
// rows, the compiler makes the block once.
struct random_stream {
  u64 key, draw, row;
  u32 repeats;

  POOLALGO_DEVICE philox_block next(u32 rows_per_block) {
    const u64 block = row / rows_per_block;
    return philox({u32(block), repeats++, u32(draw), u32(draw >> 32) ^ u32(block >> 32) << 24}, key);
  }
};

template <class Word>
struct stream_argument {
  const Word* state;  // The seed and the counter.
  Word offset;        // How far past the counter this draw is.
};

template <class Word>
POOLALGO_DEVICE random_stream stream(const stream_argument<Word>& given, i64 row) {
  return {given.state[0], given.state[1] + given.offset, u64(row), 0};
}

// In [0, 1), in equal steps.
template <class T>
POOLALGO_DEVICE T unit(bits_of<T> word) {
  constexpr int digits = sizeof(T) == 4 ? 24 : 53;
  return T(word >> (width<T> - digits)) * (T(1) / T(1ull << digits));
}

// It takes all the word's bits, which makes the tail longer. In float it is the hardware's logarithm, but near 1, where
// that is too coarse, a series.
template <class T>
POOLALGO_DEVICE T to_exponential(bits_of<T> word) {
  const T x = (T(word) + T(0.5)) * (T(0.5) / T(sign_mask<T>)), gap = 1 - x;
  if constexpr (sizeof(T) == 4) {
    T series = 0, logarithm;
#pragma unroll
    for (int power = 7; power > 0; --power) series = fmaf(series, gap, 1.f / power);
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(x));
    return ufunc::where(gap < 0.125f, series * gap, -0.69314718f * logarithm);
  } else {
    return 0 - ufunc::log(x);
  }
}

template <class T>
POOLALGO_DEVICE T uniform(random_stream& from) {
  return unit<T>(from.next(16 / sizeof(T)).template word<T>(from.row));
}

template <class T>
POOLALGO_DEVICE T exponential(random_stream& from) {
  return to_exponential<T>(from.next(16 / sizeof(T)).template word<T>(from.row));
}

// Box and Muller's method, which gives two neighbouring rows their numbers. In float, the hardware's own sine and
// square root are right to about 2^-21 here, and have no branch, so the two rows can share them.
template <class T>
POOLALGO_DEVICE T normal(random_stream& from) {
  const philox_block block = from.next(16 / sizeof(T));
  const T half_turns = 2 * unit<T>(block.word<T>(from.row | 1)) - 1;
  T radius = 2 * to_exponential<T>(block.word<T>(from.row & 2)), sine, cosine;
  if constexpr (sizeof(T) == 4) {
    __sincosf(3.14159265f * half_turns, &sine, &cosine);
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(radius));
  } else {
    sincospi(half_turns, &sine, &cosine);
    radius = ufunc::sqrt(radius);
  }
  return radius * (from.row & 1 ? sine : cosine);
}

// The whole block as a fraction, times most + 1. No value is likelier than another by more than one part in 2^64.
template <class Word>
POOLALGO_DEVICE Word at_most(random_stream& from, Word most) {
  const philox_block block = from.next(1);
  const u64 low = block.word<u64>(0), high = block.word<u64>(1), count = most + 1;
  const u64 middle = high * count;
  return count == 0 ? high : __umul64hi(high, count) + (middle + __umul64hi(low, count) < middle);
}

}  // namespace poolalgo::detail::ufunc
