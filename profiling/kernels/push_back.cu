#include <poolalgo/vector.cuh>

extern "C" __global__ void push_thread(const float* values, poolalgo::vector<float> kept) {
  const float x = values[blockIdx.x * blockDim.x + threadIdx.x];
  if (x < 0.5f) kept.push_back(x);
}

extern "C" __global__ void push_block(const float* values, poolalgo::vector<float> kept) {
  const float x = values[blockIdx.x * blockDim.x + threadIdx.x];
  kept.block_push_back(x < 0.5f, x);
}

extern "C" __global__ void push_block_of_8(const float* values, poolalgo::vector<float> kept) {
  float x[8];
  bool wanted[8];
  for (int i = 0; i < 8; ++i) {
    x[i] = values[(blockIdx.x * 8 + i) * blockDim.x + threadIdx.x];
    wanted[i] = x[i] < 0.5f;
  }
  kept.block_push_back(wanted, x);
}
