// The k least radix keys of each row. Cut a row into groups: its k best items all lie in the k groups with the best
// minima, if ties go by position on both levels. So one read builds a tree of minima, and a block walks down it,
// keeping k nodes a level. No step's cost depends on how the keys are spread.
#pragma once

#include <poolalgo/kernels/cache_hints.cuh>
#include <poolalgo/kernels/lanes.cuh>

namespace poolalgo::detail {

// Rows of keys. A 1-D array is one row.
struct key_rows {
  length rows, width;

  // Of the level whose nodes each cover 2^shift keys.
  POOLALGO_DEVICE i64 nodes(int shift) const { return (width.get() + (1ll << shift) - 1) >> shift; }
};

template <class Keys, class Index>
struct top_k_result {
  Keys keys;
  Index* indices;
  i64 k;
  i64 is_flat;  // Then the result's length counts items, and otherwise rows.
  sink to;

  POOLALGO_DEVICE void commit(const key_rows& shape) const {
    if (grid_thread() == 0) to.commit(is_flat ? smaller(k, shape.width.get()) : shape.rows.get());
  }
  POOLALGO_DEVICE void write(const Keys& source, i64 width, i64 row, i64 rank, i64 position) const {
    if ((is_flat ? rank : row) >= to.capacity) return;
    keys.store(row * k + rank, source.load(row * width + position));
    indices[row * k + rank] = Index(position);
  }
};

// The least radix key of each Group neighbours of the level `shift`. Each lane reads a piece of up to 16 bytes.
template <int Group, int Unroll, class Bits, class Order>
POOLALGO_DEVICE void group_minima(const key_rows& shape, i64 shift, const Bits* keys, Order order, Bits* minima,
                                  const sink& groups) {
  constexpr int size = smaller<int>(16 / sizeof(Bits), Group), lanes = Group / size;
  using piece = pack<Bits, size>;
  i64 rows = shape.rows.get(), width = shape.nodes(shift);
  if (grid_thread() == 0) groups.commit(divide_up<i64>(width, Group));
  if (width % Group == 0) width *= rows, rows = 1;  // No group straddles rows, which saves a division.
  const i64 per_row = divide_up<i64>(width, Group) * lanes, pieces = rows * per_row;
  const bool is_aligned = reinterpret_cast<u64>(keys) % sizeof(piece) == 0;

  for (i64 base = blockIdx.x * i64(blockDim.x * Unroll); base < pieces; base += grid_threads() * Unroll) {
    piece held[Unroll];
    const bool is_plain = rows == 1 && is_aligned && (base + blockDim.x * Unroll) * size <= width;
#pragma unroll
    for (int u = 0; u < Unroll && is_plain; ++u)
      held[u] = load_streamed(reinterpret_cast<const piece*>(keys) + base + (u * blockDim.x + threadIdx.x));
#pragma unroll
    for (int u = 0; u < Unroll && !is_plain; ++u) {
      const i64 p = smaller(base + u * blockDim.x + threadIdx.x, pieces - 1), row = rows == 1 ? 0 : p / per_row;
      const i64 start = (p - row * per_row) * size;
      const Bits* const from = keys + row * width + start;
      if (start + size <= width && reinterpret_cast<u64>(from) % sizeof(piece) == 0) {
        held[u] = *reinterpret_cast<const piece*>(from);
      } else {
        const int last = smaller<i64>(width - 1 - start, size);  // Repeating a row's last key changes no minimum.
#pragma unroll
        for (int i = 0; i < size; ++i) held[u].items[i] = from[smaller(i, last)];
      }
    }
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      conditional<sizeof(Bits) == 8, u64, u32> least = order(held[u].items[0]);
#pragma unroll
      for (int i = 1; i < size; ++i) least = smaller<decltype(least)>(least, order(held[u].items[i]));
#pragma unroll
      for (int step = 1; step < lanes; step *= 2) least = smaller(least, __shfl_xor_sync(all_lanes, least, step));
      const u64 p = base + u * blockDim.x + threadIdx.x;
      if (p < pieces && threadIdx.x % lanes == 0) minima[p / lanes] = Bits(least);
    }
  }
}

