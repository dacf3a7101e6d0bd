"""Spans of addresses, and a best-fit allocator over them."""

import bisect
from collections.abc import Iterable, Iterator, Sequence

Span = tuple[int, int]  # An address and a size.


def gaps(taken: Iterable[Span], start: int, end: int) -> Iterator[Span]:
    """The parts of start..end that lie between the spans that begin there. Those are in order."""
    for address, size in [*(span for span in taken if start <= span[0] < end), (end, 0)]:
        if address > start:
            yield start, address - start
        start = address + size


class FreeList:
    """Best fit over slabs of memory. Neighbours join within a slab, as in RMM's pool."""

    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._slab_starts: set[int] = set()

    def add_slab(self, address: int, size: int, taken: Sequence[Span] = ()) -> None:
        """All of it is free but for what is `taken`: addresses and sizes, in order."""
        self._slab_starts.add(address)
        for span in gaps(taken, address, address + size):
            self.give(*span)

    def take(self, size: int) -> int | None:
        fits = [(room, index) for index, (_, room) in enumerate(self._spans) if room >= size]
        if not fits:
            return None
        room, index = min(fits)
        address = self._spans[index][0]
        self._spans[index : index + 1] = [(address + size, room - size)] if room > size else []
        return address

    def give(self, address: int, size: int) -> None:
        first = last = bisect.bisect(self._spans, (address, 0))
        end = address + size
        if last < len(self._spans) and self._spans[last][0] == end and end not in self._slab_starts:
            end, last = sum(self._spans[last]), last + 1
        if first and sum(self._spans[first - 1]) == address and address not in self._slab_starts:
            first -= 1
            address = self._spans[first][0]
        self._spans[first:last] = [(address, end - address)]
