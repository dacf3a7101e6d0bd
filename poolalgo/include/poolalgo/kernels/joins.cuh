// isin and join: one side goes into a hash table, and the other is looked up.
#pragma once

#include <poolalgo/kernels/hashing.cuh>

namespace poolalgo::detail {

// `owners`, unless it is null, gets for each row the one that stands for its key. If keys repeat, it is to be sorted.
template <int Loads, class Table>
POOLALGO_DEVICE void insert_rows(const Table& table, u32* owners) {
  const typename Table::view view(table);
  const i64 n = table.rows.get();
  bool repeats = false;
  for_each_key<Loads>(table.keys, n, table.order, [&](i64 i, const auto& key) {
    const u32 earlier = view.insert(key, view.hash(key), i).row;
    repeats |= earlier != table.none;
    if (owners != nullptr) owners[i] = earlier != table.none ? earlier : i;
  });
  if (__syncthreads_or(repeats) && threadIdx.x == 0) table.state->rows_to_sort = n;
}

template <int Loads, class Table, class Input>
POOLALGO_DEVICE void find_rows(const Table& table, length rows, const Input& input, bool* found) {
  const typename Table::view view(table);
  for_each_key<Loads>(input, rows.get(), table.order,
                      [&](i64 i, const auto& key) { found[i] = view.find(key) != table.none; });
}

// Where each owner's rows begin and end, once they are sorted by owner.
POOLALGO_DEVICE void bound_owners(length rows, const u32* owners, u32* bounds) {
  const i64 n = rows.get();
  for (i64 i = grid_thread(); i < n; i += grid_threads()) {
    const i64 owner = owners[i];
    if (i == 0 || owners[i - 1] != owner) bounds[2 * owner] = i;
    if (i == n - 1 || owners[i + 1] != owner) bounds[2 * owner + 1] = i + 1;
  }
}

// For each row: how many pairs it gives, and where the first of its matches is, or -1.
template <int Loads, class Table, class Input>
POOLALGO_DEVICE void match_rows(const Table& table, length rows, const Input& input, const u32* bounds, i64 min_pairs,
                                i32* starts, u32* counts) {
  const typename Table::view view(table);
  const bool is_sorted = table.state->rows_to_sort != 0;
  for_each_key<Loads>(input, rows.get(), table.order, [&](i64 i, const auto& key) {
    const u32 owner = view.find(key);
    pack<u32, 2> span{owner, owner + (owner != table.none ? 1 : u32(min_pairs))};
    if (owner != table.none && is_sorted) span = reinterpret_cast<const pack<u32, 2>*>(bounds)[owner];
    starts[i] = span[0];
    counts[i] = span[1] - span[0];
  });
}

}  // namespace poolalgo::detail
