// The argument types of poolalgo's kernels. Planners give their members by name: see backends/declarations.py.
#pragma once

#include <poolalgo/detail/faults.cuh>

// Asserts that the member `name` of the struct `owner` is at `offset`, and takes the type that Python gives for it.
#define POOLALGO_MEMBER(name, offset, ...)                                                                    \
  static_assert(__INTADDR__(&((owner*)0)->name) == offset && takes<decltype(((owner*)0)->name), __VA_ARGS__>, \
                "Python and C++ disagree on the member " #name)

namespace poolalgo::detail {

using any_pointer = decltype(nullptr);

template <class Member, class Given>
inline constexpr bool takes = sizeof(Member) == sizeof(Given) && is_same<Member, f64> == is_same<Given, f64> &&
                              requires(Member member, Given given) { member = given; };

POOLALGO_DEVICE i64 grid_thread() { return static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x; }
POOLALGO_DEVICE i64 grid_threads() { return static_cast<i64>(gridDim.x) * blockDim.x; }

// In a graph, a kernel may start before the one ahead of it has quite ended, which narrows the gap between them. So
// every thread calls this before it touches memory.
POOLALGO_DEVICE void follow_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class To, class From>
POOLALGO_DEVICE void assign(To& to, const From& from) {
  to = static_cast<To>(from);
}

template <class To, class From>
POOLALGO_DEVICE To convert_row(const From& from) {
  To to;
  for_each_index<To::size>([&]<int C>(constant<C>) { assign(get<C>(to), get<C>(from)); });
  return to;
}

// The first fault that some checks have found. A note is many instructions, so the checks share one.
struct finding {
  fault kind{};
  i64 value = 0, bound = 0;

  POOLALGO_DEVICE void add(const finding& next) {
    if (kind == fault{}) *this = next;
  }
};

// How many rows there are: `capacity` for plain arrays, otherwise the least of it and the Vectors' counts.
struct length {
  i64 capacity;
  const i64* count;
  const i64* other_count;

  POOLALGO_DEVICE i64 get() const {
    if (count == nullptr) return capacity;
    i64 n = smaller(capacity, *count);
    if (other_count != nullptr) n = smaller(n, *other_count);
    return larger(n, 0ll);
  }
  POOLALGO_DEVICE void check(finding& found) const {
    if (count == nullptr) return;
    const i64 n = *count, matched = n > capacity ? capacity : other_count != nullptr ? *other_count : n;
    if (n < 0 || n != matched) found.add({n < 0 ? fault::negative_count : fault::unequal_counts, n, matched});
  }
};

// The count of one Vector that receives a result; or with `adds`, that of a generator's draws.
struct counter {
  enum : u64 { raises = 1, keeps_dropped = 2, must_match = 4, adds = 8 };
  i64* count;
  i64* dropped;
  i64 capacity;
  u64 flags;

  POOLALGO_DEVICE void set(i64 total, finding& found) const {
    if (count == nullptr) return;
    if (flags & must_match) {
      if (*count != total) found.add({fault::unequal_counts, total, *count});
      return;
    }
    if (flags & adds) return void(*count = u64(*count) + total);
    const i64 lost = larger(total - capacity, 0ll);
    *count = total - lost;
    if (dropped != nullptr) *dropped = (flags & keeps_dropped ? *dropped : 0) + lost;
    if (lost > 0 && (flags & raises)) found.add({fault::overflow, total, capacity});
  }
};

// Where a result's length goes. A kernel writes only rows below `capacity`, and one thread commits the whole total.
struct sink {
  i64 capacity;
  counter first, second;
  fault_log faults;

  POOLALGO_DEVICE void commit(i64 total, finding found = {}) const {
    first.set(total, found);
    second.set(total, found);
    if (found.kind != fault{}) faults.note(found.kind, found.value, found.bound);
  }
};

// The bookkeeping that rides on a launch, so that matching and copying counts needs no launch of its own.
struct count_update {
  length rows;
  sink to;
};

POOLALGO_DEVICE void update_counts(const count_update& update) {
  if (update.rows.count == nullptr && update.to.first.count == nullptr) return;
  finding found;
  update.rows.check(found);
  update.to.commit(update.rows.get(), found);
}

// A number from Python, or the item of a 0-d array of Source.
template <class T, class Source = T>
struct scalar {
  u64 bits;
  const Source* array;

  POOLALGO_DEVICE T get() const { return array != nullptr ? static_cast<T>(*array) : bit_cast<T>(bits); }
};

// Item i of an input with one column, or the scalar that stands for all of them.
template <class Values>
POOLALGO_DEVICE auto item_of(const Values& values, i64 i) {
  return values.load(i).first;
}
template <class T, class Source>
POOLALGO_DEVICE T item_of(const scalar<T, Source>& value, i64) {
  return value.get();
}

// N neighbouring items, moved by one instruction where that is 16 bytes or less.
template <class T, int N>
struct alignas(smaller<int>(sizeof(T) * N, 16)) pack {
  T items[N];

  POOLALGO_DEVICE T operator[](int u) const { return items[u]; }
};

template <template <class, int> class Pack, int N, class... T>
POOLALGO_DEVICE columns<Pack<T, N>...> in_packs(const columns<T...>& from) {
  return bit_cast<columns<Pack<T, N>...>>(from);
}

// The input's row `index`, from item `u` of the packs that hold its stored columns.
template <class Input, class Packs>
POOLALGO_DEVICE auto unpack(const Input& input, const Packs& packs, int u, i64 index) {
  typename decltype(input.stored())::row_type items;
  for_each_index<Packs::size>([&]<int C>(constant<C>) { get<C>(items) = get<C>(packs)[u]; });
  return input.map(items, index);
}

// From 0 for -inf to all ones for NaN, so that in either direction the last key is greatest in every digit.
template <class Bits>
POOLALGO_DEVICE Bits float_radix_key(Bits key, Bits sign, Bits infinity) {
  const Bits magnitude = key & Bits(sign - 1);
  return magnitude > infinity ? Bits(sign | (sign - 1))
                              : Bits(key & sign ? infinity - magnitude : infinity + magnitude);
}

// The order of sort keys, on their bits: a key comes first when its radix key is less. NaNs of either sign map to one
// greatest radix key and the zeros to one radix key. Signedness and direction are in `flip`, so types share kernels.
template <class Bits, bool Floating>
struct key_order {
  using bits = Bits;
  u64 flip;
  u64 infinity;

  POOLALGO_DEVICE Bits operator()(Bits key) const {
    if constexpr (Floating) key = float_radix_key<Bits>(key, Bits(1) << (8 * sizeof(Bits) - 1), infinity);
    return key ^ Bits(flip);
  }
  // The key with that radix key. A zero has no sign, and a NaN is the usual one.
  POOLALGO_DEVICE Bits key_of(Bits radix_key) const {
    radix_key ^= Bits(flip);
    if constexpr (Floating) {
      if (radix_key > 2 * infinity) return infinity | (infinity >> 1);
      return radix_key >= infinity ? radix_key - infinity : (infinity - radix_key) | 1ull << (8 * sizeof(Bits) - 1);
    }
    return radix_key;
  }
  // A key that nothing comes after, to fill a tile with.
  POOLALGO_DEVICE Bits last() const {
    if constexpr (Floating) {
      constexpr Bits sign = Bits(1) << (8 * sizeof(Bits) - 1);
      return flip != 0 ? Bits(sign | infinity) : Bits(~sign);
    } else {
      return Bits(~flip);
    }
  }
};

}  // namespace poolalgo::detail
