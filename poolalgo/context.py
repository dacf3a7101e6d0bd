"""What is current, all in one place: each device's pool, the stream of a call, the tag, and the open captures."""

import asyncio
import atexit
import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from poolalgo.backends import devices, observers
from poolalgo.backends.interface import Backend
from poolalgo.backends.streams import StreamState
from poolalgo.errors import ArgumentTypeError, StateError

UNTAGGED = "untagged"
DIRECT = "rmm"  # What other libraries take straight from the RMM resource.


class Capture:
    """A capture in progress. Its work goes to a private `stream`, and its memory comes from the stream `home`."""

    region: Any  # The graphs.Region that its operations are added to.

    def __init__(self, pool: Any, stream: StreamState, home: StreamState) -> None:
        self.thread = threading.get_ident()
        self.pool = pool
        self.stream = stream
        self.home = home
        self.objects: list[Any] = []  # What the graph must keep alive,
        self.blocks: set[Any] = set()  # and the blocks that it must keep in use.
        self.freed: list[Any] = []  # Earlier blocks that were freed meanwhile, which its work may use.
        self.tensors: list[Any] = []  # Those that it writes.
        self.earlier: set[int] = set()  # The addresses that were in use when it began.


class Scope:
    """A `with stream:` block. One in an asyncio task belongs to that task and its children, any other to its thread."""

    is_open = True

    def __init__(self, backend: Backend, stream: StreamState) -> None:
        self.thread = threading.get_ident()
        self.tenancy = stream.tenancy and stream.tenancy()  # Ctrl-C may end the block before its `__exit__` begins.
        self.switch = functools.partial(backend.making_current, stream)


class FrontEnd(NamedTuple):
    """Given to an algorithm as its `stream`, this makes it a call of another front end than the main namespace."""

    new_call: Callable[[str], Any]


def names_a_stream(stream: Any) -> bool:
    return stream is not None and type(stream) is not FrontEnd


class _ThreadState(threading.local):
    scopes: tuple[Scope, ...] = ()

    def __init__(self) -> None:
        self.switched: list[tuple[Scope, Any]] = []  # The scopes that CuPy's and PyTorch's current streams reflect.


_thread = _ThreadState()
_task_scopes = contextvars.ContextVar[tuple[Scope, ...]]("poolalgo_scopes", default=())
scopes_in_tasks: set[Scope] = set()  # While there are any, the current stream can change at any `await`.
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


def home_of(stream: StreamState) -> StreamState:
    """The stream itself or, if it is being captured, the one that the graph's first replay follows."""
    return capture.home if (capture := captures.get(stream)) else stream


def open_scopes() -> list[Scope]:
    """Those around the code that is running, the outermost first."""
    thread = threading.get_ident()
    return [scope for scope in (*_thread.scopes, *_task_scopes.get()) if scope.is_open and scope.thread == thread]


def enter(scope: Scope) -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        _thread.scopes = (*(each for each in _thread.scopes if each.is_open), scope)
    else:
        scopes_in_tasks.add(scope)
        _task_scopes.set((*(each for each in _task_scopes.get() if each.is_open), scope))
    follow()


def leave(scope: Scope) -> None:
    scope.is_open, scope.tenancy = False, None
    follow()
    scopes_in_tasks.discard(scope)


def follow() -> None:
    """Make this task's stream current. Other libraries keep theirs by thread, and nothing tells of a task switch."""
    wanted, switched = open_scopes(), _thread.switched
    while [scope for scope, _ in switched] != wanted[: len(switched)]:
        switched.pop()[1].__exit__(None, None, None)
    for scope in wanted[len(switched) :]:
        (switch := scope.switch()).__enter__()
        switched.append((scope, switch))


def stream_for(backend: Backend, given: Any) -> StreamState:
    """The stream on which a call with this `stream=` queues its work."""
    if scopes_in_tasks:
        follow()
    stream = backend.current_stream() if given is None else backend.stream_of(given)
    if captures and (capture := this_threads_capture() or captures.get(stream)):
        if stream is not capture.stream and stream is not capture.home:
            raise StateError(f"capture records one stream, and this call is on {stream.name!r}: leave out stream=")
        return capture.stream
    backend.refuse_foreign_capture(stream)
    if given is None and "torch" in sys.modules:
        backend.refuse_torch_capture()
    return stream


@contextlib.contextmanager
def tag(name: str) -> Iterator[None]:
    """Count what this thread or task allocates inside the block under `name` in `Stats.by_tag`."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a tag is a str, not {name!r}")
    token = current_tag.set(name)
    try:
        with observers.inside(name):
            yield
    finally:
        current_tag.reset(token)


atexit.register(devices.abandon_gpus, pools)
os.register_at_fork(after_in_child=lambda: devices.abandon_gpus(pools, forget=True))
