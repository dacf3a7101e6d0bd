#include <cub/device/device_segmented_radix_sort.cuh>
#include <cub/device/device_segmented_reduce.cuh>
#include <cub/device/device_segmented_scan.cuh>
#include <cub/device/device_segmented_sort.cuh>

#include "entry.cuh"

PEER(segmented_sort, const uint32_t* keys, const uint32_t* values, uint32_t* keys_out, uint32_t* values_out, int64_t n,
     const int32_t* offsets, int64_t segments) {
  return cub::DeviceSegmentedSort::StableSortPairs(scratch, bytes, keys, keys_out, values, values_out, n, segments,
                                                   offsets, offsets + 1, stream);
}

PEER(segmented_radix_sort, const uint32_t* keys, const uint32_t* values, uint32_t* keys_out, uint32_t* values_out,
     int64_t n, const int32_t* offsets, int64_t segments) {
  return cub::DeviceSegmentedRadixSort::SortPairs(scratch, bytes, keys, keys_out, values, values_out, n, segments,
                                                  offsets, offsets + 1, 0, 32, stream);
}

PEER(segmented_sort_float64, const double* keys, const int32_t* values, double* keys_out, int32_t* values_out,
     int64_t n, const int32_t* offsets, int64_t segments) {
  return cub::DeviceSegmentedSort::StableSortPairs(scratch, bytes, keys, keys_out, values, values_out, n, segments,
                                                   offsets, offsets + 1, stream);
}

PEER(segmented_sum, const float* values, float* out, const int32_t* offsets, int64_t segments) {
  return cub::DeviceSegmentedReduce::Sum(scratch, bytes, values, out, segments, offsets, offsets + 1, stream);
}

PEER(segmented_scan, const float* values, float* out, const int32_t* offsets, int64_t segments) {
  return cub::DeviceSegmentedScan::InclusiveSegmentedSum(scratch, bytes, values, out, offsets, offsets + 1, segments,
                                                         stream);
}