// Sums and minima over a block, at one barrier each.
template <int Threads>
struct block_counter {
  u32 (*totals)[32];  // Two rows, used in turn, so that a slow warp can still read the last sum.
  int turn = 0;

  // The sum over all warps, and over those before this one.
  POOLALGO_DEVICE u32 sum(u32 value, u32* before = nullptr) {
    value = sum_of_warp(value);
    if constexpr (Threads == 32) {
      if (before != nullptr) *before = 0;
      return value;
    } else {
      const u32 lane = lane_index(), warp = threadIdx.x / 32;
      turn ^= 1;
      if (lane == 0) totals[turn][warp] = value;
      __syncthreads();
      value = lane < Threads / 32 ? totals[turn][lane] : 0;
      if (before != nullptr) *before = sum_of_warp(lane < warp ? value : 0);
      return sum_of_warp(value);
    }
  }

  POOLALGO_DEVICE u32 least(u32 value) {
    turn ^= 1;
    if (value = min_of_warp(value); lane_index() == 0) totals[turn][threadIdx.x / 32] = value;
    __syncthreads();
    return min_of_warp(totals[turn][lane_index() % (Threads / 32)]);
  }
};

// Calls keep(u, slot) for the `wanted` least of the block's radix keys, which each warp holds striped. Among equal ones
// the first are kept, and slots follow the same order. It bisects for the last of them between `bound` and `upper`, and
// returns a radix key that none of them exceeds.
template <int Threads, int Items, class RadixKey, class Keep>
POOLALGO_DEVICE RadixKey keep_least(const RadixKey (&radix_keys)[Items], u32 wanted, RadixKey bound, RadixKey upper,
                                    block_counter<Threads>& counter, Keep keep) {
  while (bound < upper) {  // At most `wanted` are below `bound`, and at least as many are not above `upper`.
    const RadixKey middle = upper - (upper - bound) / 2;
    u32 below = 0;
#pragma unroll
    for (int u = 0; u < Items; ++u) below += radix_keys[u] < middle;
    below = counter.sum(below);
    if (below <= wanted) bound = middle;
    if (below >= wanted) upper = middle - 1;
  }

  static_assert(Threads * Items < 1 << 16, "two counts share a word");
  u32 counts = 0, before;
#pragma unroll
  for (int u = 0; u < Items; ++u) counts += radix_keys[u] < bound ? 1 : radix_keys[u] == bound ? 1 << 16 : 0;
  const u32 ties = wanted - (counter.sum(counts, &before) & 0xffff), lower_lanes = lanes_before();
  u32 less_before = before & 0xffff, equal_before = before >> 16;
#pragma unroll
  for (int u = 0; u < Items; ++u) {
    const u32 less = __ballot_sync(all_lanes, radix_keys[u] < bound),
              equal = __ballot_sync(all_lanes, radix_keys[u] == bound);
    const u32 tie = equal_before + __popc(equal & lower_lanes);
    if (radix_keys[u] < bound || (radix_keys[u] == bound && tie < ties)) {
      keep(u, less_before + __popc(less & lower_lanes) + smaller(tie, ties));
    }
    less_before += __popc(less);
    equal_before += __popc(equal);
  }
  return bound;
}

