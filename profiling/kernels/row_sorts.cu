// Each kernel sorts `rows` rows of `n` pairs out of place. Blocks have 128 threads.
#include <poolalgo/sort.cuh>

constexpr int threads = 128;
constexpr int max_items = 123;

// Copies one row, shared among `stride` threads of which this is number `first`.
__device__ void copy_row(const double* keys, const int* values, double* keys_out, int* values_out, int n, int first,
                         int stride) {
  for (int i = first; i < n; i += stride) {
    keys_out[i] = keys[i];
    values_out[i] = values[i];
  }
}

extern "C" __global__ void thread_rows(const double* keys, const int* values, double* keys_out, int* values_out,
                                       int rows, int n) {
  const int row = blockIdx.x * threads + threadIdx.x;
  if (row >= rows) return;
  double row_keys[max_items];
  int row_values[max_items];
  copy_row(keys + row * n, values + row * n, row_keys, row_values, n, 0, 1);
  poolalgo::thread_sort_by_key(row_keys, row_values, n);
  copy_row(row_keys, row_values, keys_out + row * n, values_out + row * n, n, 0, 1);
}

extern "C" __global__ void warp_rows(const double* keys, const int* values, double* keys_out, int* values_out, int rows,
                                     int n) {
  __shared__ double block_keys[threads / 32][max_items];
  __shared__ int block_values[threads / 32][max_items];
  const int row = (blockIdx.x * threads + threadIdx.x) / 32;
  if (row >= rows) return;
  double* row_keys = block_keys[threadIdx.x / 32];
  int* row_values = block_values[threadIdx.x / 32];
  copy_row(keys + row * n, values + row * n, row_keys, row_values, n, threadIdx.x % 32, 32);
  __syncwarp();
  poolalgo::warp_sort_by_key<max_items>(row_keys, row_values, n);
  __syncwarp();
  copy_row(row_keys, row_values, keys_out + row * n, values_out + row * n, n, threadIdx.x % 32, 32);
}

extern "C" __global__ void block_rows(const double* keys, const int* values, double* keys_out, int* values_out,
                                      int rows, int n) {
  __shared__ double row_keys[max_items];
  __shared__ int row_values[max_items];
  const int row = blockIdx.x;
  if (row >= rows) return;
  copy_row(keys + row * n, values + row * n, row_keys, row_values, n, threadIdx.x, threads);
  __syncthreads();
  poolalgo::block_sort_by_key<threads, max_items>(row_keys, row_values, n);
  __syncthreads();
  copy_row(row_keys, row_values, keys_out + row * n, values_out + row * n, n, threadIdx.x, threads);
}
