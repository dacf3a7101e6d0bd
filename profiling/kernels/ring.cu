// A user's simulation: items on a ring of 2^32 places push their neighbours away. It is all in integers, so that every
// contender must reach exactly the same state.

// One thread an item.
extern "C" __global__ void update(unsigned* position, const int* force, unsigned* keys, unsigned* ids) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  position[i] += unsigned(force[i]) << 16;
  keys[i] = position[i];
  ids[i] = i;
}

// One warp an item. Its force is the number of neighbours behind it, less the number ahead.
extern "C" __global__ void all_pairs(const unsigned* keys, const unsigned* ids, int* force, int n, int radius) {
  const int i = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  const int lane = threadIdx.x % 32;
  int total = 0;
  for (int j = lane; j < n; j += 32) {
    const int gap = int(keys[i] - keys[j]);
    total += (gap > 0 && gap < radius) - (gap < 0 && gap > -radius);
  }
  for (int step = 16; step > 0; step /= 2) total += __shfl_down_sync(~0u, total, step);
  if (lane == 0) force[ids[i]] = total;
}
