"""Streams and events."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

from poolalgo import context
from poolalgo.backends.interface import Backend
from poolalgo.backends.interrupts import Deferred
from poolalgo.backends.streams import Point, StreamState
from poolalgo.context import Scope, captures, refuse_in_capture, stream_for
from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError


class Event:
    """A point in a stream, made by `Stream.record`."""

    _backend: Backend
    _point: Point

    def __init__(self) -> None:
        raise ArgumentTypeError("make an Event with Stream.record()")

    def done(self) -> bool:
        """Whether the work before it has ended. Never waits."""
        return self._point.event.done()

    def synchronize(self) -> None:
        """Wait for the work before it, and raise any fault in it."""
        refuse_in_capture("synchronize")
        self._backend.wait(self._point.event, "synchronize")
        self._backend.faults.raise_before(self._point)


class Stream:
    """A non-blocking stream on the current device. A lower `priority` runs first.

    `with stream:` makes it current for poolalgo, CuPy and PyTorch, ordered after the stream that it replaces;
    leaving the block orders that stream after this one.
    """

    def __init__(self, name: str | None = None, *, priority: int = 0) -> None:
        if not isinstance(name, str | None) or not isinstance(priority, int):
            raise ArgumentTypeError(f"Stream takes a str as name and an int as priority, not {name!r} and {priority!r}")
        backend = context.current_backend()
        tenancy = backend.new_stream(name, priority)
        self._take(backend, tenancy.stream)

    def _take(self, backend: Backend, state: StreamState) -> None:
        self._backend, self._state = backend, state
        self._tenancy = state.tenancy and state.tenancy()  # The stream is not let again while this lives.
        self._entered: dict[Scope, set[StreamState]] = {}  # Each open `with`, and the streams that it replaced.

    @property
    def name(self) -> str:
        """Its key in `Stats.by_stream`."""
        return self._state.name

    def __enter__(self) -> Self:
        self._enter(ordered=True)
        return self

    def __exit__(self, *exception: Any) -> None:
        ours = [scope for scope in context.open_scopes() if scope in self._entered]
        self._leave((ours or list(self._entered))[-1])  # An async generator may be closed by another task.

    @contextlib.contextmanager
    def unordered(self) -> Iterator[Self]:
        """Make it current with no ordering, so that its work can overlap with the other stream's."""
        scope = self._enter(ordered=False)
        try:
            yield self
        finally:
            self._leave(scope)

    def _enter(self, ordered: bool) -> Scope:
        backend = self._backend
        state = stream_for(backend, self)
        replaced = backend.current_streams() if ordered and state not in captures else set()
        for other in replaced:
            backend.order(state, other)
        scope = Scope(backend, state)
        self._entered[scope] = replaced
        try:
            context.enter(scope)
        except BaseException:
            self._leave(scope)
            raise
        return scope

    def _leave(self, scope: Scope) -> None:
        with Deferred():  # Ctrl-C must not leave the streams switched back, but out of order.
            backend, replaced = self._backend, self._entered.pop(scope)
            context.leave(scope)
            for other in replaced and replaced | backend.current_streams():  # PyTorch may have started meanwhile.
                backend.order(other, self._state)

    def wait(self, stream_or_event: Any) -> None:
        """Make later work wait, on the device, for an Event or for what a stream has been given so far."""
        refuse_in_capture("Stream.wait")
        if isinstance(stream_or_event, Event | Stream):
            other = stream_or_event._backend
            if type(other) is not type(self._backend):
                raise ArgumentError(f"a stream on device {self._backend.device} cannot wait on device {other.device}")
            point = (stream_or_event.record() if isinstance(stream_or_event, Stream) else stream_or_event)._point
        else:
            point = self._backend.faults.point(self._backend.foreign_stream(stream_or_event))
        self._backend.faults.follow(self._state, point)

    def record(self) -> Event:
        """An Event after the work so far."""
        refuse_in_capture("Stream.record")
        event = Event.__new__(Event)
        event._backend, event._point = self._backend, self._backend.faults.point(self._state)
        return event

    def keep(self, x: Any) -> None:
        """Say that the work queued so far uses `x`, so that its memory is not reused before that work ends."""
        backend = self._backend
        state, pool = stream_for(backend, self), context.pools.get(backend.device)
        (pool.keep if pool else backend.hold)([x], state)

    def done(self) -> bool:
        """Whether all its work has ended. Never waits."""
        refuse_in_capture("Stream.done")
        return self._backend.is_idle(self._state)

    def synchronize(self) -> None:
        """Wait for its work, and raise any fault in that or in what it has waited for."""
        refuse_in_capture("synchronize")
        self.record().synchronize()

    def __cuda_stream__(self) -> tuple[int, int]:
        if not self._state.handle:
            raise StateError("a stream of the host back end is no CUDA stream: use configure(device=0)")
        return 0, self._state.handle

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other._state is self._state

    def __hash__(self) -> int:
        return hash(self._state)

    def __repr__(self) -> str:
        return f"<Stream {self.name!r} on device {self._backend.device}>"


def current_stream() -> Stream:
    """The stream that `stream=None` means: CuPy's current one."""
    backend = context.current_backend()
    context.follow()
    return stream_over(backend, backend.current_stream())


def stream_over(backend: Backend, state: StreamState) -> Stream:
    stream = Stream.__new__(Stream)
    stream._take(backend, state)
    return stream
