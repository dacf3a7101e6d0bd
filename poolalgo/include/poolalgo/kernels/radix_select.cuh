// Finding, in each row, the key at which the running mass of the keys in order passes some amount. Each pass adds up
// the mass of each digit, among the keys that have the digits chosen so far, and chooses one more. Masses are added
// as integers, so the order of the atomics changes nothing.
//
// A Search has a `key` of unsigned columns, with `passes` for each, and:
//   key_of(items, position)      the key of a row of its input
//   amount(key)                  what a key adds to its digit's sum, which has `limbs` 32-bit words
//   mass_of(limbs, key)          that sum as a `mass`, given the key's digits up to this one
//   own_mass(key)                that of one key
//   start(row, total)            the mass to pass, or a negative one if there is nothing to find
//   is_settled(state, column)    whether the remaining digits, which begin in that column, no longer matter
//   finish(..., state)           writes what one block's share of the row gives
#pragma once

#include <poolalgo/kernels/last_block.cuh>
#include <poolalgo/kernels/reducers.cuh>
#include <poolalgo/kernels/sorted_keys.cuh>
#include <poolalgo/kernels/tiles.cuh>

namespace poolalgo::detail {

template <class Key, class Mass>
struct select_state {
  enum source : u32 { input, input_to_keep, kept };
  Key prefix;
  Mass left;       // What is still to pass, among the keys with that prefix.
  u32 candidates;  // How many those are, once they are few enough to keep,
  u32 filled;      // and how many have been kept so far.
  source from;
  bool is_void;
};

// Where several blocks share a row, each pass is a launch. Then they add up in `sums`, and the last to arrive chooses.
struct shared_rows {
  i64 blocks;  // For each row.
  u64* states;
  u64* sums;  // These and `arrived` start as zeros, and are left so.
  u32* arrived;
  u64* kept;  // For each row, room for so many keys that are still candidates.
  i64 room;
};

// The digit of some pass, and the bits of those before it. A column's last digit may overlap the one before.
template <int Bits, class Key>
struct digit_place {
  Key known{};
  int column = 0, shift = 0;

