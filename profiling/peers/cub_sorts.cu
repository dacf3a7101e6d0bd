#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_select.cuh>
#include <cub/device/device_transform.cuh>

#include "entry.cuh"

PEER(sort_pairs_uint32, const uint32_t* keys, const uint32_t* values, uint32_t* keys_out, uint32_t* values_out,
     int64_t n, int64_t bits) {
  return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, keys_out, values, values_out, int(n), 0, int(bits),
                                         stream);
}

PEER(sort_pairs_uint64, const uint64_t* keys, const uint32_t* values, uint64_t* keys_out, uint32_t* values_out,
     int64_t n, int64_t bits) {
  return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, keys_out, values, values_out, int(n), 0, int(bits),
                                         stream);
}

PEER(sort_keys, const uint32_t* keys, uint32_t* out, int64_t n) {
  return cub::DeviceRadixSort::SortKeys(scratch, bytes, keys, out, int(n), 0, 32, stream);
}

PEER(unique, const uint32_t* keys, uint32_t* sorted, uint32_t* out, int64_t* count, int64_t n) {
  std::size_t sort_bytes = bytes;
  TRY(cub::DeviceRadixSort::SortKeys(scratch, sort_bytes, keys, sorted, int(n), 0, 32, stream));
  TRY(cub::DeviceSelect::Unique(scratch, bytes, sorted, out, count, n, stream));
  bytes = std::max(bytes, sort_bytes);
  return cudaSuccess;
}

struct pack {
  __device__ uint64_t operator()(uint32_t high, uint32_t low) const { return uint64_t{high} << 32 | low; }
};

struct unpack {
  __device__ cuda::std::tuple<uint32_t, uint32_t> operator()(uint64_t key) const {
    return {uint32_t(key >> 32), uint32_t(key)};
  }
};

// CUB sorts one array of keys, so two columns are packed into one and unpacked afterwards.
PEER(sort_two_keys, uint32_t* first, uint32_t* second, uint64_t* packed, uint64_t* sorted, uint32_t* first_out,
     uint32_t* second_out, int64_t n) {
  if (scratch) TRY(cub::DeviceTransform::Transform(cuda::std::tuple{first, second}, packed, int(n), pack{}, stream));
  TRY(cub::DeviceRadixSort::SortKeys(scratch, bytes, packed, sorted, int(n), 0, 64, stream));
  if (!scratch) return cudaSuccess;
  return cub::DeviceTransform::Transform(cuda::std::tuple{sorted}, cuda::std::tuple{first_out, second_out}, int(n),
                                         unpack{}, stream);
}
