"""What must outlive a graph's last replay."""

import functools
import weakref
from typing import Any

from poolalgo.backends.interface import Mark, Recording
from poolalgo.memory.cache import Block, Cache


class Holdings:
    """Kept alive by its Graph and, while a replay may be running, by the cache's clean-ups."""

    last_use: Mark

    def __init__(self, cache: Cache, objects: list[Any], blocks: list[Block], recording: Recording) -> None:
        self.objects = objects
        self.blocks = blocks
        self.recording: Recording | None = recording
        self._cleanups = cache.cleanups
        self._watched = False
        # The finalizer must not reach `objects`: the user's function is among them, and often refers to the Graph.
        self._let_go = functools.partial(_let_go, cache, blocks, recording)
        self._finalizer = weakref.finalize(self, cache.cleanups.append, self._let_go)
        self._finalizer.atexit = False

    def used_until(self, mark: Mark) -> None:
        self.last_use = mark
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
        if self._finalizer.detach():
            self.recording = None
            self._let_go()
            self.objects.clear()


def _let_go(cache: Cache, blocks: list[Block], recording: Recording) -> bool:
    recording.close()
    cache.release(blocks)
    blocks.clear()
    return True
