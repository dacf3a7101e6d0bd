#include <cub/device/device_find.cuh>
#include <cub/device/device_merge.cuh>
#include <cub/device/device_partition.cuh>
#include <cub/device/device_select.cuh>
#include <cub/device/device_topk.cuh>
#include <cub/device/device_transform.cuh>
#include <cuda/iterator>

#include "entry.cuh"

PEER(select_if, const float* values, float* out, int64_t* count, int64_t n) {
  return cub::DeviceSelect::If(scratch, bytes, values, out, count, n, below_half{}, stream);
}

PEER(select_flagged, const float* values, const bool* mask, float* out, int64_t* count, int64_t n) {
  return cub::DeviceSelect::Flagged(scratch, bytes, values, mask, out, count, n, stream);
}

PEER(nonzero, const bool* mask, int64_t* out, int64_t* count, int64_t n) {
  return cub::DeviceSelect::Flagged(scratch, bytes, cuda::counting_iterator<int64_t>{0}, mask, out, count, n, stream);
}

// The rejected items fill `out` from its end, backwards.
PEER(partition, const float* values, float* out, int64_t* count, int64_t n) {
  return cub::DevicePartition::If(scratch, bytes, values, out, count, int(n), below_half{}, stream);
}

PEER(top_k, const float* keys, float* keys_out, int32_t* indices, int64_t n, int64_t k) {
  namespace execution = cuda::execution;
  const cuda::std::execution::env env{
      cuda::stream_ref{stream},
      execution::require(execution::determinism::not_guaranteed, execution::output_ordering::unsorted)};
  return cub::DeviceTopK::MaxPairs(scratch, bytes, keys, keys_out, cuda::counting_iterator<int32_t>{0}, indices, int(n),
                                   int(k), env);
}

PEER(merge, const int32_t* a, const int32_t* b, int32_t* out, int64_t n) {
  return cub::DeviceMerge::MergeKeys(scratch, bytes, a, n, b, n, out, cuda::std::less<>{}, stream);
}

PEER(merge_by_key, const int32_t* a, const int32_t* a_values, const int32_t* b, const int32_t* b_values, int32_t* out,
     int32_t* values_out, int64_t n) {
  return cub::DeviceMerge::MergePairs(scratch, bytes, a, a_values, n, b, b_values, n, out, values_out,
                                      cuda::std::less<>{}, stream);
}

PEER(lower_bound, const int32_t* sorted, int64_t length, const int32_t* queries, int64_t* out, int64_t n) {
  return cub::DeviceFind::LowerBound(scratch, bytes, sorted, int(length), queries, int(n), out, cuda::std::less<>{},
                                     stream);
}

struct add_half {
  __device__ float operator()(float x, float v) const { return x + v * 0.5f; }
};

PEER(transform, const float* x, const float* v, float* out, int64_t n) {
  if (!scratch) return cudaSuccess;
  return cub::DeviceTransform::Transform(cuda::std::tuple{x, v}, out, int(n), add_half{}, stream);
}

struct look_up {
  const float* table;
  __device__ float operator()(int64_t index) const { return table[index]; }
};

PEER(gather, const float* table, const int64_t* indices, float* out, int64_t n) {
  if (!scratch) return cudaSuccess;
  return cub::DeviceTransform::Transform(cuda::std::tuple{indices}, out, int(n), look_up{table}, stream);
}
