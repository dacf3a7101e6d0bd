// A hash table of some rows, by their keys. A slot holds a row's number, so no key has to stand for "empty", and keys
// may have any columns. The hash is seeded anew in every call, so no set of keys always collides.
#pragma once

#include <poolalgo/kernels/relaxed.cuh>
#include <poolalgo/kernels/scramble.cuh>
#include <poolalgo/kernels/sorted_keys.cuh>

namespace poolalgo::detail {

struct table_state {
  i64 rows_to_sort;  // 0, or all of them if the table does not do the whole job.
  u64 seed;
};

// `Keys` is an input of unsigned columns, and `Order` their `row_order`. It has two slots for each entry.
template <class Keys, class Order>
struct key_table {
  using key = typename Order::key;
  static constexpr u32 none = ~0u;
  length rows;
  Keys keys;
  Order order;
  i64 log_rows_per_entry, max_entries;
  u32* slots;
  table_state* state;

  POOLALGO_DEVICE u32 entries() const { return smaller((rows.get() >> log_rows_per_entry) + 1, max_entries); }

  struct place {
    u32 slot, row;
  };

  // The bits of a slot above its row's number are part of the hash, which spares most other keys from being loaded.
  class view {
   public:
    POOLALGO_DEVICE view(const key_table& table)
        : table_(table),
          seed_(table.state->seed),
          size_(2 * table.entries()),
          row_mask_(~0u >> __clz(table.rows.get() | 1)) {}

    POOLALGO_DEVICE u64 hash(const key& wanted) const {
      u64 mixed = seed_;
      for_each_index<key::size>([&]<int C>(constant<C>) { mixed = scramble(mixed ^ get<C>(wanted)); });
      return mixed;
    }
    POOLALGO_DEVICE u32 first_slot(u64 mixed) const { return __umulhi(mixed >> 32, size_); }
    POOLALGO_DEVICE u32 row_in(u32 slot) const { return table_.slots[slot] & row_mask_; }

    // A row with that key, or `none`.
    POOLALGO_DEVICE u32 find(const key& wanted) const {
      const u64 mixed = hash(wanted);
      for (u32 slot = first_slot(mixed);; slot = next_slot(slot)) {
        const u32 word = table_.slots[slot];
        if (word == none) return none;
        if (holds(word, wanted, mixed)) return word & row_mask_;
      }
    }

    // The key's slot and the row that was there, which is `none` if this one has just taken it. The slot is `none`
    // after `max_probes` others. With KeepsFirst, a slot ends with the first of its rows.
    template <bool KeepsFirst = false>
    POOLALGO_DEVICE place insert(const key& wanted, u64 mixed, u32 row, u32 max_probes = none) const {
      const u32 own = (u32(mixed) & ~row_mask_) | row;
      for (u32 slot = first_slot(mixed); max_probes-- > 0; slot = next_slot(slot)) {
        u32 word = load_relaxed(table_.slots + slot);
        if (word == none && (word = atomicCAS(table_.slots + slot, none, own)) == none) return {slot, none};
        if (!holds(word, wanted, mixed)) continue;
        if (KeepsFirst && own < word) atomicMin(table_.slots + slot, own);
        return {slot, word & row_mask_};
      }
      return {none, none};
    }

   private:
    POOLALGO_DEVICE u32 next_slot(u32 slot) const { return slot + 1 < size_ ? slot + 1 : 0; }
    POOLALGO_DEVICE bool holds(u32 word, const key& wanted, u64 mixed) const {
      return (word ^ u32(mixed)) <= row_mask_ && are_equal(table_.order(table_.keys.load(word & row_mask_)), wanted);
    }

    const key_table& table_;
    u64 seed_;
    u32 size_, row_mask_;
  };
};

template <class Table>
POOLALGO_DEVICE void clear_table(const Table& table) {
  if (grid_thread() == 0) *table.state = {0, scramble(clock64())};
  const u32 entries = table.entries();
  for (i64 i = grid_thread(); i < entries; i += grid_threads()) reinterpret_cast<u64*>(table.slots)[i] = ~0ull;
}

// Calls body(i, key) for this thread's share of an input's first n rows, with Loads of them on their way at a time.
template <int Loads, class Input, class Order, class Body>
POOLALGO_DEVICE void for_each_key(const Input& input, i64 n, const Order& order, Body body) {
  for (i64 first = blockIdx.x * i64(blockDim.x * Loads) + threadIdx.x; first < n; first += grid_threads() * Loads) {
    decltype(input.stored().load(0)) loaded[Loads];
#pragma unroll
    for (int u = 0; u < Loads; ++u) loaded[u] = input.stored().load(smaller(first + u * blockDim.x, n - 1));
#pragma unroll
    for (int u = 0; u < Loads; ++u) {
      if (const i64 i = first + u * blockDim.x; i < n) body(i, order(input.map(loaded[u], i)));
    }
  }
}

}  // namespace poolalgo::detail
