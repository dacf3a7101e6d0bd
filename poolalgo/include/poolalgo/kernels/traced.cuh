// All that traced functions call: the ufuncs, random numbers, and the look-ups and checks here.
#pragma once

#include <poolalgo/kernels/places.cuh>
#include <poolalgo/kernels/random.cuh>
#include <poolalgo/kernels/ufuncs.cuh>

namespace poolalgo::detail::ufunc {

// Not inlined, since a kernel has a copy of the function for each row of a thread.
inline __device__ __noinline__ void note_failure(fault_log faults, u64 tag, i64 value, i64 bound) {
  faults.site = tag >> 8;
  faults.note(fault(tag & 255), value, bound);
}

// A row's first check that failed. Its `tag` is the site of the user's line and the kind of fault. Checks do not
// branch, so that the loads around them can overlap.
struct failure {
  u64 tag = 0;
  i64 value = 0, bound = 0;

  POOLALGO_DEVICE void note(const fault_log& faults) const {
    if (tag != 0) note_failure(faults, tag, value, bound);
  }
};

POOLALGO_DEVICE bool check(bool holds, i64 value, i64 bound, u64 tag, failure& failed) {
  if (!holds && failed.tag == 0) failed = {tag, value, bound};
  return holds;
}

template <class T>
struct lookup_table {
  const T* items;
  i64 size;
};

template <class T>
struct table_argument {
  const T* items;
  length rows;
};

template <class T>
POOLALGO_DEVICE lookup_table<T> table(const table_argument<T>& given) {
  return {given.items, given.rows.get()};
}

template <class T>
POOLALGO_DEVICE i64 size(const lookup_table<T>& from) {
  return from.size;
}

template <class T, class Index>
POOLALGO_DEVICE T gather(const lookup_table<T>& from, Index index, u64 tag, failure& failed) {
  const i64 at = is_same<Index, u64> ? i64(smaller<u64>(index, ~0ull >> 1)) : i64(index);
  return check(u64(at) < u64(from.size), at, from.size, tag, failed) ? from.items[at] : T{};
}

// The order of the sorts, in which NaN is greatest.
template <class A, class B>
POOLALGO_DEVICE bool sorts_before(A a, B b) {
  if constexpr (is_float<A>) {
    return !(ordered<A>(a) >= ordered<B>(b)) && !ufunc::isnan(a);
  } else {
    return ufunc::less(a, b);
  }
}

// A key as it is compared with an X, which has their common type unless one is uint64 and the other signed.
template <class X, class T>
using compared = conditional<is_same<T, u64> && is_signed_integer<X>, u64,
                             conditional<is_signed_integer<T> && is_same<X, u64>, i64, X>>;

// Its steps depend on the size alone, so a warp stays together.
template <bool Right, bool Descending, class T, class X>
POOLALGO_DEVICE i64 search(const lookup_table<T>& sorted, X x) {
  const conditional<is_same<compared<X, T>, X> || is_same<X, u64>, X, i64> query = x;
  const auto in = [&]<class Index>(Index left) -> i64 {
    const auto is_before = [&](Index at) {
      const auto key = cast<compared<X, T>>(sorted.items[at]);
      return (Right != Descending ? sorts_before(query, key) : sorts_before(key, query)) != Right;
    };
    Index low = 0;
    for (; left > 1; left -= left / 2) low += is_before(low + left / 2) ? left / 2 : 0;
    return left == 0 ? 0 : low + is_before(low);
  };
  return sorted.size >> 32 == 0 ? in(u32(sorted.size)) : in(u64(sorted.size));
}

template <class T, class X>
POOLALGO_DEVICE i64 search_left(const lookup_table<T>& sorted, X x) {
  return search<false, false>(sorted, x);
}

template <class T, class X>
POOLALGO_DEVICE i64 search_right(const lookup_table<T>& sorted, X x) {
  return search<true, false>(sorted, x);
}

template <class T, class X>
POOLALGO_DEVICE i64 search_left_descending(const lookup_table<T>& sorted, X x) {
  return search<false, true>(sorted, x);
}

template <class T, class X>
POOLALGO_DEVICE i64 search_right_descending(const lookup_table<T>& sorted, X x) {
  return search<true, true>(sorted, x);
}

}  // namespace poolalgo::detail::ufunc
