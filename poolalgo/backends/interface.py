"""What the rest of poolalgo asks of a device, and the waiting and keeping that both back ends share."""

import abc
import collections
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends import observers
from poolalgo.backends.cuda.compiler import Source
from poolalgo.backends.dtypes import DType
from poolalgo.backends.faults import FaultRecord
from poolalgo.errors import ArgumentError, StateError, Timeout

Array = Any  # A CuPy array on a GPU, a NumPy array on the host.
Shape = tuple[int, ...]

_SPIN_SECONDS = 2e-3
_numbers = itertools.count(1)


class Lane:
    """One stream's identity. Handles are recycled, so blocks and events refer to this, and it keeps the stream open."""

    __slots__ = ("__weakref__", "capture", "handle", "name", "native", "order_handle", "owners", "stream")

    def __init__(self, name: str | None, handle: int = 0) -> None:
        self.name = name or f"stream {next(_numbers)}"
        self.handle = handle
        self.order_handle = handle  # Stands for this stream in events and RMM calls, from any thread.
        self.stream: Any = None  # The driver's object.
        self.native: Any = None  # CuPy's object.
        self.owners: dict[type, Any] = {}
        self.capture: Capture | None = None

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.order_handle


class Capture:
    """A recording in progress. Its work goes to a private lane; its memory comes from the lane `home`."""

    def __init__(self, lane: Lane, home: Lane, stop: int) -> None:
        self.lane = lane
        self.home = home
        self.stop = stop  # The address of the word that ends the graph's loop.
        self.held: list[Any] = []


class _ThreadState(threading.local):
    capture: Capture | None = None


this_thread = _ThreadState()
open_captures: set[Capture] = set()  # Of all threads. A wait for the whole device would break them.


def refuse_in_capture(what: str) -> None:
    if this_thread.capture is not None:
        raise StateError(f"{what} cannot be recorded in a graph: move it out of the function given to capture")


class Launch(NamedTuple):
    """A kernel whose one parameter is a run of 64-bit words."""

    source: Source
    grid: int
    threads: int
    shared: int = 0
    cooperative: bool = False
    first_word: int = 0


class Lease(Protocol):
    """Memory that is freed when this object, and every array over it, is gone."""

    ptr: int


class Mark(Protocol):
    """A point in a stream."""

    def done(self) -> bool: ...


class Condition(NamedTuple):
    """A loop goes on while the `size` bytes at `address` have any bit of `mask` set."""

    address: int = 0
    size: int = 0
    mask: int = 0


class Recording(Protocol):
    """Captured work. Its state is six words of device memory, laid out as `loop_state` in kernels/loop.cuh."""

    def launch(self, lane: Lane, times: int, condition: Condition) -> None: ...
    def close(self) -> None: ...


