// A prefix over all tiles in a single pass, combined in an order that timing cannot change.
//
// Tiles form groups of 32. A tile's prefix is the prefix of its group, combined with a warp scan of the totals of the
// tiles before it in the group. The groups' prefixes are a left fold of their totals, so a tile gets the same bits
// from whichever finished group it starts. No identity is needed, and the operator need not commute.
#pragma once

#include <poolalgo/kernels/cache_hints.cuh>
#include <poolalgo/kernels/lanes.cuh>
#include <poolalgo/kernels/relaxed.cuh>
#include <poolalgo/kernels/tiles.cuh>

namespace poolalgo::detail {

enum class progress : u32 { nothing, total, prefix };

// A value that one block leaves for others. Each word has 32 bits of it and the stage, so no fence is needed: the
// value is whole when all words agree.
template <class T>
struct message {
  static constexpr int size = sizeof(T) <= 4 ? 1 : 2 * divide_up<int>(sizeof(T), 8);
  u64 words[size];

  static POOLALGO_DEVICE message of(const T& value, progress stage) {
    u32 parts[size] = {};
    memcpy(parts, &value, sizeof(T));
    message made;
#pragma unroll
    for (int i = 0; i < size; ++i) made.words[i] = static_cast<u64>(stage) << 32 | parts[i];
    return made;
  }
  POOLALGO_DEVICE progress stage() const {
    bool agree = true;
#pragma unroll
    for (int i = 1; i < size; ++i) agree &= words[i] >> 32 == words[0] >> 32;
    return agree ? static_cast<progress>(words[0] >> 32) : progress::nothing;
  }
  POOLALGO_DEVICE T value() const {
    u32 parts[size];
#pragma unroll
    for (int i = 0; i < size; ++i) parts[i] = words[i];
    return bit_cast<T>(parts);
  }

  using piece = conditional<size == 1, u64, pack<u64, 2>>;  // What one instruction moves.
  POOLALGO_DEVICE void send(u64* slots, i64 index) const {
#pragma unroll
    for (int i = 0; i < size; i += 2) {
      piece part;
      memcpy(&part, words + i, sizeof(part));
      store_relaxed(reinterpret_cast<piece*>(slots + index * size + i), part);
    }
  }
  POOLALGO_DEVICE void receive(const u64* slots, i64 index) {
#pragma unroll
    for (int i = 0; i < size; i += 2) {
      const piece part = load_relaxed(reinterpret_cast<const piece*>(slots + index * size + i));
      memcpy(words + i, &part, sizeof(part));
    }
  }
};

// Zeroed words, which the kernel leaves as zeros: a counter, a message for each group, and one for each tile.
// algorithms/tiles.py sizes them.
struct lookback_state {
  u64* words;
  u64 pause;  // Nanoseconds between polls.
  u64 ahead;  // How many tiles later the one is that a block prefetches.
};

// Hands tiles to blocks, and gives each warp the prefix of all before it, starting from `seed`.
template <class Tiling, class T, class Op>
class decoupled_lookback {
 public:
  POOLALGO_DEVICE decoupled_lookback(lookback_state state, i64 items, const T& seed, const Op& op)
      : state_(state), tiles_(Tiling::tiles(items)), seed_(seed), op_(op) {}

  // Calls body(tile) in the whole block for each tile that it gets; `body` must call `prefix` once. One thread of the
  // grid calls finish(total), when no block will read a count or an input again that it had read before `prefix`.
  template <class Body, class Finish>
  POOLALGO_DEVICE void run(Body body, Finish finish) {
    // Blocks start in order, so a tile never waits for one that cannot start. In a grid that loops, tickets keep that
    // true. Either way a block's last draw tells the others that it is done with the state.
    const bool loops = tiles_ > gridDim.x;
    u32 tile = blockIdx.x, ticket = 0;
    if (loops || tile >= tiles_) {
      __syncthreads();  // All threads have read the count, which `finish` may replace.
      draw();
      ticket = share_ticket();
      if (loops) tile = ticket;
    }
    while (tile < tiles_) {
      body(tile);
      ticket = share_ticket();
      tile = loops ? ticket : tiles_;
    }
    if (ticket == (loops ? tiles_ : 0) + gridDim.x - 1) close(finish);
  }

  template <class Body>
  POOLALGO_DEVICE void run(Body body) {
    run(body, [](const T&) {});
  }

  // Asks for a later tile's rows, which keeps the memory busy while this one waits for its prefix.
  template <class... Columns>
  POOLALGO_DEVICE void prefetch(u32 tile, Columns... from) const {
    const i64 later = tile + state_.ahead;
    if (later + 1 < tiles_) (prefetch_rows<Tiling::threads>(from, later * Tiling::tile_items, Tiling::tile_items), ...);
  }

