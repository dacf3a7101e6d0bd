// Keys of one or more columns, as searches, merges and runs compare them. algorithms/ordering.py builds the order.
#pragma once

#include <poolalgo/kernels/common.cuh>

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

// Compares radix keys: by the first column, then by the second.
template <class... Bits>
POOLALGO_DEVICE bool comes_before(const row<Bits...>& a, const row<Bits...>& b) {
  if constexpr (sizeof...(Bits) == 1) {
    return a.first < b.first;
  } else {
    return a.first != b.first ? a.first < b.first : comes_before(a.rest, b.rest);
  }
}

template <class... Bits>
POOLALGO_DEVICE bool are_equal(const row<Bits...>& a, const row<Bits...>& b) {
  bool equal = true;
  for_each_index<sizeof...(Bits)>([&]<int C>(constant<C>) { equal &= get<C>(a) == get<C>(b); });
  return equal;
}

}  // namespace poolalgo::detail
