// reduce, argmin and argmax: of all items, or of each segment.
#pragma once

#include <poolalgo/kernels/lanes.cuh>
#include <poolalgo/kernels/last_block.cuh>
#include <poolalgo/kernels/operators.cuh>
#include <poolalgo/kernels/partition_point.cuh>
#include <poolalgo/kernels/reducers.cuh>

namespace poolalgo::detail {

// Without IsFinal its totals are combined further, so they must have items, and get no `init`.
template <class Operation, bool IsFinal = true>
struct total_reducer {
  using value = typename Operation::value;
  static constexpr bool commutes = Operation::is_named;
  Operation op;

  template <class Row>
  POOLALGO_DEVICE value item(const Row& items, i64) const {
    return op.lift(items);
  }
  POOLALGO_DEVICE value operator()(const value& a, const value& b) const { return op(a, b); }
  POOLALGO_DEVICE value follow(const value& a, const value& b) const { return op(a, b); }
  POOLALGO_DEVICE value moved(const value& total, i64) const { return total; }
  template <class Out>
  POOLALGO_DEVICE void finish(const Out& out, i64 index, const partial<value>& total, i64) const {
    op.store(out, index, !IsFinal ? total.value : total.present ? op(op.initial(), total.value) : op.initial());
  }
};

// The position of the first greatest key, or of the first NaN. `flip` turns the least key into the greatest, and a
// signed integer into an unsigned one.
template <class T>
struct position_reducer {
  using Key = conditional<is_float<T> && sizeof(T) == 2, f32, T>;
  struct value {
    i64 position;
    Key key;
  };
  static constexpr bool commutes = true;
  u64 flip;

  POOLALGO_DEVICE value item(const row<T>& items, i64 position) const {
    return {position, Key(bit_cast<T>(bits_of<T>(bit_cast<bits_of<T>>(items.first) ^ flip)))};
  }
  POOLALGO_DEVICE value moved(const value& best, i64 distance) const { return {best.position + distance, best.key}; }
  POOLALGO_DEVICE value follow(const value& a, const value& b) const { return beats(b.key, a.key) ? b : a; }
  POOLALGO_DEVICE value operator()(const value& a, const value& b) const {
    return a.position < b.position ? follow(a, b) : follow(b, a);
  }
  template <class Out>
  POOLALGO_DEVICE void finish(const columns<Out>& out, i64 index, const partial<value>& best, i64 begin) const {
    out.store(index, {static_cast<Out>(best.present ? best.value.position - begin : -1)});
  }
  POOLALGO_DEVICE static bool beats(Key later, Key earlier) { return !(later <= earlier) && earlier == earlier; }
};

// Each block folds its share, and the last to finish folds those totals in block order. Only the blocks that the count
// calls for take part, so neither the cost nor the order depends on a Vector's capacity.
template <int Threads, int Items, int Loads, class Reducer, class Input, class Out>
POOLALGO_DEVICE void reduce(length rows, const Reducer& reducer, const Input& input, Out out, u64* storage,
                            u32* arrived) {
  const i64 n = rows.get();
  const i64 blocks = larger(1ll, smaller<i64>(divide_up<i64>(n, Threads * Items * Loads), gridDim.x));
  if (blockIdx.x >= blocks) return;
  auto total = fold_items<Items, Loads, i64>(reducer, input, n, {0, n}, grid_thread(), blocks * Threads);
  total = fold_block<Threads>(reducer, total);
  if (blocks > 1) {
    auto* of_block = reinterpret_cast<decltype(total)*>(storage);
    if (threadIdx.x == 0) of_block[blockIdx.x] = total;
    if (!arrives_last(arrived, blocks)) return;
    total = fold_block<Threads>(reducer, fold_stored(reducer, of_block, blocks, threadIdx.x, Threads));
  }
  if (threadIdx.x == 0) reducer.finish(out, 0, total, 0);
}

// Segments are laid on a line, on which an item takes one unit and a segment `segment_cost` more, and the line is cut
// into equal tiles, one for each warp: so any mix of lengths is balanced, a run of empty segments too. A warp folds
// the segments that start in its tile. One longer than a tile is folded in pieces, by every tile that it crosses.
struct line_plan {
  i64 min_size, max_tiles, segment_cost;
  i64* open;   // For each tile: the long segment that starts in it, or -1,
  u64* heads;  // the total of that segment's piece,
  u64* rests;  // and the total of the piece of a long segment that started earlier.
};

struct tiled_line {
  segment_list list;
  i64 segment_cost, size, tiles;