  POOLALGO_DEVICE digit_place(const i64 (&passes)[Key::size], int pass) {
    for_each_index<Key::size>([&]<int C>(constant<C>) {
      constexpr int size = 8 * sizeof(get<C>(known));
      if (pass >= 0) {
        get<C>(known) = pass * Bits >= size ? ~0ull : ~(~0ull >> (64 - size) >> pass * Bits);
        column = C, shift = larger(size - (pass + 1) * Bits, 0);
      }
      pass -= passes[C];
    });
  }
  POOLALGO_DEVICE bool matches(const Key& key, const Key& prefix) const {
    bool agrees = true;
    for_each_index<Key::size>([&]<int C>(constant<C>) { agrees &= (get<C>(key) & get<C>(known)) == get<C>(prefix); });
    return agrees;
  }
  POOLALGO_DEVICE u32 of(const Key& key) const {
    u32 digit = 0;
    for_each_index<Key::size>(
        [&]<int C>(constant<C>) { digit = C == 0 || C == column ? get<C>(key) >> shift : digit; });
    return digit % (1 << Bits);
  }
  POOLALGO_DEVICE Key added(Key prefix, u64 digit) const {
    for_each_index<Key::size>([&]<int C>(constant<C>) { get<C>(prefix) |= C == column ? digit << shift : 0; });
    return prefix;
  }
};

// Calls body(position, items) for this thread's share of some items of the row that begins at `base`. The next
// ones are on their way meanwhile.
template <int Threads, int Loads, class Input, class Body>
POOLALGO_DEVICE void for_each_in_row(const Input& input, i64 base, span items, Body body) {
  const auto stored = input.stored();
  i64 first = items.begin + threadIdx.x;
  const auto is_whole = [&] { return first + (Loads - 1) * Threads < items.end; };
  decltype(stored.load(0)) next[Loads], loaded[Loads];
  const auto load_next = [&] {
    if (!is_whole()) return;
#pragma unroll
    for (int u = 0; u < Loads; ++u) next[u] = stored.load(base + first + u * Threads);
  };
  for (load_next(); is_whole();) {
    const i64 at = first;
#pragma unroll
    for (int u = 0; u < Loads; ++u) loaded[u] = next[u];
    first += Loads * Threads;
    load_next();
#pragma unroll
    for (int u = 0; u < Loads; ++u) body(at + u * Threads, input.map(loaded[u], base + at + u * Threads));
  }
  if constexpr (Loads > 1)
    for_each_in_row<Threads, larger(Loads / 4, 1)>(input, base, {first - threadIdx.x, items.end}, body);
}

// A sum of several words, each of which the hardware can add to in shared memory.
template <int Limbs, int Bins>
POOLALGO_DEVICE void add_limbs(u32 (&sums)[Limbs][Bins], u32 bin, u64 amount) {
#pragma unroll
  for (int limb = 0; limb < Limbs && amount != 0; ++limb) {
    const u32 low = amount, before = atomicAdd(&sums[limb][bin], low);
    amount = (amount >> 32) + (before + low < low);
  }
}

// Runs the passes from `first_pass` to `end_pass - 1`. The one after the Search's last is its `finish`.
template <int Threads, int Bits, int Loads, class Search>
POOLALGO_DEVICE void radix_select(length rows, length width, const Search& search, const shared_rows& shared,
                                  i64 first_pass, i64 end_pass) {
  using Key = typename Search::key;
  using Mass = typename Search::mass;
  using State = select_state<Key, Mass>;
  constexpr int bins = 1 << Bits, limbs = Search::limbs, own_bins = bins / Threads;
  __shared__ u32 sums[limbs][bins + 1], chosen;
  __shared__ Mass of_warp[Threads / 32];
  __shared__ State state;

  const i64 n = width.get();
  int passes = 0;
  for (const i64 each : search.passes) passes += each;
  for (i64 work = blockIdx.x; work < rows.get() * shared.blocks; work += gridDim.x) {
    const i64 row = shared.blocks == 1 ? work : work / shared.blocks, part = work - row * shared.blocks;
    const auto share_of = [&](i64 count) -> span {
      const i64 size = shared.blocks == 1 ? count : divide_up<i64>(count, shared.blocks * 128) * 128;
      return {smaller(part * size, count), smaller((part + 1) * size, count)};
    };
    State* const saved = reinterpret_cast<State*>(shared.states) + row;
    Key* const kept = reinterpret_cast<Key*>(shared.kept) + row * shared.room;
    __syncthreads();
    if (threadIdx.x == 0) state = first_pass == 0 ? State{} : *saved;
    __syncthreads();

    for (int pass = first_pass; pass < smaller<int>(end_pass, passes); ++pass) {
      const digit_place<Bits, Key> place(search.passes, pass);
      const State now = state;
      if (now.is_void || search.is_settled(now, place.column)) break;
      for (int i = threadIdx.x; i < limbs * bins; i += Threads) sums[i / bins][i % bins] = 0;
      if (threadIdx.x == 0) chosen = ~0u;
      __syncthreads();

      const auto add = [&](const Key& key) {
        const bool matches = place.matches(key, now.prefix);  // For a mere count, a spare bin costs less than a branch.
        if (matches || limbs == 1) add_limbs(sums, matches ? place.of(key) : bins, search.amount(key));
      };
      if (Search::keeps && now.from == State::kept) {
        const span own = share_of(now.candidates);
        for (i64 i = own.begin + threadIdx.x; i < own.end; i += Threads) add(kept[i]);
      } else if (Search::keeps && now.from == State::input_to_keep) {
        for_each_in_row<Threads, Loads>(search.input, row * n, share_of(n), [&](i64 position, const auto& items) {
          const Key key = search.key_of(items, position);
          if (place.matches(key, now.prefix)) kept[atomicAdd(&saved->filled, 1)] = key, add(key);
        });
      } else {
        for_each_in_row<Threads, Loads>(search.input, row * n, share_of(n),
                                        [&](i64 position, const auto& items) { add(search.key_of(items, position)); });
      }
      __syncthreads();

      u64* const together = shared.sums + row * limbs * bins;
      if (shared.blocks > 1) {
        for (int i = threadIdx.x; i < limbs * bins; i += Threads) {
          if (const u64 sum = sums[i / bins][i % bins]) atomicAdd(together + i, sum);
        }
        if (!arrives_last(shared.arrived + row, shared.blocks)) break;
      }

      // Each thread takes some neighbouring digits.
      Mass masses[own_bins], own = 0;
#pragma unroll
      for (int b = 0; b < own_bins; ++b) {
        const int bin = threadIdx.x * own_bins + b;
        u64 sum[limbs];
#pragma unroll
        for (int l = 0; l < limbs; ++l)
          sum[l] = shared.blocks > 1 ? atomicExch(together + l * bins + bin, 0) : sums[l][bin];
        own += masses[b] = search.mass_of(sum, place.added(now.prefix, bin));
      }
      const Mass through = scan_lanes(own, add_counts{}), in_warp = from_lane(through, threadIdx.x - 1);
      if (lane_index() == 31) of_warp[threadIdx.x / 32] = through;
      __syncthreads();
      Mass before = 0, total = 0;
      for (int warp = 0; warp < Threads / 32; ++warp) {
        if (warp == threadIdx.x / 32) before = total + (lane_index() > 0 ? in_warp : 0);
        total += of_warp[warp];
      }
      const Mass left = pass == 0 ? search.start(row, total) : now.left;

      // The first digit that passes `left`; or if rounding lets none, the last that has any mass.
      u32 bid = ~0u, digit = 0;
      Mass below = 0, mass = 0;
#pragma unroll
      for (int b = 0; b < own_bins; before += masses[b++]) {
        if (masses[b] == 0 || bid < bins) continue;
        digit = threadIdx.x * own_bins + b, below = before, mass = masses[b];
        bid = before + mass > left ? digit : 2 * bins - digit;
      }
      if (const u32 least = min_of_warp(bid); lane_index() == 0) atomicMin(&chosen, least);
      __syncthreads();
      if (chosen == ~0u || left < 0 ? threadIdx.x == 0 : bid == chosen) {
        State next = now;
        next.prefix = place.added(now.prefix, digit), next.left = larger<Mass>(left - below, 0);
        next.is_void = chosen == ~0u || left < 0;
        if (now.from == State::input_to_keep) next.from = State::kept;
        if (Search::keeps && now.from == State::input && mass <= shared.room && pass + 2 < passes) {
          next.from = State::input_to_keep, next.candidates = mass;
        }
        state = next;
        if (shared.blocks > 1) *saved = next;
      }
      __syncthreads();
    }
    if (end_pass > passes) search.template finish<Threads, Loads>(row, row * n, share_of(n), part == 0, state);
  }
}

// For rows of at most 32 * Items keys, by blocks of one warp. Each key adds up the masses of all that are not greater.
template <int Items, class Search>
POOLALGO_DEVICE void select_by_ranks(length rows, length width, const Search& search) {
  using Key = typename Search::key;
  const auto lesser = [](const Key& a, const Key& b) { return comes_before(b, a) ? b : a; };
  const int n = width.get();
  for (i64 row = blockIdx.x; row < rows.get(); row += gridDim.x) {
    Key keys[Items] = {};
    decltype(search.own_mass(keys[0])) through[Items] = {}, total = 0;
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      const int position = smaller<int>(32 * u + threadIdx.x, n - 1);
      if (n > 0) keys[u] = search.key_of(search.input.load(row * n + position), position);
    }
#pragma unroll
    for (int u = 0; u < Items; ++u) {
#pragma unroll(Items == 1 ? 4 : 8)  // Few keys would fall to the remainder of a longer unroll.
      for (int lane = 0; lane < smaller(32, n - 32 * u); ++lane) {
        const Key other = from_lane(keys[u], lane);
        const auto mass = search.own_mass(other);
        total += mass;
#pragma unroll
        for (int v = 0; v < Items; ++v) through[v] += comes_before(keys[v], other) ? 0 : mass;
      }
    }
    const auto left = search.start(row, total);
    partial<Key> least{};
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      if (through[u] > left || through[u] == total) least.add(lesser, keys[u]);
    }
    select_state<Key, typename Search::mass> state{from_lane(fold_lanes(lesser, least, 32).value, 0)};
    state.is_void = left < 0 || total == 0;
    search.template finish<32, 1>(row, row * n, {0, n}, true, state);
  }
}

// With digits of no Bits, the rows are short enough to rank.
template <int Threads, int Bits, int Loads, class Search, class... Passes>
POOLALGO_DEVICE void search_rows(length rows, length width, const Search& search, const Passes&... passes) {
  if constexpr (Bits == 0) {
    select_by_ranks<Loads>(rows, width, search);
  } else {
    radix_select<Threads, Bits, Loads>(rows, width, search, passes...);
  }
}

}  // namespace poolalgo::detail
