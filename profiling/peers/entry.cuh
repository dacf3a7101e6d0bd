// The calling convention of the C++ peers, which is CUB's: with a null `scratch`, an entry point only sets `bytes`.
// Integers arrive as int64 and are narrowed here, since 32-bit offsets are CUB's fastest form.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

using std::int32_t;
using std::int64_t;
using std::uint32_t;
using std::uint64_t;

#define PEER(name, ...)                                                                                 \
  extern "C" __attribute__((visibility("default"))) cudaError_t name(void* scratch, std::size_t& bytes, \
                                                                     cudaStream_t stream, __VA_ARGS__)

#define TRY(call)                                       \
  do {                                                  \
    if (const cudaError_t error = (call)) return error; \
  } while (false)

struct below_half {
  __device__ bool operator()(float x) const { return x < 0.5f; }
};
