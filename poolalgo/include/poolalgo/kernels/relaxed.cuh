// Loads and stores that other blocks see while both run. Each is whole, and orders nothing else.
#pragma once

#include <poolalgo/kernels/common.cuh>

namespace poolalgo::detail {

POOLALGO_DEVICE void store_relaxed(u16* to, u16 word) {
  asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(to), "h"(word));
}
POOLALGO_DEVICE void store_relaxed(u32* to, u32 word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word));
}
POOLALGO_DEVICE void store_relaxed(u64* to, u64 word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(word));
}
POOLALGO_DEVICE void store_relaxed(pack<u64, 2>* to, pack<u64, 2> words) {
  asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(words.items[0]), "l"(words.items[1]));
}

template <class Word>
POOLALGO_DEVICE Word load_relaxed(const Word* from) {
  Word word;
  if constexpr (sizeof(Word) == 4) {
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(from));
  } else if constexpr (sizeof(Word) == 8) {
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(from));
  } else {
    asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];" : "=l"(word.items[0]), "=l"(word.items[1]) : "l"(from));
  }
  return word;
}

}  // namespace poolalgo::detail
