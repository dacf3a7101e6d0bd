// CUB's algorithms over a transform iterator.
#include <cub/device/device_histogram.cuh>
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>
#include <thrust/iterator/transform_iterator.h>

#include "entry.cuh"

struct signed_square {
  __host__ __device__ float operator()(float x) const { return x * fabsf(x); }
};

struct cell_of {
  float cells;
  __host__ __device__ int operator()(float x) const { return int(x * cells); }
};

PEER(reduce, const float* values, float* out, int64_t n) {
  const auto input = thrust::make_transform_iterator(values, signed_square{});
  return cub::DeviceReduce::Sum(scratch, bytes, input, out, int(n), stream);
}

PEER(scan, const float* values, float* out, int64_t n) {
  const auto input = thrust::make_transform_iterator(values, signed_square{});
  return cub::DeviceScan::InclusiveSum(scratch, bytes, input, out, int(n), stream);
}

PEER(select_if, const float* values, float* out, int64_t* count, int64_t n) {
  const auto input = thrust::make_transform_iterator(values, signed_square{});
  return cub::DeviceSelect::If(scratch, bytes, input, out, count, n, below_half{}, stream);
}

PEER(bincount, const float* values, int32_t* counts, int64_t bins, int64_t n) {
  const auto input = thrust::make_transform_iterator(values, cell_of{float(bins)});
  return cub::DeviceHistogram::HistogramEven(scratch, bytes, input, counts, int(bins) + 1, 0, int(bins), int(n),
                                             stream);
}
