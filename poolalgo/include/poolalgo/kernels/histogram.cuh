// bincount and histogram: a binner maps each value to a bin, or to any other int to leave it out, and one kernel adds
// up the bins.
#pragma once

#include <poolalgo/kernels/atomics.cuh>
#include <poolalgo/kernels/last_block.cuh>

namespace poolalgo::detail {

// What a binner need not define. Each thread works on a copy of its own.
struct binner_defaults {
  template <bool Private>
  POOLALGO_DEVICE void prepare(void*) {}
  // Whether it found the bin by a way that has no branch.
  template <class T>
  POOLALGO_DEVICE bool guess(T, int&) const {
    return false;
  }
  POOLALGO_DEVICE void report(const fault_log&) const {}
};

// The value is the bin. It arrives unsigned, so `limit` also keeps out a signed type's negative values.
struct index_bins {
  i64 bins;
  u64 limit;
  u64 sign;

  struct binner : binner_defaults {
    int bins;
    u32 limit;
    u64 sign;
    u64 bad = 0;
    bool has_bad = false;

    template <class T>
    POOLALGO_DEVICE int operator()(T index) {
      if (index < limit) return index;
      bad = index;
      has_bad = true;
      return -1;
    }
    POOLALGO_DEVICE void report(const fault_log& faults) const {
      if (has_bad) faults.note(fault::index, sign != 0 ? (bad ^ sign) - sign : smaller(bad, ~0ull >> 1), bins);
    }
  };
  POOLALGO_DEVICE binner get() const { return {{}, int(bins), u32(limit), sign}; }
};

// Equal bins, with the edges of numpy.linspace: computed in Step, rounded to Edge, and compared in Real.
template <class Real, class Step, class Edge>
struct equal_bins {
  i64 bins;
  u64 low, high;  // The bits of the least and greatest value kept: a Real, or the values' own integer type.
  f64 start, step;
  u64 first, scale, margin;  // The bits of Reals, so that the loop has none to convert.

  struct binner : binner_defaults {
    using Wide = conditional<sizeof(Step) == 8, f64, f32>;
    int bins;
    u64 low, high;
    Wide start, step;
    Real first, scale, margin;

    POOLALGO_DEVICE Real edge(int i) const { return Real(Edge(Step(Wide(Step(Wide(Step(i)) * step)) + start))); }

    // Rounding moves neither `place` nor an edge by as much as `margin` of a bin, so few values need the edges.
    template <class T>
    POOLALGO_DEVICE bool guess(T value, int& bin) const {
      const Real place = (Real(value) - first) * scale;
      bin = is_same<Real, f32> ? __float2int_rd(place) : __double2int_rd(place);
      return fabs(place - Real(bin) - Real(0.5)) < Real(0.5) - margin;
    }
    template <class T>
    POOLALGO_DEVICE int operator()(T value) const {
      int bin;
      if (guess(value, bin)) return bin;

      const Real x = Real(value);
      using Bound = conditional<is_float<T>, Real, T>;
      if (!(Bound(value) >= bit_cast<Bound>(low) && Bound(value) <= bit_cast<Bound>(high))) return -1;
      bin = larger(0, smaller(bin, bins - 1));
      while (bin > 0 && x < edge(bin)) --bin;
      while (bin < bins - 1 && x >= edge(bin + 1)) ++bin;
      return bin;
    }
  };
  POOLALGO_DEVICE binner get() const {
    using Wide = typename binner::Wide;
    const auto real = [](u64 bits) { return bit_cast<Real>(bits); };
    return {{}, int(bins), low, high, Wide(start), Wide(step), real(first), real(scale), real(margin)};
  }
};

// What int64 and uint64 are compared in.
struct any_integer {
  u64 is_natural, bits;

  template <class T>
  POOLALGO_DEVICE any_integer(T value) : is_natural(value >= T(0)), bits(value) {}
  POOLALGO_DEVICE bool operator<=(const any_integer& other) const {
    return is_natural != other.is_natural ? other.is_natural : bits <= other.bits;
  }
  POOLALGO_DEVICE bool operator>=(const any_integer& other) const { return other <= *this; }
};

// Bins between given edges, which are compared with the values in the type Common.
template <class Common, class Edge>
struct edge_bins {
  length entries;
  const Edge* edges;

  struct binner : binner_defaults {
    int bins;
    const Edge* edges;
    const Common* copy = nullptr;
    Common low = 1, high = 0;

