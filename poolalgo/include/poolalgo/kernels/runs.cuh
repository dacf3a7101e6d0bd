// One row for each run of equal keys, in one pass. A run's head writes its key and the total of the run before it, and
// one more head at the end closes the last run. As in a selection, rows wait in shared memory for the look-back.
//
// The output may be the input: the one key that a tile reads from the tile before it can only be replaced by itself.
#pragma once

#include <poolalgo/kernels/scan.cuh>

namespace poolalgo::detail {

template <int Rows, class... T>
__device__ staging<Rows, T...> staging_like(const row<T...>&);
template <int Rows, class Row>
using staging_of = decltype(staging_like<Rows>(Row{}));

// A warp's stretch of keys and its heads.
template <class Tiling, class... Key>
class run_stretch {
 public:
  template <class Orders>
  POOLALGO_DEVICE run_stretch(const key_heads<columns<Key...>, Orders>& source, i64 tile, i64 n)
      : start(Tiling::warp_start(tile)), filled(Tiling::filled(start, n)), keys_(source.keys, start, filled) {
    const int with_end = Tiling::filled(start, n + 1);
    has_end_ = with_end > filled;
    heads = source.template among<Tiling>(keys_, start, filled) | (Tiling::below(with_end) ^ Tiling::below(filled));
  }

  // Stages the heads' keys, and calls stage(rank, i) for each head among the thread's items.
  template <class Stage>
  POOLALGO_DEVICE void stage_heads(Stage stage) {
#pragma unroll
    for (int round = 0; round < Tiling::packs; ++round) {
      int rank = rank_flags(Tiling::of_round(heads, round), count);
#pragma unroll
      for (int i = round * Tiling::width; i < (round + 1) * Tiling::width; ++i) {
        if (heads >> i & 1) {
          staged_keys().put(rank, keys_[i]);
          stage(rank++, i);
        }
      }
    }
  }

  // Stores the keys after `earlier` others, and calls store(rank, run) for the run that each head closes.
  template <class Store>
  POOLALGO_DEVICE void store_runs(i64 earlier, columns<Key...> to, i64 capacity, Store store) const {
    store_stretch(earlier, count - has_end_, capacity, [&](int i, i64 run) { to.store(run, staged_keys()[i]); });
    store_stretch(earlier - 1, count, capacity, [&](int i, i64 run) {
      if (run >= 0) store(i, run);
    });
  }

  const i64 start;
  const int filled;
  u32 heads;
  int count = 0;  // Of the warp's heads, once they are staged.

 private:
  static POOLALGO_DEVICE auto& staged_keys() {
    __shared__ staging<Tiling::warp_items, Key...> stages[Tiling::warps];
    return stages[Tiling::warp()];
  }

  thread_rows<Tiling, Key...> keys_;
  bool has_end_;
};

template <class Tiling, class Count, class Heads, class Op, class Values, class... Key, class Totals>
POOLALGO_DEVICE void reduce_runs(length rows, const Heads& source, const Op& op, Values values,
                                 columns<Key...> keys_out, Totals totals, const sink& end, chain_state state) {
  using value = typename Op::value;
  using carried = since_head<Count, value>;
  __shared__ staging_of<Tiling::warp_items, value> stages[Tiling::warps];
  auto& stage = stages[Tiling::warp()];

  const i64 n = rows.get();
  const restarting<Op> across{op};
  tile_chain<Tiling, carried, restarting<Op>> chain(state, n + 1, carried{}, across);
  const auto reduce_tile = [&](i64 tile) {
    value items[Tiling::items];
    const i64 start = Tiling::warp_start(tile);
    load_lifted<Tiling, Op>(items, values, start, Tiling::filled(start, n));
    run_stretch<Tiling, Key...> runs(source, tile, n);
    const value total = scan_stretch<Tiling, true>(items, runs.heads, op);
    shift_stretch<Tiling>(items, total);
    runs.stage_heads([&](int rank, int i) { stage.put(rank, items[i]); });

    // The first head closes a run that began in an earlier stretch, and may have no item in this one.
    const bool starts_with_head = from_lane(runs.heads, 0) & 1;
    const carried before = chain.prefix(tile, {static_cast<Count>(runs.count), total});
    runs.store_runs(before.heads, keys_out, end.capacity, [&](int rank, i64 run) {
      value closed = stage[rank];
      if (rank == 0) closed = starts_with_head ? before.total : op(before.total, closed);
      op.store(totals, run, closed);
    });
  };
  chain.run(reduce_tile, [&](const carried& all) { end.commit(all.heads - 1); });
}

// A run's length is the distance between two heads. `lengths` has one column, or none if they are not wanted.
template <class Tiling, class Count, class Heads, class... Key, class... Length>
POOLALGO_DEVICE void encode_runs(length rows, const Heads& source, columns<Key...> keys_out, columns<Length...> lengths,
                                 const sink& end, chain_state state) {
  using carried = since_head<Count, Count>;
  __shared__ u16 stages[Tiling::warps][Tiling::warp_items];
  u16* places = stages[Tiling::warp()];

  const i64 n = rows.get();
  const add_counts add;
  const restarting<add_counts> across{add};
  tile_chain<Tiling, carried, restarting<add_counts>> chain(state, n + 1, carried{}, across);
  const auto encode_tile = [&](i64 tile) {
    run_stretch<Tiling, Key...> runs(source, tile, n);
    runs.stage_heads([&](int rank, int i) { places[rank] = Tiling::place(i); });
    __syncwarp();
    const Count open = Tiling::warp_items - (runs.count > 0 ? places[runs.count - 1] : 0);
    const carried before = chain.prefix(tile, {static_cast<Count>(runs.count), open});
    runs.store_runs(before.heads, keys_out, end.capacity, [&](int rank, i64 run) {
      if constexpr (sizeof...(Length) > 0) {
        const Count size = rank == 0 ? before.total + places[0] : places[rank] - places[rank - 1];
        lengths.store(run, {static_cast<Length>(size)...});
      }
    });
  };
  chain.run(encode_tile, [&](const carried& all) { end.commit(all.heads - 1); });
}

}  // namespace poolalgo::detail
