// Spells out a kernel's parameter types as text inside its cubin, where user_kernels/signature.py finds it.
//
// An item is "c" if it is const, a kind (bool, int, unsigned, float or other), then "size:alignment:x", where x is
// the size of its member `x`, as in float3, or 0. A parameter is "=" and an item, or "*", "V" or "T" (pointer, vector,
// tuple) and the items that it points to, and then its own size.
#pragma once

#include <poolalgo/detail/types.cuh>

namespace poolalgo {
template <class... T>
class vector;
}

namespace poolalgo::detail::signature {

template <class T>
struct tag {};

template <class T, class... Any>
inline constexpr bool is_one_of = (is_same<T, Any> || ...);

template <class T, class = void>
struct measure {  // Of void, and of types that are only declared.
  static constexpr u64 size = 0, alignment = 1;
};
template <class T>
struct measure<T, decltype(void(sizeof(T)))> {
  static constexpr u64 size = sizeof(T), alignment = alignof(T);
};

template <class T, class = void>
inline constexpr u64 size_of_x = 0;
template <class T>
inline constexpr u64 size_of_x<T, decltype(void(sizeof(static_cast<T*>(nullptr)->x)))> = sizeof(T::x);

template <int Capacity>
struct text {
  char letters[Capacity] = {};
  int length = 0;

  __device__ constexpr void put(char letter) {
    if (length < Capacity) letters[length] = letter;
    ++length;
  }
  __device__ constexpr void number(u64 value) {
    if (value >= 10) number(value / 10);
    put('0' + value % 10);
  }

  template <class T>
  __device__ constexpr void item(tag<const T>) {
    put('c');
    item(tag<T>{});
  }
  template <class T>
  __device__ constexpr void item(tag<T>) {
    if constexpr (__is_enum(T)) {
      item(tag<__underlying_type(T)>{});
    } else {
      put(is_same<T, bool>                                 ? 'b'
          : is_one_of<T, char, i8, i16, i32, long, i64>    ? 'i'
          : is_one_of<T, u8, u16, u32, unsigned long, u64> ? 'u'
          : is_one_of<T, f32, f64>                         ? 'f'
                                                           : 'o');
      number(measure<T>::size);
      put(':');
      number(measure<T>::alignment);
      put(':');
      number(size_of_x<T>);
      put(',');
    }
  }

  // The second argument puts vectors before other templates.
  template <class T>
  __device__ constexpr void parameter(tag<T>, long) {
    put('=');
    item(tag<T>{});
  }
  template <class T>
  __device__ constexpr void parameter(tag<T*>, int) {
    put('*');
    item(tag<T>{});
  }
  template <class... T>
  __device__ constexpr void parameter(tag<vector<T...>>, int) {
    put('V');
    (item(tag<T>{}), ...);
  }
  template <template <class...> class Tuple, class First, class... T>
  __device__ constexpr void parameter(tag<Tuple<First*, T*...>>, long) {
    put('T');
    item(tag<First>{});
    (item(tag<T>{}), ...);
  }
};

template <int Capacity, class... Parameter>
__device__ constexpr text<Capacity> spell(tag<void(Parameter...)>) {
  text<Capacity> out;
  for (const char* marker = "poolalgo parameters{"; *marker; ++marker) out.put(*marker);
  ((out.parameter(tag<Parameter>{}, 0), out.number(sizeof(Parameter)), out.put(';')), ...);
  out.put('}');
  return out;
}

template <class Kernel>
using text_of = text<spell<1>(tag<Kernel>{}).length>;

template <class Kernel>
__device__ constexpr text_of<Kernel> of() {
  return spell<sizeof(text_of<Kernel>::letters)>(tag<Kernel>{});
}

}  // namespace poolalgo::detail::signature
