#include <cub/device/device_histogram.cuh>
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_run_length_encode.cuh>
#include <cub/device/device_scan.cuh>

#include "entry.cuh"

PEER(sum, const float* values, float* out, int64_t n) {
  return cub::DeviceReduce::Sum(scratch, bytes, values, out, int(n), stream);
}

PEER(argmin, const float* values, float* best, int64_t* index, int64_t n) {
  return cub::DeviceReduce::ArgMin(scratch, bytes, values, best, index, n, stream);
}

PEER(argmax, const float* values, float* best, int64_t* index, int64_t n) {
  return cub::DeviceReduce::ArgMax(scratch, bytes, values, best, index, n, stream);
}

PEER(scan_float32, const float* values, float* out, int64_t n) {
  return cub::DeviceScan::InclusiveSum(scratch, bytes, values, out, int(n), stream);
}

PEER(scan_int32, const int32_t* values, int32_t* out, int64_t n) {
  return cub::DeviceScan::InclusiveSum(scratch, bytes, values, out, int(n), stream);
}

PEER(offsets, const int64_t* counts, int64_t* out, int64_t n) {
  if (scratch) TRY(cudaMemsetAsync(out, 0, sizeof(int64_t), stream));
  return cub::DeviceScan::InclusiveSum(scratch, bytes, counts, out + 1, int(n), stream);
}

PEER(reduce_by_key, const int32_t* keys, const float* values, int32_t* keys_out, float* totals, int64_t* count,
     int64_t n) {
  return cub::DeviceReduce::ReduceByKey(scratch, bytes, keys, keys_out, values, totals, count, cuda::std::plus<>{},
                                        int(n), stream);
}

PEER(scan_by_key, const int32_t* keys, const float* values, float* out, int64_t n) {
  return cub::DeviceScan::InclusiveSumByKey(scratch, bytes, keys, values, out, int(n), cuda::std::equal_to<>{}, stream);
}

PEER(run_length_encode, const int32_t* keys, int32_t* keys_out, int32_t* lengths, int64_t* count, int64_t n) {
  return cub::DeviceRunLengthEncode::Encode(scratch, bytes, keys, keys_out, lengths, count, int(n), stream);
}

PEER(histogram, const float* values, int32_t* counts, int64_t bins, int64_t n) {
  return cub::DeviceHistogram::HistogramEven(scratch, bytes, values, counts, int(bins) + 1, 0.0f, 1.0f, int(n), stream);
}

PEER(histogram_edges, const float* values, const float* edges, int32_t* counts, int64_t bins, int64_t n) {
  return cub::DeviceHistogram::HistogramRange(scratch, bytes, values, counts, int(bins) + 1, edges, int(n), stream);
}

PEER(bincount, const int32_t* values, int32_t* counts, int64_t bins, int64_t n) {
  return cub::DeviceHistogram::HistogramEven(scratch, bytes, values, counts, int(bins) + 1, 0, int(bins), int(n),
                                             stream);
}
