// Gather and scatter. An index is checked where it is read, so a bad one never becomes an address.
#pragma once

#include <poolalgo/kernels/move.cuh>
#include <poolalgo/kernels/places.cuh>

namespace poolalgo::detail {

// An index is a row's number.
struct first_axis {
  static constexpr bool wraps = false;
  u64 unused;

  POOLALGO_DEVICE i64 operator()(i64, i64 index) const { return index; }
};

// Each index has a line of its own, which begins at `starts(i)`. As in NumPy, a negative one counts from the end.
template <class Places>
struct along_axis {
  static constexpr bool wraps = true;
  Places starts;
  i64 step;

  POOLALGO_DEVICE i64 operator()(i64 i, i64 index) const { return starts(i) + index * step; }
};

// Indices below `limit`. Their signedness is a run-time value, so that types of one size share kernels.
template <class Items, class Lines>
struct index_list {
  using bits_type = decltype(Items::row_type::first);
  length rows;
  i64 per_row;
  Items items;
  u64 sign_bit;  // 0 if unsigned.
  length limit;
  Lines lines;
  fault_log faults;

  POOLALGO_DEVICE i64 widen(bits_type bits) const {
    return sign_bit != 0 ? i64((bits ^ sign_bit) - sign_bit) : i64(smaller<u64>(bits, ~0ull >> 1));
  }
};

inline constexpr i64 nowhere = -1;

// Pairs item i of the indices' side with its place on the indexed side, or `nowhere`; each index stands for `width`
// items. A thread loads Items of them before it stores any. Whole blocks call `between` in each round.
template <int Items, class Indices, class Load, class Between, class Store>
POOLALGO_DEVICE void for_each_place(const Indices& indices, i64 width, Load load, Between between, Store store) {
  const i64 n = indices.rows.get() * indices.per_row * width;
  const u64 limit = indices.limit.get();
  i64 bad = 0;
  bool any_bad = false;
  for (i64 base = blockIdx.x * i64(blockDim.x * Items); base < n; base += grid_threads() * Items) {
    const i64 first = base + threadIdx.x;
    typename Indices::bits_type bits[Items];
    i64 rows[Items], places[Items];
    decltype(load(base, base)) held[Items] = {};
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      const i64 i = first + u * blockDim.x;
      rows[u] = width == 1 ? i : i / width;
      bits[u] = i < n ? indices.items.load(rows[u]).first : 0;
    }
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      const i64 i = first + u * blockDim.x, index = indices.widen(bits[u]);
      const u64 at = indices.lines.wraps && index < 0 ? index + limit : index;
      places[u] = i < n && at < limit ? (indices.lines(rows[u], at) - rows[u]) * width + i : nowhere;
      if (i < n) held[u] = load(i, places[u]);
      if (i < n && places[u] == nowhere) bad = index, any_bad = true;
    }
    between(places, held);
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      if (const i64 i = first + u * blockDim.x; i < n) store(i, places[u], held[u]);
    }
  }
  if (any_bad) indices.faults.note(fault::index, bad, limit);
}

template <int Items, class Indices, class Load, class Store>
POOLALGO_DEVICE void for_each_place(const Indices& indices, i64 width, Load load, Store store) {
  for_each_place<Items>(indices, width, load, [](auto&, auto&) {}, store);
}

template <int Items, class Indices, class... T>
POOLALGO_DEVICE void gather(const Indices& indices, i64 width, columns<T...> values, columns<T...> out) {
  for_each_place<Items>(
      indices, width, [&](i64, i64 place) { return place == nowhere ? row<T...>{} : values.load(place); },
      [&](i64 i, i64, const row<T...>& items) { out.store(i, items); });
}

template <class Word>
POOLALGO_DEVICE columns<Word> as_words(u8* bytes) {
  return {{reinterpret_cast<Word*>(bytes)}};
}

template <int Items, class Indices>
POOLALGO_DEVICE void gather_wide(const Indices& indices, i64 row_bytes, u8* values, u8* out) {
  with_widest_word(reinterpret_cast<u64>(values) | reinterpret_cast<u64>(out) | row_bytes, [&]<class Word>(Word) {
    gather<Items>(indices, row_bytes / sizeof(Word), as_words<Word>(values), as_words<Word>(out));
  });
}

// A row that takes several stores could end as a mix of those with its index. So each first writes its number to
// `winners`, and only the one that stays there is moved. No other entry is read, so none needs clearing.
template <int Items, class Indices, class Row>
POOLALGO_DEVICE void scatter_claim(const Indices& indices, Row* winners) {
  for_each_place<Items>(
      indices, 1, [](i64 i, i64) { return Row(i); },
      [&](i64, i64 place, Row number) {
        if (place != nowhere) winners[place] = number;
      });
}

// `winners` is null where a row is one store.
template <int Items, class Indices, class Row, class Values, class... T>
POOLALGO_DEVICE void scatter(const Indices& indices, i64 width, const Row* winners, const Values& values,
                             columns<T...> out) {
  struct entry {
    row<T...> items;
    bool wins;
  };
  const auto load = [&](i64 i, i64 place) {
    bool wins = place != nowhere;
    if (wins && winners != nullptr) wins = width == 1 ? winners[place] == i : winners[place / width] == i / width;
    return entry{values.load(i), wins};
  };
  for_each_place<Items>(indices, width, load, [&](i64, i64 place, const entry& held) {
    if (held.wins) out.store(place, held.items);
  });
}

template <int Items, class Indices, class Row>
POOLALGO_DEVICE void scatter_wide(const Indices& indices, i64 row_bytes, const Row* winners, u8* values, u8* out) {
  with_widest_word(reinterpret_cast<u64>(values) | reinterpret_cast<u64>(out) | row_bytes, [&]<class Word>(Word) {
    scatter<Items>(indices, row_bytes / sizeof(Word), winners, as_words<Word>(values), as_words<Word>(out));
  });
}

template <int Items, class Indices, class T, class Source>
POOLALGO_DEVICE void scatter_scalar(const Indices& indices, i64 width, scalar<T, Source> value, T* out) {
  const T item = value.get();
  for_each_place<Items>(
      indices, width, [&](i64, i64) { return item; },
      [&](i64, i64 place, T) {
        if (place != nowhere) out[place] = item;
      });
}

}  // namespace poolalgo::detail
