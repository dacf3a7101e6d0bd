// How the single-pass kernels hold a tile in registers.
#pragma once

#include <poolalgo/kernels/lanes.cuh>

namespace poolalgo::detail {

// Each warp takes one part of the tile, its warp tile, in Packs rounds. In a round each lane takes Width neighbours, so
// the warp moves whole lines. A thread's item `i` is in round i / Width.
template <int Threads, int Width, int Packs>
struct tiling {
  static constexpr int threads = Threads, warps = Threads / 32, width = Width, packs = Packs;
  static constexpr int items = Width * Packs, round_items = 32 * Width;
  static constexpr int warp_items = 32 * items, tile_items = Threads * items;
  using flags = conditional<(items > 32), u64, u32>;  // A bit for each of a thread's items.

  static POOLALGO_DEVICE int lane() { return lane_index(); }
  static POOLALGO_DEVICE int warp() { return threadIdx.x / 32; }
  static POOLALGO_DEVICE i64 tiles(i64 n) { return divide_up<u64>(n, tile_items); }
  static POOLALGO_DEVICE i64 warp_start(i64 tile) { return tile * tile_items + warp() * warp_items; }
  // Where the thread's item `i` is in its warp's tile.
  static POOLALGO_DEVICE int place(int i) { return lane() * Width + i / Width * round_items + i % Width; }
  // How much of the warp tile at `start` lies below `n`.
  static POOLALGO_DEVICE int filled(i64 start, i64 n) { return larger(0ll, smaller<i64>(n - start, warp_items)); }
  static POOLALGO_DEVICE u32 of_round(flags all, int round) { return all >> round * Width & ((1u << Width) - 1); }

  // The thread's items whose place is below `end`.
  static POOLALGO_DEVICE flags below(int end) {
    const int rounds = end / round_items, rest = larger(0, smaller(end % round_items - lane() * Width, Width));
    const int count = rounds * Width + rest;
    return count >= items ? ~flags(0) : (flags(1) << count) - 1;
  }
};

// A pack whose small items stay together in words; otherwise each would take a register.
template <class T, int N>
using word_of = conditional<(sizeof(T) < 4 && sizeof(T) * N >= 4), u32, T>;
template <class T, int N>
using words_of = pack<word_of<T, N>, sizeof(T) * N / sizeof(word_of<T, N>)>;

// A thread's rows of some columns. Rows past the end are zeros.
template <class Tiling, class... T>
class thread_rows {
 public:
  POOLALGO_DEVICE thread_rows(columns<T...> from, i64 start, int filled) {
    // A branch for each column, so that only one is loaded item by item at a time. That takes the most registers.
    for_each_index<sizeof...(T)>([&]<int C>(constant<C>) {
      const auto* first = get<C>(from.pointers);
      if (filled == Tiling::warp_items && reinterpret_cast<u64>(first) % 16 == 0) {
        load(get<C>(held_), first + start);
      } else {
        load_singly(get<C>(held_), first + start, filled);
      }
    });
  }

  POOLALGO_DEVICE row<T...> operator[](int i) const {
    row<T...> items;
    for_each_index<sizeof...(T)>([&]<int C>(constant<C>) { extract(get<C>(items), get<C>(held_), i); });
    return items;
  }

 private:
  static constexpr int width = Tiling::width;

  template <class U>
  struct column {
    words_of<U, width> rounds[Tiling::packs];
  };

  template <class U>
  static POOLALGO_DEVICE void load(column<U>& into, const U* from) {
    const auto* packs = reinterpret_cast<const words_of<U, width>*>(from) + Tiling::lane();
#pragma unroll
    for (int round = 0; round < Tiling::packs; ++round) into.rounds[round] = packs[round * 32];
  }

  template <class U>
  static POOLALGO_DEVICE void load_singly(column<U>& into, const U* from, int filled) {
#pragma unroll
    for (int round = 0; round < Tiling::packs; ++round) {
      pack<U, width> loaded{};
#pragma unroll
      for (int u = 0; u < width; ++u) {
        if (const int at = Tiling::place(round * width + u); at < filled) loaded.items[u] = from[at];
      }
      into.rounds[round] = bit_cast<words_of<U, width>>(loaded);
    }
  }

  template <class U>
  static POOLALGO_DEVICE void extract(U& item, const column<U>& from, int i) {
    constexpr int per_word = sizeof(word_of<U, width>) / sizeof(U);
    const auto word = from.rounds[i / width].items[i % width / per_word];
    if constexpr (per_word == 1) {
      item = word;
    } else {
      item = bit_cast<U>(word >> i % per_word * 8 * sizeof(U));
    }
  }

