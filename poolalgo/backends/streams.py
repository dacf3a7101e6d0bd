"""What poolalgo knows about a stream, and about a point in one."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

# How far a point lies behind other streams' work: for each one's number, that of the last stretch before the point.
# It leaves out streams that have no fault to raise, and is replaced, never changed.
Clock = dict[int, int]

_numbers = itertools.count(1)


class DeviceEvent(Protocol):
    def done(self) -> bool: ...


class _Done:
    def done(self) -> bool:
        return True


DONE: DeviceEvent = _Done()


class Point(NamedTuple):
    """An event that the user's program can wait for, with what tells which faults lie before it."""

    event: DeviceEvent
    clock: Clock


class Context(NamedTuple):
    """The CUDA context that a stream's work runs in."""

    handle: int
    identity: int  # Unlike a handle, never used again.
    device: int | str
    resident_blocks: int  # The most that a cooperative launch may have.


class StreamState:
    """One CUDA stream. Its handle may come to mean another one, so blocks and events refer to this."""

    context = Context(0, 0, "cpu", 2**31)
    driver: Any = None  # The driver's object,
    cupy: Any = None  # and CuPy's.
    tenancy: "Callable[[], Tenancy | None] | None" = None  # A weak reference, if the stream is ours.
    is_blocking = False  # Whether CUDA orders it with the default stream, with nobody asking.
    # A borrowed stream may be destroyed behind our back, so we touch it only during a call that was made on it.
    is_borrowed = False
    last_use: DeviceEvent | None = None  # Follows the last such call.
    keeps_its_blocks = False  # Whether its free blocks must never go to another stream.

    def __init__(self, name: str | None, handle: int = 0) -> None:
        self.handle = handle
        self.order_handle = handle  # Stands for this stream in events and RMM calls, from any thread.
        self.owners: dict[type, Any] = {}
        self.spans: dict[Any, Any] = {}  # See ledger.py.
        self.renew(name)

    def renew(self, name: str | None) -> None:
        """From here on it counts as a new stream."""
        self.number = next(_numbers)
        self.name = name or f"stream {self.number}"
        self.clock: Clock = {}
        self.fetched = self.clock  # The clock of its last fetch.

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.order_handle


class Tenancy:
    """The use of one of our streams. Other libraries keep handles, so a stream is never destroyed, but let again."""

    __slots__ = ("__del__", "__weakref__", "stream")
    __del__: Callable[[], None]

    def __init__(self, stream: StreamState) -> None:
        self.stream = stream
