"""Streams and events."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Self

from poolalgo.backends import devices
from poolalgo.backends.interface import Backend, Lane, Mark, refuse_in_capture
from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError


class _Entered(threading.local):
    def __init__(self) -> None:
        self.blocks: list[contextlib.AbstractContextManager[None]] = []


_entered = _Entered()


class Event:
    """A point in a stream, made by `Stream.record`."""

    _backend: Backend
    _mark: Mark

    def __init__(self) -> None:
        raise ArgumentTypeError("make an Event with Stream.record()")

    def done(self) -> bool:
        """Whether the work before it has ended. Never waits."""
        return self._mark.done()

    def synchronize(self) -> None:
        """Wait for the work before it, and raise any fault."""
        self._backend.wait(self._mark, "synchronize")
        self._backend.faults.raise_pending()


class Stream:
    """A non-blocking stream on the current device. A lower `priority` runs first.

    `with stream:` makes it current for poolalgo, CuPy and PyTorch, ordered after the stream that it replaces;
    leaving the block orders that stream after this one.
    """

    def __init__(self, name: str | None = None, *, priority: int = 0) -> None:
        if not isinstance(name, str | None) or not isinstance(priority, int):
            raise ArgumentTypeError(f"Stream takes a str as name and an int as priority, not {name!r} and {priority!r}")
        self._backend = devices.current_backend()
        self._lane = self._backend.new_lane(name, priority)

    @property
    def name(self) -> str:
        """Its key in `Stats.by_stream`."""
        return self._lane.name

    def __enter__(self) -> Self:
        block = self._current(ordered=True)
        block.__enter__()
        _entered.blocks.append(block)
        return self

    def __exit__(self, *exception: Any) -> None:
        _entered.blocks.pop().__exit__(None, None, None)

    @contextlib.contextmanager
    def unordered(self) -> Iterator[Self]:
        """Make it current with no ordering, so that its work can overlap with the other stream's."""
        with self._current(ordered=False):
            yield self

    @contextlib.contextmanager
    def _current(self, ordered: bool) -> Iterator[None]:
        backend = self._backend
        lane = backend.lane_for_work(self)
        replaced = backend.current_lanes() if ordered and lane.capture is None else set()
        for other in replaced:
            backend.order(lane, other)
        with backend.making_current(lane):
            yield
        for other in replaced:
            backend.order(other, lane)

    def wait(self, stream_or_event: Any) -> None:
        """Make later work wait, on the device, for an Event or for what a stream has been given so far."""
        refuse_in_capture("Stream.wait")
        if isinstance(stream_or_event, Event | Stream):
            other = stream_or_event._backend
            if other.runs_kernels != self._backend.runs_kernels:
                raise ArgumentError(f"a stream on device {self._backend.device} cannot wait on device {other.device}")
            mark = stream_or_event._mark if isinstance(stream_or_event, Event) else other.mark(stream_or_event._lane)
        else:
            mark = self._backend.mark(self._backend.foreign_lane(stream_or_event))
        self._backend.wait_on_device(self._lane, mark)

    def record(self) -> Event:
        """An Event after the work so far."""
        refuse_in_capture("Stream.record")
        event = Event.__new__(Event)
        event._backend, event._mark = self._backend, self._backend.mark(self._lane)
        return event

    def keep(self, x: Any) -> None:
        """Say that the work queued so far uses `x`, so that its memory is not reused before that work ends."""
        self._backend.keep([x], self._backend.lane_for_work(self))

    def done(self) -> bool:
        """Whether all its work has ended. Never waits."""
        refuse_in_capture("Stream.done")
        return self._backend.is_idle(self._lane)

    def synchronize(self) -> None:
        """Wait for its work, and raise any fault."""
        refuse_in_capture("synchronize")
        self.record().synchronize()

    def __cuda_stream__(self) -> tuple[int, int]:
        if not self._lane.handle:
            raise StateError("a stream of the host back end is no CUDA stream: use configure(device=0)")
        return 0, self._lane.handle

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other._lane is self._lane

    def __hash__(self) -> int:
        return hash(self._lane)

    def __repr__(self) -> str:
        return f"<Stream {self.name!r} on device {self._backend.device}>"


def _wrap(backend: Backend, lane: Lane) -> Stream:
    stream = Stream.__new__(Stream)
    stream._backend, stream._lane = backend, lane
    return stream


def current_stream() -> Stream:
    """The stream that `stream=None` means: CuPy's current one."""
    backend = devices.current_backend()
    return _wrap(backend, backend.current_lane())
