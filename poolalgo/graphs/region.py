"""`Region`: the record of a capture, from which each back end builds its loop."""

from collections.abc import Callable
from typing import Any

from poolalgo.backends.loops import Catcher, Entry


class Region:
    def __init__(self, catcher: Catcher) -> None:
        self.catcher = catcher
        self.entries: list[Entry] = []  # Those of the innermost branch or loop that is being recorded.
        self.graphs: set[Any] = set()  # Those that it replays.

    def add(self, entry: Entry) -> None:
        self._add_foreign_work()
        self.entries.append(entry)

    def record(self, fn: Callable[[], Any]) -> tuple[list[Entry], Any]:
        """What `fn` queues, kept apart from the entries so far, and what it returns."""
        self._add_foreign_work()
        outer, self.entries = self.entries, []
        try:
            return self.entries, fn()
        finally:
            self._add_foreign_work()
            self.entries = outer

    def _add_foreign_work(self) -> None:
        """What other libraries have queued since the last entry."""
        if (work := self.catcher.take()) is not None:
            self.entries.append(work)
