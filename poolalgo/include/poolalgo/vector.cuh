// poolalgo::vector<T...>: columns with one count, which any thread can append rows to. C++17.
#pragma once

#include <cuda/std/tuple>
#include <cuda/std/type_traits>
#include <cuda/std/utility>
#include <poolalgo/detail/block_shape.cuh>
#include <poolalgo/detail/faults.cuh>

namespace poolalgo {
namespace detail {

// Hands out a vector's rows. user_kernels/pointers.py builds it.
struct row_source {
  i64* count;
  i64* dropped;
  i64 capacity;
  u64 raises;
  fault_log faults;

  // The first of `rows` new rows, some of which may lie past the capacity.
  POOLALGO_DEVICE i64 take(int rows) const {
    const i64 first = atomicAdd(reinterpret_cast<u64*>(count), static_cast<u64>(rows));
    const bool is_negative = first < 0;
    const bool overflows = first > capacity - rows;
    if (overflows && !is_negative) {
      // Whoever overshoots pulls the count back, and never below the capacity, so no row is handed out twice.
      atomicMin(count, capacity);
      const i64 lost = rows - larger(capacity - first, 0ll);
      if (dropped != nullptr) atomicAdd(reinterpret_cast<u64*>(dropped), static_cast<u64>(lost));
    }
    if (is_negative || (overflows && raises)) {
      faults.note(is_negative ? fault::negative_count : fault::overflow, is_negative ? first : first + rows, capacity);
    }
    return first;
  }

  // A row for each calling thread. Lanes that are here together, for the same vector, share one atomic.
  POOLALGO_DEVICE i64 take_for_thread() const {
    const u32 peers = __match_any_sync(__activemask(), reinterpret_cast<u64>(count));
    const int rank = rank_among(peers);
    const i64 first = rank == 0 ? take(__popc(peers)) : 0;
    return __shfl_sync(peers, first, __ffs(peers) - 1) + rank;
  }

  // The first of the `rows` that the calling warp wants. The block's warps get theirs in order, from one atomic.
  POOLALGO_DEVICE i64 take_for_block(int rows) const {
    // Each of these is written before one barrier and read before the other, so calls in a loop need no third.
    __shared__ int warp_rows[32];
    __shared__ i64 first;
    const int warp = rank_in_block() >> 5;
    if (rank_in_warp() == 0) warp_rows[warp] = rows;
    __syncthreads();
    int before = 0;
#pragma unroll 4  // Unrolled further, it takes a small kernel past the 32 registers of full occupancy.
    for (int other = 0; other < warp; ++other) before += warp_rows[other];
    if (rank_in_block() == threads_in_block() - 1 && before + rows > 0) first = take(before + rows);
    __syncthreads();
    return first + before;
  }
};

}  // namespace detail

// A view: pass it by value. With const columns it can only be read.
template <class... T>
class vector {
  static_assert(sizeof...(T) > 0, "a poolalgo::vector needs at least one column");

 public:
  // Over device memory of your own. `count` and `dropped` are 64-bit integers; only `dropped` tells of an overflow.
  template <class Count>
  __host__ __device__ vector(T*... columns, long long capacity, Count* count, Count* dropped = nullptr)
      : columns_{const_cast<cuda::std::remove_const_t<T>*>(columns)...},
        rows_{reinterpret_cast<long long*>(count), reinterpret_cast<long long*>(dropped), capacity, 0, {}} {
    static_assert(cuda::std::is_integral_v<Count> && sizeof(Count) == 8, "count must point to a 64-bit integer");
  }

  // Appends a row, and returns whether it fitted. Any threads may call it, under any divergence.
  POOLALGO_DEVICE bool push_back(T... items) const { return put(rows_.take_for_thread(), all{}, items...); }

  // Appends a row for each thread with `wanted`, with one atomic. Every thread of the block calls it, on one vector.
  POOLALGO_DEVICE bool block_push_back(bool wanted, T... items) const {
    return block_push_back<1>({wanted}, {items}...) == 1;
  }

  // The same for N rows a thread, which share the wait for the atomic. Returns how many of this thread's fitted.
  template <int N>
  POOLALGO_DEVICE int block_push_back(const bool (&wanted)[N], const T (&... items)[N]) const {
    unsigned wanting[N];
    int rows = 0, fitted = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) rows += __popc(wanting[i] = __ballot_sync(detail::lanes_of_warp(), wanted[i]));
    long long row = rows_.take_for_block(rows);
#pragma unroll
    for (int i = 0; i < N; row += __popc(wanting[i++])) {
      fitted += wanted[i] && put(row + detail::rank_among(wanting[i]), all{}, items[i]...);
    }
    return fitted;
  }

  // While other threads push, this includes rows that they have not written yet.
  POOLALGO_DEVICE long long size() const { return detail::larger(detail::smaller(*rows_.count, capacity()), 0ll); }

  __host__ __device__ long long capacity() const { return rows_.capacity; }

  // A reference to the item or, with several columns, a tuple of references: `auto [x, v] = particles[i];`.
  POOLALGO_DEVICE decltype(auto) operator[](long long row) const { return at(row, all{}); }

 private:
  using all = cuda::std::index_sequence_for<T...>;

  template <size_t... I>
  POOLALGO_DEVICE bool put(long long row, cuda::std::index_sequence<I...>, const T&... items) const {
    static_assert(!(cuda::std::is_const_v<T> || ...), "a poolalgo::vector with const columns cannot be pushed to");
    if (row < 0 || row >= capacity()) return false;
    ((static_cast<T*>(columns_[I])[row] = items), ...);
    return true;
  }

  template <size_t... I>
  POOLALGO_DEVICE decltype(auto) at(long long row, cuda::std::index_sequence<I...>) const {
    if constexpr (sizeof...(T) == 1) {
      return (static_cast<T*>(columns_[I])[row], ...);
    } else {
      return cuda::std::tuple<T&...>(static_cast<T*>(columns_[I])[row]...);
    }
  }

  void* columns_[sizeof...(T)];
  detail::row_source rows_;
};

}  // namespace poolalgo
