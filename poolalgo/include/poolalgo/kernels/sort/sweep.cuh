// One device-wide radix pass over every job, in the manner of CUB's onesweep and on its ranking. It differs in taking
// its work from the device, in moving several columns, and in looking back at several tiles at once.
#pragma once

#include <cub/block/block_radix_rank.cuh>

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

  // The sum over the `tiles` before this one.
  template <int Batch>
  POOLALGO_DEVICE u32 sum_before(u32 tiles) const {
    u32 sum = 0;
    for (u32 back = 1; back <= tiles;) {
      Word seen[Batch];
#pragma unroll
      for (int b = 0; b < Batch; ++b) seen[b] = *(word - smaller(back + b, tiles) * radix);
#pragma unroll
      for (int b = 0; b < Batch; ++b) {
        const Word state = ((seen[b] >> value_bits) - turn) % 4;
        if (state == empty) break;
        sum += u32(seen[b] << 2 >> 2);
        if (state == inclusive) return sum;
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

template <class Word>
struct publish_count {
  lookback_column<Word> column;
  bool is_first_tile;
  u32& count;
  POOLALGO_DEVICE void operator()(int (&bins)[1]) const {
    count = bins[0];
    if (threadIdx.x < radix) column.publish(is_first_tile ? column.inclusive : column.own, count);
  }
};

// Rows of a column; a null one stands for the positions themselves.
template <int Items, int Stride, class T>
POOLALGO_DEVICE void load_column(T (&items)[Items], const T* column, u32 begin, u32 numbered_from, u32 first, u32 end,
                                 T padding) {
  if (column == nullptr) {
#pragma unroll
    for (int u = 0; u < Items; ++u) items[u] = numbered_from + first + u * Stride;
  } else if (first + (Items - 1) * Stride < end) {
#pragma unroll
    for (int u = 0; u < Items; ++u) items[u] = (column + begin + first)[u * Stride];
  } else {
#pragma unroll
    for (int u = 0; u < Items; ++u)
      items[u] = first + u * Stride < end ? (column + begin + first)[u * Stride] : padding;
  }
}

// Step `step` of each job. Column 0 holds the keys.
template <int Threads, int Items, int Batch, bool Prefetch, class Word, class Order, class Key, class... Value>
POOLALGO_DEVICE void sweep(const sort_lists& lists, Word* lookback, i64 step, Order order, i64 positions_are_relative,
                           const columns<Key, Value...>& input, const columns<Key, Value...>& output,
                           const columns<Key, Value...>& spare) {
  using table = columns<Key, Value...>;
  using ranking = cub::BlockRadixRankMatchEarlyCounts<Threads, 8, false, cub::BLOCK_SCAN_WARP_SCANS>;
  constexpr u32 tile_size = Threads * Items;
  extern __shared__ __align__(16) u8 dynamic_shared[];  // First the ranking's storage, then the tile.
  __shared__ u32 offsets[radix];
  __shared__ u32 tile, job_index;
  __shared__ sort_job job;

  table staged;
  u8* free_space = dynamic_shared;
  for_each_index<table::size>([&]<int C>(constant<C>) {
    get<C>(staged.pointers) = reinterpret_cast<decltype(staged.template column<C>())>(free_space);
    free_space += tile_size * sizeof(*get<C>(staged.pointers));
  });

  if (step >= lists.control->steps) return;
  const u32 tiles = lists.control->tiles();
  if (threadIdx.x == 0) job_index = ~0u;
  while (true) {
    // Tickets are handed out in order, so every tile that a block waits for has a block that is running.
    __syncthreads();
    if (threadIdx.x == 0) {
      tile = atomicAdd(&lists.control->tickets[step], 1);
      if (tile < tiles && lists.job_of(tile) != job_index) job = lists.jobs[job_index = lists.job_of(tile)];
    }
    __syncthreads();
    if (tile >= tiles) return;
    if (step >= job.steps) continue;
    const bool into_output = (job.steps - step) % 2;
    const table& from = step == 0 ? input : into_output ? spare : output;
    const table& to = into_output ? output : spare;
    const u32 begin = job.begin, end = job.length, tiles_before = tile - job.first_tile;
    const u32 numbered_from = positions_are_relative ? 0 : begin, tile_start = tiles_before * tile_size;
    const u32 first = tile_start + threadIdx.x / 32 * 32 * Items + threadIdx.x % 32;

    if (step >= job.passes) {
      for_each_index<table::size>([&]<int C>(constant<C>) {
        auto* const target = to.template column<C>();
        bits_of<decltype(*target)> items[Items];
        load_column<Items, 32>(items, from.template column<C>(), begin, numbered_from, first, end, {});
#pragma unroll
        for (int u = 0; u < Items; ++u) {
          if (first + 32 * u < end) (target + begin + first)[32 * u] = items[u];
        }
      });
      continue;
    }

    // Rank the keys, and tell later tiles the counts as soon as they are known.
    const u32 digit = job.digits >> 3 * step & 7;
    const digit_of<Order> digits{order, int(8 * digit)};
    const lookback_column<Word> column{lookback + i64(tile) * radix + threadIdx.x, Word(2 * step % 4)};
    Key keys[Items];
    load_column<Items, 32>(keys, from.template column<0>(), begin, 0, first, end, order.last());
    if constexpr (Prefetch) {
      for_each_index<table::size, 1>([&]<int C>(constant<C>) {
        const auto* const values = from.template column<C>();
        constexpr u32 line = 128 / sizeof(*values);
        for (u32 i = threadIdx.x * line; values != nullptr && i < tile_size && tile_start + i < end;
             i += Threads * line) {
          asm volatile("prefetch.global.L2 [%0];" ::"l"(values + begin + tile_start + i));
        }
      });
    }
    int ranks[Items], digit_start[1];
    u32 count;
    ranking(*reinterpret_cast<typename ranking::TempStorage*>(dynamic_shared))
        .RankKeys(keys, ranks, digits, digit_start, publish_count<Word>{column, tiles_before == 0, count});
    __syncthreads();

    // Order the tile in shared memory, so that each digit's rows are written side by side.
    const u32 job_start = threadIdx.x < radix ? lists.bins_of(job_index)[digit * radix + threadIdx.x] : 0;
#pragma unroll
    for (int u = 0; u < Items; ++u) staged.template column<0>()[ranks[u]] = keys[u];
    for_each_index<table::size, 1>([&]<int C>(constant<C>) {
      bits_of<decltype(*staged.template column<C>())> values[Items];
      load_column<Items, 32>(values, from.template column<C>(), begin, numbered_from, first, end, {});
#pragma unroll
      for (int u = 0; u < Items; ++u) staged.template column<C>()[ranks[u]] = values[u];
    });
    if (threadIdx.x < radix) {
      const u32 before = column.template sum_before<Batch>(tiles_before);
      // Nobody reads the last tile's sum, which its padding could carry into the state.
      column.publish(column.inclusive, end - tile_start > tile_size ? before + count : 0);
      offsets[threadIdx.x] = begin + job_start + before - digit_start[0];
    }
    __syncthreads();

    const table target = to;
    const auto write = [&](u32 i) {
      const auto items = staged.load(i);
      target.store(offsets[digits.Digit(get<0>(items))] + i, items);
    };
    if (end - tile_start >= tile_size) {
#pragma unroll
      for (int u = 0; u < Items; ++u) write(u * Threads + threadIdx.x);
    } else {
      for (u32 i = threadIdx.x; i < end - tile_start; i += Threads) write(i);
    }
  }
}

}  // namespace poolalgo::detail
