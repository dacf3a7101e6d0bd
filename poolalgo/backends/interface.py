"""What the rest of poolalgo asks of a device, and the waiting and keeping that both back ends share."""

import abc
import collections
import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends import observers
from poolalgo.backends.compiler import Source
from poolalgo.backends.dtypes import DType
from poolalgo.backends.foreign import span
from poolalgo.backends.ledger import Ledger
from poolalgo.backends.loops import Catcher, Entry, Loop
from poolalgo.backends.streams import DONE, Context, DeviceEvent, StreamState, Tenancy
from poolalgo.errors import ArgumentError, Timeout

Array = Any  # A CuPy array on a GPU, a NumPy array on the host.
Shape = tuple[int, ...]
Values = Sequence[Any]

_SPIN_SECONDS = 2e-3
MAX_SPARE_STREAMS = 64
NO_CHANGE = nullcontext()


Adopted = tuple[Array, StreamState | None]  # With the stream on which its library works with it, if that is known.


class Launch(NamedTuple):
    source: Source
    shape: Sequence[Any]  # The grid's three extents, the block's three, and the shared bytes.
    parameters: Sequence[list[Any]]  # The words of each.
    cooperative: bool = False


class Recipe(NamedTuple):
    """A call's work. A number that changes from call to call is Python text, such as "values[2] + 8"."""

    launches: Sequence[Launch]
    on_host: Callable[[Values], None] | None = None  # The same work in NumPy.


class KernelLimits(NamedTuple):
    architecture: int
    threads: int
    shared_bytes: int
    parameter_size: Callable[[int], int]  # How many bytes the driver reads for that parameter.


class Lease(Protocol):
    """Memory that is freed when this object, and every array over it, is gone."""

    ptr: int
    __del__: Callable[[], None]  # A slot. Python finds a finalizer through the class, so it calls what that holds.


