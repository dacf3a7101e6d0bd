// A scatter that combines the values of equal indices with what is there.
#pragma once

#include <poolalgo/kernels/indexing.cuh>
#include <poolalgo/kernels/lanes.cuh>

namespace poolalgo::detail {

// The hardware's own instruction for a function, if it has one.
enum class atomic { none, add, min, max, bit_and, bit_or, bit_xor };

template <class T, class Function>
POOLALGO_DEVICE T combined(const Function& function, T a, T b) {
  return static_cast<T>(function(row<T, T>{a, {b}}).first);
}

// Leaves each run of lanes with one place to its first lane, so that sorted or equal indices cost few atomics.
template <class T, class Function>
POOLALGO_DEVICE void combine_runs(i64& place, T& value, const Function& function) {
  const u32 lane = lane_index();
  const bool is_first = __shfl_up_sync(all_lanes, place, 1) != place || lane == 0;
  const u32 firsts = __ballot_sync(all_lanes, is_first);
  if (__popc(firsts) > 16) return;  // Runs this short would not repay the shuffles.
  const u32 later = firsts >> lane >> 1, followers = later != 0 ? __ffs(later) - 1 : 31 - lane;
  for (u32 step = 1; step < 32; step *= 2) {
    const conditional<sizeof(T) == 8, u64, u32> bits = bit_cast<bits_of<T>>(value);
    const T next = bit_cast<T>(__shfl_down_sync(all_lanes, bits, step));
    if (step <= followers) value = combined(function, value, next);
  }
  if (!is_first) place = nowhere;
}

template <class T, class Function>
POOLALGO_DEVICE void compare_and_swap_loop(T* target, T value, const Function& function) {
  // An item of one or two bytes is swapped with the aligned word around it, whose other bytes stay as they are.
  using Word = conditional<sizeof(T) == 8, u64, u32>;
  const u32 offset = reinterpret_cast<u64>(target) % sizeof(Word), shift = 8 * offset;
  Word* word = reinterpret_cast<Word*>(reinterpret_cast<u8*>(target) - offset);
  Word seen = *static_cast<volatile Word*>(word);
  while (true) {
    const auto before = bits_of<T>(seen >> shift);
    const T after = combined(function, bit_cast<T>(before), value);
    const Word change = Word(before ^ bit_cast<bits_of<T>>(after)) << shift;
    if (change == 0) return;
    const Word found = atomicCAS(word, seen, seen ^ change);
    if (found == seen) return;
    seen = found;
  }
}

template <atomic Op, class T, class Function>
POOLALGO_DEVICE void combine_into(T* target, T value, const Function& function) {
  using Word = conditional<is_float<T>, T, bits_of<T>>;
  if constexpr (Op == atomic::none) compare_and_swap_loop(target, value, function);
  if constexpr (Op == atomic::add) atomicAdd(reinterpret_cast<Word*>(target), Word(value));
  if constexpr (Op == atomic::min) atomicMin(target, value);
  if constexpr (Op == atomic::max) atomicMax(target, value);
  if constexpr (Op == atomic::bit_and) atomicAnd(reinterpret_cast<Word*>(target), Word(value));
  if constexpr (Op == atomic::bit_or) atomicOr(reinterpret_cast<Word*>(target), Word(value));
  if constexpr (Op == atomic::bit_xor) atomicXor(reinterpret_cast<Word*>(target), Word(value));
}

template <class Values>
POOLALGO_DEVICE auto item_of(const Values& values, i64 i) {
  return values.load(i).first;
}
template <class T, class Source>
POOLALGO_DEVICE T item_of(const scalar<T, Source>& value, i64) {
  return value.get();
}

// A place that the whole grid contends for would make it crawl. Such a place is likely to be among a block's first
// items, so those claim slots in shared memory, where the block then combines all that it has for them.
template <int Items, int Slots, atomic Op, class Indices, class Values, class T, class Function>
POOLALGO_DEVICE void scatter_combine(const index_list<Indices>& indices, i64 width, const Values& values, T* out,
                                     const Function& function) {
  __shared__ u64 owners[Slots];
  __shared__ __align__(8) T partials[Slots];
  constexpr u64 vacant = u64(nowhere);
  const auto slot_of = [](i64 place) { return (u32(place) ^ u32(place) / Slots ^ u32(place) / Slots / Slots) % Slots; };
  for (int slot = threadIdx.x; slot < Slots; slot += blockDim.x) owners[slot] = vacant;
  __syncthreads();

  bool has_claimed = false;
  const auto prepare = [&](i64(&places)[Items], T(&held)[Items]) {
#pragma unroll
    for (int u = 0; u < Items; ++u) combine_runs(places[u], held[u], function);
    if (has_claimed) return;
    has_claimed = true;
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      if (places[u] == nowhere || atomicCAS(&owners[slot_of(places[u])], vacant, u64(places[u])) != vacant) continue;
      partials[slot_of(places[u])] = held[u];
      places[u] = nowhere;
    }
    __syncthreads();
  };
  const auto store = [&](i64, i64 place, T value) {
    if (place == nowhere) return;
    if (const u32 slot = slot_of(place); owners[slot] == u64(place)) {
      combine_into<Op>(&partials[slot], value, function);
    } else {
      combine_into<Op>(out + place, value, function);
    }
  };
  for_each_place<Items>(indices, width, [&](i64 i, i64) { return item_of(values, i); }, prepare, store);

  __syncthreads();
  for (int slot = threadIdx.x; slot < Slots; slot += blockDim.x) {
    if (owners[slot] != vacant) combine_into<Op>(out + owners[slot], partials[slot], function);
  }
}

}  // namespace poolalgo::detail
