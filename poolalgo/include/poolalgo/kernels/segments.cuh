// Segments given by offsets, or by the rows of a 2-D array. algorithms/segments.py builds the argument.
#pragma once

#include <poolalgo/kernels/common.cuh>

namespace poolalgo::detail {

struct span {
  i64 begin, end;
  POOLALGO_DEVICE i64 size() const { return end - begin; }
};

// Segments whose counts have been read. Every position that it gives lies in 0..items, whatever the offsets hold.
struct segment_list {
  i64 count;  // Of segments.
  i64 items;  // In the flat array, inside a segment or not.
  const void* offsets;
  i64 offset_bytes;  // Negative for a signed type, and 0 for rows.
  i64 width;
  const fault_log& faults;

  POOLALGO_DEVICE bool are_rows() const { return offset_bytes == 0; }

  // Offset i, for i in 0..count and count > 0, as it is stored. One past 2^63 reads as negative, which is as bad.
  POOLALGO_DEVICE i64 unchecked(i64 i) const {
    if (are_rows()) return i * width;
    if (offset_bytes == 8 || offset_bytes == -8) return static_cast<const i64*>(offsets)[i];
    if (offset_bytes == -4) return static_cast<const i32*>(offsets)[i];
    if (offset_bytes == 4) return static_cast<const u32*>(offsets)[i];
    if (offset_bytes == -2) return static_cast<const i16*>(offsets)[i];
    if (offset_bytes == 2) return static_cast<const u16*>(offsets)[i];
    return offset_bytes < 0 ? i64(static_cast<const i8*>(offsets)[i]) : i64(static_cast<const u8*>(offsets)[i]);
  }
  // The same, clamped. It notes no fault.
  POOLALGO_DEVICE i64 offset(i64 i) const { return larger(0ll, smaller(unchecked(i), items)); }

  // Segment i < count. A bad one is empty and notes the fault, so some thread must ask for each segment. Around a bad
  // one, good segments may overlap: their sizes can then add up to more than `items`.
  POOLALGO_DEVICE span bounds(i64 i, bool notes = true) const {
    const i64 begin = unchecked(i), end = unchecked(i + 1);
    if (0 <= begin && begin <= end && end <= items) return {begin, end};
    if (notes) faults.note(fault::offsets, i, items);
    return {0, 0};
  }
};

// The kernel's argument. Call `get` once.
struct segments {
  length rows;     // Of the array that is split.
  length entries;  // Of the offsets.
  const void* offsets;
  i64 offset_bytes;
  i64 width;  // Items in a row: 1 with offsets.
  fault_log faults;

  POOLALGO_DEVICE segment_list get() const {
    const i64 n = rows.get();
    return {offset_bytes == 0 ? n : larger(entries.get() - 1, 0ll), n * width, offsets, offset_bytes, width, faults};
  }
};

}  // namespace poolalgo::detail