// Calls write(rank, position) for radix keys that are given in order of position. A few each count those before them.
// More go through a bitonic network with all comparisons in one direction, which needs no padding to a power of two.
template <int Threads, class RadixKey, class Write>
POOLALGO_DEVICE void rank_kept(RadixKey* radix_keys, i64* positions, int count, Write write) {
  if (const int own = threadIdx.x; count <= smaller(Threads, 128)) {
    if (own >= count) return;
    const RadixKey key = radix_keys[own];
    int rank = 0;
#pragma unroll 4
    for (int other = 0; other < count; ++other)
      rank += (radix_keys[other] < key) | (radix_keys[other] == key) & (other < own);
    return write(rank, positions[own]);
  }
  for (int run = 1; run < count; run *= 2) {
    for (int gap = run; gap > 0; gap /= 2) {
      for (int pair = threadIdx.x; pair < count; pair += Threads) {
        const int i = 2 * pair - (pair & (gap - 1)), j = i ^ (gap == run ? 2 * run - 1 : gap);
        if (i >= count) break;
        if (j >= count) continue;
        const RadixKey a = radix_keys[i], b = radix_keys[j];
        const i64 a_at = positions[i], b_at = positions[j];
        if (b < a || (b == a && b_at < a_at))
          radix_keys[i] = b, radix_keys[j] = a, positions[i] = b_at, positions[j] = a_at;
      }
      __syncthreads();
    }
  }
  for (int rank = threadIdx.x; rank < count; rank += Threads) write(rank, positions[rank]);
}

template <class Bits>
struct minima_tree {
  static constexpr int max_levels = 12;
  i64 levels, shift;  // A node has 2^shift children.
  const Bits* minima[max_levels];
};

// One block a row. The top level, and the children of k nodes, are at most Threads * Items. Shared memory holds three
// words for each of the k.
template <int Threads, int Items, class Bits, class Order, class Result>
POOLALGO_DEVICE void top_k(const key_rows& shape, columns<Bits> keys, Order order, const minima_tree<Bits>& tree,
                           const Result& result) {
  using RadixKey = conditional<sizeof(Bits) == 8, u64, u32>;
  extern __shared__ i64 kept_words[];
  __shared__ u32 totals[2][32];
  block_counter<Threads> counter{totals};
  const int k = result.k, shift = tree.shift, first = threadIdx.x / 32 * 32 * Items + lane_index();
  RadixKey* const kept_radix_keys = reinterpret_cast<RadixKey*>(kept_words + 2 * k);
  const i64 rows = shape.rows.get(), width = shape.width.get();
  result.commit(shape);
  if (smaller<i64>(k, width) == 0) return;

  for (i64 row = blockIdx.x; row < rows; row += gridDim.x) {
    int kept = 0;
    RadixKey lower = 0, upper = 0;
    for (int level = tree.levels; level >= 0; --level) {
      const i64 nodes = shape.nodes(level * shift);
      const Bits* const from = (level == 0 ? keys.pointers.first : tree.minima[level - 1]) + row * nodes;
      const i64* const parents = kept_words + (level + 1) % 2 * k;
      const auto position = [&](int item) -> i64 {
        if (level == tree.levels) return item;
        return item >> shift < kept ? (parents[item >> shift] << shift) + (item & ((1 << shift) - 1)) : nodes;
      };
      // What lies past the end comes last among the candidates, so it loses every tie.
      RadixKey radix_keys[Items];
      const Bits padding = level == 0 ? order.last() : Bits(~Bits(0));
#pragma unroll
      for (int u = 0; u < Items; ++u) {
        const i64 at = position(first + 32 * u);
        radix_keys[u] = at < nodes ? from[at] : padding;
      }
#pragma unroll
      for (int u = 0; u < Items; ++u) radix_keys[u] = level == 0 ? order(Bits(radix_keys[u])) : radix_keys[u];

      // The least key is on every level, and k nodes have k children that are no greater than they are.
      if (kept < k) {
        constexpr int low_bits = 8 * sizeof(RadixKey) - 32;
        RadixKey least = ~RadixKey(0), greatest = 0;
#pragma unroll
        for (int u = 0; u < Items; ++u) {
          least = smaller(least, radix_keys[u]);
          if (position(first + 32 * u) < nodes) greatest = larger(greatest, radix_keys[u]);
        }
        lower = RadixKey(counter.least(least >> low_bits)) << low_bits;
        upper = ~(RadixKey(counter.least(~greatest >> low_bits)) << low_bits);
      }
      const int wanted = smaller<i64>(k, nodes);
      upper = keep_least(radix_keys, wanted, lower, upper, counter, [&](int u, int slot) {
        kept_words[level % 2 * k + slot] = position(first + 32 * u);
        kept_radix_keys[slot] = radix_keys[u];
      });
      kept = wanted;
      __syncthreads();
    }
    rank_kept<Threads>(kept_radix_keys, kept_words, kept,
                       [&](int rank, i64 position) { result.write(keys, width, row, rank, position); });
    __syncthreads();
  }
}

