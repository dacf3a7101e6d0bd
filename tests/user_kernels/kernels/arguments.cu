// The kernels of the tests of Kernel: one for each kind of parameter.
#include <cuda/std/tuple>
#include <poolalgo/vector.cuh>

template <class T>
__global__ void add(T* __restrict__ out, const T* x, T amount, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = (x ? x[i] : 0) + amount;
}

struct settings {
  char letter;
  double scale;
  short pair[2];
};

__global__ void echo(double* out, bool a, signed char b, float c, unsigned long long d, settings e, double2 f) {
  const double all[] = {1. * a, 1. * b, c, 1. * d, 1. * e.letter, e.scale, 1. * e.pair[1], f.x, f.y};
  for (const double value : all) *out++ = value;
}

__global__ void combine(cuda::std::tuple<double*, const short*, const float*> columns) {
  auto [out, a, b] = columns;
  out[threadIdx.x] = a[threadIdx.x] - b[threadIdx.x];
}

__global__ void append(poolalgo::vector<float3, int> rows, const float4* source) {
  const float4 item = source[threadIdx.x];
  rows.push_back({item.x, item.y, item.z}, item.w);
}

__global__ void append_id(poolalgo::vector<int> ids) { ids.push_back(threadIdx.x); }

// Reports the launch's shape, through the last word of its dynamic shared memory.
__global__ void __launch_bounds__(64) shape(unsigned* out, int words) {
  extern __shared__ unsigned staged[];
  if (threadIdx.x + threadIdx.y + threadIdx.z + blockIdx.x + blockIdx.y + blockIdx.z != 0) return;
  volatile unsigned& last = staged[words - 1];
  const unsigned all[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
  for (const unsigned extent : all) last = extent, *out++ = last;
}

__global__ void double_rows(poolalgo::vector<int> rows) {
  const long long i = 1ll * blockIdx.x * blockDim.x + threadIdx.x;
  if (i < rows.size()) rows[i] *= 2;
}