  row<column<T>...> held_;
};

template <class Tiling, class... T>
POOLALGO_DEVICE thread_rows<Tiling, T...> load_rows(columns<T...> from, i64 start, int filled) {
  return {from, start, filled};
}

// The input's row for the thread's item `i`, from the `loaded` rows of its stored columns. It is anything past the end.
template <class Tiling, class Input, class... T>
POOLALGO_DEVICE typename Input::row_type map_row(const Input& input, const thread_rows<Tiling, T...>& loaded, i64 start,
                                                 int filled, int i) {
  if (Input::needs_real_rows && Tiling::place(i) >= filled) return {};
  return input.map(loaded[i], start + Tiling::place(i));
}

// Calls visit(i, row) for each of the thread's items. Stored rows that would not all fit in registers come in batches.
template <class Tiling, class Input, class Visit>
POOLALGO_DEVICE void visit_rows(const Input& input, i64 start, int filled, Visit visit) {
  constexpr int round_bytes = Tiling::width * decltype(input.stored())::row_bytes;
  constexpr int packs = [] {
    int fitting = round_bytes * Tiling::packs <= 128 ? Tiling::packs : larger(64 / larger(round_bytes, 1), 1);
    while (Tiling::packs % fitting != 0) --fitting;
    return fitting;
  }();
  using batch = tiling<Tiling::threads, Tiling::width, packs>;
#pragma unroll
  for (int b = 0; b < Tiling::packs / packs; ++b) {
    const i64 first = start + b * batch::warp_items;
    const int own = packs == Tiling::packs ? filled : smaller(filled - b * batch::warp_items, +batch::warp_items);
    const auto loaded = load_rows<batch>(input.stored(), first, own);
#pragma unroll
    for (int i = 0; i < batch::items; ++i) visit(b * batch::items + i, map_row(input, loaded, first, own, i));
  }
}

// Stores row_at(i) as each of the thread's items, one by one.
template <class Tiling, class RowAt, class... T>
POOLALGO_DEVICE void store_singly(columns<T...> to, i64 start, int filled, RowAt row_at) {
#pragma unroll
  for (int i = 0; i < Tiling::items; ++i) {
    if (Tiling::place(i) < filled) to.store(start + Tiling::place(i), row_at(i));
  }
}

// The same, in packs where it can.
template <class Tiling, class RowAt, class... T>
POOLALGO_DEVICE void store_rows(columns<T...> to, i64 start, int filled, RowAt row_at) {
  constexpr int width = Tiling::width;
  if (filled < Tiling::warp_items || !to.aligned()) return store_singly<Tiling>(to, start, filled, row_at);
#pragma unroll
  for (int round = 0; round < Tiling::packs; ++round) {
    for_each_index<sizeof...(T)>([&]<int C>(constant<C>) {
      [&]<class U>(U* column) {
        pack<U, width> packed;
#pragma unroll
        for (int u = 0; u < width; ++u) {
          const row<T...> items = row_at(round * width + u);
          packed.items[u] = get<C>(items);
        }
        reinterpret_cast<words_of<U, width>*>(column + start)[round * 32 + Tiling::lane()] =
            bit_cast<words_of<U, width>>(packed);
      }(get<C>(to.pointers));
    });
  }
}

// Rows in shared memory, a column at a time so that neighbours fall in different banks.
template <int Rows, class... T>
struct staging {
  row<pack<T, Rows>...> held;

  POOLALGO_DEVICE void put(int at, const row<T...>& items) {
    for_each_index<sizeof...(T)>([&]<int C>(constant<C>) { get<C>(held).items[at] = get<C>(items); });
  }
  POOLALGO_DEVICE row<T...> operator[](int at) const {
    row<T...> items;
    for_each_index<sizeof...(T)>([&]<int C>(constant<C>) { get<C>(items) = get<C>(held).items[at]; });
    return items;
  }
};

// Calls store(i, first + i) across the warp for i below `count`, as far as `capacity` allows. The lanes line up with
// the target's lines, so that few are written in two parts.
template <class Store>
POOLALGO_DEVICE void store_run(i64 first, int count, i64 capacity, Store store) {
  const int end = larger(0ll, smaller<i64>(count, capacity - first));
#pragma unroll 4
  for (int i = static_cast<int>(lane_index()) - static_cast<int>(first & 31); i < end; i += 32) {
    if (i >= 0) store(i, first + i);
  }
}

// What comes before each lane's pack, given the `last` item of its pack in this round and in the one before.
template <class T>
POOLALGO_DEVICE T from_previous_pack(const T& last, const T& last_of_previous_round) {
  T sent = last;
  if (lane_index() == 31) sent = last_of_previous_round;
  return from_lane(sent, (threadIdx.x - 1) % 32);
}

struct add_counts {
  template <class Count>
  POOLALGO_DEVICE Count operator()(Count a, Count b) const {
    return a + b;
  }
};

// How many flags of this round the lanes before this one have, on top of `total`, which grows by those of all lanes.
POOLALGO_DEVICE int rank_flags(u32 flags, int& total) {
  const int own = __popc(flags), through = total + scan_lanes(own, add_counts{});
  total = from_lane(through, 31);
  return through - own;
}

}  // namespace poolalgo::detail
