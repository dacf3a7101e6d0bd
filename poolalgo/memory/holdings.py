"""What must outlive a graph's last replay."""

import functools
from collections.abc import Sequence
from typing import Any

from poolalgo.backends.interrupts import Deferred
from poolalgo.backends.loops import Entry, Loop, touches
from poolalgo.backends.streams import DeviceEvent
from poolalgo.context import Capture
from poolalgo.memory.blocks import Block
from poolalgo.memory.cache import Cache


class Holdings:
    """Kept alive by its Graph and, while a replay may be running, by the cache's clean-ups."""

    __slots__ = ("__del__", "__dict__", "__weakref__")
    last_use: DeviceEvent

    def __init__(self, cache: Cache, capture: Capture, entries: Sequence[Entry], loop: Loop) -> None:
        self.loop: Loop | None = loop
        self.objects, self.blocks, self.entries = capture.objects, capture.blocks, entries
        self._cleanups = cache.cleanups
        self._watched = False
        # The finalizer must not reach the objects: the user's function is among them, and often refers to the Graph.
        self._let_go = functools.partial(_let_go, cache, self.blocks, [loop])
        self.__del__: Any = functools.partial(cache.cleanups.append, self._let_go)

    def uses(self, span: range) -> bool:
        """Whether the recorded work reads or writes there, or the graph holds the block that begins there."""
        return touches(self.entries, span) or any(block.address == span.start for block in list(self.blocks))

    def used_until(self, event: DeviceEvent) -> None:
        self.last_use = event
        if not self._watched:
            self._watched = True
            self._cleanups.append(self._has_ended)

    def _has_ended(self) -> bool:
        self._watched = False  # First, so that a replay on another thread either is seen here or adds a new watch.
        if self.last_use.done():
            return True
        self._watched = True
        return False

    def release(self) -> None:
        """Call once `last_use` is done."""
        self.loop, self.__del__ = None, bool  # That leaves the finalizer nothing to do.
        self._let_go()
        self.objects.clear()
        self.entries = ()


def _let_go(cache: Cache, blocks: set[Block], loops: list[Loop]) -> bool:
    with Deferred(), cache.lock:
        if loops:
            loops.pop().close()
            cache.release(blocks)
            blocks.clear()
    return True
