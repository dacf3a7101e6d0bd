// Stable sorts, in place, for one thread, a warp or a block. They allocate nothing, not even shared memory. C++17.
#pragma once

#include <cub/block/block_merge_sort.cuh>
#include <cub/thread/thread_sort.cuh>
#include <cuda/std/type_traits>
#include <poolalgo/detail/block_shape.cuh>

namespace poolalgo {
namespace detail {

// The order of poolalgo.sort: NaNs of either sign are equal and last, and the two zeros are equal.
struct key_less {
  template <class Key>
  POOLALGO_DEVICE bool operator()(const Key& a, const Key& b) const {
    if constexpr (cuda::std::is_floating_point_v<Key>) {
      return !(a >= b) && a == a;
    } else if constexpr (sizeof(Key) == 2 && cuda::std::is_class_v<Key> && cuda::std::is_constructible_v<float, Key>) {
      return (*this)(static_cast<float>(a), static_cast<float>(b));  // __half and __nv_bfloat16.
    } else {
      return a < b;
    }
  }
};

POOLALGO_DEVICE cub::NullType* no_values() { return nullptr; }

template <class Value>
POOLALGO_DEVICE void move_value(Value* to, int at, const Value* from, int index) {
  if constexpr (!is_same<Value, cub::NullType>) to[at] = from[index];
}

// Sorts a piece of at most `Words` registers at a time, and merges it into the sorted front from the back. Many
// threads' arrays outgrow the caches, so the time goes into moves through memory, and this needs no second copy there.
template <int Words, class Key, class Value, class Less>
POOLALGO_DEVICE void sort_alone(Key* keys, Value* values, int n, Less less) {
  constexpr int pair_words = divide_up<int>(sizeof(Key), 4) + divide_up<int>(sizeof(Value), 4);
  constexpr int piece = larger(Words / larger(pair_words, 3), 1);
  Key piece_keys[piece];  // The last in order comes first.
  Value piece_values[piece];
  // The short piece comes first, where it has no front to move.
  for (int sorted = 0, end = (n - 1) % piece + 1; sorted < n; sorted = end, end += piece) {
    int count = end - sorted;
#pragma unroll
    for (int i = 0; i < piece; ++i) {
      piece_keys[i] = keys[sorted + larger(count - 1 - i, 0)];
      move_value(piece_values, i, values, sorted + larger(count - 1 - i, 0));
    }
#pragma unroll 1
    for (int rounds = 0; rounds < count; rounds += 2) {
#pragma unroll
      for (int step = 0; step < piece - 1; ++step) {
        const int i = step < piece / 2 ? 2 * step : 2 * (step - piece / 2) + 1;  // The even pairs, then the odd.
        if (i + 1 < count && less(piece_keys[i], piece_keys[i + 1])) {
          cuda::std::swap(piece_keys[i], piece_keys[i + 1]);
          cuda::std::swap(piece_values[i], piece_values[i + 1]);
        }
      }
    }
    Key front_key = keys[larger(sorted - 1, 0)];
    for (int front = sorted - 1, at = front + count; count > 0; --at) {
      const bool from_front = front >= 0 && less(piece_keys[0], front_key);
      keys[at] = from_front ? front_key : piece_keys[0];
      Value value = piece_values[0];
      if (from_front) {
        move_value(&value, 0, values, front--);
        front_key = keys[larger(front, 0)];
      } else {
        --count;
#pragma unroll
        for (int i = 1; i < piece; ++i) piece_keys[i - 1] = piece_keys[i], piece_values[i - 1] = piece_values[i];
      }
      move_value(values, at, &value, 0);
    }
  }
}

// CUB's merge sort, with the caller's arrays as the memory that threads exchange items through. CUB's own classes
// want shared memory for each warp, and a header cannot know how many warps a block has.
template <int Threads, int MaxItems, class Key, class Value, class Less, class Sync>
POOLALGO_DEVICE void sort_together(Key* keys, Value* values, int n, Less less, int thread, int threads, Sync sync) {
  static_assert(Threads > 0 && MaxItems > 0);
  constexpr int items = divide_up(MaxItems, Threads) | 1;  // Odd, so that threads do not meet in a bank.
  sync();
  // More than was promised: slow, but right. Its pieces are small, since larger ones slow the rest of the kernel.
  if (n > items * threads) {
    if (thread == 0) sort_alone<6>(keys, values, n, less);
    sync();
    return;
  }
  const int first = thread * items, count = n - first;
  Key own_keys[items];
  Value own_values[items] = {};
  const auto store = [&] {
#pragma unroll
    for (int i = 0; i < items; ++i) {
      if (i < count) {
        keys[first + i] = own_keys[i];
        move_value(values, first + i, own_values, i);
      }
    }
    sync();
  };

  // Each thread sorts its own items. Copies of its greatest key fill the gap, and a stable sort leaves them there.
  if (count > 0) {
    Key greatest = keys[first];
#pragma unroll
    for (int i = 0; i < items; ++i) {
      own_keys[i] = i < count ? keys[first + i] : greatest;
      if (i < count) move_value(own_values, i, values, first + i);
      if (less(greatest, own_keys[i])) greatest = own_keys[i];
    }
    cub::StableOddEvenSort(own_keys, own_values, less);
  }
  store();

  // Runs merge in pairs; each thread finds where its share of the merged run starts.
  for (int group = 1; group * items < n; group *= 2) {
    if (count > 0) {
      const int begin = (thread & -2 * group) * items;
      const int middle = smaller(begin + group * items, n), end = smaller(middle + group * items, n);
      int left = begin + cub::MergePath(keys + begin, keys + middle, middle - begin, end - middle, first - begin, less);
      int right = middle + first - left;
      Key left_key = keys[smaller(left, n - 1)], right_key = keys[smaller(right, n - 1)];
#pragma unroll
      for (int i = 0; i < items; ++i) {
        const bool from_right = right < end && (left >= middle || less(right_key, left_key));
        const int from = from_right ? right++ : left++;
        own_keys[i] = from_right ? right_key : left_key;
        if (i < count) move_value(own_values, i, values, from);
        const Key next = keys[smaller(from + 1, n - 1)];
        left_key = from_right ? left_key : next;
        right_key = from_right ? next : right_key;
      }
    }
    sync();
    store();
  }
}

}  // namespace detail

// One thread sorts `n` pairs of its own.
template <class Key, class Value, class Less = detail::key_less>
POOLALGO_DEVICE void thread_sort_by_key(Key* keys, Value* values, int n, Less less = {}) {
  // More registers would be quicker, but a thread in a block of 1024 has only 64 in all.
  detail::sort_alone<30>(keys, values, n, less);
}

// Every thread of a warp calls it with the same arguments. It synchronises the warp before and after.
template <int MaxItems, class Key, class Value, class Less = detail::key_less>
POOLALGO_DEVICE void warp_sort_by_key(Key* keys, Value* values, int n, Less less = {}) {
  const auto sync = [lanes = detail::lanes_of_warp()] { __syncwarp(lanes); };
  detail::sort_together<32, MaxItems>(keys, values, n, less, detail::rank_in_warp(), detail::threads_in_warp(), sync);
}

// Every thread of a block of `Threads` calls it with the same arguments. It synchronises the block before and after.
template <int Threads, int MaxItems, class Key, class Value, class Less = detail::key_less>
POOLALGO_DEVICE void block_sort_by_key(Key* keys, Value* values, int n, Less less = {}) {
  const int thread = detail::rank_in_block(), threads = detail::threads_in_block();
  detail::sort_together<Threads, MaxItems>(keys, values, n, less, thread, threads, [] { __syncthreads(); });
}

template <class Key, class Less = detail::key_less>
POOLALGO_DEVICE void thread_sort(Key* keys, int n, Less less = {}) {
  thread_sort_by_key(keys, detail::no_values(), n, less);
}

template <int MaxItems, class Key, class Less = detail::key_less>
POOLALGO_DEVICE void warp_sort(Key* keys, int n, Less less = {}) {
  warp_sort_by_key<MaxItems>(keys, detail::no_values(), n, less);
}

template <int Threads, int MaxItems, class Key, class Less = detail::key_less>
POOLALGO_DEVICE void block_sort(Key* keys, int n, Less less = {}) {
  block_sort_by_key<Threads, MaxItems>(keys, detail::no_values(), n, less);
}

}  // namespace poolalgo
