"""Streams and events."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Self

from poolalgo import context
from poolalgo.backends.interface import Backend, DeviceEvent, StreamState
from poolalgo.context import captures, refuse_in_capture, stream_for
from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError


class _Entered(threading.local):
    def __init__(self) -> None:
        self.blocks: list[contextlib.AbstractContextManager[None]] = []


_entered = _Entered()


class Event:
    """A point in a stream, made by `Stream.record`."""

    _backend: Backend
    _event: DeviceEvent

    def __init__(self) -> None:
        raise ArgumentTypeError("make an Event with Stream.record()")

    def done(self) -> bool:
        """Whether the work before it has ended. Never waits."""
        return self._event.done()

    def synchronize(self) -> None:
        """Wait for the work before it, and raise any fault."""
        refuse_in_capture("synchronize")
        self._backend.wait(self._event, "synchronize")
        self._backend.faults.raise_pending()


class Stream:
    """A non-blocking stream on the current device. A lower `priority` runs first.

    `with stream:` makes it current for poolalgo, CuPy and PyTorch, ordered after the stream that it replaces;
    leaving the block orders that stream after this one.
    """

    def __init__(self, name: str | None = None, *, priority: int = 0) -> None:
        if not isinstance(name, str | None) or not isinstance(priority, int):
            raise ArgumentTypeError(f"Stream takes a str as name and an int as priority, not {name!r} and {priority!r}")
        self._backend = context.current_backend()
        self._state = self._backend.new_stream(name, priority)

    @property
    def name(self) -> str:
        """Its key in `Stats.by_stream`."""
        return self._state.name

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
        state = stream_for(backend, self)
        replaced = backend.current_streams() if ordered and state not in captures else set()
        for other in replaced:
            backend.order(state, other)
        with backend.making_current(state, state in captures):
            yield
        for other in replaced:
            backend.order(other, state)

    def wait(self, stream_or_event: Any) -> None:
        """Make later work wait, on the device, for an Event or for what a stream has been given so far."""
        refuse_in_capture("Stream.wait")
        if isinstance(stream_or_event, Event | Stream):
            other = stream_or_event._backend
            if type(other) is not type(self._backend):
                raise ArgumentError(f"a stream on device {self._backend.device} cannot wait on device {other.device}")
            event = (stream_or_event.record() if isinstance(stream_or_event, Stream) else stream_or_event)._event
        else:
            event = self._backend.record_event(self._backend.foreign_stream(stream_or_event))
        self._backend.wait_on_device(self._state, event)

    def record(self) -> Event:
        """An Event after the work so far."""
        refuse_in_capture("Stream.record")
        event = Event.__new__(Event)
        event._backend, event._event = self._backend, self._backend.record_event(self._state)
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
        """Wait for its work, and raise any fault."""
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


def _wrap(backend: Backend, state: StreamState) -> Stream:
    stream = Stream.__new__(Stream)
    stream._backend, stream._state = backend, state
    return stream


def current_stream() -> Stream:
    """The stream that `stream=None` means: CuPy's current one."""
    backend = context.current_backend()
    return _wrap(backend, backend.current_stream())
