// The device-wide radix passes over every job, in the manner of CUB's onesweep and on its ranking. They differ in
// taking their work from the device, in sharing one launch, and in moving several columns through one large tile.
#pragma once

#include <cub/block/block_radix_rank.cuh>

#include <poolalgo/kernels/cache_hints.cuh>
#include <poolalgo/kernels/relaxed.cuh>
#include <poolalgo/kernels/sort/lists.cuh>

namespace poolalgo::detail {

// A tile's count of one digit, under a 2-bit state. The states move on by two each pass, so that a finished word
// reads as empty in the next pass and the table is cleared only once.
template <class Word>
struct lookback_column {
  static constexpr int value_bits = 8 * sizeof(Word) - 2;
  enum : Word { empty, own, inclusive };
  volatile Word* word;  // This tile's; the tile before is `radix` words back.
  Word turn;

  POOLALGO_DEVICE void publish(Word state, u32 count) const { *word = (state + turn) << value_bits | count; }

  // The sum over the `tiles` before this one, of which it reads Window at a time.
  template <int Window>
  POOLALGO_DEVICE u32 sum_before(u32 tiles) const {
    u32 sum = 0;
    for (u32 back = 1; back <= tiles;) {
      Word seen[Window];
#pragma unroll
      for (int i = 0; i < Window; ++i) seen[i] = *(word - smaller(back + i, tiles) * radix);
#pragma unroll
      for (const Word each : seen) {
        const Word state = ((each >> value_bits) - turn) % 4;
        if (state == empty) break;
        sum += u32(each << 2 >> 2);
        if (state == inclusive) return sum;  // As the first tile's always is.
        ++back;
      }
    }
    return sum;
  }
};

template <class Order>
struct digit_of {
  Order order;
  int shift;
  POOLALGO_DEVICE u32 Digit(typename Order::bits key) const { return u32(order(key) >> shift) % radix; }
};

// A thread's rows of a column, striped over its warp; a null column stands for the positions themselves.
template <int Items, class T>
POOLALGO_DEVICE void load_column(T (&items)[Items], const T* column, u32 first, u32 first_number, int left, T padding) {
  if (column == nullptr) {
#pragma unroll
    for (int u = 0; u < Items; ++u) items[u] = first_number + 32 * u;
  } else if (32 * (Items - 1) < left) {
#pragma unroll
    for (int u = 0; u < Items; ++u) items[u] = (column + first)[32 * u];
  } else {
#pragma unroll
    for (int u = 0; u < Items; ++u) items[u] = 32 * u < left ? (column + first)[32 * u] : padding;
  }
}

// A block's tile and step. Tickets are handed out in order, so every tile that a block waits for, in this step or the
// one before, has a block that is running.
struct sweep_ticket {
  u32 step, tile;
  u32 unreported;  // Tiles that the block has drawn in this step.

