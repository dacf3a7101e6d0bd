// What traced functions call: NumPy's ufuncs, under their NumPy names, on one item.
// The tracer has done the promotion, so operands already have the type that NumPy would compute in.
#pragma once

#include <poolalgo/detail/types.cuh>

namespace poolalgo::detail::ufunc {

template <class T>
inline constexpr int width = 8 * sizeof(T);

template <class T>
inline constexpr bool is_signed_integer = is_same<T, i8> || is_same<T, i16> || is_same<T, i32> || is_same<T, i64>;

// The float that T is computed in. A 16-bit result is rounded again after every operation, as in NumPy.
template <class T>
using real = conditional<sizeof(T) == 8, f64, f32>;

// The type that T is compared in.
template <class T>
using ordered = conditional<is_float<T>, real<T>, T>;

// The type that T is added and multiplied in. Signed overflow is undefined in C++, and narrow types promote to int.
template <class T>
using wrapping = conditional<is_float<T>, real<T>, conditional<sizeof(T) == 8, u64, u32>>;

template <class T>
inline constexpr bits_of<T> sign_mask = bits_of<T>(1ull << (width<T> - 1));

// Run-time arguments and conversions.

template <class To, class From>
POOLALGO_DEVICE To view(From x) {
  if constexpr (is_same<To, bool>) {
    return bit_cast<u8>(x) != 0;
  } else {
    return bit_cast<To>(x);
  }
}

template <class T>
POOLALGO_DEVICE T scalar(u64 bits) {
  return view<T>(bits);
}

template <class T>
POOLALGO_DEVICE T array(const T* item) {
  return view<T>(*reinterpret_cast<const bits_of<T>*>(item));
}

template <class To, class From>
POOLALGO_DEVICE To cast(From from) {
  const ordered<From> x = from;
  if constexpr (is_float<From> && !is_float<To> && !is_same<To, bool>) {
    // Out of range is undefined in C++, so saturate. Both limits are exact as floats.
    constexpr To least = is_signed_integer<To> ? To(sign_mask<To>) : To(0);
    constexpr real<From> past_greatest = real<From>(sign_mask<To>) * (is_signed_integer<To> ? 1 : 2);
    if (x != x) return 0;
    return x >= past_greatest ? To(~least) : x <= real<From>(least) ? least : To(x);
  } else {
    return To(x);
  }
}

// Comparisons.

// int64 against uint64 is exact. `excess` is the side on which a Python int lies outside T's range, or 0.
#define POOLALGO_COMPARISON(name, op)                                              \
  template <class T>                                                               \
  POOLALGO_DEVICE bool name(T a, T b) {                                            \
    return ordered<T>(a) op ordered<T>(b);                                         \
  }                                                                                \
  template <class T>                                                               \
  POOLALGO_DEVICE bool name(T a, T b, i8 excess) {                                 \
    return excess != 0 ? 0 op excess : a op b;                                     \
  }                                                                                \
  POOLALGO_DEVICE bool name(i64 a, u64 b) { return a < 0 ? a op 0 : u64(a) op b; } \
  POOLALGO_DEVICE bool name(u64 a, i64 b) { return b < 0 ? 0 op b : a op u64(b); }

POOLALGO_COMPARISON(less, <)
POOLALGO_COMPARISON(less_equal, <=)
POOLALGO_COMPARISON(greater, >)
POOLALGO_COMPARISON(greater_equal, >=)
POOLALGO_COMPARISON(equal, ==)
POOLALGO_COMPARISON(not_equal, !=)
#undef POOLALGO_COMPARISON

POOLALGO_DEVICE bool logical_and(bool a, bool b) { return a && b; }
POOLALGO_DEVICE bool logical_or(bool a, bool b) { return a || b; }
POOLALGO_DEVICE bool logical_xor(bool a, bool b) { return a != b; }
POOLALGO_DEVICE bool logical_not(bool x) { return !x; }

template <class T>
POOLALGO_DEVICE bool isnan(T x) {
  return ufunc::not_equal(x, x);
}

template <class T>
POOLALGO_DEVICE bool isinf(T x) {
  return is_float<T> && ::isinf(real<T>(x));
}

template <class T>
POOLALGO_DEVICE bool isfinite(T x) {
  return !is_float<T> || ::isfinite(real<T>(x));
}

// Choices. They return an operand as it is, NaN included.

template <class T>
POOLALGO_DEVICE T where(bool condition, T a, T b) {
  return condition ? a : b;
}

template <class T>
POOLALGO_DEVICE T minimum(T a, T b) {
  return ufunc::less(a, b) || ufunc::isnan(a) ? a : b;
}

template <class T>
POOLALGO_DEVICE T maximum(T a, T b) {
  return ufunc::greater(a, b) || ufunc::isnan(a) ? a : b;
}

template <class T>
POOLALGO_DEVICE T fmin(T a, T b) {
  return ufunc::less(a, b) || ufunc::isnan(b) ? a : b;
}

template <class T>
POOLALGO_DEVICE T fmax(T a, T b) {
  return ufunc::greater(a, b) || ufunc::isnan(b) ? a : b;
}

template <class T>
POOLALGO_DEVICE T clip(T x, T low, T high) {
  return ufunc::minimum(ufunc::maximum(x, low), high);
}

// Signs. Floats go by their bits, because the GPU's own instructions may drop a NaN's sign.

template <class T>
POOLALGO_DEVICE bool signbit(T x) {
  return (is_float<T> || is_signed_integer<T>) && (view<bits_of<T>>(x) & sign_mask<T>) != 0;
}

template <class T>
POOLALGO_DEVICE T copysign(T a, T b) {
  return view<T>(bits_of<T>((view<bits_of<T>>(a) & ~sign_mask<T>) | (view<bits_of<T>>(b) & sign_mask<T>)));
}

template <class T>
POOLALGO_DEVICE T positive(T x) {
  return x;
}

template <class T>
POOLALGO_DEVICE T negative(T x) {
  const auto bits = view<bits_of<T>>(x);
  return view<T>(bits_of<T>(is_float<T> ? bits ^ sign_mask<T> : 0 - bits));
}

template <class T>
POOLALGO_DEVICE T absolute(T x) {
  return ufunc::signbit(x) ? ufunc::negative(x) : x;
}

template <class T>
POOLALGO_DEVICE T fabs(T x) {
  return ufunc::absolute(x);
}

template <class T>
POOLALGO_DEVICE T sign(T x) {
  return ufunc::isnan(x) ? x : T(ordered<T>(x) == 0 ? 0 : ufunc::signbit(x) ? -1 : 1);
}

// Arithmetic.

#define POOLALGO_OPERATOR(name, op)             \
  template <class T>                            \
  POOLALGO_DEVICE T name(T a, T b) {            \
    return T(wrapping<T>(a) op wrapping<T>(b)); \
  }

POOLALGO_OPERATOR(add, +)
POOLALGO_OPERATOR(subtract, -)
POOLALGO_OPERATOR(multiply, *)
POOLALGO_OPERATOR(divide, /)
POOLALGO_OPERATOR(bitwise_and, &)
POOLALGO_OPERATOR(bitwise_or, |)
POOLALGO_OPERATOR(bitwise_xor, ^)
#undef POOLALGO_OPERATOR

template <class T>
POOLALGO_DEVICE T square(T x) {
  return ufunc::multiply(x, x);
}

template <class T>
POOLALGO_DEVICE T reciprocal(T x) {
  if constexpr (is_float<T>) {
    return T(1 / real<T>(x));
  } else {
    return ufunc::absolute(x) == 1 ? x : T(0);
  }
}

// The remainder with the sign of `a`.
template <class T>
POOLALGO_DEVICE T fmod(T a, T b) {
  if constexpr (is_float<T>) {
    return T(::fmod(real<T>(a), real<T>(b)));
  } else {
    return b == 0 || ufunc::absolute(b) == 1 ? T(0) : T(a % b);  // The least integer % -1 would overflow.
  }
}

// Whether a quotient rounded towards zero, which left `rest`, is one above the floor.
template <class T>
POOLALGO_DEVICE bool rounded_up(T rest, T divisor) {
  return rest != 0 && ufunc::signbit(rest) != ufunc::signbit(divisor);
}

// The remainder with the sign of `b`.
template <class T>
POOLALGO_DEVICE T remainder(T a, T b) {
  const ordered<T> divisor = b, rest = ufunc::fmod<ordered<T>>(a, b);
  if constexpr (is_float<T>) {
    if (rest == 0) return T(ufunc::copysign(rest, divisor));
  }
  return T(rounded_up(rest, divisor) ? rest + divisor : rest);
}

template <class T>
POOLALGO_DEVICE T floor_divide(T a, T b) {
  const ordered<T> x = a, y = b, rest = ufunc::fmod(x, y);
  if constexpr (is_float<T>) {
    // floor(x / y) would disagree with `remainder` where the division rounds up to a whole number.
    if (y == 0) return T(x / y);
    const real<T> nearly_whole = (x - rest) / y - (rounded_up(rest, y) ? 1 : 0);
    if (nearly_whole == 0) return T(ufunc::copysign(nearly_whole, x / y));
    const real<T> below = ::floor(nearly_whole);
    return T(nearly_whole - below > real<T>(0.5) ? below + 1 : below);
  } else {
    if (y == 0) return 0;
    if (is_signed_integer<T> && y == T(-1)) return ufunc::negative(x);
    return T(x / y - rounded_up(rest, y));
  }
}

template <class T>
POOLALGO_DEVICE T power(T base, T exponent) {
  if constexpr (is_float<T>) {
    return T(::pow(real<T>(base), real<T>(exponent)));
  } else {
    if (ufunc::signbit(exponent)) {
      base = ufunc::reciprocal(base);
      return exponent & 1 ? base : ufunc::square(base);
    }
    T result = 1;
    for (bits_of<T> left = exponent; left != 0; left >>= 1) {
      if (left & 1) result = ufunc::multiply(result, base);
      base = ufunc::square(base);
    }
    return result;
  }
}

// A float raised to an exponent that all rows share, so no warp diverges. These cases are exact; pow is not.
template <class T>
POOLALGO_DEVICE T scalar_power(T base, T exponent) {
  const real<T> e = exponent;
  if (e == 2) return ufunc::square(base);
  if (e == 1) return base;
  if (e == real<T>(0.5)) return T(::sqrt(real<T>(base)));
  if (e == -1) return ufunc::reciprocal(base);
  return ufunc::power(base, exponent);
}

// Bits. A negative count reads as a huge one, and shifts everything out.

template <class T>
POOLALGO_DEVICE T invert(T x) {
  return is_same<T, bool> ? T(!x) : T(~wrapping<T>(x));
}

template <class T>
POOLALGO_DEVICE T left_shift(T x, T count) {
  return bits_of<T>(count) < width<T> ? T(wrapping<T>(x) << count) : T(0);
}

template <class T>
POOLALGO_DEVICE T right_shift(T x, T count) {
  return bits_of<T>(count) < width<T> ? T(x >> count) : T(ufunc::signbit(x) ? -1 : 0);
}

template <class T>
POOLALGO_DEVICE u8 bitwise_count(T x) {
  const bits_of<T> magnitude = ufunc::absolute(x);
  return sizeof(T) == 8 ? __popcll(magnitude) : __popc(magnitude);
}

// CUDA's maths library. Integers reach only the functions that round, and are whole already.

#define POOLALGO_UNARY(name, function)  \
  template <class T>                    \
  POOLALGO_DEVICE T name(T x) {         \
    if constexpr (is_float<T>) {        \
      return T(::function(real<T>(x))); \
    } else {                            \
      return x;                         \
    }                                   \
  }

POOLALGO_UNARY(floor, floor)
POOLALGO_UNARY(ceil, ceil)
POOLALGO_UNARY(trunc, trunc)
POOLALGO_UNARY(rint, rint)
POOLALGO_UNARY(sqrt, sqrt)
POOLALGO_UNARY(cbrt, cbrt)
POOLALGO_UNARY(exp, exp)
POOLALGO_UNARY(exp2, exp2)
POOLALGO_UNARY(expm1, expm1)
POOLALGO_UNARY(log, log)
POOLALGO_UNARY(log2, log2)
POOLALGO_UNARY(log10, log10)
POOLALGO_UNARY(log1p, log1p)
POOLALGO_UNARY(sin, sin)
POOLALGO_UNARY(cos, cos)
POOLALGO_UNARY(tan, tan)
POOLALGO_UNARY(arcsin, asin)
POOLALGO_UNARY(arccos, acos)
POOLALGO_UNARY(arctan, atan)
POOLALGO_UNARY(sinh, sinh)
POOLALGO_UNARY(cosh, cosh)
POOLALGO_UNARY(tanh, tanh)
POOLALGO_UNARY(arcsinh, asinh)
POOLALGO_UNARY(arccosh, acosh)
POOLALGO_UNARY(arctanh, atanh)
POOLALGO_UNARY(erf, erf)
POOLALGO_UNARY(erfc, erfc)
#undef POOLALGO_UNARY

template <class T>
POOLALGO_DEVICE T expit(T x) {
  return T(1 / (1 + ::exp(-real<T>(x))));
}

#define POOLALGO_BINARY(name, function)           \
  template <class T>                              \
  POOLALGO_DEVICE T name(T a, T b) {              \
    return T(::function(real<T>(a), real<T>(b))); \
  }

POOLALGO_BINARY(arctan2, atan2)
POOLALGO_BINARY(hypot, hypot)
POOLALGO_BINARY(float_power, pow)
#undef POOLALGO_BINARY

inline constexpr f64 pi = 3.14159265358979323846;

template <class T>
POOLALGO_DEVICE T deg2rad(T x) {
  return T(real<T>(x) * (real<T>(pi) / 180));
}

template <class T>
POOLALGO_DEVICE T rad2deg(T x) {
  return T(real<T>(x) * (180 / real<T>(pi)));
}

template <class T>
POOLALGO_DEVICE T radians(T x) {
  return ufunc::deg2rad(x);
}

template <class T>
POOLALGO_DEVICE T degrees(T x) {
  return ufunc::rad2deg(x);
}

}  // namespace poolalgo::detail::ufunc
