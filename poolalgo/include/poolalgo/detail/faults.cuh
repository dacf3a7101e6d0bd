// How a kernel reports what only the GPU can see. backends/faults.py reads the record.
#pragma once

#include <poolalgo/detail/types.cuh>

namespace poolalgo::detail {

enum class fault : u64 { overflow = 1, index, offsets, unequal_counts, negative_count, edges, bits };

struct fault_log {
  u64* record;  // In pinned host memory; null when nobody listens.
  u64* stop;    // Ends the device loop that this kernel is part of; null outside a graph.
  u64 site;     // Which call this is.

  // A fault is one word, so a plain store is whole and needs no atomic across the bus.
  POOLALGO_DEVICE void note(fault kind, i64 value) const {
    if (record == nullptr) return;
    if (stop != nullptr) *static_cast<volatile u64*>(stop) = 1;
    constexpr i64 most = (1ll << 47) - 1;
    const u64 clipped = static_cast<u64>(larger(-most, smaller(value, most))) & ((1ull << 48) - 1);
    volatile u64* word = record;
    if (*word == 0) *word = static_cast<u64>(kind) << 60 | site << 48 | clipped;
  }
};

}  // namespace poolalgo::detail
