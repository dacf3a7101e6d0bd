"""What both back ends build a loop from, and what a replay tells it. The layouts are those of kernels/loop.cuh."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from poolalgo.backends.streams import StreamState

LOOP_STATE_WORDS = 32  # Room for a `loop_state`, whose first word counts its rounds.
MAX_TIMES = 2**62


def overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


class Flag(NamedTuple):
    """True if the `size` bytes at `address` have any bit of `mask` set, or if there is no address."""

    address: int = 0
    size: int = 0
    mask: int = 0
    is_made_by_loop: bool = False  # If so, it counts as true until a round has written it.

    def touches(self, span: range) -> bool:
        return overlap(range(self.address, self.address + self.size), span)


class Work(Protocol):
    """One of our calls, or what other libraries queued between two of those."""

    @property
    def may_fault(self) -> bool: ...

    @property
    def is_opaque(self) -> bool:
        """Whether it is somebody else's code, which may touch more than can be seen, and cannot skip a turn."""

    @property
    def launches(self) -> int: ...

    def touches(self, span: range) -> bool: ...


class Runnable(Work, Protocol):
    """The only Work that a back end gets."""

    def bound_to(self, loop: int, turn: int) -> Any:
        """What `Backend.launch` takes, or a function of the stream. The arguments are those of a `fault_log`."""


class Branch(NamedTuple):
    flag: Flag
    then: Sequence["Entry"]
    otherwise: Sequence["Entry"]

    def touches(self, span: range) -> bool:
        return self.flag.touches(span) or touches([*self.then, *self.otherwise], span)


class InnerLoop(NamedTuple):
    state: int
    times: int
    given_times: int  # The address of an int64 that stands for `times`, or 0.
    flag: Flag
    body: Sequence["Entry"]

    def touches(self, span: range) -> bool:
        return self.state in span or self.given_times in span or self.flag.touches(span) or touches(self.body, span)


Entry = Work | Branch | InnerLoop


def touches(entries: Sequence[Entry], span: range) -> bool:
    """Whether any of them can be seen to read or write there."""
    return any(entry.touches(span) for entry in entries)


def works_of(entries: Sequence[Entry]) -> Iterator[Work]:
    """At any depth."""
    for entry in entries:
        if isinstance(entry, Branch):
            yield from works_of([*entry.then, *entry.otherwise])
        elif isinstance(entry, InnerLoop):
            yield from works_of(entry.body)
        else:
            yield entry


class Mailbox(ctypes.Structure):
    _fields_ = [("cancels", ctypes.c_int64), ("rounds", ctypes.c_int64)]


class Replay(NamedTuple):
    """The members of `loop_settings`, and where its faults go."""

    start: int
    times: int
    flag: Flag
    limits: int
    limit_count: int
    mailbox: int
    cancels: int
    run: int  # The number of its ledger.Run,
    record: int  # and the address of its span.


class Loop(Protocol):
    """A graph's work, ready to replay."""

    is_embedded: bool  # Whether another graph's replays use its state too.

    def launch(self, stream: StreamState, replay: Replay, is_alone: Callable[[], bool]) -> None:
        """`is_alone()` tells whether all earlier replays have ended, and left no fault."""

    def close(self) -> None: ...


class Catcher:
    """Holds back what other libraries queue during a capture. On the host they queue nothing."""

    def __init__(self) -> None:
        self.objects: list[Any] = []  # Once it has ended: what their work needs kept,
        self.memory: list[range] = []  # and where they allocated meanwhile.

    def take(self) -> Work | None:
        """Their work since this was last called."""
        return None

    def workspaces(self) -> set[int]:
        """The addresses of the blocks that they keep for themselves."""
        return set()