  // `total` is that of the calling warp's tile. When this returns, all earlier tiles have reached their own call.
  POOLALGO_DEVICE T prefix(u32 tile, const T& total) {
    __shared__ T of_warp[Tiling::warps];
    const int lane = Tiling::lane();
    if (lane == 0) of_warp[Tiling::warp()] = total;
    __syncthreads();
    if (Tiling::warp() == 0) {
      const T through = scan_lanes(of_warp[smaller(lane, Tiling::warps - 1)], op_);
      const T before = look_back(tile, from_lane(through, Tiling::warps - 1));
      __syncwarp();
      if (lane == 0) of_warp[0] = before;
      if (lane + 1 < Tiling::warps) of_warp[lane + 1] = op_(before, through);
    }
    __syncthreads();
    draw();  // Its result is not needed until the tile is stored.
    return of_warp[Tiling::warp()];
  }

 private:
  using note = message<T>;
  static constexpr int line = 16;  // Words. The counter, the groups and the tiles start on lines of their own.

  POOLALGO_DEVICE u32 groups() const { return (tiles_ + 31) >> 5; }
  POOLALGO_DEVICE u64* group_slots() const { return state_.words + line; }
  POOLALGO_DEVICE u64* tile_slots() const { return group_slots() + divide_up<u64>(groups() * note::size, line) * line; }

  // Not atomicAdd, which the compiler spreads over the warp with a shuffle that waits for the result.
  POOLALGO_DEVICE void draw() {
    if (threadIdx.x == 0) drawn_ = atomicInc(reinterpret_cast<u32*>(state_.words), ~0u);
  }
  POOLALGO_DEVICE u32 share_ticket() const {
    __shared__ u32 ticket;
    if (threadIdx.x == 0) ticket = drawn_;
    __syncthreads();
    return ticket;
  }

  // Run by one warp. Lane i watches tile i of this group, and the group i + 1 before it.
  POOLALGO_DEVICE T look_back(u32 tile, const T& total) const {
    const int lane = Tiling::lane(), place = tile & 31;
    const int group = tile >> 5, watched = group - 1 - lane;
    const bool ends_group = place == 31 || tile == tiles_ - 1;
    note of_tile = note::of(total, progress::total), of_group = note::of(seed_, progress::prefix);
    if (lane == 0 && !ends_group) of_tile.send(tile_slots(), tile);
    if (watched >= 0) of_group.receive(group_slots(), watched);
    if (lane < place) of_tile.receive(tile_slots(), group * 32 + lane);
    while (__any_sync(all_lanes, of_tile.stage() == progress::nothing)) {
      __nanosleep(state_.pause);
      if (of_tile.stage() == progress::nothing) of_tile.receive(tile_slots(), group * 32 + lane);
      if (of_group.stage() != progress::prefix) of_group.receive(group_slots(), watched);
    }
    const T in_group = scan_lanes(of_tile.value(), op_);
    if (ends_group && lane == place) note::of(in_group, progress::total).send(group_slots(), group);

    int nearest;  // The lane of the latest group with a prefix; all later ones must have a total.
    while (true) {
      nearest = __ffs(__ballot_sync(all_lanes, of_group.stage() == progress::prefix)) - 1;
      if (nearest >= 0 && !__any_sync(all_lanes, lane < nearest && of_group.stage() == progress::nothing)) break;
      __nanosleep(state_.pause);
      if (of_group.stage() != progress::prefix) of_group.receive(group_slots(), watched);
    }
    T before = from_lane(of_group.value(), nearest);
#pragma unroll 1
    while (nearest-- > 0) before = op_(before, from_lane(of_group.value(), nearest));
    const T through = op_(before, in_group);
    if (ends_group && lane == place) note::of(through, progress::prefix).send(group_slots(), group);
    return place == 0 ? before : from_lane(through, place - 1);
  }

  // Run by the last block to draw. Draws are not fenced, so a message may still be on its way, and must land before
  // it is cleared. A group's prefix is its last one, and was made from those of its tiles.
  template <class Finish>
  POOLALGO_DEVICE void close(Finish finish) const {
    if (tiles_ == 0 && threadIdx.x == 0) finish(seed_);
    for (u32 group = threadIdx.x; group < groups(); group += Tiling::threads) {
      note last;
      do {
        last.receive(group_slots(), group);
      } while (last.stage() != progress::prefix);
      if (group == groups() - 1) finish(last.value());
    }
    __syncthreads();
    const i64 pairs = (tile_slots() - state_.words + i64(tiles_) * note::size + 1) / 2;
    for (i64 i = threadIdx.x; i < pairs; i += Tiling::threads) reinterpret_cast<pack<u64, 2>*>(state_.words)[i] = {};
  }

  lookback_state state_;
  u32 tiles_;
  T seed_;
  const Op& op_;
  u32 drawn_ = 0;
};

}  // namespace poolalgo::detail
