#pragma once

#include <poolalgo/kernels/radix_select.cuh>

namespace poolalgo::detail {

// A Search for the least weight that is kept. It leaves out the others from the smallest up. A key is a weight's bits
// without the sign, and then its position, the last first. All weights in a digit have nearly the same exponent, so
// their significands add up exactly.
template <class Real, class Input, class Share>
struct top_p_search {
  using Word = bits_of<Real>;
  using key = row<Word, u32>;
  using mass = f64;
  static constexpr int limbs = sizeof(Real) == 4 ? 2 : 3;
  static constexpr bool keeps = false;
  static constexpr int fraction_bits = sizeof(Real) == 4 ? 23 : 52, max_exponent = sizeof(Real) == 4 ? 255 : 2047;
  static constexpr int spread = sizeof(Real) == 4 ? 0 : 7;  // The exponent's bits that the narrowest digit leaves open.
  Input input;
  i64 passes[2];
  i64 position_shift;
  Share p;
  bool* mask;
  fault_log faults;

  template <class Row>
  POOLALGO_DEVICE key key_of(const Row& items, i64 position) const {
    const Real weight = Real(items.first);
    return {weight < 0 ? ~Word(0) : Word(bit_cast<Word>(weight) << 1), {~u32(position) << position_shift}};
  }
  POOLALGO_DEVICE static int exponent_of(const key& of) { return of.first >> (fraction_bits + 1); }
  POOLALGO_DEVICE u64 amount(const key& of) const {
    const int exponent = exponent_of(of);
    const Word one = Word(1) << fraction_bits,
               significand = exponent == 0 ? of.first : (of.first >> 1 & (one - 1)) | one;
    return significand << (exponent & spread);
  }
  POOLALGO_DEVICE mass mass_of(const u64 (&sum)[limbs], const key& digits) const {
    f64 whole = 0;
#pragma unroll
    for (int limb = limbs - 1; limb >= 0; --limb) whole = whole * 0x1p32 + f64(sum[limb]);
    if (whole == 0) return 0;
    if (exponent_of(digits) == max_exponent) return whole / 0.;
    return scalbn(whole, (exponent_of(digits) & ~spread) - max_exponent / 2 - fraction_bits);
  }
  POOLALGO_DEVICE mass own_mass(const key& of) const { return bit_cast<Real>(Word(of.first >> 1)); }
  POOLALGO_DEVICE mass start(i64 row, mass total) const {
    const f64 share = f64(item_of(p, row));
    const bool is_finite = total - total == 0, is_share = share >= 0 && share <= 1;
    if (!is_finite || !is_share) faults.note(is_finite ? fault::share : fault::weights, row);
    return is_finite && is_share && share > 0 ? total - __dmul_rn(share, total) : -1;
  }
  // All of its equals are kept, unless one of them can still be left out.
  template <class State>
  POOLALGO_DEVICE bool is_settled(const State& state, int column) const {
    return column == 1 && state.left < own_mass(state.prefix);
  }
  template <int Threads, int Loads, class State>
  POOLALGO_DEVICE void finish(i64, i64 base, span items, bool, const State& state) const {
    const key least = state.prefix;
    const bool is_void = state.is_void;
    for_each_in_row<Threads, Loads>(input, base, items, [&](i64 position, const auto& loaded) {
      mask[base + position] = !is_void && !comes_before(key_of(loaded, position), least);
    });
  }
};

template <int Threads, int Bits, int Loads, class Search>
POOLALGO_DEVICE void top_p(length rows, length width, const Search& search, const shared_rows& shared, i64 first_pass,
                           i64 end_pass) {
  search_rows<Threads, Bits, Loads>(rows, width, search, shared, first_pass, end_pass);
}

}  // namespace poolalgo::detail
