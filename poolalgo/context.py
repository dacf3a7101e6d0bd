"""What is current, all in one place: each device's pool, the stream of a call, the tag, and the open captures."""

import atexit
import contextlib
import contextvars
import os
import threading
from collections.abc import Iterator
from typing import Any

from poolalgo.backends import devices, observers
from poolalgo.backends.interface import Backend, StreamState
from poolalgo.errors import ArgumentTypeError, StateError

UNTAGGED = "untagged"
DIRECT = "rmm"  # What other libraries take straight from the RMM resource.


class Capture:
    """A capture in progress. Its work goes to a private `stream`, and its memory comes from the stream `home`."""

    region: Any  # The graphs.Region that its operations are added to.

    def __init__(self, pool: Any, stream: StreamState, home: StreamState, stop: int) -> None:
        self.thread = threading.get_ident()
        self.pool = pool
        self.stream = stream
        self.home = home
        self.stop = stop  # The address of the word that ends the graph's loop.
        self.objects: list[Any] = []  # What the graph must keep alive,
        self.blocks: list[Any] = []  # and the blocks that it must keep in use.
        self.earlier: set[int] = set()  # The addresses that were in use when it began.


pools: dict[int | str, Any] = {}  # Each device's open PoolCore.
captures: dict[StreamState, Capture] = {}  # Of all threads, by private stream. A device-wide wait would break them.
current_tag = contextvars.ContextVar("poolalgo_tag", default=UNTAGGED)


def current_pool() -> Any:
    """The open pool that calls go to, if any: the host's, else that of CuPy's current device."""
    if not pools:
        return None
    return pools.get("cpu") or pools.get(devices.cuda().current_device())


def current_backend() -> Backend:
    if (pool := current_pool()) is not None:
        return pool.backend
    return devices.backend_for(devices.cuda().current_device() if pools else None)


def this_threads_capture() -> Capture | None:
    thread = threading.get_ident()
    return next((capture for capture in list(captures.values()) if capture.thread == thread), None)


def refuse_in_capture(what: str) -> None:
    if captures and this_threads_capture():
        raise StateError(f"{what} cannot be recorded in a graph: move it out of the function given to capture")


def stream_for(backend: Backend, given: Any) -> StreamState:
    """The stream on which a call with this `stream=` queues its work."""
    stream = backend.current_stream() if given is None else backend.stream_of(given)
    if captures and (capture := this_threads_capture() or captures.get(stream)):
        if stream is not capture.stream and stream is not capture.home:
            raise StateError(f"capture records one stream, and this call is on {stream.name!r}: leave out stream=")
        return capture.stream
    backend.refuse_foreign_capture(stream)
    return stream


@contextlib.contextmanager
def tag(name: str) -> Iterator[None]:
    """Count what this thread or task allocates inside the block under `name` in `Stats.by_tag`."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a tag is a str, not {name!r}")
    listening = tuple(observers.active)
    for observer in listening:
        observer.entered(name)
    token = current_tag.set(name)
    try:
        yield
    finally:
        current_tag.reset(token)
        for observer in listening:
            observer.left()


atexit.register(devices.abandon_gpus, pools)
os.register_at_fork(after_in_child=lambda: devices.abandon_gpus(pools, forget=True))