  // One thread calls it once the block is done with its tile. It returns when all earlier steps are written.
  POOLALGO_DEVICE void draw(sort_control* control, u32 steps, u32 tiles) {
    const u32 number = atomicAdd(&control->drawn, 1);
    if (number >= (step + 1) * tiles) {
      __threadfence();
      atomicAdd(&control->swept, unreported);
      step = number / tiles, unreported = 0;
      if (step >= steps) return;
      while (load_relaxed(&control->swept) < step * tiles) __nanosleep(100);
      __threadfence();
    }
    tile = number - step * tiles, ++unreported;
  }
};

// Column 0 holds the keys.
template <int Threads, int Items, int Window, class Word, class Order, class Key, class... Value>
POOLALGO_DEVICE void sweep(const sort_lists& lists, Word* lookback, Order order, i64 positions_are_relative,
                           i64 prefetches, const columns<Key, Value...>& input, const columns<Key, Value...>& output,
                           const columns<Key, Value...>& spare) {
  using table = columns<Key, Value...>;
  constexpr u32 tile_size = Threads * Items;
  extern __shared__ __align__(16) u8 dynamic_shared[];  // First the ranking's storage, then the tile.
  __shared__ u32 offsets[radix];
  __shared__ sweep_ticket ticket;
  __shared__ u32 job_index;
  __shared__ sort_job job;
  const u32 &step = ticket.step, &tile = ticket.tile;

  table staged;
  u8* free_space = dynamic_shared;
  for_each_index<table::size>([&]<int C>(constant<C>) {
    get<C>(staged.pointers) = reinterpret_cast<decltype(staged.template column<C>())>(free_space);
    free_space += tile_size * sizeof(*get<C>(staged.pointers));
  });

  const u32 steps = lists.control->steps, tiles = lists.control->tiles();
  if (steps == 0) return;
  if (threadIdx.x == 0) ticket = {}, job_index = ~0u;
  while (true) {
    __syncthreads();
    if (threadIdx.x == 0) {
      ticket.draw(lists.control, steps, tiles);
      if (lists.job_of(tile) != job_index) job = lists.jobs[job_index = lists.job_of(tile)];
    }
    __syncthreads();
    if (step >= steps) return;
    if (step >= job.steps) continue;

    // The job is read from shared memory where it is used: the registers are all taken by the tile.
    const u32 thread = opaque(threadIdx.x), in_tile = thread / 32 * 32 * Items + thread % 32;
    const auto tiles_before = [&] { return tile - job.first_tile; };
    const auto rows_left = [&] { return int(job.length - tiles_before() * tile_size); };
    const auto first_row = [&] { return job.begin + tiles_before() * tile_size; };
    const auto source = [&]() -> auto& { return step == 0 ? input : (job.steps - step) % 2 ? spare : output; };
    const auto target = [&]() -> auto& { return (job.steps - step) % 2 ? output : spare; };
    const auto load = [&]<int C, class T>(constant<C>, T(&items)[Items], T padding) {
      const u32 first = first_row() + in_tile, number = first - (positions_are_relative ? job.begin : 0);
      load_column(items, source().template column<C>(), first, number, rows_left() - int(in_tile), padding);
    };

    if (step >= job.passes) {
      for_each_index<table::size>([&]<int C>(constant<C> c) {
        auto* const to = target().template column<C>() + (first_row() + in_tile);
        bits_of<decltype(*to)> items[Items];
        load(c, items, {});
#pragma unroll
        for (int u = 0; u < Items; ++u) {
          if (32 * u < rows_left() - int(in_tile)) to[32 * u] = items[u];
        }
      });
      continue;
    }

    // Rank the keys, and tell later tiles the counts as soon as they are known.
    const u32 digit = job.digits >> 3 * step & 7;
    const digit_of<Order> digits{order, int(8 * digit)};
    const auto column = [&] {
      return lookback_column<Word>{lookback + i64(tile) * radix + thread, Word(2 * step % 4)};
    };
    Key keys[Items];
    load(constant<0>{}, keys, order.last());
    for_each_index<table::size, 1>([&]<int C>(constant<C>) {
      auto* const values = source().template column<C>();
      const columns<bits_of<decltype(*values)>> column{values};
      if (prefetches && values != nullptr)
        prefetch_rows<Threads>(column, first_row(), smaller<int>(tile_size, rows_left()));
    });
    int ranks[Items], digit_start[1];
    const auto publish = [&](int (&count)[1]) {
      if (thread >= radix) return;
      column().publish(tiles_before() == 0 ? column().inclusive : column().own, offsets[thread] = count[0]);
    };
    const auto rank = [&]<int Match>(constant<Match>) {
      using ranking = cub::BlockRadixRankMatchEarlyCounts<Threads, 8, false, cub::BLOCK_SCAN_WARP_SCANS,
                                                          cub::WarpMatchAlgorithm(Match)>;
      ranking(*reinterpret_cast<typename ranking::TempStorage*>(dynamic_shared))
          .RankKeys(keys, ranks, digits, digit_start, publish);
    };
    // Atomics find the lanes with one digit sooner than votes do, unless many lanes have it.
    job.crowded >> digit & 1 ? rank(constant<cub::WARP_MATCH_ANY>{}) : rank(constant<cub::WARP_MATCH_ATOMIC_OR>{});
    __syncthreads();

    // Order the tile in shared memory, so that each digit's rows are written side by side.
#pragma unroll
    for (int u = 0; u < Items; ++u) staged.template column<0>()[ranks[u]] = keys[u];
    for_each_index<table::size, 1>([&]<int C>(constant<C> c) {
      bits_of<decltype(*staged.template column<C>())> values[Items];
      load(c, values, {});
#pragma unroll
      for (int u = 0; u < Items; ++u) staged.template column<C>()[ranks[u]] = values[u];
    });
    if (thread < radix) {
      const u32 in_job = lists.bins_of(job_index)[digit * radix + thread];
      const u32 before = column().template sum_before<Window>(tiles_before());
      // Nobody reads the last tile's sum, which its padding could carry into the state.
      column().publish(column().inclusive, rows_left() > tile_size ? before + offsets[thread] : 0);
      offsets[thread] = job.begin + in_job + before - digit_start[0];
    }
    __syncthreads();

    const table to = target();
    const auto write = [&](u32 i) {
      const auto items = staged.load(i);
      to.store(offsets[digits.Digit(get<0>(items))] + i, items);
    };
    if (rows_left() >= tile_size) {
#pragma unroll
      for (int u = 0; u < Items; ++u) write(u * Threads + thread);
    } else {
#pragma unroll 1
      for (int i = thread; i < rows_left(); i += Threads) write(i);
    }
  }
}

}  // namespace poolalgo::detail
