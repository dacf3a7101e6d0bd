// Keys of one or more columns, as the searches and merges compare them.
#pragma once

#include <poolalgo/kernels/lanes.cuh>

namespace poolalgo::detail {

// A `key_order` for each column.
template <class... Order>
struct row_order {
  using key = row<typename Order::bits...>;
  row<Order...> orders;

  POOLALGO_DEVICE key operator()(key items) const {
    for_each_index<key::size>([&]<int C>(constant<C>) { get<C>(items) = get<C>(orders)(get<C>(items)); });
    return items;
  }
};

// Compares images: by the first column, then by the second.
template <class... Bits>
POOLALGO_DEVICE bool comes_before(const row<Bits...>& a, const row<Bits...>& b) {
  if constexpr (sizeof...(Bits) == 1) {
    return a.first < b.first;
  } else {
    return a.first != b.first ? a.first < b.first : comes_before(a.rest, b.rest);
  }
}

// The first of low..high-1 for which `is_before` is false, or else `high`. Within those bounds on any input.
template <class Index, class Predicate>
POOLALGO_DEVICE Index partition_point(Index low, Index high, Predicate is_before) {
  while (low < high) {
    const Index middle = low + ((high - low) >> 1);
    if (is_before(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The same by a whole warp, which waits for memory a fifth as often.
template <class Predicate>
POOLALGO_DEVICE i64 warp_partition_point(i64 low, i64 high, Predicate is_before) {
  while (low < high) {
    const i64 step = divide_up(high - low, 32ll), probe = low + (lane_index() + 1) * step - 1;
    const u32 after = __ballot_sync(all_lanes, probe >= high || !is_before(probe));
    if (after == 0) return high;
    low += (__ffs(after) - 1) * step;
    high = smaller(high, low + step - 1);
  }
  return low;
}

}  // namespace poolalgo::detail
