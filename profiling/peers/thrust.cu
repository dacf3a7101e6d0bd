// Thrust at its best: temporaries come from scratch allocated ahead, and it waits only where it returns a count.
#include <thrust/binary_search.h>
#include <thrust/copy.h>
#include <thrust/execution_policy.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/zip_iterator.h>
#include <thrust/reduce.h>
#include <thrust/remove.h>
#include <thrust/scan.h>
#include <thrust/sort.h>
#include <thrust/transform.h>

#include <new>

#include "../kernels/ring.cu"
#include "entry.cuh"

namespace {

// Hands out scratch as a stack, which is how Thrust uses temporaries.
struct arena {
  using value_type = char;
  char* next;
  char* end;

  char* allocate(std::ptrdiff_t size) {
    const std::ptrdiff_t padded = (size + 255) / 256 * 256;
    if (padded > end - next) throw std::bad_alloc{};
    next += padded;
    return next - padded;
  }
  void deallocate(char* block, std::size_t) { next = block; }
};

// Thrust cannot say how much scratch it needs, so ask for more than any call below can take.
template <class Body>
cudaError_t with_policy(void* scratch, std::size_t& bytes, cudaStream_t stream, int64_t n, Body body) {
  if (!scratch) {
    bytes = 32 * n + (16 << 20);
    return cudaSuccess;
  }
  arena memory{static_cast<char*>(scratch), static_cast<char*>(scratch) + bytes};
  try {
    body(thrust::cuda::par_nosync(memory).on(stream));
  } catch (const thrust::system_error& error) {
    return cudaError_t(error.code().value());
  } catch (const std::bad_alloc&) {
    return cudaErrorMemoryAllocation;
  }
  return cudaGetLastError();
}

struct advance {
  float dt;
  __device__ float operator()(float x, float v) const { return x + v * dt; }
};

struct outside {
  template <class Particle>
  __device__ bool operator()(Particle particle) const {
    const float x = cuda::std::get<0>(particle);
    return !(x >= 0 && x < 1);
  }
};

struct cell_of {
  float cells;
  __device__ uint32_t operator()(float x) const { return uint32_t(x * cells); }
};

}  // namespace

// Thrust sorts in place only, so its time includes a copy of the input.
PEER(sort_pairs, const uint32_t* keys, const uint32_t* values, uint32_t* keys_out, uint32_t* values_out, int64_t n) {
  return with_policy(scratch, bytes, stream, n, [&](auto policy) {
    thrust::copy_n(policy, keys, n, keys_out);
    thrust::copy_n(policy, values, n, values_out);
    thrust::stable_sort_by_key(policy, keys_out, keys_out + n, values_out);
  });
}

PEER(select_if, const float* values, float* out, int64_t* host_count, int64_t n) {
  return with_policy(scratch, bytes, stream, n, [&](auto policy) {
    *host_count = thrust::copy_if(policy, values, values + n, out, below_half{}) - out;
  });
}

PEER(scan, const float* values, float* out, int64_t n) {
  return with_policy(scratch, bytes, stream, n,
                     [&](auto policy) { thrust::inclusive_scan(policy, values, values + n, out); });
}

PEER(sum, const float* values, float* host_total, int64_t n) {
  return with_policy(scratch, bytes, stream, n,
                     [&](auto policy) { *host_total = thrust::reduce(policy, values, values + n); });
}

// `ends` has one more item than there are cells, and its first stays zero.
PEER(particle_step, float* x, float* v, int64_t* host_count, uint32_t* cell, int32_t* ends, int32_t* counts,
     int64_t cells, double dt) {
  return with_policy(scratch, bytes, stream, *host_count, [&](auto policy) {
    const auto particles = thrust::make_zip_iterator(x, v);
    const thrust::counting_iterator<uint32_t> first_cell{0};
    int64_t& n = *host_count;
    thrust::transform(policy, x, x + n, v, x, advance{float(dt)});
    n = thrust::remove_if(policy, particles, particles + n, outside{}) - particles;
    thrust::transform(policy, x, x + n, cell, cell_of{float(cells)});
    thrust::stable_sort_by_key(policy, cell, cell + n, particles);
    thrust::upper_bound(policy, cell, cell + n, first_cell, first_cell + cells, ends + 1);
    thrust::transform(policy, ends + 1, ends + 1 + cells, ends, counts, cuda::std::minus<>{});
  });
}

PEER(ring_step, uint32_t* position, int32_t* force, uint32_t* keys, uint32_t* ids, int64_t n, int64_t radius,
     int64_t threads) {
  return with_policy(scratch, bytes, stream, n, [&](auto policy) {
    update<<<n / threads, threads, 0, stream>>>(position, force, keys, ids);
    thrust::stable_sort_by_key(policy, keys, keys + n, ids);
    all_pairs<<<n * 32 / threads, threads, 0, stream>>>(keys, ids, force, int(n), int(radius));
  });
}
