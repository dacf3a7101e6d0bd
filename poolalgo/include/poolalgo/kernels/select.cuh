// Stable selection in one pass. Each warp packs its chosen rows in shared memory while it has them, and stores them
// when the look-back says where. By then all earlier tiles have been read, so the output may be the input.
#pragma once

#include <poolalgo/kernels/lookback.cuh>

namespace poolalgo::detail {

// Where one side of the selection goes.
template <class... T>
struct side {
  columns<T...> to;
  sink end;
};
struct discard {};

// An input row is a flag and then the items to move. With the flag alone, the rows' positions are moved.
template <class Tiling, class Count, class Input, class Rest, class... T>
POOLALGO_DEVICE void select(length rows, const Input& input, const side<T...>& kept, const Rest& rest,
                            lookback_state state) {
  using input_row = typename Input::row_type;
  constexpr bool by_position = input_row::size == 1, keeps_rest = !is_same<Rest, discard>;
  constexpr int last = Tiling::warp_items - 1;
  using stage_type = conditional<by_position, staging<last + 1, u16>, staging<last + 1, T...>>;
  __shared__ stage_type stages[Tiling::warps];
  stage_type& stage = stages[Tiling::warp()];

  const i64 n = rows.get();
  const add_counts add;
  decoupled_lookback<Tiling, Count, add_counts> lookback(state, n, 0, add);
  const auto select_tile = [&](i64 tile) {
    const i64 start = Tiling::warp_start(tile);
    const int filled = Tiling::filled(start, n);
    const auto loaded = load_rows<Tiling>(input.stored(), start, filled);
    lookback.prefetch(tile, input.stored());

    // Kept rows fill the stage from the front, and the rest from the back.
    const auto valid = Tiling::below(filled);
    int count = 0;
#pragma unroll
    for (int round = 0; round < Tiling::packs; ++round) {
      const int first = round * Tiling::width;
      input_row items[Tiling::width];
      u32 chosen = 0;
#pragma unroll
      for (int u = 0; u < Tiling::width; ++u) {
        items[u] = map_row(input, loaded, start, filled, first + u);
        chosen |= u32(items[u].first != 0) << u;
      }
      chosen &= Tiling::of_round(valid, round);
      int rank = rank_flags(chosen, count);
#pragma unroll
      for (int u = 0; u < Tiling::width; ++u) {
        const bool keep = chosen >> u & 1;
        const int place = Tiling::place(first + u), at = keep || !keeps_rest ? rank : last - (place - rank);
        if constexpr (by_position) {
          if (keep || keeps_rest) stage.put(at, {static_cast<u16>(place)});
        } else {
          if (keep || keeps_rest) stage.put(at, items[u].rest);
        }
        rank += keep;
      }
    }

    const i64 before = lookback.prefix(tile, count);
    const auto staged = [&](int at) -> row<T...> {
      if constexpr (by_position) {
        return {static_cast<T>(start + stage[at].first)...};
      } else {
        return stage[at];
      }
    };
    store_run(before, count, kept.end.capacity, [&](int i, i64 at) { kept.to.store(at, staged(i)); });
    if constexpr (keeps_rest) {
      const auto store = [&](int i, i64 at) { rest.to.store(at, staged(last - i)); };
      store_run(start - before, filled - count, rest.end.capacity, store);
    }
  };
  lookback.run(select_tile, [&](i64 total) {
    kept.end.commit(total);
    if constexpr (keeps_rest) rest.end.commit(n - total);
  });
}

}  // namespace poolalgo::detail