    // A binary search strides by powers of two, which without a gap would all fall in one bank.
    POOLALGO_DEVICE static int padded(int i) { return i + (i >> 5); }

    template <bool Private>
    POOLALGO_DEVICE void prepare(void* shared) {
      if (bins > 0) low = Common(edges[0]), high = Common(edges[bins]);
      if constexpr (Private) {
        for (int i = threadIdx.x; i < bins; i += blockDim.x) static_cast<Common*>(shared)[padded(i)] = Common(edges[i]);
        copy = static_cast<Common*>(shared);
      }
    }
    template <class T>
    POOLALGO_DEVICE int operator()(T value) const {
      const Common x = Common(value);
      if (!(x >= low && x <= high)) return -1;
      int bin = 0;
      for (int left = bins; left > 1; left -= left >> 1) {
        const int probe = bin + (left >> 1);
        if ((copy != nullptr ? copy[padded(probe)] : Common(edges[probe])) <= x) bin = probe;
      }
      return bin;
    }
    POOLALGO_DEVICE void report(const fault_log& faults) const {
      if (blockIdx.x != 0 || bins == 0) return;
      for (i64 i = threadIdx.x; i <= bins; i += blockDim.x) {
        if (!(edges[i] >= edges[larger(i - 1, 0ll)]) && (i == 0 || edges[i - 1] == edges[i - 1])) {
          faults.note(fault::edges, i);
          return;
        }
      }
    }
  };
  POOLALGO_DEVICE binner get() const { return {{}, int(larger(entries.get() - 1, 0ll)), edges}; }
};

template <class Sum>
POOLALGO_DEVICE void add_shared(Sum* sums, int slot, Sum amount) {
  combine_shared<atomic::add>(sums, slot, amount, [](Sum a, Sum b) { return a + b; });
}

// The bins of a pack of values, with one branch for all of them as long as the guesses hold.
template <class Binner, class Row, int Items>
POOLALGO_DEVICE void find_bins(Binner& binner, const Row (&values)[Items], int (&bins)[Items]) {
  bool guessed = true;
#pragma unroll
  for (int u = 0; u < Items; ++u) guessed &= binner.guess(values[u].first, bins[u]);
  if (guessed) return;
#pragma unroll
  for (int u = 0; u < Items; ++u) bins[u] = binner(values[u].first);
}

// Calls visit(bin, weight) for this thread's items. With no column of weights, each weighs 1. If Early, the
// next packs are on their way while these are visited.
template <int Items, int Loads, bool Early, class Sum, class Input, class Binner, class Visit>
POOLALGO_DEVICE void visit_items(const Input& input, i64 n, i64 threads, Binner& binner, const Visit& visit) {
  using Row = typename Input::row_type;
  const auto weight = [](const Row& items) { return Row::size == 1 ? Sum(1) : Sum(get<Row::size - 1>(items)); };
  const auto stored = input.stored();
  const auto packed = in_packs<pack, Items>(stored);
  const i64 packs = stored.aligned() ? n / Items : 0;
  decltype(packed.load(0)) next[Loads] = {};
  const auto load_from = [&](i64 p) {
#pragma unroll
    for (int l = 0; l < Loads; ++l) {
      if (p + l * threads < packs) next[l] = packed.load(p + l * threads);
    }
  };
  if constexpr (Early) load_from(grid_thread());
  for (i64 p = grid_thread(); p < packs; p += Loads * threads) {
    if constexpr (!Early) load_from(p);
    decltype(packed.load(0)) loaded[Loads];
#pragma unroll
    for (int l = 0; l < Loads; ++l) loaded[l] = next[l];
    if constexpr (Early) load_from(p + Loads * threads);
#pragma unroll
    for (int l = 0; l < Loads; ++l) {
      if (p + l * threads >= packs) break;
      Row items[Items];
#pragma unroll
      for (int u = 0; u < Items; ++u) items[u] = unpack(input, loaded[l], u, (p + l * threads) * Items + u);
      int bins[Items];
      find_bins(binner, items, bins);
#pragma unroll
      for (int u = 0; u < Items; ++u) visit(bins[u], weight(items[u]));
    }
  }
  for (i64 i = packs * Items + grid_thread(); i < n; i += Loads * threads) {
    decltype(stored.load(0)) loaded[Loads];
#pragma unroll
    for (int l = 0; l < Loads; ++l) loaded[l] = stored.load(smaller(i + l * threads, n - 1));
#pragma unroll
    for (int l = 0; l < Loads; ++l) {
      if (i + l * threads >= n) break;
      const Row items = input.map(loaded[l], i + l * threads);
      visit(binner(items.first), weight(items));
    }
  }
}

// A block adds up in `slots` sums in shared memory, and then adds those to `totals`.
//
// If Private, there is a slot for every bin, and a spare one. `totals` starts as zeros, and the last block moves it to
// `out` and clears it. Otherwise the slots, a power of two, are a cache: the first bin to ask for one keeps it, which
// the most frequent bins are the likeliest to do, and the rest go straight to `totals`, which is the result.
template <int Items, int Loads, bool Early, bool Private, class Sum, class Bins, class Input, class Total, class Out>
POOLALGO_DEVICE void count_bins(length rows, i64 width, const Bins& bins, const Input& input, i64 block_items,
                                i64 slots, Total* totals, u32* arrived, Out* out, const sink& result) {
  const i64 n = rows.get() * width;
  const i64 blocks = n > (gridDim.x - 1) * block_items ? gridDim.x : larger(divide_up(n, block_items), 1ll);
  if (blockIdx.x >= blocks) return;
  extern __shared__ u64 bins_storage[];
  Sum* sums = reinterpret_cast<Sum*>(bins_storage);
  int* owners = reinterpret_cast<int*>(sums + slots);
  auto binner = bins.get();
  const u32 kept = smaller<i64>(binner.bins, result.capacity), used = Private ? kept : slots;
  for (u32 slot = threadIdx.x; slot < used; slot += blockDim.x) {
    sums[slot] = 0;
    if constexpr (!Private) owners[slot] = -1;
  }
  binner.template prepare<Private>(sums + slots);
  __syncthreads();

  const auto add = [&](int bin, Sum amount) {
    if (u32(bin) >= kept) return;
    if constexpr (Private) {
      add_shared(sums, bin, amount);
    } else {
      const int slot = __umulhi(u32(bin) * 0x9e3779b1u, used);  // Scatters bins that lie at even distances.
      int owner = static_cast<volatile int*>(owners)[slot];
      if (owner < 0) owner = atomicCAS(owners + slot, -1, bin);
      if (owner < 0 || owner == bin) {
        add_shared(sums, slot, amount);
      } else {
        atomicAdd(totals + bin, Total(amount));
      }
    }
  };
  if constexpr (Private && Input::row_type::size == 1) {
    // The hardware merges a warp's increments of one shared word, so equal values cost nothing more. Values
    // that are left out go to the spare slot, which is cheaper than a branch.
    visit_items<Items, Loads, Early, Sum>(input, n, blocks * blockDim.x, binner,
                                          [&](int bin, Sum) { add_shared(sums, smaller<u32>(bin, kept), Sum(1)); });
  } else {
    int run_bin = -1;
    Sum run = 0;
    visit_items<Items, Loads, Early, Sum>(input, n, blocks * blockDim.x, binner, [&](int bin, Sum weight) {
      if (bin != run_bin) add(run_bin, run), run = 0;
      run_bin = bin;
      run += weight;
    });
    add(run_bin, run);
  }
  binner.report(result.faults);
  if (grid_thread() == 0) result.commit(binner.bins);
  __syncthreads();

  for (u32 slot = threadIdx.x; slot < used; slot += blockDim.x) {
    if (Private && blocks == 1) {
      assign(out[slot], sums[slot]);
    } else if (sums[slot] != 0) {
      atomicAdd(totals + (Private ? slot : owners[slot]), Total(sums[slot]));
    }
  }
  if (!Private || blocks == 1 || !arrives_last(arrived, blocks)) return;
  constexpr int at_once = 4;
  for (u32 first = threadIdx.x; first < kept; first += at_once * blockDim.x) {
    Total found[at_once];
#pragma unroll
    for (int u = 0; u < at_once; ++u) found[u] = first + u * blockDim.x < kept ? totals[first + u * blockDim.x] : 0;
#pragma unroll
    for (int u = 0; u < at_once; ++u) {
      const u32 bin = first + u * blockDim.x;
      if (bin < kept) assign(out[bin], found[u]), totals[bin] = 0;
    }
  }
}

}  // namespace poolalgo::detail
