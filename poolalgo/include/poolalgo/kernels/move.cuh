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

POOLALGO_DEVICE void copy_rows(length rows, i64 row_bytes, const u8* source, u8* target, placement place) {
  const i64 first = place.skipped.get();
  const i64 bytes = smaller(rows.get(), place.capacity - first) * row_bytes;
  target += first * row_bytes;
  with_widest_word(reinterpret_cast<u64>(source) | reinterpret_cast<u64>(target), [&]<class Word>(Word) {
    constexpr int unroll = 4;
    const i64 words = bytes / sizeof(Word);
    for (i64 base = blockIdx.x * i64(blockDim.x * unroll) + threadIdx.x; base < words;
         base += grid_threads() * unroll) {
      Word held[unroll];
      for (int u = 0; u < unroll; ++u) {
        if (base + u * blockDim.x < words) held[u] = reinterpret_cast<const Word*>(source)[base + u * blockDim.x];
      }
      for (int u = 0; u < unroll; ++u) {
        if (base + u * blockDim.x < words) reinterpret_cast<Word*>(target)[base + u * blockDim.x] = held[u];
      }
    }
    if (const i64 i = words * sizeof(Word) + grid_thread(); i < bytes) target[i] = source[i];
  });
}

struct strided_axes {
  static constexpr int most = 8;
  i64 item_bytes, rank;
  i64 extent[most], source[most], target[most];
};

POOLALGO_DEVICE void copy_strided(length rows, const strided_axes& axes, const u8* source, u8* target,
                                  placement place) {
  const i64 first = place.skipped.get();
  i64 items = smaller(rows.get(), place.capacity - first);
  u64 multiple = reinterpret_cast<u64>(source) | reinterpret_cast<u64>(target) | axes.item_bytes;
  for (int axis = 0; axis < axes.rank; ++axis) {
    if (axis > 0) items *= axes.extent[axis];
    multiple |= axes.source[axis] | axes.target[axis];
  }
  for (i64 item = grid_thread(); item < items; item += grid_threads()) {
    i64 rest = item, read = 0, written = 0;
    for (int axis = axes.rank - 1; axis > 0; --axis) {
      const i64 index = rest % axes.extent[axis];
      rest /= axes.extent[axis];
      read += index * axes.source[axis];
      written += index * axes.target[axis];
    }
    read += rest * axes.source[0];
    written += (first + rest) * axes.target[0];
    with_widest_word(multiple, [&]<class Word>(Word) {
#pragma unroll 1
      for (i64 at = 0; at < axes.item_bytes; at += sizeof(Word)) {
        *reinterpret_cast<Word*>(target + written + at) = *reinterpret_cast<const Word*>(source + read + at);
      }
    });
  }
}

template <class Index>
POOLALGO_DEVICE void take_rows(length rows, i64 row_bytes, const u8* source, const Index* indices, u8* target) {
  with_widest_word(reinterpret_cast<u64>(source) | reinterpret_cast<u64>(target) | row_bytes, [&]<class Word>(Word) {
    constexpr int unroll = 4;
    const i64 width = row_bytes / sizeof(Word), words = rows.get() * width;
    for (i64 base = blockIdx.x * i64(blockDim.x * unroll) + threadIdx.x; base < words;
         base += grid_threads() * unroll) {
      Word held[unroll];
      for (int u = 0; u < unroll; ++u) {
        const i64 i = smaller(base + u * blockDim.x, words - 1), row = width == 1 ? i : i / width;
        held[u] = reinterpret_cast<const Word*>(source)[i + (static_cast<i64>(indices[row]) - row) * width];
      }
      for (int u = 0; u < unroll; ++u) {
        if (base + u * blockDim.x < words) reinterpret_cast<Word*>(target)[base + u * blockDim.x] = held[u];
      }
    }
  });
}

POOLALGO_DEVICE void clear_bytes(i64 bytes, u8* target) {
  with_widest_word(reinterpret_cast<u64>(target), [&]<class Word>(Word zero) {
    const i64 words = bytes / sizeof(Word);
    for (i64 i = grid_thread(); i < words; i += grid_threads()) reinterpret_cast<Word*>(target)[i] = zero;
    if (const i64 i = words * sizeof(Word) + grid_thread(); i < bytes) target[i] = 0;
  });
}

template <class T, class Source>
POOLALGO_DEVICE void fill(length rows, i64 width, T* target, scalar<T, Source> value) {
  const i64 n = rows.get() * width;
  const T item = value.get();
  for (i64 i = grid_thread(); i < n; i += grid_threads()) target[i] = item;
}

// Item i is first + i * step, worked out in Wide.
template <class T, class Wide>
POOLALGO_DEVICE void count_up(length rows, T* target, scalar<Wide> first, scalar<Wide> step) {
  const i64 n = rows.get();
  for (i64 i = grid_thread(); i < n; i += grid_threads()) {
    target[i] = static_cast<T>(first.get() + static_cast<Wide>(i) * step.get());
  }
}

template <class... Scalars, class... T>
POOLALGO_DEVICE void append_row(length rows, const row<Scalars...>& items, columns<T...> target, const sink& to) {
  const i64 n = rows.get();
  row<T...> values;
  for_each_index<sizeof...(T)>([&]<int C>(constant<C>) { get<C>(values) = get<C>(items).get(); });
  if (n < to.capacity) target.store(n, values);
  to.commit(n + 1);
}

POOLALGO_DEVICE void commit_sum(length a, length b, const sink& to) { to.commit(a.get() + b.get()); }

POOLALGO_DEVICE void commit_product(length rows, i64 factor, const sink& to) { to.commit(rows.get() * factor); }

}  // namespace poolalgo::detail
