// A C++ user's program: it pushes to a vector over its own memory, sorts that, and prints it.
#include <cstdint>
#include <cstdio>
#include <poolalgo/sort.cuh>
#include <poolalgo/vector.cuh>

constexpr int capacity = 8;

struct memory {
  float keys[capacity];
  int values[capacity];
  std::int64_t count, dropped;
};

__global__ void push_and_sort(poolalgo::vector<float, int> rows, memory* own) {
  const int i = threadIdx.x;
  if (i < 3) rows.push_back(10.f - i, i);
  __syncthreads();
  rows.block_push_back(i >= 20, 30.f - i, i);
  __syncthreads();
  poolalgo::warp_sort_by_key<capacity>(own->keys, own->values, rows.size());
}

int main() {
  memory *own, result;
  if (cudaMalloc(&own, sizeof(memory)) != cudaSuccess) return 1;
  cudaMemset(own, 0, sizeof(memory));
  push_and_sort<<<1, 32>>>({own->keys, own->values, capacity, &own->count, &own->dropped}, own);
  if (cudaMemcpy(&result, own, sizeof(memory), cudaMemcpyDeviceToHost) != cudaSuccess) return 1;
  std::printf("%d %d", static_cast<int>(result.count), static_cast<int>(result.dropped));
  for (const int value : result.values) std::printf(" %d", value);
  return cudaFree(own) != cudaSuccess;
}