  POOLALGO_DEVICE tiled_line(const segments& split, const line_plan& cut)
      : list(split.get()), segment_cost(cut.segment_cost) {
    const i64 units = list.count > 0 ? list.items + list.count * segment_cost : 0;
    size = larger(cut.min_size, divide_up(units, cut.max_tiles));
    tiles = divide_up(units, size);
  }
  POOLALGO_DEVICE i64 tile_of(i64 segment, i64 item) const { return (item + segment * segment_cost) / size; }
  POOLALGO_DEVICE span piece(i64 segment, span items, i64 tile) const {
    const auto inside = [&](i64 item) { return larger(items.begin, smaller(item, items.end)); };
    const i64 start = tile * size - segment * segment_cost;
    return {inside(start), inside(start + size)};
  }
  // The first segment that starts in `tile` or later, found by the whole warp. With bad offsets it still goes from 0
  // at the first tile to `count` past the last, so some tile meets every segment and the fault is noted.
  POOLALGO_DEVICE i64 first_segment(i64 tile) const {
    if (list.are_rows()) return smaller(divide_up(tile * size, list.width + segment_cost), list.count);
    return warp_partition_point(0, list.count, [&](i64 i) { return list.offset(i) + i * segment_cost < tile * size; });
  }
};

template <int Items, int Loads, int Rounds, class Reducer, class Input, class Out>
POOLALGO_DEVICE void reduce_tiles(const segments& split, const line_plan& cut, const Reducer& reducer,
                                  const Input& input, Out out, const sink& result) {
  using Partial = partial<typename Reducer::value>;
  const tiled_line line(split, cut);
  if (grid_thread() == 0) result.commit(line.list.count);
  const i64 tile = grid_thread() / 32;
  if (tile >= line.tiles) return;
  const int lane = lane_index();
  const i64 first = line.first_segment(tile), end = line.first_segment(tile + 1);
  const auto fold = [&](span items, int rank, int team) {
    return fold_lanes(reducer, fold_items<Items, Loads, int>(reducer, input, line.list.items, items, rank, team), team);
  };
  if (lane == 0) cut.open[tile] = -1;
  if (!line.list.are_rows()) {  // Faults are noted first, since the loop below has no registers to spare for that.
    for (i64 segment = first + lane; segment < end; segment += 32) line.list.bounds(segment);
  }
  __syncwarp();

  // A team of lanes takes each segment, and is just large enough to load one of the usual length at once.
  const i64 usual = line.list.are_rows() ? line.list.width : line.size / larger(end - first, 1ll) - line.segment_cost;
  int log_team = 0;
  while (log_team < 5 && (Items * Loads << log_team) < usual) ++log_team;
  const int team = 1 << log_team, rank = lane & (team - 1);

  for (i64 batch = larger(first - 1, 0ll); batch < end; batch += 32 >> log_team) {
    const i64 segment = batch + (lane >> log_team);
    span items = segment < end ? line.list.bounds(segment, false) : span{0, 0};
    const bool is_long = items.size() > line.size;
    if (is_long) items = line.piece(segment, items, tile);
    if (!is_long && segment < first) items = {0, 0};

    const auto deliver = [&](const Partial& total) {
      if (segment >= smaller(end, result.capacity)) return;
      if (is_long) reinterpret_cast<Partial*>(segment < first ? cut.rests : cut.heads)[tile] = total;
      if (segment < first) return;
      if (is_long) {
        cut.open[tile] = segment;
      } else {
        reducer.finish(out, segment, total, items.begin);
      }
    };
    // What would keep its team busy for many rounds is left to the whole warp.
    const bool is_left = team < 32 && items.size() > Rounds * Items * Loads * team;
    const Partial total = fold(is_left ? span{0, 0} : items, rank, team);
    if (rank == 0 && !is_left) deliver(total);
    for (u32 left = __ballot_sync(all_lanes, is_left && rank == 0); left != 0; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      const Partial found = from_lane(fold(from_lane(items, owner), lane, 32), 0);
      if (lane == owner) deliver(found);
    }
  }
}

// Folds the pieces of each long segment: a warp does, or its whole block if they are many.
template <int Threads, class Reducer, class Out>
POOLALGO_DEVICE void reduce_pieces(const segments& split, const line_plan& cut, const Reducer& reducer, Out out) {
  using Partial = partial<typename Reducer::value>;
  const tiled_line line(split, cut);
  const auto fold_open = [&](i64 tile, int rank, int team, const auto& fold_team) {
    const i64 segment = cut.open[tile];
    const span items = line.list.bounds(segment);
    const int later = line.tile_of(segment, items.end - 1) - tile;
    if (team < Threads && later > Threads) return false;
    const Partial* rests = reinterpret_cast<const Partial*>(cut.rests) + tile + 1;
    const Partial rest = fold_team(fold_stored(reducer, rests, later, rank, team));
    if (rank == 0) {
      Partial total = reinterpret_cast<const Partial*>(cut.heads)[tile];
      total.add(reducer, rest);
      reducer.finish(out, segment, total, items.begin);
    }
    return true;
  };
  // A segment with that many pieces covers the block's later tiles, so a block has at most one.
  __shared__ i64 left;
  if (threadIdx.x == 0) left = -1;
  __syncthreads();
  const i64 tile = grid_thread() / 32;
  if (tile < line.tiles && cut.open[tile] >= 0) {
    const auto by_warp = [&](const Partial& mine) { return fold_lanes(reducer, mine, 32); };
    if (!fold_open(tile, lane_index(), 32, by_warp) && lane_index() == 0) left = tile;
  }
  __syncthreads();
  const auto by_block = [&](const Partial& mine) { return fold_block<Threads>(reducer, mine); };
  if (left >= 0) fold_open(left, threadIdx.x, Threads, by_block);
}

}  // namespace poolalgo::detail