// One warp a row, for a few keys of at most 32 * Items. It takes the least radix key k times; lane i keeps the i-th.
template <int Items, class Bits, class Order, class Result>
POOLALGO_DEVICE void top_few(const key_rows& shape, columns<Bits> keys, Order order, const Result& result) {
  const i64 rows = shape.rows.get();
  const u32 width = shape.width.get(), wanted = smaller<i64>(result.k, width), lane = lane_index();
  result.commit(shape);
  for (i64 row = grid_thread() / 32; row < rows; row += grid_threads() / 32) {
    u32 radix_keys[Items], positions[Items], own = 0;
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      positions[u] = lane + 32 * u;
      radix_keys[u] = positions[u] < width ? keys.pointers.first[row * width + positions[u]] : order.last();
    }
#pragma unroll
    for (u32& key : radix_keys) key = order(Bits(key));
    for (u32 rank = 0; rank < wanted; ++rank) {
      u32 least = ~0u, first = ~0u;
#pragma unroll
      for (const u32 key : radix_keys) least = smaller(least, key);
      least = min_of_warp(least);
#pragma unroll
      for (int u = 0; u < Items; ++u) first = radix_keys[u] == least ? smaller(first, positions[u]) : first;
      first = min_of_warp(first);
#pragma unroll
      for (int u = 0; u < Items; ++u) {
        if (positions[u] == first) radix_keys[u] = positions[u] = ~0u;  // From now on it loses every tie.
      }
      if (lane == rank) own = first;
    }
    if (lane < wanted) result.write(keys, width, row, lane, own);
  }
}

// The rest serves a k too large for one block, where sorts do the choosing.

// The k groups of each row that can hold its best keys, in order of position. With null `groups`, the whole row.
struct shortlist {
  const u32* groups;
  i64 k, shift;

  POOLALGO_DEVICE i64 position(i64 row, i64 item) const {
    return groups == nullptr ? item : (i64(groups[row * k + (item >> shift)]) << shift) + (item & ((1 << shift) - 1));
  }
};

template <class Bits, class Order>
POOLALGO_DEVICE void shortlist_radix_keys(const key_rows& shape, const Bits* keys, Order order, shortlist list,
                                          Bits* radix_keys) {
  const i64 per_row = list.k << list.shift, n = shape.rows.get() * per_row;
  const i64 width = shape.width.get(), groups = shape.nodes(list.shift);
  for (i64 i = grid_thread(); i < n; i += grid_threads()) {
    const i64 row = i / per_row, item = i % per_row,
              at = item >> list.shift < groups ? list.position(row, item) : width;
    radix_keys[i] = at < width ? order(keys[row * width + at]) : Bits(~Bits(0));
  }
}

// `sorted` has the items of each row's shortlist, best first, `stride` to a row.
template <class Keys, class Result>
POOLALGO_DEVICE void first_k(const key_rows& shape, Keys keys, shortlist list, const u32* sorted, i64 stride,
                             const Result& result) {
  const i64 width = shape.width.get(), per_row = smaller(result.k, width), n = shape.rows.get() * per_row;
  result.commit(shape);
  for (i64 i = grid_thread(); i < n; i += grid_threads()) {
    const i64 row = i / per_row, rank = i % per_row;
    result.write(keys, width, row, rank, list.position(row, sorted[row * stride + rank]));
  }
}

}  // namespace poolalgo::detail
