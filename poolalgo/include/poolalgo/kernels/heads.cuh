// Where a scan starts anew. Each source gives flags for a thread's items in a warp's tile of `filled` items, and the
// columns that it reads for them.
#pragma once

#include <poolalgo/kernels/lanes.cuh>
#include <poolalgo/kernels/segments.cuh>
#include <poolalgo/kernels/sorted_keys.cuh>
#include <poolalgo/kernels/tiles.cuh>

namespace poolalgo::detail {

struct no_heads {};

// The first item of each row.
struct row_heads {
  u64 width;

  POOLALGO_DEVICE columns<> stored() const { return {}; }

  template <class Tiling, class Count>
  POOLALGO_DEVICE u32 find(i64 start, int filled) const {
    const Count size = width, step = Count(Tiling::round_items - Tiling::width) % size;
    Count left = (size - Count(start + Tiling::place(0)) % size) % size;  // Items before the next head.
    u32 heads = 0;
#pragma unroll
    for (int i = 0; i < Tiling::items; ++i) {
      heads |= u32(left == 0) << i;
      left = (left == 0 ? size : left) - 1;
      if ((i + 1) % Tiling::width == 0) left += (left < step ? size : 0) - step;
    }
    return heads;
  }
};

// A bit for each item, which `mark_heads` sets from the offsets and the scan clears as it reads.
struct marked_heads {
  u32* marks;
  segments parts;

  POOLALGO_DEVICE columns<> stored() const { return {}; }

  template <class Tiling, class Count>
  POOLALGO_DEVICE u32 find(i64 start, int filled) const {
    u32* own = marks + start / 32 + Tiling::lane();
    const u32 word = Tiling::lane() * 32 < filled ? *own : 0;
    if (word != 0) *own = 0;
    u32 heads = 0;
#pragma unroll
    for (int round = 0; round < Tiling::packs; ++round) {
      const int place = Tiling::place(round * Tiling::width);
      heads |= Tiling::of_round(from_lane(word, place / 32) >> place % 32, 0) << round * Tiling::width;
    }
    return heads;
  }

  // The items before the first segment and after the last.
  template <class Tiling>
  POOLALGO_DEVICE u32 outside(i64 start, int filled) const {
    const segment_list list = parts.get();
    const auto before = [&](i64 i) { return Tiling::below(Tiling::filled(start, list.offset(i))); };
    return Tiling::below(filled) & (list.count == 0 ? ~0u : before(0) | ~before(list.count));
  }
};

POOLALGO_DEVICE void mark_heads(const marked_heads& heads) {
  const segment_list list = heads.parts.get();
  for (i64 i = grid_thread(); i < list.count; i += grid_threads()) {
    const span segment = list.bounds(i);
    if (segment.size() > 0) atomicOr(heads.marks + segment.begin / 32, 1u << segment.begin % 32);
  }
}

// The first of each run of equal keys. `Order` is a `row_order`.
template <class Keys, class Order>
struct key_heads {
  using key = typename Keys::row_type;
  Keys keys;
  Order order;

  POOLALGO_DEVICE Keys stored() const { return keys; }

  template <class Tiling, class Count>
  POOLALGO_DEVICE u32 find(i64 start, int filled) const {
    return among<Tiling>(load_rows<Tiling>(keys, start, filled), key_before(start, filled), start, filled);
  }

  POOLALGO_DEVICE key key_before(i64 start, int filled) const {
    return start > 0 && filled > 0 ? keys.load(start - 1) : key{};
  }

  template <class Tiling, class Loaded>
  POOLALGO_DEVICE u32 among(const Loaded& loaded, const key& before, i64 start, int filled) const {
    key last = order(before);
    u32 heads = start == 0 && Tiling::lane() == 0;
#pragma unroll
    for (int first = 0; first < Tiling::items; first += Tiling::width) {
      const key own_last = order(loaded[first + Tiling::width - 1]);
      key previous = from_previous_pack(own_last, last);
      last = own_last;
#pragma unroll
      for (int i = first; i < first + Tiling::width; ++i) {
        const key current = order(loaded[i]);
        for_each_index<key::size>([&]<int C>(constant<C>) { heads |= u32(get<C>(current) != get<C>(previous)) << i; });
        previous = current;
      }
    }
    return heads & Tiling::below(filled);
  }
};

}  // namespace poolalgo::detail
