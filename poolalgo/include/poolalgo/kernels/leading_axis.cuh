// Totals and scans along an axis that is not the last. A thread walks one chunk of one line, and its neighbours walk
// the neighbouring lines, so they read whole rows and nothing is transposed. The chunks' totals form shorter lines,
// which are treated in the same way. So the order of the work depends on nothing but the positions.
#pragma once

#include <poolalgo/kernels/reduce.cuh>

namespace poolalgo::detail {

// Lines in an array of the shape (outer, rows, inner), or in the totals of its chunks.
struct line_chunks {
  length outer, rows;
  i64 inner;
  i64 shift;          // An item stands for 2^shift rows,
  i64 step;           // and a chunk has 2^step items.
  i64 log_ways;       // So many chunks take turns at their rows, where the lines are few and any order will do.
  const i32* owners;  // If the lines are split: each row's segment. They do not decrease.
};

// An input, or an output, with a value for each chunk.
struct chunk_totals {
  u64* words;
};

template <class Value>
struct stored_values {
  const Value* values;

  POOLALGO_DEVICE stored_values stored() const { return *this; }
  POOLALGO_DEVICE Value load(i64 index) const { return values[index]; }
};

template <int Loads, bool IsSplit, bool TakesTurns = false>
class chunk {
 public:
  template <class Body>
  static POOLALGO_DEVICE void for_each(const line_chunks& lines, Body body) {
    const i64 rows = lines.rows.get(), n = -(-rows >> lines.shift), chunks = larger(-(-n >> lines.step), 1ll);
    for (i64 number = grid_thread(); number < lines.outer.get() * chunks * lines.inner; number += grid_threads()) {
      body(chunk(lines, rows, n, chunks, number));
    }
  }

  i64 number;  // Its place among the totals.
  i64 begin;
  int size;

  // That of the last row behind its item `u`.
  POOLALGO_DEVICE i32 owner(int u) const {
    return IsSplit ? lines_.owners[smaller((begin + u + 1) << lines_.shift, rows_) - 1] : 0;
  }
  POOLALGO_DEVICE i64 position(int u) const { return begin + u * ways_; }
  POOLALGO_DEVICE i64 index(int u) const { return start_ + u * stride_; }
  // Where the items of its last segment begin.
  POOLALGO_DEVICE int last_part() const {
    return IsSplit && size > 0 ? partition_point(0, size - 1, [&](int u) { return owner(u) < owner(size - 1); }) : 0;
  }
  // The total of its first segment's items in earlier chunks.
  template <class Value>
  POOLALGO_DEVICE partial<Value> carried(chunk_totals scanned) const {
    if (begin == 0 || owner(-1) != owner(0)) return {};
    return {reinterpret_cast<const Value*>(scanned.words)[number - lines_.inner], true};
  }

  // Calls body(u, owner, value) for its items from `first` to `end - 1`, in order.
  template <class Reducer, class Input, class Body>
  POOLALGO_DEVICE void visit(int first, int end, const Reducer& reducer, const Input& input, Body body) const {
    constexpr bool has_totals = is_same<Input, chunk_totals>;
    const auto stored = [&] {
      if constexpr (has_totals) {
        return stored_values<typename Reducer::value>{reinterpret_cast<typename Reducer::value*>(input.words)};
      } else {
        return input.stored();
      }
    }();
    const auto visit_next = [&]<int Count>(constant<Count>) {
      decltype(stored.load(0)) loaded[Count];
      i32 owners[Count];
#pragma unroll
      for (int l = 0; l < Count; ++l) loaded[l] = stored.load(index(first + l)), owners[l] = owner(first + l);
#pragma unroll
      for (int l = 0; l < Count; ++l, ++first) {
        if constexpr (has_totals) {
          body(first, owners[l], loaded[l]);
        } else {
          body(first, owners[l], reducer.item(input.map(loaded[l], index(first)), position(first)));
        }
      }
    };
#pragma unroll 1
    while (first + Loads <= end) visit_next(constant<Loads>{});
#pragma unroll 1
    while (Loads > 4 && first + 4 <= end) visit_next(constant<4>{});
#pragma unroll 1
    while (first < end) visit_next(constant<1>{});
  }

 private:
  POOLALGO_DEVICE chunk(const line_chunks& lines, i64 rows, i64 n, i64 chunks, i64 number)
      : number(number), lines_(lines), rows_(rows) {
    const i64 band = number / lines.inner, outer = band / chunks;
    const i64 own = band - outer * chunks, first = own >> lines.log_ways << lines.log_ways;
    ways_ = TakesTurns && (first + (1 << lines.log_ways)) << lines.step <= n ? 1 << lines.log_ways : 1;
    begin = ways_ > 1 ? (first << lines.step) + own - first : own << lines.step;
    size = smaller(n - (own << lines.step), 1ll << lines.step);
    start_ = (outer * n + begin - band) * lines.inner + number;
    stride_ = ways_ * lines.inner;
  }

  const line_chunks& lines_;
  i64 rows_, start_, stride_;
  int ways_;
};

// The total of each chunk's last segment.
template <int Loads, bool IsSplit, bool TakesTurns, class Reducer, class Input, class Out>
POOLALGO_DEVICE void fold_chunks(const line_chunks& lines, const Reducer& reducer, const Input& input, Out out) {
  using Value = typename Reducer::value;
  const auto follow = [&](const Value& a, const Value& b) {
    return is_same<Input, chunk_totals> ? reducer(a, b) : reducer.follow(a, b);
  };
  chunk<Loads, IsSplit, TakesTurns && Reducer::commutes>::for_each(lines, [&](const auto& own) {
    partial<Value> total{};
    own.visit(own.last_part(), own.size, reducer, input, [&](int, i32, const Value& item) { total.add(follow, item); });
    if constexpr (is_same<Out, chunk_totals>) {
      reinterpret_cast<Value*>(out.words)[own.number] = total.value;
    } else {
      reducer.finish(out, own.number, total, 0);
    }
  });
}

// `carries` has the scan of what `fold_chunks` gave. A thread reads each item before it writes it.
template <int Loads, bool IsSplit, bool, class Op, class Input, class Out>
POOLALGO_DEVICE void scan_chunks(const line_chunks& lines, const total_reducer<Op>& reducer, const Input& input,
                                 chunk_totals carries, Out out, i64 exclusive) {
  using Value = typename Op::value;
  const Op& op = reducer.op;
  const Value initial = op.initial();
  chunk<Loads, IsSplit>::for_each(lines, [&](const auto& own) {
    if (own.size == 0) return;
    auto total = own.template carried<Value>(carries);
    i32 segment = own.owner(0);
    own.visit(0, own.size, reducer, input, [&](int u, i32 owner, const Value& item) {
      if (owner != segment) total.present = false, segment = owner;
      auto shown = total;
      total.add(op, item);
      if constexpr (is_same<Out, chunk_totals>) {
        reinterpret_cast<Value*>(out.words)[own.index(u)] = total.value;
      } else {
        if (!exclusive) shown = total;
        op.store(out, own.index(u), !shown.present ? initial : op.has_init ? op(initial, shown.value) : shown.value);
      }
    });
  });
}

}  // namespace poolalgo::detail
