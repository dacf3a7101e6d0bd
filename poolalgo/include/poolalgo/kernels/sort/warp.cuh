// Short runs, sorted in registers by a bitonic network on as few lanes as each needs.
#pragma once

#include <poolalgo/kernels/sort/lists.cuh>

namespace poolalgo::detail {

// A radix key with its origin. No two are equal, which makes any sorting network stable.
template <class RadixKey>
struct tagged {
  RadixKey radix_key;
  u32 origin;

  POOLALGO_DEVICE bool operator<(const tagged& other) const {
    if constexpr (sizeof(RadixKey) == 4)
      return (u64(radix_key) << 32 | origin) < (u64(other.radix_key) << 32 | other.origin);
    return (radix_key < other.radix_key) | ((radix_key == other.radix_key) & (origin < other.origin));
  }
  POOLALGO_DEVICE tagged across(int lane_mask) const {
    return {__shfl_xor_sync(all_lanes, radix_key, lane_mask), __shfl_xor_sync(all_lanes, origin, lane_mask)};
  }
  POOLALGO_DEVICE void keep(const tagged& other, bool the_lesser) {
    const bool swap = (other < *this) == the_lesser;
    radix_key = swap ? other.radix_key : radix_key;
    origin = swap ? other.origin : origin;
  }
};

// Orders each item of a lane with the one whose index differs by `Mask`, then by Next, Next / 2, ... 1.
template <int Mask, int Next, class Item, int Items>
POOLALGO_DEVICE void order_in_lane(Item (&items)[Items]) {
#pragma unroll
  for (int u = 0; u < Items; ++u) {
    if (u < (u ^ Mask)) {
      const Item a = items[u], b = items[u ^ Mask];
      const bool swap = b < a;
      items[u] = {swap ? b.radix_key : a.radix_key, swap ? b.origin : a.origin};
      items[u ^ Mask] = {swap ? a.radix_key : b.radix_key, swap ? a.origin : b.origin};
    }
  }
  if constexpr (Next > 0) order_in_lane<Next, Next / 2>(items);
}

// Sorts each group of `lanes` lanes; a lane ends with Items neighbours. Each merge starts by comparing mirrored places,
// so every comparison has the same direction.
template <class Item, int Items>
POOLALGO_DEVICE void bitonic_sort(Item (&items)[Items], int lanes) {
  for_each_index<4>([&]<int Level>(constant<Level>) {
    if constexpr (constexpr int width = 2 << Level; width <= Items) order_in_lane<width - 1, width / 4>(items);
  });
#pragma unroll 1
  for (int width = 2; width <= lanes; width *= 2) {
    const bool in_first_half = (lane_index() & width / 2) == 0;
#pragma unroll
    for (int u = 0; u < Items / 2; ++u) {
      const Item for_front = items[Items - 1 - u].across(width - 1), for_back = items[u].across(width - 1);
      items[u].keep(for_front, in_first_half);
      items[Items - 1 - u].keep(for_back, in_first_half);
    }
#pragma unroll 1
    for (int step = width / 4; step > 0; step /= 2) {
#pragma unroll
      for (int u = 0; u < Items; ++u) items[u].keep(items[u].across(step), (lane_index() & step) == 0);
    }
    order_in_lane<Items / 2, Items / 4>(items);
  }
}

inline constexpr int few_items = 4;  // For each lane, in all but the longest runs.

template <int MaxItems>
struct warp_storage {
  run waiting[32];
  u16 origins[32 * MaxItems];
};

// Sorts those of the lanes' runs that are `chosen`, each on 2^log_lanes lanes.
template <int Items, class Storage, class RadixKey>
POOLALGO_DEVICE void sort_chosen(Storage& storage, const any_keys<RadixKey>& keys, const payload& rows, run own,
                                 bool chosen, int log_lanes) {
  const u32 choosers = __ballot_sync(all_lanes, chosen);
  if (choosers == 0) return;
  __syncwarp();
  if (chosen) storage.waiting[__popc(choosers & lanes_before())] = own;
  __syncwarp();
#pragma unroll 1
  for (u32 first = 0; first < __popc(choosers); first += 32 >> log_lanes) {
    const int lanes = opaque(1 << log_lanes), member = lane_index() & (lanes - 1);
    const u32 index = first + (lane_index() >> log_lanes);
    const run work = index < __popc(choosers) ? storage.waiting[index] : run{};
    RadixKey radix_keys[Items];
    keys.load(radix_keys, work.begin + member, lanes, work.length - member);
    tagged<RadixKey> items[Items];
#pragma unroll
    for (int u = 0; u < Items; ++u) items[u] = {radix_keys[u], u32(member + u * lanes)};
    bitonic_sort(items, lanes);

    // Striped again, so that neighbouring lanes write neighbouring rows.
    u32 origins[Items];
    __syncwarp();
#pragma unroll
    for (int u = 0; u < Items; ++u) storage.origins[lane_index() * Items + u] = items[u].origin;
    __syncwarp();
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      origins[u] = storage.origins[(lane_index() - member) * Items + member + u * opaque(lanes)];
    }
    const auto place = [&](int u) { return u * opaque(lanes); };
    rows.deliver(
        work.begin, work.length, origins, member, place, [](int) { return RadixKey(0); }, [] { __syncwarp(); });
  }
}

// Each lane brings a run. The warp sorts those of up to 32 * MaxItems rows, and lists the others.
template <int MaxItems, class RadixKey>
POOLALGO_DEVICE void sort_runs(warp_storage<MaxItems>& storage, const any_keys<RadixKey>& keys, const payload& rows,
                               const sort_lists& lists, run own) {
  lists.add(own.length > 32 * MaxItems ? own : run{});
  // The least k for which few_items << k covers the run.
  const int size_class = own.length == 0 ? -1 : 32 - __clz((own.length - 1) / few_items);
#pragma unroll 1
  for (int k = 0; k <= 5; ++k) sort_chosen<few_items>(storage, keys, rows, own, size_class == k, k);
  if constexpr (MaxItems > few_items) {
    static_assert(MaxItems == 4 * few_items);
#pragma unroll 1
    for (int k = 6; k <= 7; ++k) sort_chosen<MaxItems>(storage, keys, rows, own, size_class == k, k - 2);
  }
}

}  // namespace poolalgo::detail
