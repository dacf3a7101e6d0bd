#pragma once

#include <poolalgo/kernels/radix_select.cuh>

namespace poolalgo::detail {

// A Search in which each key has a mass of 1.
template <class Input, class Order, class K, class Out>
struct kth_search {
  using key = typename Order::key;
  using mass = i64;
  static constexpr int limbs = 1;
  static constexpr bool keeps = true;
  Input input;
  Order order;
  i64 passes[key::size];
  K k;
  Out out;
  fault_log faults;

  POOLALGO_DEVICE key key_of(const key& items, i64) const { return order(items); }
  POOLALGO_DEVICE u64 amount(const key&) const { return 1; }
  POOLALGO_DEVICE mass mass_of(const u64 (&sum)[limbs], const key&) const { return sum[0]; }
  POOLALGO_DEVICE int own_mass(const key&) const { return 1; }
  POOLALGO_DEVICE mass start(i64, mass total) const {
    const i64 wanted = k.get();
    if (u64(wanted) < u64(total)) return wanted;
    faults.note(fault::index, wanted, total);
    return -1;
  }
  template <class State>
  POOLALGO_DEVICE bool is_settled(const State&, int) const {
    return false;
  }
  template <int, int, class State>
  POOLALGO_DEVICE void finish(i64 row, i64, span, bool is_first, const State& state) const {
    if (!is_first || threadIdx.x != 0) return;
    key found{};
    for_each_index<key::size>([&]<int C>(constant<C>) {
      if (!state.is_void) get<C>(found) = get<C>(order.orders).key_of(get<C>(state.prefix));
    });
    out.store(row, found);
  }
};

template <int Threads, int Bits, int Loads, class Search>
POOLALGO_DEVICE void kth_value(length rows, length width, const Search& search, const shared_rows& shared,
                               i64 first_pass, i64 end_pass) {
  search_rows<Threads, Bits, Loads>(rows, width, search, shared, first_pass, end_pass);
}

}  // namespace poolalgo::detail
