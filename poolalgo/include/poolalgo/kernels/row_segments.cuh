// Totals of segments of rows that have several items. A thread adds up one column of one segment. So that a long
// segment does not hold it up, chunks of rows that lie within a segment are added up first, and chunks of those.
#pragma once

#include <poolalgo/kernels/leading_axis.cuh>

namespace poolalgo::detail {

template <class Op, class Input, bool HasOrder, int Step>
struct segment_rows {
  using value = typename Op::value;
  static constexpr int step = Step, max_levels = 31 / Step;
  segments split;
  i64 inner;
  Op op;
  Input input;
  const u32* order;         // Where each row is.
  u64* totals[max_levels];  // Those at `level` are of chunks of 2^(step * (level + 1)) rows.

  // Adds one column of the rows from `first` to `end - 1`.
  template <int Loads>
  POOLALGO_DEVICE void add_rows(partial<value>& total, i64 column, u32 first, u32 end) const {
#pragma unroll 1
    for (; first < end; first += Loads) {
      const int count = end - first;
      u32 ordered[Loads];
      const auto place = [&](int u) {
        return HasOrder ? ordered[u] * inner + column : first * inner + column + u * inner;
      };
      decltype(input.stored().load(0)) loaded[Loads] = {};
#pragma unroll
      for (int u = 0; u < Loads; ++u) ordered[u] = HasOrder && u < count ? order[first + u] : 0;
#pragma unroll
      for (int u = 0; u < Loads; ++u) {
        if (u < count) loaded[u] = input.stored().load(place(u));
      }
#pragma unroll
      for (int u = 0; u < Loads; ++u) {
        if (u < count) total.add(op, op.lift(input.map(loaded[u], place(u))));
      }
    }
  }
};

template <int Loads, class Rows>
POOLALGO_DEVICE void fold_inner_chunks(const Rows& rows) {
  const segment_list list = rows.split.get();
  const i64 n = list.count > 0 ? (list.items >> rows.step) * rows.inner : 0;
  for (i64 i = grid_thread(); (i & -32) < n; i += grid_threads()) {
    const i64 number = i / rows.inner, begin = number << rows.step, end = (number + 1) << rows.step;
    const auto is_before = [&](i64 at) { return list.offset(at) <= begin; };
    const i64 next = rows.inner % 32 == 0 ? warp_partition_point(0, list.count, is_before)
                                          : partition_point(0ll, list.count, is_before);
    if (i >= n || next == 0 || list.offset(next) < end) continue;
    partial<typename Rows::value> total{};
    rows.template add_rows<Loads>(total, i - number * rows.inner, begin, end);
    reinterpret_cast<typename Rows::value*>(rows.totals[0])[i] = total.value;
  }
}

template <int Loads, class Rows, class Out>
POOLALGO_DEVICE void total_segments(const Rows& rows, Out out, const sink& result) {
  using Value = typename Rows::value;
  const segment_list list = rows.split.get();
  const auto& op = rows.op;
  if (grid_thread() == 0) result.commit(list.count);
  for (i64 i = grid_thread(); i < list.count * rows.inner; i += grid_threads()) {
    const i64 segment = i / rows.inner, column = i - segment * rows.inner;
    const span own = list.bounds(segment);
    if (segment >= result.capacity) continue;
    partial<Value> total{};
    for (u32 begin = own.begin, end = own.end; begin < end;) {
      // The largest chunks that begin here and fit, up to where a larger one fits.
      constexpr int step = Rows::step;
      const int level = smaller(__ffs(begin | 1u << 31) - 1, 31 - __clz(end - begin)) / step;
      const int shift = level * step;
      const u64 larger_size = 1ull << (shift + step), larger_begin = (begin | (larger_size - 1)) + 1;
      const u32 stop = larger_begin + larger_size <= end ? larger_begin : end >> shift << shift;
      if (level == 0) {
        rows.template add_rows<Loads>(total, column, begin, stop);
      } else {
        const Value* const totals = reinterpret_cast<const Value*>(rows.totals[level - 1]) + column;
#pragma unroll 4
        for (u32 at = begin >> shift; at < stop >> shift; ++at) total.add(op, totals[at * rows.inner]);
      }
      begin = stop;
    }
    op.store(out, i, !total.present ? op.initial() : op.has_init ? op(op.initial(), total.value) : total.value);
  }
}

}  // namespace poolalgo::detail
