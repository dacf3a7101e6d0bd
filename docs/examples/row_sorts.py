"""Each thread sorts its own 123 pairs inside a kernel; beside it the form in which a warp does, and what each costs."""

import time

import numpy as np

import poolalgo as pa

SOURCE = r"""
#include <poolalgo/sort.cuh>

constexpr int most = 123;

__global__ void by_thread(const double* in, double* out, int* order, int rows, int n) {
  const long long row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  double keys[most];
  int values[most];
  for (int i = 0; i < n; ++i) keys[i] = in[row * n + i], values[i] = i;
  poolalgo::thread_sort_by_key(keys, values, n);
  for (int i = 0; i < n; ++i) out[row * n + i] = keys[i], order[row * n + i] = values[i];
}

__global__ void by_warp(const double* in, double* out, int* order, int rows, int n) {
  __shared__ double keys[4][most];
  __shared__ int values[4][most];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const long long row = blockIdx.x * 4ll + warp;
  if (row >= rows) return;
  for (int i = lane; i < n; i += 32) keys[warp][i] = in[row * n + i], values[warp][i] = i;
  poolalgo::warp_sort_by_key<most>(keys[warp], values[warp], n);
  for (int i = lane; i < n; i += 32) out[row * n + i] = keys[warp][i], order[row * n + i] = values[warp][i];
}
"""
ROWS_PER_BLOCK = {"thread": 128, "warp": 4}


def build(table, form):
    """Returns a function that sorts each row of `table` (at most 123 wide), and returns the (keys, order) arrays."""
    kernel = pa.Kernel(SOURCE, f"by_{form}")
    rows, n = table.shape
    source, keys, order = pa.asarray(table), pa.empty(table.shape, "f8"), pa.empty(table.shape, "i4")

    def run():
        kernel(-(-rows // ROWS_PER_BLOCK[form]), 128, (source, keys, order, rows, n))
        return keys, order

    return run


def main(rows=200_000, repeats=10):
    table = np.random.default_rng(0).random((rows, 123))
    with pa.configure(), pa.Stream() as stream:
        for form in ROWS_PER_BLOCK:
            run = build(table, form)
            run()  # Compiles.
            stream.synchronize()
            began = time.perf_counter()
            for _ in range(repeats):
                run()
            stream.synchronize()
            print(f"one {form} a row: {(time.perf_counter() - began) / repeats * 1e3:.2f} ms for {rows:,} rows")


if __name__ == "__main__":
    main()
