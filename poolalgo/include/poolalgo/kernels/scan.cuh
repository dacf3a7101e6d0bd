// Scans in one pass. Each warp scans its tile in registers, and puts the look-back's prefix in front. Segments are
// flags on the flat array, so their lengths do not affect the balance of the work.
#pragma once

#include <poolalgo/kernels/heads.cuh>
#include <poolalgo/kernels/lanes.cuh>
#include <poolalgo/kernels/lookback.cuh>
#include <poolalgo/kernels/operators.cuh>

namespace poolalgo::detail {

// What a tile passes on when scans start anew at heads: how many it has, and the total from the last one on.
template <class Count, class Value>
struct since_head {
  Count heads;
  Value total;
};

template <class Op>
struct restarting {
  const Op& op;

  template <class Carried>
  POOLALGO_DEVICE Carried operator()(const Carried& earlier, Carried later) const {
    if (later.heads == 0) later.total = op(earlier.total, later.total);
    later.heads += earlier.heads;
    return later;
  }
};

// The inclusive scan of a warp's tile, in place, starting anew at `heads`. Returns its last item.
template <class Tiling, bool HasHeads, class Value, class Op>
POOLALGO_DEVICE Value scan_warp_tile(Value (&items)[Tiling::items], u32 heads, const Op& op) {
  const int lane = Tiling::lane();
  Value carry = items[0];
#pragma unroll
  for (int round = 0; round < Tiling::packs; ++round) {
    Value* own = items + round * Tiling::width;
    const u32 flags = HasHeads ? Tiling::of_round(heads, round) : 0;
#pragma unroll
    for (int u = 1; u < Tiling::width; ++u) {
      if (!(flags >> u & 1)) own[u] = op(own[u - 1], own[u]);
    }
    const u32 lanes = HasHeads ? __ballot_sync(all_lanes, flags != 0) << (31 - lane) : 0;  // This one's is on top.
    Value through = scan_lanes(own[Tiling::width - 1], op, lanes == 0 ? lane : __clz(lanes));
    if (round > 0 && lanes == 0) through = op(carry, through);
    const Value before = from_previous_pack(through, carry);
    carry = from_lane(through, 31);
#pragma unroll
    for (int u = 0; u + 1 < Tiling::width; ++u) {
      if ((round > 0 || lane > 0) && (flags & ((2u << u) - 1)) == 0) own[u] = op(before, own[u]);
    }
    own[Tiling::width - 1] = through;
  }
  return carry;
}

// Moves each item of a warp's tile one place on, with `first` in front.
template <class Tiling, class Value>
POOLALGO_DEVICE void shift_warp_tile(Value (&items)[Tiling::items], Value first) {
#pragma unroll
  for (int round = 0; round < Tiling::packs; ++round) {
    Value* own = items + round * Tiling::width;
    const Value last = own[Tiling::width - 1];
#pragma unroll
    for (int u = Tiling::width - 1; u > 0; --u) own[u] = own[u - 1];
    own[0] = from_previous_pack(last, first);
    first = last;
  }
}

template <class Tiling, class Op, class In>
POOLALGO_DEVICE void load_lifted(typename Op::value (&items)[Tiling::items], const In& input, i64 start, int filled) {
  visit_rows<Tiling>(input, start, filled, [&](int i, const auto& loaded) { items[i] = Op::lift(loaded); });
}

template <class Tiling, class Count, class Op, class In, class Out>
POOLALGO_DEVICE void scan(length rows, const Op& op, const In& input, Out out, i64 exclusive, lookback_state state) {
  using value = typename Op::value;
  value seed = op.initial();
  if constexpr (Op::is_named) {
    if (!op.has_init) seed = op.identity();
  }
  const i64 n = rows.get();
  decoupled_lookback<Tiling, value, Op> lookback(state, n, seed, op);
  lookback.run([&](i64 tile) {
    const i64 start = Tiling::warp_start(tile);
    const int filled = Tiling::filled(start, n);
    value items[Tiling::items];
    load_lifted<Tiling, Op>(items, input, start, filled);
    lookback.prefetch(tile, input.stored());
    const value before = lookback.prefix(tile, scan_warp_tile<Tiling, false>(items, 0, op));
#pragma unroll
    for (value& item : items) item = op(before, item);
    if (exclusive) shift_warp_tile<Tiling>(items, start == 0 ? op.initial() : before);
    store_rows<Tiling>(out, start, filled, [&](int i) { return convert_row<typename Out::row_type>(items[i]); });
  });
}

template <class Tiling, class Count, class Op, class In, class Out, class Heads>
POOLALGO_DEVICE void scan_segments(length rows, i64 width, const Op& op, const In& input, Out out, const Heads& source,
                                   i64 exclusive, lookback_state state) {
  using value = typename Op::value;
  using carried = since_head<u32, value>;  // A warp's heads count as one, so this cannot wrap.
  constexpr bool has_outside = is_same<Heads, marked_heads>;
  const i64 n = rows.get() * width;
  const restarting<Op> across{op};
  decoupled_lookback<Tiling, carried, restarting<Op>> lookback(state, n, carried{}, across);
  lookback.run([&](i64 tile) {
    const i64 start = Tiling::warp_start(tile);
    const int filled = Tiling::filled(start, n);
    value items[Tiling::items];
    load_lifted<Tiling, Op>(items, input, start, filled);
    const u32 heads = source.template find<Tiling, Count>(start, filled);
    lookback.prefetch(tile, input.stored(), source.stored());
    u32 outside = 0;  // Items in no segment, which are only converted.
    if constexpr (has_outside) outside = source.template outside<Tiling>(start, filled);
    if (op.has_init) {
      const value initial = op.initial();
#pragma unroll
      for (int i = 0; i < Tiling::items; ++i) {
        if (heads >> i & 1) items[i] = op(initial, items[i]);
      }
    }
    const value total = scan_warp_tile<Tiling, true>(items, heads, op);
    const int first_head = min_of_warp(heads ? Tiling::place(__ffs(heads) - 1) : Tiling::warp_items);
    const value before = lookback.prefix(tile, {first_head < Tiling::warp_items, total}).total;

    const u32 continued = Tiling::below(first_head);
#pragma unroll
    for (int i = 0; i < Tiling::items; ++i) {
      if (continued >> i & 1) items[i] = op(before, items[i]);
    }
    if (exclusive) {
      shift_warp_tile<Tiling>(items, before);
      const value initial = op.initial();
#pragma unroll
      for (int i = 0; i < Tiling::items; ++i) {
        if (heads >> i & 1) items[i] = initial;
      }
    }

    const auto result = [&](int i) { return convert_row<typename Out::row_type>(items[i]); };
    if (has_outside && __any_sync(all_lanes, outside != 0)) {
      return store_singly<Tiling>(out, start, filled, [&](int i) {
        return outside >> i & 1 ? convert_row<typename Out::row_type>(input.load(start + Tiling::place(i))) : result(i);
      });
    }
    store_rows<Tiling>(out, start, filled, result);
  });
}

// The exclusive sum of the counts and one more item.
template <class Tiling, class Count, class In, class Out>
POOLALGO_DEVICE void offsets(length rows, const In& counts, columns<Out> out, const sink& end, lookback_state state) {
  const i64 n = rows.get();
  const add_counts add;
  decoupled_lookback<Tiling, u64, add_counts> lookback(state, n + 1, 0, add);
  const auto scan_tile = [&](i64 tile) {
    const i64 start = Tiling::warp_start(tile);
    const int filled = Tiling::filled(start, n);
    u64 items[Tiling::items];
    i64 negative = 0;
    visit_rows<Tiling>(counts, start, filled, [&](int i, const auto& loaded) {
      const i64 count = Tiling::place(i) < filled ? loaded.first : 0;
      if (count < 0) negative = count;
      items[i] = larger(count, 0ll);
    });
    lookback.prefetch(tile, counts.stored());
    if (negative < 0) end.faults.note(fault::negative_count, negative);
    const u64 total = scan_warp_tile<Tiling, false>(items, 0, add);
    shift_warp_tile<Tiling>(items, u64(0));
    const u64 before = lookback.prefix(tile, total);
    store_rows<Tiling>(out, start, Tiling::filled(start, smaller(n + 1, end.capacity)),
                       [&](int i) { return row<Out>{static_cast<Out>(before + items[i])}; });
  };
  lookback.run(scan_tile, [&](u64) { end.commit(n + 1); });
}

}  // namespace poolalgo::detail