class Backend(abc.ABC):
    device: int | str
    xp: Any
    array_type: type
    lease: Callable[[int, int, Callable[[], None], Any], Lease]  # A class: (address, size, free, device).
    multiprocessors: int
    shared_bytes: int  # The most shared memory that a block can have.
    total_memory: int
    runs_kernels: bool
    describe: Callable[[Array], tuple[DType, Shape, Shape, int | str]]  # Its dtype, shape, strides and device.
    address_of: Callable[[Array], int]
    base_address_of: Callable[[Array], int]  # Where the allocation that an array is a view of begins.

    def __init__(self) -> None:
        self.faults = FaultRecord(self.pinned(8))
        # Set by the open pool: takes over the lifetime of its own arrays on a lane, and returns the others.
        self.claim: Callable[[Sequence[Any], Lane], Sequence[Any]] = lambda items, lane: items
        self._kept: dict[Lane, collections.deque[tuple[Mark, Any]]] = {}
        self._kept_lock = threading.RLock()

    def activate(self) -> None:  # noqa: B027
        """Make this the current device of this thread."""

    # Streams

    @abc.abstractmethod
    def new_lane(self, name: str | None, priority: int = 0) -> Lane: ...

    @abc.abstractmethod
    def current_lane(self) -> Lane: ...

    @abc.abstractmethod
    def foreign_lane(self, stream: Any) -> Lane:
        """The lane of another library's stream."""

    @abc.abstractmethod
    def current_lanes(self) -> set[Lane]:
        """The current streams of all libraries that `making_current` switches."""

    @abc.abstractmethod
    def making_current(self, lane: Lane) -> AbstractContextManager[Any]: ...

    @abc.abstractmethod
    def mark(self, lane: Lane) -> Mark: ...

    @abc.abstractmethod
    def is_idle(self, lane: Lane) -> bool: ...

    @abc.abstractmethod
    def wait_on_device(self, lane: Lane, mark: Mark) -> None: ...

    @abc.abstractmethod
    def refuse_foreign_capture(self, lane: Lane) -> None: ...

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for the whole device."""

    # Memory

    @abc.abstractmethod
    def pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory that the device can reach at the same address."""

    @abc.abstractmethod
    def array_over(self, lease: Lease | None, shape: Shape, dtype: DType) -> Array:
        """An array at the start of leased memory. One of no bytes needs none."""

    @abc.abstractmethod
    def view(self, address: int, shape: Shape, dtype: DType, strides: Shape | None = None, owner: Any = None) -> Array:
        """An array over memory that `owner` keeps alive."""

    @abc.abstractmethod
    def adopt(self, name: str, x: Any, lane: Lane, written: bool = False) -> tuple[Array, Lane | None] | None:
        """Another library's array on this device, without a copy and ready for `lane`; None for host data.

        The lane beside it, if any, is where that library will go on using it.
        """

    @abc.abstractmethod
    def check_address(self, name: str, address: int) -> None: ...

    @abc.abstractmethod
    def set_bytes(self, address: int, value: int, size: int, lane: Lane) -> None: ...

    @abc.abstractmethod
    def copy_bytes(self, to: int, source: int, size: int, lane: Lane) -> None: ...

    # Work

    def load(self, sources: Sequence[Source]) -> list[Any]:
        """Compile and load kernels."""
        return []

    def pack(self, launches: Sequence[Launch], loaded: Sequence[Any], words: list[int]) -> Any:
        """Everything about the launches but their stream, in the form that `launch` takes."""
        raise StateError("the host back end runs no kernels")

    @abc.abstractmethod
    def launch(self, work: Any, lane: Lane) -> None:
        """Queue packed launches or, where `runs_kernels` is false, a Python callable."""

    @abc.abstractmethod
    def record(self, lane: Lane, body: Callable[[], None], state: int) -> Recording:
        """Capture what `body` queues on `lane`."""

    # Shared by both back ends

    def check_device(self, name: str, device: int | str) -> None:
        if device != self.device:
            fix = "use asarray" if "cpu" in (device, self.device) else f"call inside `with cupy.cuda.Device({device}):`"
            raise ArgumentError(f"{name} is on device {device} and the call on device {self.device}: copy it, or {fix}")

    def lane_of(self, stream: Any) -> Lane:
        if stream is None:
            return self.current_lane()
        owner = getattr(stream, "_backend", None)
        if owner is not self and isinstance(owner, Backend):
            raise ArgumentError(
                f"the stream belongs to device {owner.device} and the call to device {self.device}: "
                "make a Stream while that device is current"
            )
        lane: Lane = stream._lane if owner is self and hasattr(stream, "_lane") else self.foreign_lane(stream)
        return lane

    def lane_for_work(self, stream: Any) -> Lane:
        """The lane on which a call with this `stream=` queues its work."""
        lane = self.current_lane() if stream is None else self.lane_of(stream)
        capture = this_thread.capture
        if capture is None:
            self.refuse_foreign_capture(lane)
            return lane
        if lane is not capture.lane and lane is not capture.home:
            raise StateError(f"capture records one stream, and this call is on {lane.name!r}: leave out stream=")
        return capture.lane

    def order(self, later: Lane, earlier: Lane) -> None:
        """What `later` gets from now on runs after what `earlier` has now."""
        if later is not earlier:
            self.wait_on_device(later, self.mark(earlier))

    def keep(self, items: Sequence[Any], lane: Lane) -> None:
        """Stop the items' memory from being reused until the lane's work so far has ended."""
        if lane.capture is not None:
            lane.capture.held.extend(items)
        elif others := self.claim(items, lane):
            self.hold(others, lane)

    def hold(self, what: Any, lane: Lane) -> None:
        """Hold a reference until the lane's work so far has ended."""
        mark = self.mark(lane)
        with self._kept_lock:
            self.release_kept()
            self._kept.setdefault(lane, collections.deque()).append((mark, what))

    def release_kept(self) -> None:
        if not self._kept:
            return
        with self._kept_lock:
            for lane, queue in list(self._kept.items()):
                while queue and queue[0][0].done():
                    queue.popleft()
                if not queue:
                    self._kept.pop(lane, None)

    def wait(self, mark: Mark, what: str, timeout: float | None = None) -> None:
        """Wait on the host. It polls, because a blocking driver call would not let Ctrl-C through."""
        refuse_in_capture(what)
        start = time.perf_counter()
        with observers.waiting(what):
            while not mark.done():
                waited = time.perf_counter() - start
                if timeout is not None and waited >= timeout:
                    raise Timeout(f"{what}: the work was not done after {timeout} s; it goes on, so wait again")
                if waited > _SPIN_SECONDS:
                    time.sleep(min(waited / 100, 1e-3))
        self.release_kept()
