// Telling the L2 cache what will be needed soon, and what will not be needed again.
#pragma once

#include <poolalgo/kernels/common.cuh>

namespace poolalgo::detail {

inline constexpr int line_bytes = 128;

// What this loads is the first to leave the cache, so one read of a large array does not push out everything else.
template <class T>
POOLALGO_DEVICE T load_streamed(const T* from) {
  using Word = conditional<sizeof(T) == 16, uint4, bits_of<T>>;
  return bit_cast<T>(__ldcs(reinterpret_cast<const Word*>(from)));
}

template <class T>
struct streamed {
  using row_type = row<T>;
  const T* data;

  POOLALGO_DEVICE row_type load(i64 index) const { return {load_streamed(data + index)}; }
};

// The block's Threads threads ask for `size` bytes, from `offset` on, to be brought into the L2 cache.
template <int Threads>
POOLALGO_DEVICE void prefetch_bytes(const void* from, i64 offset, int size) {
  constexpr int step = 64;  // Memory is read so many bytes at a time.
#pragma unroll 1
  for (int i = threadIdx.x * step; i < size; i += Threads * step) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(from) + offset + i));
  }
}

template <int Threads, class... T>
POOLALGO_DEVICE void prefetch_rows(columns<T...> from, i64 first, int count) {
  for_each_index<sizeof...(T)>([&]<int C>(constant<C>) {
    const auto* column = from.template column<C>();
    prefetch_bytes<Threads>(column, first * sizeof(*column), count * sizeof(*column));
  });
}

// The grid gives persisting lines the usual priority again, or they would keep later work out of the cache.
POOLALGO_DEVICE void stop_persisting(const void* begin, const void* end) {
#if __CUDA_ARCH__ >= 800
  for (u64 line = (reinterpret_cast<u64>(begin) / line_bytes + grid_thread()) * line_bytes;
       line < reinterpret_cast<u64>(end); line += grid_threads() * line_bytes) {
    asm volatile("applypriority.global.L2::evict_normal [%0], 128;" ::"l"(line));
  }
#endif
}

}  // namespace poolalgo::detail
