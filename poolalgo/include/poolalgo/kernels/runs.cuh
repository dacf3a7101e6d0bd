// One row for each run of equal keys, in one pass. A run's head writes its key and the total of the run before it, and
// one more head at the end closes the last run. As in a selection, rows wait in shared memory for the look-back.
//
// The output may be the input: the one key that a tile reads from the tile before it can only be replaced by itself.
#pragma once

#include <poolalgo/kernels/lanes.cuh>
#include <poolalgo/kernels/scan.cuh>

namespace poolalgo::detail {

template <int Rows, class... T>
__device__ staging<Rows, T...> staging_like(const row<T...>&);
template <int Rows, class Row>
using staging_of = decltype(staging_like<Rows>(Row{}));

// Fills a `staging` from row `at` on. It steps pointers: an index would have each store work out its address anew.
template <class... T>
class staging_writer {
 public:
  template <int Rows>
  POOLALGO_DEVICE staging_writer(staging<Rows, T...>& stage, int at) {
    for_each_index<sizeof...(T)>([&]<int C>(constant<C>) { get<C>(next_) = get<C>(stage.held).items + at; });
  }
  POOLALGO_DEVICE void push(const row<T...>& items) {
    for_each_index<sizeof...(T)>([&]<int C>(constant<C>) { *get<C>(next_)++ = get<C>(items); });
  }

 private:
  row<T*...> next_;
};

// A warp's tile of keys and its heads.
template <class Tiling, class... Key>
class warp_runs {
 public:
  // Only starts the loads, so that the caller's own can go out before anything waits for these.
  template <class Heads>
  POOLALGO_DEVICE warp_runs(const Heads& source, i64 tile, i64 n)
      : start(Tiling::warp_start(tile)),
        filled(Tiling::filled(start, n)),
        with_end_(Tiling::filled(start, n + 1)),
        keys_(source.keys, start, filled),
        before_(source.key_before(start, filled)) {}

  template <class Heads>
  POOLALGO_DEVICE void find_heads(const Heads& source) {
    heads = source.template among<Tiling>(keys_, before_, start, filled) |
            (Tiling::below(with_end_) ^ Tiling::below(filled));
  }

  // Stages the key of each head among the thread's items, and row_at(i) at the same rank in `beside`.
  template <class RowAt, class... T>
  POOLALGO_DEVICE void stage_heads(staging<Tiling::warp_items, T...>& beside, RowAt row_at) {
    // One scan ranks several rounds, each in a field of the word.
    constexpr int bits = Tiling::round_items < 256 ? 8 : 16, fields = 32 / bits;
    u32 before = 0, all = 0;
#pragma unroll
    for (int round = 0; round < Tiling::packs; ++round) {
      if (round % fields == 0) {
        u32 own = 0;
#pragma unroll
        for (int f = 0; f < fields; ++f) {
          if (round + f < Tiling::packs) own += __popc(Tiling::of_round(heads, round + f)) << f * bits;
        }
        const u32 through = scan_lanes(own, add_counts{});
        before = through - own, all = from_lane(through, 31);
      }
      const auto field = [&](u32 word) { return word >> round % fields * bits & ((1u << bits) - 1); };
      staging_writer<Key...> keys(staged_keys(), count + field(before));
      staging_writer<T...> rows(beside, count + field(before));
      count += field(all);
#pragma unroll
      for (int i = round * Tiling::width; i < (round + 1) * Tiling::width; ++i) {
        if (heads >> i & 1) keys.push(keys_[i]), rows.push(row_at(i));
      }
    }
  }

  // Stores the keys after `earlier` others, and calls store(rank, run) for the run that each head closes.
  template <class Store>
  POOLALGO_DEVICE void store_runs(i64 earlier, columns<Key...> to, i64 capacity, Store store) const {
    store_run(earlier, count - (with_end_ - filled), capacity,
              [&](int i, i64 run) { to.store(run, staged_keys()[i]); });
    store_run(earlier - 1, count, capacity, [&](int i, i64 run) {
      if (run >= 0) store(i, run);
    });
  }

  const i64 start;
  const int filled;
  u32 heads = 0;
  int count = 0;  // Of the warp's heads, once they are staged.

 private:
  static POOLALGO_DEVICE auto& staged_keys() {
    __shared__ staging<Tiling::warp_items, Key...> stages[Tiling::warps];
    return stages[Tiling::warp()];
  }

