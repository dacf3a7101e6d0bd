"""The per-stream cache of blocks. A hit calls no CUDA function.

A block on a stream's free lists may be given to that stream at once: stream order puts the new use after the old.
Everything else here is about blocks that a second stream or a graph has used.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from poolalgo.backends import observers
from poolalgo.backends.interface import Backend
from poolalgo.backends.streams import DeviceEvent, StreamState
from poolalgo.context import DIRECT, Capture, captures, current_tag
from poolalgo.errors import OutOfMemory, StateError
from poolalgo.memory import refill
from poolalgo.memory.blocks import Block, Freed
from poolalgo.memory.sizes import size_class
from poolalgo.memory.stats import Stats, out_of_memory_message
from poolalgo.memory.upstream import Upstream

MAX_STREAMS = 64
MAX_CACHED_BLOCKS = 8192
MAX_PENDING = 16
MAX_PARKED = 256
MAX_USERS = 64
MIN_CACHE_BOUND = 32 << 20
TRIM_SECONDS = 0.05  # For the device to pass a few events on idle streams.
POISON = 0xA5

_get_tag = current_tag.get


FreeLists = collections.defaultdict[int, list[Block]]


class Cache:
    def __init__(self, backend: Backend, upstream: Upstream, limit: int | None, debug: bool) -> None:
        self.backend = backend
        self.limit = limit
        self.debug = debug
        self.live: dict[int, Block] = {}
        self.freed = Freed()
        self.freed.upstream = upstream
        # Finalizers add clean-ups here; each is tried now and then, until it returns True.
        self.cleanups: collections.deque[Callable[[], bool]] = collections.deque()
        self.closed = False
        self.lock = threading.RLock()
        self._free_lists = collections.OrderedDict[StreamState, FreeLists]()  # The one that missed last is last.
        self._pending = collections.deque[tuple[Block, list[DeviceEvent]]]()  # Other streams may use these.
        # Idle blocks whose streams cannot be touched now, each with the events that it must wait for.
        self._parked = collections.deque[tuple[Block, Sequence[DeviceEvent]]]()
        self._set_apart = collections.defaultdict[tuple[StreamState, int], list[Block]](list)  # Not in `_held`.
        self._held = self._blocks = 0  # Bytes and blocks taken from the upstream.
        self._in_use = self._peak = 0  # That since the last trim, which sizes the cache and the arena.
        self._shown_peak = 0
        self._allocations = self._misses = 0

    def allocate(self, request: int, stream: StreamState, zeros: bool = False) -> Block:
        """`zeros` asks for a block of zeros, which the caller must leave all zeros again."""
        bin = -size_class(request) if zeros else size_class(request)
        # A loop mostly asks for what it has just freed. That block can simply stay in use, and needs no lock: it
        # belongs to whoever pops its address. A capture that ends meanwhile would miss it, so none may be open.
        if (freed := self.freed) and not captures and not observers.active:
            try:
                block = self.live[freed.pop()]
            except LookupError:  # Another thread came first, or closed the pool.
                pass
            else:
                if block.bin == bin and block.stream is stream and not block.users and not block.graphs:
                    block.tag, block.stream_name = _get_tag(), stream.name
                    self._allocations += 1
                    return block
                block.free()
        with self.lock:
            if freed:
                self.collect()
            lists = self._free_lists.get(stream)
            blocks = lists and lists.get(bin)
            misses = self._misses
            block = blocks.pop() if blocks else self._miss(request, bin, stream)
            block.tag, block.stream_name = _get_tag(), stream.name
            self.live[block.address] = block
            self._allocations += 1
            self._in_use += block.size
            if self._in_use > self._peak:
                self._peak = self._in_use
            if observers.active:
                for observer in observers.active:
                    observer.allocated(self, block.address, block.size, stream.name, block.tag, misses == self._misses)
        return block

    def collect(self) -> None:
        """Take in what has been freed. The caller holds the lock."""
        freed = self.freed
        while freed:
            try:
                block = self.live[freed.pop()]
            except LookupError:  # See `allocate`.
                continue
            if captures:
                self._offer_to_captures(block)
            if block.graphs:
                block.dropped = True
                continue
            del self.live[block.address]
            self._in_use -= block.size
            if block.users is None and block.bin and (lists := self._free_lists.get(block.stream)) is not None:
                lists[block.bin].append(block)
            else:
                self._put_away(block)
            if observers.active:
                for observer in observers.active:
                    observer.freed(self, block.address)

    def _offer_to_captures(self, block: Block) -> None:
        """A kernel that is being recorded may use the block, unless another thread has allocated it meanwhile."""
        for capture in list(captures.values()):
            if block.address in capture.earlier:
                capture.earlier.remove(block.address)
                capture.freed.append(block)
                block.graphs += 1

    def _put_away(self, block: Block) -> None:
        if block.users is not None:
            events: list[Any] = [self.backend.event_behind(stream) for stream in block.users]
            if None in events:
                return self._parked.append((block, ()))
            block.users = None
            self._pending.append((block, events))
            if len(self._pending) > MAX_PENDING:
                self._settle(*self._pending.popleft())
        elif block.stream in captures or (block.bin and block.stream in self._free_lists):
            self._free_lists[block.stream][block.bin].append(block)
        elif block.stream.keeps_its_blocks:
            self._set_apart[block.stream, block.bin].append(block)
            self._held -= block.size
            self._blocks -= 1
        else:
            self._hand_back(block)

    def _settle(self, block: Block, events: Sequence[DeviceEvent]) -> None:
        if not self.backend.is_at_hand(block.stream):
            return self._parked.append((block, events))
        for event in events:
            self.backend.wait_on_device(block.stream, event)
        self._put_away(block)

    def _unpark(self, with_borrowed: bool) -> None:
        """A borrowed stream may be gone by now, so its blocks move to one that has waited for all streams."""
        stand_in = None
        for _ in range(len(self._parked)):
            block, events = self._parked.popleft()
            if block.stream.is_borrowed and with_borrowed and not captures:
                block.stream = stand_in = stand_in or self.backend.stand_in()
            self._put_away(block) if block.users else self._settle(block, events)

    def _hand_back(self, block: Block) -> None:
        if not self.backend.is_at_hand(block.stream):
            return self._parked.append((block, ()))
        self._held -= block.size
        self._blocks -= 1
        self.freed.upstream.deallocate(*block.span, block.stream)
        for observer in observers.active:
            observer.handed_back(self, block.address)

    def _miss(self, request: int, bin: int, stream: StreamState) -> Block:
        if self.closed:
            raise StateError("this pool is closed: call configure for a new one")
        if capture := captures.get(stream):  # RMM records events, and that would break the capture.
            block = self._miss(request, bin, capture.home)
            block.stream = stream
            return block
        if stream.keeps_its_blocks:
            return self._for_foreign_graph(request, bin, stream)
        self.backend.refuse_foreign_capture(stream)
        self._refresh()
        lists = self._free_lists.setdefault(stream, FreeLists(list))
        self._free_lists.move_to_end(stream)
        if lists.get(bin):
            return lists[bin].pop()
        self._keep_bounds(stream)
        block = self._from_upstream(request, 0 if self.debug else bin, stream)
        if bin < 0 or self.debug:
            self.backend.set_bytes(block.address, 0 if bin < 0 else POISON, block.size, stream)
        return block

    def _for_foreign_graph(self, request: int, bin: int, stream: StreamState) -> Block:
        """A stream that is being captured cannot wait for the block's last use, so the host does."""
        if blocks := self._set_apart.get((stream, bin)):
            self._held += blocks[-1].size
            self._blocks += 1
            return blocks.pop()
        block = self._from_upstream(request, bin, stream)
        self.backend.wait(self.backend.record_event(stream), "an allocation under CuPy's capture")
        return block

    def _from_upstream(self, request: int, bin: int, stream: StreamState) -> Block:
        before = self.freed.upstream.usage().reserved if observers.active else None
        if (block := refill.new_block(self, request, bin, stream)) is None:
            raise OutOfMemory(out_of_memory_message(request, self.stats()))
        self._misses += 1
        self._held += block.size
        self._blocks += 1
        if before is not None and (growth := (self.freed.upstream.usage().reserved or 0) - before) > 0:
            for observer in observers.active:
                observer.grew(self, growth)
        return block

    def make_room(self, size: int) -> bool:
        with self.lock:
            return refill.make_room_for_others(self, size)

    def peak_with(self, size: int) -> int:
        """The most in use since the last trim, with one more block."""
        return max(self._in_use + self.freed.upstream.usage().direct + size, self._peak)

    def shed(self, stream: StreamState | None, least: int) -> bool:
        """If the cache is large, hand back the blocks of at least that size. Returns whether there were any."""
        self.collect()
        before = self._held
        if before - self._in_use > max(MIN_CACHE_BOUND, self._peak // 32):
            for other, lists in list(self._free_lists.items()):
                has_any = any(blocks and abs(bin) >= least for bin, blocks in lists.items())
                if has_any and (other is stream or self._is_idle(other)):  # A busy one's would hold this one up.
                    self._clear(other, least)
        return self._held < before

    def _is_idle(self, stream: StreamState) -> bool:
        return not stream.is_borrowed and self.backend.is_idle(stream)

    def _refresh(self) -> None:
        """Take in whatever has become free without anybody saying so."""
        self.backend.release_kept()
        if arena := self.freed.upstream.arena:
            self._shrink(arena.reap)
        unfinished = []
        try:
            while self.cleanups:
                unfinished.append(self.cleanups.popleft())
                if unfinished[-1]():
                    del unfinished[-1]  # That can run a finalizer, which adds another.
        finally:
            self.cleanups += unfinished
        self.collect()
        self._unpark(with_borrowed=len(self._parked) > MAX_PARKED)
        for entry in [entry for entry in self._pending if all(event.done() for event in entry[1])]:
            self._pending.remove(entry)
            self._put_away(entry[0])

    def _keep_bounds(self, stream: StreamState) -> None:
        """The cache grows only on a miss, so this is the one place that has to bound it."""
        for other in [stream, *self._free_lists]:
            cached_blocks = self._blocks - len(self.live)
            if self._held - self._in_use <= max(MIN_CACHE_BOUND, self._peak) and cached_blocks <= MAX_CACHED_BLOCKS:
                break
            self._clear(other)
        if len(self._free_lists) > MAX_STREAMS:
            oldest = next(other for other in self._free_lists if other not in captures)
            self._clear(oldest)
            del self._free_lists[oldest]

    def _clear(self, stream: StreamState, least: int = 0) -> None:
        if stream not in captures:
            for bin, blocks in list(self._free_lists.get(stream, FreeLists()).items()):
                while blocks and abs(bin) >= least:  # One at a time, so that Ctrl-C loses one at most.
                    self._hand_back(blocks.pop())
            self._unpark(with_borrowed=True)

    def empty(self) -> bool:
        """Hand every idle block back to the upstream, with no wait on the host. Returns whether there were any."""
        with self.lock:
            before = self._held
            self._refresh()
            while self._pending:
                self._settle(*self._pending.popleft())
            for stream in list(self._free_lists):
                self._clear(stream)
            self._unpark(with_borrowed=True)
            return self._held < before

    def trim(self) -> None:
        with self.lock:
            patience = TRIM_SECONDS if all(map(self._is_idle, self._free_lists)) else 0
            self.empty()
            self._shrink(lambda: self.freed.upstream.trim(patience))
            self._shown_peak, self._peak = max(self._shown_peak, self._peak), self._in_use

    def _shrink(self, release: Callable[[], None]) -> None:
        before = self.freed.upstream.usage().reserved if observers.active else None
        release()
        if before is not None and (self.freed.upstream.usage().reserved or 0) < before:
            for observer in observers.active:
                observer.shrank(self)

    def reset_peak(self) -> None:
        with self.lock:
            self._refresh()
            self._peak, self._shown_peak = self._in_use, 0
            self.freed.upstream.reset_peak()

    def claim(self, items: Sequence[Any], stream: StreamState) -> Sequence[Any]:
        """Note that the work on `stream` so far uses the items that are this pool's memory, and return the others.

        If the stream is a capture's, its graph holds them.
        """
        backend, others = self.backend, []
        for item in items:
            if isinstance(item, backend.array_type):
                block = self.live.get(backend.base_address_of(item))
            else:
                block = self.live.get(item.ptr) if type(item) is backend.lease else None
            if block is None:
                others.append(item)
            elif block.stream is not stream and (block.users is None or stream not in block.users):
                self._add_user(block, stream)
        return others

    def _add_user(self, block: Block, stream: StreamState) -> None:
        with self.lock:
            if capture := captures.get(stream):
                return self.hold([block], capture.blocks)
            users = block.users or set()
            if len(users) >= MAX_USERS:  # Or a long-lived array would keep every stream that ever used it open.
                block.users = {stream}  # First, so that a thread that uses one of them from here on adds it again.
                users = {user for user in users if not ((event := self.backend.event_behind(user)) and event.done())}
            block.users = {stream, *users}

    def begin_capture(self, capture: Capture) -> None:
        with self.lock:
            self._refresh()
            capture.earlier, captures[capture.stream] = set(self.live), capture
            self._free_lists[capture.stream] = FreeLists(list)

    @contextlib.contextmanager
    def only_new_blocks(self, capture: Capture) -> Iterator[set[int]]:
        """Inside, it gets no block that its record has used so far. Gives the addresses of those still in use."""
        held: set[Block] = set()
        with self.lock:
            self.hold(self.made_in(capture), held)
            idle, self._free_lists[capture.stream] = self._free_lists[capture.stream], FreeLists(list)
        try:
            yield {block.address for block in held}
        finally:
            with self.lock:
                for bin, blocks in idle.items():
                    self._free_lists[capture.stream][bin] += blocks
                self.release(held)

    def end_capture(self, capture: Capture, is_used: Callable[[Block], bool]) -> None:
        """Every block that was allocated during it goes to its `blocks`, but for those that nothing uses any more."""
        with self.lock:
            self.collect()
            captures.pop(capture.stream, None)  # Ctrl-C may have cut `begin_capture` short.
            for blocks in self._free_lists.pop(capture.stream, FreeLists(list)).values():
                for block in blocks:
                    if not is_used(block):
                        block.stream = capture.home
                        self._put_away(block)
                        continue
                    block.dropped = True
                    self.live[block.address] = block
                    self._in_use += block.size
                    for observer in observers.active:
                        observer.allocated(self, block.address, block.size, capture.home.name, block.tag, True)
            self._peak = max(self._peak, self._in_use)
            self.hold(made := self.made_in(capture), capture.blocks)
            for block in made:
                block.stream = capture.home

    def made_in(self, capture: Capture) -> list[Block]:
        """The blocks that it has allocated, and that are still in use."""
        with self.lock:
            self.collect()
            return [block for block in list(self.live.values()) if block.stream is capture.stream]

    def hold(self, blocks: Iterable[Block], held: set[Block]) -> None:
        """Add them to `held`. They stay in use until that goes to `release`."""
        with self.lock:
            for block in set(blocks) - held:
                held.add(block)
                block.graphs += 1

    def release(self, blocks: Iterable[Block]) -> None:
        """Undo `hold`. No work may be using them on the holder's behalf any more."""
        with self.lock:
            for block in blocks:
                block.graphs -= 1
                if block.dropped and not block.graphs:
                    block.dropped = False
                    for capture in list(captures.values()):  # Nothing that they record can refer to it.
                        capture.earlier.discard(block.address)
                    block.free()

    def stats(self) -> Stats:
        with self.lock:
            self._refresh()
            usage = self.freed.upstream.usage()
            by_stream: collections.Counter[str] = collections.Counter()
            by_tag = collections.Counter({DIRECT: usage.direct} if usage.direct else {})
            for block in list(self.live.values()):  # A copy: the user's finalizers may allocate at any point.
                by_stream[block.stream_name] += block.size
                by_tag[block.tag] += block.size
            in_use = self._in_use + usage.direct
            self._shown_peak = max(self._shown_peak, in_use, self._peak, usage.direct_peak_since_reset)
            return Stats(
                device=self.backend.device,
                in_use=in_use,
                peak=self._shown_peak,
                cached=self._held - self._in_use + sum(x.size for xs in self._set_apart.values() for x in xs),
                reserved=usage.reserved,
                largest_free=self._largest_free(),
                limit=self.limit,
                allocations=self._allocations + usage.direct_allocations,
                cache_hits=self._allocations - self._misses,
                driver_allocations=usage.driver_allocations,
                by_stream=dict(by_stream.most_common()),
                by_tag=dict(by_tag.most_common()),
            )

    def _largest_free(self) -> int | None:
        """With the cached blocks, which are handed back before a request fails."""
        if (arena := self.freed.upstream.arena) is None:
            return None
        idle = [block for lists in self._free_lists.values() for blocks in lists.values() for block in blocks]
        idle += [block for block, _ in (*self._pending, *self._parked)]
        return max((size for _, size in arena.free_spans({block.span[0] for block in idle})), default=0)

    def close(self) -> None:
        """Called when the device is idle. From here on only the arrays that remain keep memory."""
        with self.lock:
            self.trim()
            self.closed = True
            self.freed.upstream.close(
                [block.span for blocks in (self.live.values(), *self._set_apart.values()) for block in blocks]
            )
            self._free_lists.clear()
            self._set_apart.clear()
            self.live = {}
            self.freed = Freed()
