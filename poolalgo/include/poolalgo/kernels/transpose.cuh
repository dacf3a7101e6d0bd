#pragma once

#include <poolalgo/kernels/common.cuh>

namespace poolalgo::detail {

// Transposes `count` matrices. Each block moves one word of the items of one tile, which is 2^log_width wide, through
// shared memory. The capacities give the matrices' shape: rows past the count are read as `padding`, and columns past
// the count are left out.
template <int Threads, int LogTile, class Word>
POOLALGO_DEVICE void transpose(length count, length rows, length columns, i64 item_words, i64 log_width, u64 padding,
                               const Word* source, Word* target) {
  constexpr int items = (1 << LogTile) / Threads;
  __shared__ Word tile[3 << (LogTile - 1)];  // Each row has one spare word, and at least two others.
  const int log_height = LogTile - log_width, width = 1 << log_width, height = 1 << log_height;
  const u32 words = item_words, across = -(-columns.capacity >> log_width), down = -(-rows.capacity >> log_height);
  const u32 number = blockIdx.x / words, band = number / across, matrix = band / down;
  if (matrix >= count.get()) return;
  const i64 top = i64(band % down) << log_height, left = i64(number % across) << log_width;
  const int all_rows = smaller<i64>(rows.capacity - top, height);
  const int real_rows = larger(0ll, smaller<i64>(rows.get() - top, height));
  const int real_columns = larger(0ll, smaller<i64>(columns.get() - left, width));
  const i64 start = matrix * rows.capacity * columns.capacity;
  source += (start + top * columns.capacity + left) * words + blockIdx.x % words;
  target += (start + left * rows.capacity + top) * words + blockIdx.x % words;

  Word held[items];
#pragma unroll
  for (int u = 0; u < items; ++u) {
    const int at = u * Threads + threadIdx.x, row = at >> log_width, column = at & (width - 1);
    held[u] = row < real_rows && column < real_columns ? source[(row * columns.capacity + column) * words] : padding;
  }
#pragma unroll
  for (int u = 0; u < items; ++u) {
    const int at = u * Threads + threadIdx.x;
    tile[at + (at >> log_width)] = held[u];
  }
  __syncthreads();
#pragma unroll
  for (int u = 0; u < items; ++u) {
    const int at = u * Threads + threadIdx.x, row = at & (height - 1), column = at >> log_height;
    if (row < all_rows && column < real_columns) {
      target[(column * rows.capacity + row) * words] = tile[row * (width + 1) + column];
    }
  }
}

}  // namespace poolalgo::detail
