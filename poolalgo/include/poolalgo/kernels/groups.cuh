// Grouping by a hash table, for keys that repeat. It gives up if the table is so full that a key finds no slot soon,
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
  Table table;
  u64* totals;  // A word for each slot and column.
  u64* hashes;  // If not null: for each slot that of its key, or 0 until it is written.
  u64* found;   // How many groups there are, and then how many the blocks' first draws have met.
  u32* slots;   // Those of the groups.

  // Calls body(c, column, total) for each column of a slot's totals.
  template <class Body>
  POOLALGO_DEVICE void for_each_total(i64 slot, Body body) const {
    for_each_index<value::size>([&]<int C>(constant<C> c) {
      using column = total_column<Op, C>;
      body(c, column{}, reinterpret_cast<typename column::in_table*>(totals + slot * value::size + C));
    });
  }
};

// Fewer than `min_rows` are left to the sort at once.
template <class Groups, class Op>
POOLALGO_DEVICE void clear_groups(const Groups& groups, const Op& op, i64 min_rows) {
  clear_table(groups.table);
  const i64 n = groups.table.rows.get();
  if (grid_thread() == 0)
    groups.found[0] = groups.found[1] = 0, groups.table.state->rows_to_sort = n < min_rows ? n : 0;
  const auto identity = op.identity();
  for (i64 slot = grid_thread(); slot < 2 * groups.table.entries(); slot += grid_threads()) {
    if (groups.hashes != nullptr) groups.hashes[slot] = 0;
    groups.for_each_total(slot, [&](auto c, auto, auto* total) { *total = get<c>(identity); });
  }
}

// A block's own small table, of the keys that its threads have drawn. Of those that draw one key, one is its keeper.
template <int Threads, class Key>
struct drawn_keys {
  static constexpr u32 none = ~0u, size = 4 * Threads;
  u32 tags[size];  // Part of a hash, over the number of the keeper.
  Key keys[Threads];

  // Each of these three needs a barrier after the one before.
  POOLALGO_DEVICE void clear() {
    for (u32 at = threadIdx.x; at < size; at += Threads) tags[at] = none;
  }
  POOLALGO_DEVICE bool becomes_keeper(const Key& key, u64 hash) {
    keys[threadIdx.x] = key;
    for (u32 at = hash >> 32;; ++at) {
      const u32 before = atomicCAS(tags + at % size, none, tag_of(hash) | threadIdx.x);
      if (before == none || (before ^ tag_of(hash)) < Threads) return before == none;
    }
  }
  POOLALGO_DEVICE u32 keeper_of(const Key& key, u64 hash) const {
    for (u32 at = hash >> 32;; ++at) {
      const u32 tag = tags[at % size], thread = tag ^ tag_of(hash);
      if (thread < Threads) return are_equal(keys[thread], key) ? thread : none;
      if (tag == none) return none;
    }
  }
  POOLALGO_DEVICE static u32 tag_of(u64 hash) { return u32(hash) >> 1 & -u32(Threads); }
};

