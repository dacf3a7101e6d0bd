"""A miss of the cache: taking a block from the upstream, and making room there when it has none."""

import gc
from typing import Protocol

from poolalgo.backends.streams import StreamState
from poolalgo.memory.blocks import Block, Freed
from poolalgo.memory.sizes import ALIGNMENT, TEXTURE_ALIGNMENT, aligned

LARGE_BLOCK = 1 << 20  # Smaller ones stay cached if they can, since a miss costs about as much as their kernels.


class Cached(Protocol):
    """What this module asks of the cache, whose lock is held."""

    freed: Freed

    def shed(self, stream: StreamState | None, least: int) -> bool: ...
    def empty(self) -> bool: ...
    def peak_with(self, size: int) -> int: ...


def new_block(cache: Cached, request: int, bin: int, stream: StreamState) -> Block | None:
    """None if there is no room, whatever is done."""
    block = _place(cache, request, bin, stream)
    return _place(cache, request, bin, stream) if block is None and _collect_garbage(cache, request) else block


def make_room_for_others(cache: Cached, size: int) -> bool:
    """After the upstream has refused another library's request. Returns whether that should ask again."""
    return _make_room(cache, size, None) or _collect_garbage(cache, size)


def _place(cache: Cached, request: int, bin: int, stream: StreamState) -> Block | None:
    """A size that is a multiple of a texture's alignment gets that alignment, which RMM does not promise."""
    size = extent = abs(bin) or request
    start = _take(cache, extent, stream)
    if start and start % TEXTURE_ALIGNMENT and not size % TEXTURE_ALIGNMENT:
        cache.freed.upstream.deallocate(start, extent, stream)
        start = _take(cache, extent := size + ALIGNMENT, stream)
    if start:
        address = aligned(start, TEXTURE_ALIGNMENT) if extent > size else start
        return Block((start, extent), address, size, bin, stream, cache.freed)
    if extent > (size := aligned(request)) and (start := _take(cache, size, stream)):  # It fits without the rounding.
        return Block((start, size), start, size, 0, stream, cache.freed)
    return None


def _take(cache: Cached, size: int, stream: StreamState) -> int | None:
    while True:
        try:
            return cache.freed.upstream.allocate(size, stream)
        except (MemoryError, OverflowError):
            if not _make_room(cache, size, stream):
                return None


def _make_room(cache: Cached, size: int, stream: StreamState | None) -> bool:
    """Take the cheapest step that may help."""
    upstream, arena = cache.freed.upstream, cache.freed.upstream.arena
    size = upstream.taken_for(size)
    if arena and (cache.shed(stream, LARGE_BLOCK) or cache.shed(stream, 0) or arena.grow(size, cache.peak_with(size))):
        return True
    if cache.empty() or (arena and arena.grow(size, cache.peak_with(size), rearrange=True)):
        return True
    return upstream.release_closed_pools()


def _collect_garbage(cache: Cached, size: int) -> bool:
    """Arrays in reference cycles may hold the memory. Returns whether any was freed."""
    upstream = cache.freed.upstream
    if size > upstream.ceiling:
        return False
    before = upstream.usage().direct
    gc.collect()
    return cache.empty() or upstream.usage().direct < before
