// Grouping by a hash table, for keys that repeat. It gives up once the table is so full that a key finds no slot soon,
// and leaves the rows to the sort. Otherwise only the groups are sorted.
#pragma once

#include <poolalgo/kernels/atomics.cuh>
#include <poolalgo/kernels/hashing.cuh>
#include <poolalgo/kernels/operators.cuh>
#include <poolalgo/kernels/tiles.cuh>

namespace poolalgo::detail {

// In place of an `operation`, where only the keys are wanted.
struct no_totals {
  using value = row<>;

  POOLALGO_DEVICE static value identity() { return {}; }
  POOLALGO_DEVICE static value lift(row<>) { return {}; }
  POOLALGO_DEVICE static void store(columns<>, i64, value) {}
};

template <int C, class Row>
__device__ auto row_item(Row items) {
  return get<C>(items);
}

// How column C of a named operator's totals is kept, in a block and in the table.
template <class Op, int C>
struct total_column {
  static constexpr op_name name = decltype(Op::combine)::names[C];
  using item = decltype(row_item<C>(typename Op::value{}));
  using in_block = conditional<(sizeof(item) >= 4), item, conditional<(item(-1) < 0), i32, u32>>;
  using in_table = conditional<is_float<item> && name == op_name::add, f64, in_block>;
  static constexpr atomic instruction = [] {
    using enum atomic;
    constexpr atomic by_name[] = {add, none, min, max, bit_and, bit_or, bit_xor};
    return by_name[int(is_float<item> && name != op_name::add ? op_name::multiply : name)];
  }();

  template <class T>
  POOLALGO_DEVICE T operator()(T a, T b) const {
    return apply_named<name>(a, b);
  }
};

template <class Table, class Op>
struct hashed_groups {
  using value = typename Op::value;
  // A key of one column has a hash of its own. A copy of that beside its totals saves most rows two further loads.
  static constexpr int has_copy = Table::key::size == 1, words = has_copy + value::size;
  Table table;
  u64* records;  // For each slot: that copy, or 0 until it is made, and then a word for each column of totals.
  u64* found;    // How many groups there are,
  u32* slots;    // and their slots.