// A key that many rows have would make them queue for one word. So before a block takes a chunk of rows, each thread
// draws one of those, and the block keeps the totals of the drawn keys in shared memory.
template <int Threads, int Loads, bool KeepsFirst, class Table, class Op, class Values>
POOLALGO_DEVICE void fill_groups(const hashed_groups<Table, Op>& groups, const Op& op, const Values& values,
                                 i64 max_chunk, i64 max_probes, u32* slot_of_row) {
  using Key = typename Table::key;
  using Value = typename Op::value;
  constexpr u32 none = Table::none;
  __shared__ drawn_keys<Threads, Key> frequent;
  __shared__ u32 slots[Threads], firsts[KeepsFirst ? Threads : 1];
  __shared__ u64 totals[larger(Value::size, 1)][Threads];

  const Table& table = groups.table;
  const typename Table::view view(table);
  const u32 n = table.rows.get();
  auto* const gave_up = reinterpret_cast<u32*>(&table.state->rows_to_sort);

  // A key of one column has a hash of its own, so a slot with that hash is its slot. That saves most rows a load.
  constexpr bool uses_hashes = Key::size == 1 && !KeepsFirst;
  bool is_lost = false, is_new = false;
  const auto give_up = [&] {
    if (load_relaxed(gave_up) == 0) store_relaxed(gave_up, n);
    is_lost = true;
  };
  const auto slot_for = [&](const Key& key, u64 hash, u32 row) -> u32 {
    const u32 likely = view.first_slot(hash);
    if (uses_hashes && hash != 0 && load_relaxed(groups.hashes + likely) == hash) return likely;
    const auto place = view.template insert<KeepsFirst>(key, hash, row, max_probes);
    if (place.slot == none) return give_up(), 0;
    is_new = place.row == none;
    if (uses_hashes && is_new) store_relaxed(groups.hashes + place.slot, hash);
    return place.slot;
  };
  const auto in_block = [&]<class Column>(int c, Column) {
    return reinterpret_cast<typename Column::in_block*>(totals[c]);
  };

  const u32 chunk = smaller<u32>(divide_up<u32>(n, gridDim.x * Threads * Loads) * Threads * Loads, max_chunk);
  for (u32 begin = blockIdx.x * chunk; begin < n; begin += gridDim.x * chunk) {
    const u32 end = smaller(begin + chunk, n);
    frequent.clear();
    if (__syncthreads_or(load_relaxed(gave_up) != 0)) return;

    const u32 drawn = begin + draw_below(end - begin, table.state->seed + begin + threadIdx.x);
    const Key own = table.order(table.keys.load(drawn));
    const u64 own_hash = view.hash(own);
    const bool keeps = frequent.becomes_keeper(own, own_hash);
    if (keeps) {
      slots[threadIdx.x] = slot_for(own, own_hash, drawn);
      if constexpr (KeepsFirst) firsts[threadIdx.x] = drawn;
      const Value identity = op.identity();
      groups.for_each_total(0,
                            [&](auto c, auto column, auto*) { in_block(c, column)[threadIdx.x] = get<c>(identity); });
    }
    // The first draws tell early if there are too many groups: they then meet more than they would of `entries` keys.
    const u32 met = __syncthreads_count(is_new);
    if (threadIdx.x == 0 && begin == blockIdx.x * chunk) {
      const f32 entries = table.entries(), draws = smaller(gridDim.x, divide_up(n, chunk)) * Threads;
      if (atomicAdd(groups.found + 1, met) + met > 1 - entries * expm1f(-draws / entries)) give_up();
    }

    // A warp's lanes meet after each step, or those that search longer would go on alone.
    for (u32 first = begin + threadIdx.x; first - lane_index() < end; first += Threads * Loads) {
      Key loaded[Loads];
      Value items[Loads];
#pragma unroll
      for (int u = 0; u < Loads; ++u) {
        const u32 row = smaller(first + u * Threads, end - 1);
        loaded[u] = table.keys.load(row), items[u] = Op::lift(values.load(row));
      }
      is_lost |= load_relaxed(gave_up) != 0;
#pragma unroll
      for (int u = 0; u < Loads && !__any_sync(all_lanes, is_lost); ++u) {
        const u32 row = first + u * Threads;
        const Key key = table.order(loaded[u]);
        const u64 hash = view.hash(key);
        const u32 keeper = frequent.keeper_of(key, hash);
        __syncwarp();
        const u32 slot = keeper != none ? slots[keeper] : row < end ? slot_for(key, hash, row) : 0;
        __syncwarp();
        if (row >= end) continue;
        if (slot_of_row != nullptr) slot_of_row[row] = slot;
        if (KeepsFirst && keeper != none) atomicMin(firsts + keeper, row);
        groups.for_each_total(slot, [&]<class Column, class T>(auto c, Column column, T* total) {
          if (keeper == none) return combine_into<Column::instruction, T>(total, get<c>(items[u]), column);
          combine_shared<Column::instruction, typename Column::in_block>(in_block(c, column), keeper, get<c>(items[u]),
                                                                         column);
        });
      }
      if (__any_sync(all_lanes, is_lost)) break;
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
