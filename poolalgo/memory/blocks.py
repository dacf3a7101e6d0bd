"""A piece of the pool's memory, and the queue through which it comes back."""

import functools

from poolalgo.backends.streams import StreamState
from poolalgo.memory.free_list import Span
from poolalgo.memory.upstream import Upstream


class Block:
    __slots__ = ("address", "bin", "dropped", "free", "graphs", "size", "span", "stream", "stream_name", "tag", "users")

    def __init__(self, span: Span, address: int, size: int, bin: int, stream: StreamState, freed: "Freed") -> None:
        self.span = span  # What it took from the upstream, which may be a little more.
        self.address = address
        self.free = functools.partial(freed.append, address)  # A finalizer that runs no Python code.
        self.size = size
        self.bin = bin  # Its size class; negated for a block of zeros; 0 if it is not to be used again as it is.
        self.stream = stream
        self.tag = self.stream_name = ""  # A stream is let again under another name.
        self.users: set[StreamState] | None = None  # Other streams that have used it.
        self.graphs = 0  # How many graphs hold it,
        self.dropped = False  # and whether only they do.

    @property
    def addresses(self) -> range:
        return range(self.address, self.address + self.size)


class Freed(list[int]):
    """Addresses whose owners are gone. Finalizers may run anywhere, so all that they do is add to this.

    Each array refers to it, and it to the upstream, so an array stays valid after its pool has closed.
    """

    upstream: Upstream
