// Combining a value into a word that other threads combine into as well.
#pragma once

#include <poolalgo/kernels/lanes.cuh>

namespace poolalgo::detail {

// The hardware's own instruction for a function, if it has one.
enum class atomic { none, add, min, max, bit_and, bit_or, bit_xor };

template <class T, class Combine>
POOLALGO_DEVICE void compare_and_swap_loop(T* target, T value, const Combine& combine) {
  // An item of one or two bytes is swapped with the aligned word around it, whose other bytes stay as they are.
  using Word = conditional<sizeof(T) == 8, u64, u32>;
  const u32 offset = sizeof(T) < 4 ? reinterpret_cast<u64>(target) % sizeof(Word) : 0, shift = 8 * offset;
  Word* word = reinterpret_cast<Word*>(reinterpret_cast<u8*>(target) - offset);
  Word seen = *static_cast<volatile Word*>(word);
  while (true) {
    const auto before = bits_of<T>(seen >> shift);
    const T after = combine(bit_cast<T>(before), value);
    const Word change = Word(before ^ bit_cast<bits_of<T>>(after)) << shift;
    if (change == 0) return;
    const Word found = atomicCAS(word, seen, seen ^ change);
    if (found == seen) return;
    seen = found;
  }
}

template <atomic Op, class T, class Combine>
POOLALGO_DEVICE void combine_into(T* target, T value, const Combine& combine) {
  using Word = conditional<is_float<T>, T, bits_of<T>>;
  if constexpr (Op == atomic::none) compare_and_swap_loop(target, value, combine);
  if constexpr (Op == atomic::add) atomicAdd(reinterpret_cast<Word*>(target), Word(value));
  if constexpr (Op == atomic::min) atomicMin(target, value);
  if constexpr (Op == atomic::max) atomicMax(target, value);
  if constexpr (Op == atomic::bit_and) atomicAnd(reinterpret_cast<Word*>(target), Word(value));
  if constexpr (Op == atomic::bit_or) atomicOr(reinterpret_cast<Word*>(target), Word(value));
  if constexpr (Op == atomic::bit_xor) atomicXor(reinterpret_cast<Word*>(target), Word(value));
}

// Shared memory has those instructions only for 32-bit integers; for the rest, threads that want one word retry until
// they win. So the lanes that lose at the first try combine among themselves, and only one for each word tries again.
template <atomic Op, class T, class Combine>
POOLALGO_DEVICE void combine_shared(T* words, u32 at, T value, const Combine& combine) {
  if constexpr (sizeof(T) == 8 || (sizeof(T) == 4 && (is_float<T> || Op == atomic::none))) {
    auto* const word = reinterpret_cast<bits_of<T>*>(words + at);
    const bits_of<T> seen = *static_cast<volatile bits_of<T>*>(word);
    const auto wanted = bit_cast<bits_of<T>>(T(combine(bit_cast<T>(seen), value)));
    if ((Op != atomic::add && wanted == seen) || atomicCAS(word, seen, wanted) == seen) return;
    const u32 peers = __match_any_sync(__activemask(), u32(__cvta_generic_to_shared(word)));
    // Each holds a part of the peers, up to the lane `next`, and the parts double.
    int next = __ffs(peers >> lane_index() >> 1 << lane_index() << 1) - 1;
    for (int left = __popc(peers) - 1; left > 0; left /= 2) {
      const T later = __shfl_sync(peers, value, next < 0 ? lane_index() : next);
      if (next >= 0) value = combine(value, later);
      next = __shfl_sync(peers, next, next < 0 ? lane_index() : next);
    }
    if ((peers & lanes_before()) != 0) return;
  }
  combine_into<Op>(words + at, value, combine);
}

}  // namespace poolalgo::detail