class Backend(abc.ABC):
    """A method with a body does what is right for a device whose work is done as soon as it is queued."""

    device: int | str
    xp: Any
    array_type: type
    writable_type: type | None = None  # An array of just this type can be written, with no check.
    lease: Callable[[int, int, None, Any], Lease]  # A class: (address, size, None, device).
    libraries: frozenset[str] = frozenset()  # Those that can allocate from its pool.
    default_stream: StreamState
    multiprocessors: int
    shared_bytes: int  # The most shared memory that a block can have.
    cache_bytes: int  # Of the L2 cache.
    total_memory: int
    describe: Callable[[Array], tuple[int, DType, Shape, Shape, int | str]]  # Address, dtype, shape, strides, device.
    address_of: Callable[[Array], int]
    base_address_of: Callable[[Array], int]  # Where the allocation that an array is a view of begins.

    def __init__(self) -> None:
        self.faults = Ledger(self)
        self._spare_streams = collections.defaultdict[Any, collections.deque[StreamState]](collections.deque)
        self._spare_lock = threading.RLock()
        self._kept: dict[StreamState, collections.deque[tuple[DeviceEvent, Any]]] = {}
        self._kept_lock = threading.RLock()

    def activate(self) -> None:
        """Make this the current device of this thread."""

    def active(self) -> AbstractContextManager[None]:
        """Inside the block, this device is current."""
        return NO_CHANGE

    # Streams

    @abc.abstractmethod
    def create_stream(self, priority: int, context: Context | None = None) -> StreamState:
        """In the primary context, unless it is given another."""

    @abc.abstractmethod
    def current_stream(self) -> StreamState: ...

    @abc.abstractmethod
    def foreign_stream(self, stream: Any) -> StreamState:
        """The state of another library's stream."""

    def torch_stream(self) -> StreamState | None:
        """PyTorch's current stream, if it has started."""
        return None

    def current_streams(self) -> set[StreamState]:
        """The current streams of all libraries that `making_current` switches."""
        return {self.current_stream(), self.torch_stream() or self.current_stream()}

    @abc.abstractmethod
    def making_current(self, stream: StreamState) -> AbstractContextManager[Any]: ...

    @abc.abstractmethod
    def record_event(self, stream: StreamState) -> DeviceEvent: ...

    def is_idle(self, stream: StreamState) -> bool:
        return True

    def is_at_hand(self, stream: StreamState) -> bool:
        """Whether work may be queued on it outside a call that was made on it."""
        return True

    def stand_in(self) -> StreamState:
        """A stream that is ordered after the work so far of all others. No stream may be being captured."""
        return self.default_stream

    def side_stream(self, stream: StreamState) -> StreamState | None:
        """PyTorch's current stream, unless that is this one or the default one."""
        return None

    def resident_blocks(self, handle: int) -> int:
        """Those of that stream's context."""
        return self.default_stream.context.resident_blocks

    def wait_on_device(self, stream: StreamState, event: DeviceEvent) -> None: ...
    def refuse_foreign_capture(self, stream: StreamState) -> None: ...
    def refuse_torch_capture(self) -> None: ...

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
    def adopt(self, name: str, x: Any, stream: StreamState, written: bool, home: StreamState) -> Adopted | None:
        """Another library's array on this device, without a copy; None for host data.

        It is ready for `stream` once that has waited for the one beside it. `home` is `stream` too, unless that is
        being captured: then the graph's first replay follows `home`.
        """

    @abc.abstractmethod
    def tensor_behind(self, array: Array) -> Any:
        """The PyTorch tensor that it was adopted from, if any."""

    def is_on_device(self, array: Array) -> bool:
        """Whether `asarray` has nothing to upload for an adopted array."""
        return True

    def rmm_resource(self) -> Any:
        """The one that somebody has set up for this device, if any."""
        return None

    def check_address(self, name: str, address: int) -> None:
        """Refuse what is not this device's memory, where that can be told."""

    @abc.abstractmethod
    def set_bytes(self, address: int, value: int, size: int, stream: StreamState) -> None: ...

    @abc.abstractmethod
    def copy_bytes(self, to: int, source: int, size: int, stream: StreamState) -> None: ...

    # Work

    @abc.abstractmethod
    def load(self, recipe: Recipe, may_wait: bool) -> Callable[[Values], Any]:
        """Compile its kernels, and return what makes the work of one call. `may_wait` is for the whole device."""

    @abc.abstractmethod
    def launch(self, work: Any, stream: StreamState, skipped: int = 0) -> None:
        """Without its first `skipped` launches, which only prepare scratch."""

    def launch_captured(self, work: Any, stream: StreamState) -> None:
        """Into a graph that another library is capturing."""
        self.launch(work, stream)

    @abc.abstractmethod
    def kernel_limits(self, source: Source) -> KernelLimits:
        """Of one of the user's kernels."""

    @abc.abstractmethod
    def catching(self, stream: StreamState) -> AbstractContextManager[Catcher]:
        """Inside the block, this thread's libraries have `stream` as their current one, and their work is held back."""

    def unread(self, array: Array) -> Array:
        """A value that only a replay will compute, as an array that refuses to be read during a capture."""
        return array

    @abc.abstractmethod
    def build_loop(self, entries: Sequence[Entry], stream: StreamState, state: int, may_wait: bool) -> Loop: ...

    # Shared by both back ends

    def check_device(self, name: str, device: int | str) -> None:
        if device != self.device:
            fix = "use asarray" if "cpu" in (device, self.device) else f"call inside `with cupy.cuda.Device({device}):`"
            raise ArgumentError(f"{name} is on device {device} and the call on device {self.device}: copy it, or {fix}")

    def span_of(self, array: Array) -> range:
        """The addresses from its lowest byte to its highest."""
        address, dtype, shape, strides, _ = self.describe(array)
        low, high = span(shape, strides, dtype.itemsize)
        return range(address + low, address + high)

    def stream_of(self, given: Any) -> StreamState:
        owner = getattr(given, "_backend", None)
        if owner is not self and isinstance(owner, Backend):
            raise ArgumentError(
                f"the stream belongs to device {owner.device} and the call to device {self.device}: "
                "make a Stream while that device is current"
            )
        return given._state if owner is self and hasattr(given, "_state") else self.foreign_stream(given)

    def order(self, later: StreamState, earlier: StreamState) -> None:
        """What `later` gets from now on runs after what `earlier` has now."""
        if later is not earlier:
            self.faults.follow(later, self.faults.point(earlier))

    def event_behind(self, stream: StreamState) -> DeviceEvent | None:
        """An event after our work on it, outside a call that was made on it; None while somebody is capturing it."""
        if stream.is_borrowed:
            return stream.last_use or DONE
        return self.record_event(stream) if self.is_at_hand(stream) else None

    def leave(self, stream: StreamState, last_use: DeviceEvent) -> None:
        """At the end of a call on a borrowed stream."""
        stream.last_use = last_use

    def new_stream(self, name: str | None, priority: int = 0, capturing_in: Context | None = None) -> Tenancy:
        """One that was used before, if possible, so that its cached blocks serve again. RMM never sees a capture's."""
        spare = self._spare_streams[max(-16, min(priority, 0)), capturing_in]
        with self._spare_lock:
            if spare and not self.is_idle(spare[-1]):
                spare.rotate(-1)  # Try the oldest too.
            is_ready = spare and (len(spare) >= MAX_SPARE_STREAMS or self.is_idle(spare[-1]))
            stream = spare.pop() if is_ready else self.create_stream(priority, capturing_in)
        self.faults.close(stream)
        stream.renew(name)
        tenancy = Tenancy(stream)
        tenancy.__del__, stream.tenancy = functools.partial(spare.append, stream), weakref.ref(tenancy)
        return tenancy

    def hold(self, what: Sequence[Any], stream: StreamState) -> None:
        """Hold references until the stream's work so far has ended."""
        event = self.record_event(stream)
        with self._kept_lock:
            if (queue := self._kept.get(stream)) and [*map(id, queue[-1][1])] == [*map(id, what)]:
                queue.pop()  # The later event does for both, which saves a loop its queries.
            self.release_kept()
            self._kept.setdefault(stream, collections.deque()).append((event, what))

    def release_kept(self) -> None:
        if not self._kept:
            return
        with self._kept_lock:
            for stream, queue in list(self._kept.items()):
                while queue and queue[0][0].done():
                    queue.popleft()
                if not queue:
                    self._kept.pop(stream, None)

    def wait(self, event: DeviceEvent, what: str, timeout: float | None = None) -> None:
        """Wait on the host. It polls, because a blocking driver call would not let Ctrl-C through."""
        start = time.perf_counter()
        with observers.waiting(what):
            while not event.done():
                waited = time.perf_counter() - start
                if timeout is not None and waited >= timeout:
                    raise Timeout(f"{what}: the work was not done after {timeout} s; it goes on, so wait again")
                if waited > _SPIN_SECONDS:
                    time.sleep(min(waited / 100, 1e-3))
        self.release_kept()
