// Kernels that only move bytes. They choose their word size at run time, so each is compiled once for all types.
#pragma once

#include <poolalgo/kernels/common.cuh>

namespace poolalgo::detail {

// Calls body(Word{}) with the widest word, up to 16 bytes, that divides `multiple`.
template <class Body>
POOLALGO_DEVICE void with_widest_word(u64 multiple, Body body) {
  if (multiple % 16 == 0) return body(pack<u32, 4>{});
  if (multiple % 8 == 0) return body(u64{});
  if (multiple % 4 == 0) return body(u32{});
  if (multiple % 2 == 0) return body(u16{});
  body(u8{});
}

// Rows are written after the first `skipped` of a target that has room for `capacity`.
struct placement {
  length skipped;
  i64 capacity;
};

POOLALGO_DEVICE void copy_rows(length rows, i64 row_bytes, const u8* from, u8* to, placement place) {
  const i64 first = place.skipped.get();
  const i64 bytes = smaller(rows.get(), place.capacity - first) * row_bytes;
  to += first * row_bytes;
  with_widest_word(reinterpret_cast<u64>(from) | reinterpret_cast<u64>(to), [&]<class Word>(Word) {
    constexpr int unroll = 4;
    const i64 words = bytes / sizeof(Word);
    for (i64 base = blockIdx.x * i64(blockDim.x * unroll) + threadIdx.x; base < words;
         base += grid_threads() * unroll) {
      Word held[unroll];
      for (int u = 0; u < unroll; ++u) {
        if (base + u * blockDim.x < words) held[u] = reinterpret_cast<const Word*>(from)[base + u * blockDim.x];
      }
      for (int u = 0; u < unroll; ++u) {
        if (base + u * blockDim.x < words) reinterpret_cast<Word*>(to)[base + u * blockDim.x] = held[u];
      }
    }
    if (const i64 i = words * sizeof(Word) + grid_thread(); i < bytes) to[i] = from[i];
  });
}

struct strided_axes {
  static constexpr int most = 8;
  i64 item_bytes, rank;
  i64 extent[most], from[most], to[most];
};

POOLALGO_DEVICE void copy_strided(length rows, const strided_axes& axes, const u8* from, u8* to, placement place) {
  const i64 first = place.skipped.get();
  i64 items = smaller(rows.get(), place.capacity - first);
  u64 multiple = reinterpret_cast<u64>(from) | reinterpret_cast<u64>(to) | axes.item_bytes;
  for (int axis = 0; axis < axes.rank; ++axis) {
    if (axis > 0) items *= axes.extent[axis];
    multiple |= axes.from[axis] | axes.to[axis];
  }
  for (i64 item = grid_thread(); item < items; item += grid_threads()) {
    i64 rest = item, source = 0, target = 0;
    for (int axis = axes.rank - 1; axis > 0; --axis) {
      const i64 index = rest % axes.extent[axis];
      rest /= axes.extent[axis];
      source += index * axes.from[axis];
      target += index * axes.to[axis];
    }
    source += rest * axes.from[0];
    target += (first + rest) * axes.to[0];
    with_widest_word(multiple, [&]<class Word>(Word) {
#pragma unroll 1
      for (i64 at = 0; at < axes.item_bytes; at += sizeof(Word)) {
        *reinterpret_cast<Word*>(to + target + at) = *reinterpret_cast<const Word*>(from + source + at);
      }
    });
  }
}

template <class Index>
POOLALGO_DEVICE void take_rows(length rows, i64 row_bytes, const u8* from, const Index* indices, u8* to) {
  with_widest_word(reinterpret_cast<u64>(from) | reinterpret_cast<u64>(to) | row_bytes, [&]<class Word>(Word) {
    constexpr int unroll = 4;
    const i64 width = row_bytes / sizeof(Word), words = rows.get() * width;
    for (i64 base = blockIdx.x * i64(blockDim.x * unroll) + threadIdx.x; base < words;
         base += grid_threads() * unroll) {
      Word held[unroll];
      for (int u = 0; u < unroll; ++u) {
        const i64 i = smaller(base + u * blockDim.x, words - 1), row = width == 1 ? i : i / width;
        held[u] = reinterpret_cast<const Word*>(from)[i + (static_cast<i64>(indices[row]) - row) * width];
      }
      for (int u = 0; u < unroll; ++u) {
        if (base + u * blockDim.x < words) reinterpret_cast<Word*>(to)[base + u * blockDim.x] = held[u];
      }
    }
  });
}

template <class From, class To>
POOLALGO_DEVICE void convert(length rows, i64 width, const From* from, To* to) {
  const i64 n = rows.get() * width;
  for (i64 i = grid_thread(); i < n; i += grid_threads()) to[i] = static_cast<To>(from[i]);
}

POOLALGO_DEVICE void clear_bytes(i64 bytes, u8* to) {
  with_widest_word(reinterpret_cast<u64>(to), [&]<class Word>(Word zero) {
    const i64 words = bytes / sizeof(Word);
    for (i64 i = grid_thread(); i < words; i += grid_threads()) reinterpret_cast<Word*>(to)[i] = zero;
    if (const i64 i = words * sizeof(Word) + grid_thread(); i < bytes) to[i] = 0;
  });
}

template <class T, class Source>
POOLALGO_DEVICE void fill(length rows, T* to, scalar<T, Source> value) {
  const i64 n = rows.get();
  const T item = value.get();
  for (i64 i = grid_thread(); i < n; i += grid_threads()) to[i] = item;
}

// Item i is first + i * step, worked out in Wide.
template <class T, class Wide>
POOLALGO_DEVICE void count_up(length rows, T* to, scalar<Wide> first, scalar<Wide> step) {
  const i64 n = rows.get();
  for (i64 i = grid_thread(); i < n; i += grid_threads()) {
    to[i] = static_cast<T>(first.get() + static_cast<Wide>(i) * step.get());
  }
}

POOLALGO_DEVICE void commit_sum(length a, length b, const sink& to) { to.commit(a.get() + b.get()); }

}  // namespace poolalgo::detail
