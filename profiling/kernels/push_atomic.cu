extern "C" __global__ void push_atomic(const float* values, float* kept, unsigned* count) {
  const float x = values[blockIdx.x * blockDim.x + threadIdx.x];
  if (x < 0.5f) kept[atomicAdd(count, 1u)] = x;
}
