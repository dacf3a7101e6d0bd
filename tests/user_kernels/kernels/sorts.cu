// The kernel of the tests of <poolalgo/sort.cuh>. One holds every form, since each compile takes seconds.
#include <cuda_fp16.h>

#include <poolalgo/sort.cuh>

enum class form { thread, thread_on_pointers, warp, block, block_in_shared };

constexpr int threads = 96;
constexpr int most_for_warp = 123;
constexpr int most_for_block = 600;

struct greater {
  template <class Key>
  __device__ bool operator()(Key a, Key b) const {
    return b < a;
  }
};

// Row r is items offsets[r] to offsets[r + 1]. Without values, the keys-only forms run.
template <class Key, class... Less>
__global__ void sort_rows(form how, Key* all_keys, int* all_values, const int* offsets, int rows) {
  const int rank = threadIdx.y * blockDim.x + threadIdx.x, size = blockDim.x * blockDim.y;
  const int warps = (size + 31) / 32;
  const int row = how < form::warp    ? blockIdx.x * size + rank
                  : how == form::warp ? blockIdx.x * warps + rank / 32
                                      : blockIdx.x;
  if (row >= rows) return;
  const int n = offsets[row + 1] - offsets[row];
  Key* keys = all_keys + offsets[row];
  int* values = all_values ? all_values + offsets[row] : nullptr;

  if (how == form::thread) {
    Key own_keys[most_for_warp];
    int own_values[most_for_warp];
    for (int i = 0; i < n; ++i) own_keys[i] = keys[i], own_values[i] = values[i];
    poolalgo::thread_sort_by_key(own_keys, own_values, n, Less{}...);
    for (int i = 0; i < n; ++i) keys[i] = own_keys[i], values[i] = own_values[i];
  } else if (how == form::thread_on_pointers) {
    values ? poolalgo::thread_sort_by_key(keys, values, n, Less{}...) : poolalgo::thread_sort(keys, n, Less{}...);
  } else if (how == form::warp) {
    values ? poolalgo::warp_sort_by_key<most_for_warp>(keys, values, n, Less{}...)
           : poolalgo::warp_sort<most_for_warp>(keys, n, Less{}...);
  } else if (how == form::block && !values) {
    poolalgo::block_sort<threads, most_for_block>(keys, n, Less{}...);
  } else {
    // No barriers here: the sort brings its own.
    __shared__ Key shared_keys[most_for_block];
    __shared__ int shared_values[most_for_block];
    const bool staged = how == form::block_in_shared;
    for (int i = rank; staged && i < n; i += size) shared_keys[i] = keys[i], shared_values[i] = values[i];
    poolalgo::block_sort_by_key<threads, most_for_block>(staged ? shared_keys : keys, staged ? shared_values : values,
                                                         n, Less{}...);
    for (int i = rank; staged && i < n; i += size) keys[i] = shared_keys[i], values[i] = shared_values[i];
  }
}
