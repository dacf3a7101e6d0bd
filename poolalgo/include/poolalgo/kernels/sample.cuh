#pragma once

#include <poolalgo/kernels/partition_point.cuh>

namespace poolalgo::detail {

// `sums` are each row's running sums of its weights as integers. They are exact, so an item of weight 0 has no share of
// them. `draw` gives 64 random bits.
template <class Draw, class Out>
POOLALGO_DEVICE void sample(length rows, length width, i64 per_row, const f64* totals, const u64* sums,
                            const Draw& draw, Out* out, const fault_log& faults) {
  const i64 n = width.get();
  for (i64 i = grid_thread(); i < rows.get() * per_row; i += grid_threads()) {
    const i64 row = i / per_row;
    const f64 total = totals[row];
    const u64* const own = sums + row * n;
    if (total == 0 || total - total != 0) {
      faults.note(total == 0 ? fault::no_weight : fault::weights, row);
      out[i] = 0;
      continue;
    }
    const u64 point = __umul64hi(draw({}, i).first, own[n - 1]);
    out[i] = wide_partition_point<4>(0, n - 1, [&](i64 at) { return own[at] <= point; });
  }
}

}  // namespace poolalgo::detail
