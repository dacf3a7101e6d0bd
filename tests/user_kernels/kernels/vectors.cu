// The kernels of the tests of <poolalgo/vector.cuh>.
#include <poolalgo/vector.cuh>

using rows = poolalgo::vector<int, double, unsigned char>;

__device__ int thread_id() {
  const int in_block = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  return blockIdx.x * blockDim.x * blockDim.y * blockDim.z + in_block;
}

// In round r, thread t pushes the row of i = r * threads + t if wanted[i].
__global__ void push(rows to, const bool* wanted, bool* fitted, int rounds, bool by_block) {
  const int threads = gridDim.x * blockDim.x * blockDim.y * blockDim.z;
  for (int i = thread_id(); i < rounds * threads; i += threads) {
    fitted[i] =
        by_block ? to.block_push_back(wanted[i], i, i / 2.0, i % 251) : wanted[i] && to.push_back(i, i / 2.0, i % 251);
  }
}

// Thread t pushes the rows of 3 * t to 3 * t + 2 that are wanted.
__global__ void push_three(rows to, const bool* wanted, int* fitted) {
  const int i = 3 * thread_id();
  const bool own[] = {wanted[i], wanted[i + 1], wanted[i + 2]};
  const int ids[] = {i, i + 1, i + 2};
  const double halves[] = {i / 2.0, (i + 1) / 2.0, (i + 2) / 2.0};
  unsigned char bytes[3];
  for (int k = 0; k < 3; ++k) bytes[k] = (i + k) % 251;
  fitted[thread_id()] = to.block_push_back(own, ids, halves, bytes);
}

// Lanes of a warp loop unequally often, in two branches, and push to different vectors from one instruction.
__global__ void push_diverged(poolalgo::vector<int> a, poolalgo::vector<int> b) {
  const int id = thread_id();
  if (id % 7 == 0) return;
  for (int i = 0; i < id % 4; ++i) {
    if (id % 5 == 0) {
      b.push_back(-4 * id - i);
    } else {
      ((id + i) % 3 == 0 ? a : b).push_back(4 * id + i);
    }
  }
}

__global__ void read_and_write(rows all, poolalgo::vector<const int> ids, long long* sizes) {
  const int i = thread_id();
  if (i == 0) sizes[0] = all.size(), sizes[1] = all.capacity();
  if (i >= ids.size()) return;
  auto [id, half, small] = all[i];
  half += ids[i] + id + small;
}
