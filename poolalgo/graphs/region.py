"""`Region`: the record of a capture, from which each back end builds its loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from poolalgo.backends.interface import Backend
from poolalgo.planning.op import Op


class Entry(NamedTuple):
    """What is no call of ours: a memset, or other libraries' work, which is opaque since it may touch anything."""

    work: Any
    reads: Sequence[range] = ()
    writes: Sequence[range] = ()
    is_opaque: bool = False


class Region:
    def __init__(self, backend: Backend, take_foreign_work: Callable[[], Any]) -> None:
        self.entries: list[Op | Entry] = []
        self._backend = backend
        self._take_foreign_work = take_foreign_work

    @property
    def may_fault(self) -> bool:
        return any(isinstance(entry, Op) and entry.plan.may_fault for entry in self.entries)

    def add(self, entry: Op | Entry) -> None:
        self.add_foreign_work()
        self.entries.append(entry)

    def add_foreign_work(self) -> None:
        """What other libraries have queued since the last entry."""
        if (work := self._take_foreign_work()) is not None:
            self.entries.append(Entry(work, is_opaque=True))

    def clear(self, address: int, size: int) -> None:
        work = functools.partial(self._backend.set_bytes, address, 0, size)
        self.add(Entry(work, writes=[range(address, address + size)]))
