// Number types and rows of columns. Nothing is included, so a kernel that needs no CUB compiles in milliseconds.
#pragma once

#define POOLALGO_DEVICE __device__ __forceinline__

namespace poolalgo::detail {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// The 16-bit floats only store: arithmetic goes through float. `cvt` drops a NaN's sign, so that is put back.
struct f16 {
  u16 bits;
  f16() = default;
  template <class T>
  POOLALGO_DEVICE explicit f16(T value) {
    if constexpr (sizeof(T) == 8) {
      asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(static_cast<f64>(value)));
      bits |= __double2hiint(static_cast<f64>(value)) >> 16 & 0x8000;
    } else {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(static_cast<f32>(value)));
      bits |= __float_as_uint(static_cast<f32>(value)) >> 16 & 0x8000;
    }
  }
  POOLALGO_DEVICE operator f32() const {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return __uint_as_float(__float_as_uint(value) | (bits & 0x8000u) << 16);
  }
};

struct bf16 {
  u16 bits;
  bf16() = default;
  template <class T>
  POOLALGO_DEVICE explicit bf16(T value) {
    const u32 wide = __float_as_uint(static_cast<f32>(value));
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(static_cast<f32>(value)));
#else
    bits = (wide & 0x7fffffff) > 0x7f800000 ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // Ties go to even.
#endif
    bits |= wide >> 16 & 0x8000;
  }
  POOLALGO_DEVICE operator f32() const { return __uint_as_float(static_cast<u32>(bits) << 16); }
};

template <class A, class B>
inline constexpr bool is_same = false;
template <class A>
inline constexpr bool is_same<A, A> = true;

template <class T>
inline constexpr bool is_float = is_same<T, f16> || is_same<T, bf16> || is_same<T, f32> || is_same<T, f64>;

template <bool Condition, class Then, class Else>
struct choose {
  using type = Then;
};
template <class Then, class Else>
struct choose<false, Then, Else> {
  using type = Else;
};
template <bool Condition, class Then, class Else>
using conditional = typename choose<Condition, Then, Else>::type;

// The unsigned integer as wide as T.
template <class T>
using bits_of =
    conditional<sizeof(T) == 1, u8, conditional<sizeof(T) == 2, u16, conditional<sizeof(T) == 4, u32, u64>>>;

// The leading bytes of `from`, read as a To.
template <class To, class From>
POOLALGO_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) <= sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
__host__ __device__ constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
__host__ __device__ constexpr T larger(T a, T b) {
  return a < b ? b : a;
}
template <class T>
__host__ __device__ constexpr T divide_up(T total, T part) {
  return (total + part - 1) / part;
}

// One item from each of several columns: an aggregate, so `row<i32, f32>{1, 2.f}` makes one.
template <class... T>
struct row {
  static constexpr int size = 0;
};
template <class T>
struct row<T> {
  static constexpr int size = 1;
  T first;
};
template <class T, class U, class... Rest>
struct row<T, U, Rest...> {
  static constexpr int size = 2 + sizeof...(Rest);
  T first;
  row<U, Rest...> rest;
};

template <int I, class Row>
POOLALGO_DEVICE constexpr auto& get(Row& items) {
  if constexpr (I == 0) {
    return items.first;
  } else {
    return get<I - 1>(items.rest);
  }
}

template <int I>
struct constant {
  static constexpr int value = I;
  POOLALGO_DEVICE constexpr operator int() const { return I; }
};

// Calls body(constant<0>{}) ... body(constant<N - 1>{}); the argument can be used in `get<c>`.
template <int N, int I = 0, class Body>
POOLALGO_DEVICE void for_each_index(Body&& body) {
  if constexpr (I < N) {
    body(constant<I>{});
    for_each_index<N, I + 1>(body);
  }
}

// A structure of arrays. It is also the simplest kind of input: kernels load the rows of an input's `stored()` columns,
// and `map` each. planning/computed.py writes the other kind, whose `map` runs traced functions.
template <class... T>
struct columns {
  using row_type = row<T...>;
  static constexpr int size = sizeof...(T);
  static constexpr int row_bytes = (0 + ... + sizeof(T));
  static constexpr bool needs_real_rows = false;  // Whether `map` must not be given a tile's padding.
  row<T*...> pointers;

  POOLALGO_DEVICE columns stored() const { return *this; }
  POOLALGO_DEVICE static row_type map(const row_type& items, i64) { return items; }
  template <int I>
  POOLALGO_DEVICE auto* column() const {
    return get<I>(pointers);
  }
  POOLALGO_DEVICE row_type load(i64 index) const {
    row_type items;
    for_each_index<size>([&](auto c) { get<decltype(c)::value>(items) = get<decltype(c)::value>(pointers)[index]; });
    return items;
  }
  POOLALGO_DEVICE void store(i64 index, const row_type& items) const {
    for_each_index<size>([&](auto c) { get<decltype(c)::value>(pointers)[index] = get<decltype(c)::value>(items); });
  }
  // Whether every column starts on a 16-byte boundary.
  POOLALGO_DEVICE bool aligned() const {
    u64 low = 0;
    for_each_index<size>([&](auto c) { low |= reinterpret_cast<u64>(get<decltype(c)::value>(pointers)); });
    return low % 16 == 0;
  }
};

}  // namespace poolalgo::detail
