// Asking for data that a later block will load, so that memory stays busy while this one computes or waits.
#pragma once

#include <poolalgo/kernels/common.cuh>

namespace poolalgo::detail {

// The block's Threads threads ask for `count` rows from `first` on to be brought into the L2 cache.
template <int Threads, class... T>
POOLALGO_DEVICE void prefetch_rows(columns<T...> from, i64 first, int count) {
  for_each_index<sizeof...(T)>([&]<int C>(constant<C>) {
    const auto* column = from.template column<C>() + first;
    constexpr int step = divide_up<int>(64, sizeof(*column));  // Memory is read 64 bytes at a time.
#pragma unroll 1
    for (int i = threadIdx.x * step; i < count; i += Threads * step) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(column + i));
    }
  });
}

}  // namespace poolalgo::detail