  const int with_end_;
  thread_rows<Tiling, Key...> keys_;
  row<Key...> before_;
};

template <class Tiling, class Count, class Heads, class Op, class Values, class... Key, class Totals>
POOLALGO_DEVICE void reduce_runs(length rows, const Heads& source, const Op& op, const Values& values,
                                 columns<Key...> keys_out, Totals totals, const sink& end, lookback_state state) {
  using value = typename Op::value;
  using carried = since_head<Count, value>;
  __shared__ staging_of<Tiling::warp_items, value> stages[Tiling::warps];
  auto& stage = stages[Tiling::warp()];

  const i64 n = rows.get();
  const restarting<Op> across{op};
  decoupled_lookback<Tiling, carried, restarting<Op>> lookback(state, n + 1, carried{}, across);
  const auto reduce_tile = [&](i64 tile) {
    warp_runs<Tiling, Key...> runs(source, tile, n);
    value items[Tiling::items];
    load_lifted<Tiling, Op>(items, values, runs.start, runs.filled);
    lookback.prefetch(tile, source.stored(), values.stored());
    runs.find_heads(source);
    const value total = scan_warp_tile<Tiling, true>(items, runs.heads, op);
    shift_warp_tile<Tiling>(items, total);
    runs.stage_heads(stage, [&](int i) { return items[i]; });

    // The first head closes a run that began in an earlier warp tile, and may have no item in this one.
    const bool starts_with_head = from_lane(runs.heads, 0) & 1;
    const carried before = lookback.prefix(tile, {static_cast<Count>(runs.count), total});
    runs.store_runs(before.heads, keys_out, end.capacity, [&](int rank, i64 run) {
      value closed = stage[rank];
      if (rank == 0) closed = starts_with_head ? before.total : op(before.total, closed);
      op.store(totals, run, closed);
    });
  };
  lookback.run(reduce_tile, [&](const carried& all) { end.commit(all.heads - 1); });
}

// A run's length is the distance between two heads. `lengths` has one column, or none if they are not wanted.
template <class Tiling, class Count, class Heads, class... Key, class... Length>
POOLALGO_DEVICE void encode_runs(length rows, const Heads& source, columns<Key...> keys_out, columns<Length...> lengths,
                                 const sink& end, lookback_state state) {
  using carried = since_head<Count, Count>;
  __shared__ staging<Tiling::warp_items, u16> stages[Tiling::warps];
  auto& stage = stages[Tiling::warp()];
  const u16* places = stage.held.first.items;

  const i64 n = rows.get();
  const add_counts add;
  const restarting<add_counts> across{add};
  decoupled_lookback<Tiling, carried, restarting<add_counts>> lookback(state, n + 1, carried{}, across);
  const auto encode_tile = [&](i64 tile) {
    warp_runs<Tiling, Key...> runs(source, tile, n);
    lookback.prefetch(tile, source.stored());
    runs.find_heads(source);
    runs.stage_heads(stage, [](int i) { return row<u16>{u16(Tiling::place(i))}; });
    __syncwarp();
    const Count open = Tiling::warp_items - (runs.count > 0 ? places[runs.count - 1] : 0);
    const carried before = lookback.prefix(tile, {static_cast<Count>(runs.count), open});
    runs.store_runs(before.heads, keys_out, end.capacity, [&](int rank, i64 run) {
      if constexpr (sizeof...(Length) > 0) {
        const Count size = rank == 0 ? before.total + places[0] : places[rank] - places[rank - 1];
        lengths.store(run, {static_cast<Length>(size)...});
      }
    });
  };
  lookback.run(encode_tile, [&](const carried& all) { end.commit(all.heads - 1); });
}

// Gives each row the number of its run, and each run its first row. Either may be left out. Row i is the caller's row
// `order[i]`, if that is given.
template <class Tiling, class Count, class Heads, class Number, class First>
POOLALGO_DEVICE void number_runs(length rows, const Heads& source, u32* order, Number* numbers, First* firsts,
                                 i64 capacity, lookback_state state) {
  const i64 n = rows.get();
  const add_counts add;
  decoupled_lookback<Tiling, Count, add_counts> lookback(state, n, 0, add);
  lookback.run([&](i64 tile) {
    const i64 start = Tiling::warp_start(tile);
    const int filled = Tiling::filled(start, n);
    const auto places = load_rows<Tiling>(columns<u32>{order}, start, order != nullptr ? filled : 0);
    const u32 heads = source.template find<Tiling, Count>(start, filled);
    u32 through[Tiling::items];
#pragma unroll
    for (int i = 0; i < Tiling::items; ++i) through[i] = heads >> i & 1;
    const Count before = lookback.prefix(tile, scan_warp_tile<Tiling, false>(through, 0, add));
#pragma unroll
    for (int i = 0; i < Tiling::items; ++i) {
      if (Tiling::place(i) >= filled) continue;
      const i64 row = order != nullptr ? places[i].first : start + Tiling::place(i), run = before + through[i] - 1;
      if (numbers != nullptr) numbers[row] = run;
      if (firsts != nullptr && (heads >> i & 1) && run < capacity) firsts[run] = row;
    }
  });
}

}  // namespace poolalgo::detail