  // Calls body(c, column, total) for each column of a slot's totals.
  template <class Body>
  POOLALGO_DEVICE void for_each_total(i64 slot, Body body) const {
    for_each_index<value::size>([&]<int C>(constant<C> c) {
      using column = total_column<Op, C>;
      body(c, column{}, reinterpret_cast<typename column::in_table*>(records + slot * words + has_copy + C));
    });
  }
};

// Fewer than `min_rows` are left to the sort at once.
template <class Groups, class Op>
POOLALGO_DEVICE void clear_groups(const Groups& groups, const Op& op, i64 min_rows) {
  clear_table(groups.table);
  const i64 n = groups.table.rows.get();
  if (grid_thread() == 0) *groups.found = 0, groups.table.state->rows_to_sort = n < min_rows ? n : 0;
  const auto identity = op.identity();
  for (i64 slot = grid_thread(); slot < 2 * groups.table.entries(); slot += grid_threads()) {
    if (groups.has_copy) groups.records[slot * groups.words] = 0;
    groups.for_each_total(slot, [&](auto c, auto, auto* total) { *total = get<c>(identity); });
  }
}

// A key that many rows have would make them queue for one word. So before a block takes a chunk of rows, each thread
// draws one of those, and the block keeps the totals of the drawn keys in shared memory.
template <int Threads, int Loads, bool KeepsFirst, class Table, class Op, class Values>
POOLALGO_DEVICE void fill_groups(const hashed_groups<Table, Op>& groups, const Op& op, const Values& values,
                                 i64 max_chunk, i64 max_probes, u32* slot_of_row) {
  using Key = typename Table::key;
  using Value = typename Op::value;
  constexpr u32 none = Table::none, tag_count = 4 * Threads;
  __shared__ u32 tags[tag_count];  // Part of a hash, over the number of the thread that drew its key.
  __shared__ Key keys[Threads];
  __shared__ u32 slots[Threads], firsts[KeepsFirst ? Threads : 1];
  __shared__ u64 totals[larger(Value::size, 1)][Threads];

  const Table& table = groups.table;
  const typename Table::view view(table);
  const u32 n = table.rows.get();
  auto* const gave_up = reinterpret_cast<u32*>(&table.state->rows_to_sort);

  bool is_lost = false;
  const auto slot_for = [&](const Key& key, u64 hash, u32 row) -> u32 {
    constexpr bool uses_copy = hashed_groups<Table, Op>::has_copy && !KeepsFirst;
    if (uses_copy && hash != 0) {
      const u32 slot = view.first_slot(hash);
      if (load_relaxed(groups.records + slot * groups.words) == hash) return slot;
    }
    const auto place = view.template insert<KeepsFirst>(key, hash, row, max_probes);
    if (place.slot != none) {
      if (uses_copy && place.row == none) store_relaxed(groups.records + place.slot * groups.words, hash);
      return place.slot;
    }
    if (load_relaxed(gave_up) == 0) store_relaxed(gave_up, n);
    is_lost = true;
    return 0;
  };
  const auto in_block = [&]<class Column>(int c, Column) {
    return reinterpret_cast<typename Column::in_block*>(totals[c]);
  };

  const u32 chunk = smaller<u32>(divide_up<u32>(n, gridDim.x * Threads * Loads) * Threads * Loads, max_chunk);
  for (u32 begin = blockIdx.x * chunk; begin < n; begin += gridDim.x * chunk) {
    const u32 end = smaller(begin + chunk, n);
    for (u32 i = threadIdx.x; i < tag_count; i += Threads) tags[i] = none;
    if (__syncthreads_or(load_relaxed(gave_up) != 0)) return;

    // Of the threads that draw one key, the first to leave its tag keeps the totals.
    const u32 drawn = begin + __umulhi(scramble(table.state->seed + begin + threadIdx.x), end - begin);
    const Key own = table.order(table.keys.load(drawn));
    const u64 own_hash = view.hash(own);
    const auto tag_of = [](u64 hash) { return u32(hash) >> 1 & -u32(Threads); };
    u32 before;
    for (u32 at = u32(own_hash >> 32);; ++at) {
      before = atomicCAS(tags + at % tag_count, none, tag_of(own_hash) | threadIdx.x);
      if (before == none || (before ^ tag_of(own_hash)) < Threads) break;
    }
    const bool keeps = before == none;
    if (keeps) {
      keys[threadIdx.x] = own, slots[threadIdx.x] = slot_for(own, own_hash, drawn);
      if constexpr (KeepsFirst) firsts[threadIdx.x] = drawn;
      const Value identity = op.identity();
      groups.for_each_total(0,
                            [&](auto c, auto column, auto*) { in_block(c, column)[threadIdx.x] = get<c>(identity); });
    }
    __syncthreads();

    const auto keeper_of = [&](const Key& key, u64 hash) -> u32 {
      for (u32 at = u32(hash >> 32);; ++at) {
        const u32 tag = tags[at % tag_count], thread = tag ^ tag_of(hash);
        if (thread < Threads) return are_equal(keys[thread], key) ? thread : none;
        if (tag == none) return none;
      }
    };
    for (u32 first = begin + threadIdx.x; first < end; first += Threads * Loads) {
      Key loaded[Loads];
      Value items[Loads];
#pragma unroll
      for (int u = 0; u < Loads; ++u) {
        const u32 row = smaller(first + u * Threads, end - 1);
        loaded[u] = table.keys.load(row), items[u] = Op::lift(values.load(row));
      }
      if (load_relaxed(gave_up) != 0) break;
#pragma unroll
      for (int u = 0; u < Loads; ++u) {
        const u32 row = first + u * Threads;
        if (row >= end || is_lost) break;
        const Key key = table.order(loaded[u]);
        const u64 hash = view.hash(key);
        u32 slot;
        if (const u32 keeper = keeper_of(key, hash); keeper != none) {
          groups.for_each_total(0, [&]<class Column>(auto c, Column column, auto*) {
            combine_shared<Column::instruction, typename Column::in_block>(in_block(c, column), keeper,
                                                                           get<c>(items[u]), column);
          });
          if constexpr (KeepsFirst) atomicMin(firsts + keeper, row);
          slot = slot_of_row != nullptr ? slots[keeper] : 0;
        } else {
          slot = slot_for(key, hash, row);
          groups.for_each_total(slot, [&]<class Column, class T>(auto c, Column column, T* total) {
            combine_into<Column::instruction, T>(total, get<c>(items[u]), column);
          });
        }
        if (slot_of_row != nullptr) slot_of_row[row] = slot;
      }
    }
    __syncthreads();

    if (!keeps) continue;
    if constexpr (KeepsFirst) slot_for(own, own_hash, firsts[threadIdx.x]);
    groups.for_each_total(slots[threadIdx.x], [&]<class Column, class T>(auto c, Column column, T* total) {
      combine_into<Column::instruction, T>(total, in_block(c, column)[threadIdx.x], column);
    });
  }
}

// Lists each group's slot and key, for the sort, and leaves in the slot just its row.
template <class Groups, class Keys>
POOLALGO_DEVICE void list_groups(const Groups& groups, Keys keys) {
  constexpr int each = 4;
  const auto& table = groups.table;
  if (table.state->rows_to_sort != 0 || table.rows.get() == 0) return;
  const typename decltype(groups.table)::view view(table);
  const i64 size = 2 * table.entries();
  for (i64 first = (grid_thread() & -32) * each; first < size; first += grid_threads() * each) {
    const auto slot = [&](int u) { return first + 32 * u + lane_index(); };
    u32 taken = 0;
    typename Keys::row_type found[each];
#pragma unroll
    for (int u = 0; u < each; ++u) taken |= u32(slot(u) < size && table.slots[slot(u)] != table.none) << u;
#pragma unroll
    for (int u = 0; u < each; ++u) found[u] = table.keys.load(taken >> u & 1 ? view.row_in(slot(u)) : 0);
    int count = 0;
    i64 at = rank_flags(taken, count);
    at += from_lane(lane_index() == 0 && count > 0 ? atomicAdd(groups.found, count) : 0, 0);
#pragma unroll
    for (int u = 0; u < each; ++u) {
      if (!(taken >> u & 1)) continue;
      table.slots[slot(u)] = view.row_in(slot(u));
      groups.slots[at] = slot(u);
      keys.store(at++, found[u]);
    }
  }
}

// Once `keys` and the groups' slots are in order. Afterwards each slot holds its group's number.
template <class Groups, class Op, class Keys, class Totals, class First>
POOLALGO_DEVICE void write_groups(const Groups& groups, const Op& op, length count, Keys keys, Keys keys_out,
                                  Totals totals, First* firsts, const sink& to) {
  if (groups.table.state->rows_to_sort != 0) return;
  const i64 n = count.get();
  if (grid_thread() == 0) to.commit(n);
  for (i64 i = grid_thread(); i < n; i += grid_threads()) {
    const u32 slot = groups.slots[i], first = groups.table.slots[slot];
    groups.table.slots[slot] = i;
    if (i >= to.capacity) continue;
    typename Op::value total;
    groups.for_each_total(slot, [&](auto c, auto, auto* kept) { assign(get<c>(total), *kept); });
    op.store(totals, i, total);
    keys_out.store(i, keys.load(i));
    if (firsts != nullptr) firsts[i] = first;
  }
}

template <class Number>
POOLALGO_DEVICE void number_rows(length rows, length rows_to_sort, const u32* slot_of_row, const u32* slots,
                                 Number* numbers) {
  const i64 n = rows_to_sort.get() != 0 ? 0 : rows.get();
  for (i64 i = grid_thread(); i < n; i += grid_threads()) numbers[i] = slots[slot_of_row[i]];
}

}  // namespace poolalgo::detail
