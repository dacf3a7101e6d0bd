// Stable selection in one pass. Each warp packs its chosen rows in shared memory while it has them, and stores them
// when the look-back says where. By then all earlier tiles have been read, so the output may be the input.
#pragma once

#include <poolalgo/kernels/lookback.cuh>

namespace poolalgo::detail {

// The test of a mask, on its bits. `significant` leaves out a float's sign.
struct is_set {
  u64 significant;

  template <class Bits>
  POOLALGO_DEVICE row<bool> operator()(const row<Bits>& item) const {
    return {(item.first & static_cast<Bits>(significant)) != 0};
  }
};

// In place of the columns to move: the ones that are tested, or the rows' positions.
struct tested_rows {};
struct positions {};

// Where one side of the selection goes.
template <class... T>
struct side {
  columns<T...> to;
  sink end;
};
struct discard {};

template <class Tiling, class Count, class Test, class Tested, class Moved, class Rest, class... T>
POOLALGO_DEVICE void select(length rows, const Test& test, Tested tested, Moved moved, const side<T...>& kept,
                            const Rest& rest, lookback_state state) {
  constexpr bool by_position = is_same<Moved, positions>, keeps_rest = !is_same<Rest, discard>;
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
    const auto inputs = load_rows<Tiling>(tested, start, filled);
    const auto row_at = [&] {
      if constexpr (by_position) {
        return [](int i) { return row<u16>{static_cast<u16>(Tiling::place(i))}; };
      } else if constexpr (is_same<Moved, tested_rows>) {
        return [&](int i) { return inputs[i]; };
      } else {
        return [loaded = load_rows<Tiling>(moved, start, filled)](int i) { return loaded[i]; };
      }
    }();

    // Kept rows fill the stage from the front, and the rest from the back.
    const auto valid = Tiling::below(filled);
    int count = 0;
#pragma unroll
    for (int round = 0; round < Tiling::packs; ++round) {
      const int first = round * Tiling::width;
      u32 chosen = 0;
#pragma unroll
      for (int u = 0; u < Tiling::width; ++u) chosen |= u32(test(inputs[first + u]).first != 0) << u;
      chosen &= Tiling::of_round(valid, round);
      int rank = rank_flags(chosen, count);
#pragma unroll
      for (int u = 0; u < Tiling::width; ++u) {
        const bool keep = chosen >> u & 1;
        if (keep || keeps_rest) stage.put(keep ? rank : last - (Tiling::place(first + u) - rank), row_at(first + u));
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
