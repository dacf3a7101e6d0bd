#include <poolalgo/vector.cuh>

extern "C" __global__ void push_thread(const float* values, poolalgo::vector<float> kept) {
  const float x = values[blockIdx.x * blockDim.x + threadIdx.x];
  if (x < 0.5f) kept.push_back(x);
}

extern "C" __global__ void push_block(const float* values, poolalgo::vector<float> kept) {
  const float x = values[blockIdx.x * blockDim.x + threadIdx.x];
  kept.block_push_back(x < 0.5f, x);
}
