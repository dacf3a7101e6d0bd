"""The host back end: NumPy arrays, and streams on which work is done as soon as it is queued."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends.compiler import Source
from poolalgo.backends.dtypes import DType
from poolalgo.backends.foreign import is_tensor, tensor_layout
from poolalgo.backends.host.loops import HostLoop
from poolalgo.backends.host.unread import Unread, is_capturing
from poolalgo.backends.interface import (
    Adopted,
    Array,
    Backend,
    KernelLimits,
    Lease,
    Recipe,
    Shape,
    Values,
)
from poolalgo.backends.loops import Catcher, Entry, Loop
from poolalgo.backends.streams import DONE, Context, DeviceEvent, StreamState
from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError

_NOWHERE = np.zeros(64, np.uint8)  # NumPy takes no null address, even for an empty array.


class _Memory:
    """Raw memory that NumPy can view."""

    def __init__(self, address: int, shape: Shape, dtype: DType, strides: Shape | None, owner: Any) -> None:
        self.address = address
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address or _NOWHERE.ctypes.data, False),
            "shape": shape,
            "strides": strides,
            "typestr": f"|V{dtype.itemsize}",
        }


class _Lease:
    __slots__ = ("__del__", "ptr")
    __del__: Callable[[], None]

    def __init__(self, address: int, size: int, owner: None, device: str) -> None:
        self.ptr = address


def view(address: int, shape: Shape, dtype: DType, strides: Shape | None = None, owner: Any = None) -> NDArray[Any]:
    return np.asarray(_Memory(address, shape, dtype, strides, owner)).view(dtype)


def _base(array: Any) -> _Memory | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, _Memory) else None


class _Work(NamedTuple):
    on_host: Any
    values: Values

    def __call__(self, stream: StreamState) -> None:
        self.on_host(self.values)


class HostBackend(Backend):
    device = "cpu"
    xp = np
    array_type = np.ndarray
    lease = _Lease
    multiprocessors = 132  # Calls are planned as for a large GPU, so that they take as much scratch as they do there.
    shared_bytes = 227 << 10
    cache_bytes = 50 << 20

    def __init__(self) -> None:
        super().__init__()
        self.total_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self.describe = lambda array: (array.ctypes.data, array.dtype, array.shape, array.strides, self.device)
        self.address_of = lambda array: array.ctypes.data
        self.base_address_of = lambda array: getattr(_base(array), "address", 0)
        self.default_stream = StreamState("default")
        self._thread = threading.local()

    def create_stream(self, priority: int, context: Context | None = None) -> StreamState:
        return StreamState(None)

    def current_stream(self) -> StreamState:
        return getattr(self._thread, "stream", self.default_stream)

    def foreign_stream(self, stream: Any) -> StreamState:
        raise ArgumentTypeError(f"stream={stream!r} is not a stream of the host back end: make one with Stream()")

    @contextlib.contextmanager
    def making_current(self, stream: StreamState) -> Iterator[None]:
        previous, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = previous

    def record_event(self, stream: StreamState) -> DeviceEvent:
        return DONE

    def pinned(self, size: int) -> NDArray[np.uint8]:
        return np.empty(size, np.uint8)

    def array_over(self, lease: Lease | None, shape: Shape, dtype: DType) -> Array:
        return view(lease.ptr if lease else 0, shape, dtype, None, lease)

    def view(self, address: int, shape: Shape, dtype: DType, strides: Shape | None = None, owner: Any = None) -> Array:
        return view(address, shape, dtype, strides, owner)

    def adopt(self, name: str, x: Any, stream: StreamState, written: bool, home: StreamState) -> Adopted | None:
        if isinstance(x, np.ndarray):
            if np.ma.is_masked(x) or not x.dtype.isnative:  # No device could take it as it is.
                return None
            array = np.asarray(x)
        elif is_tensor(x) and x.device.type == "cpu":
            array = view(*tensor_layout(name, x), owner=x.detach())
        elif hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] == 1:
            array = np.from_dlpack(x)
        elif hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__"):
            raise ArgumentError(f"{name} is on a GPU and the pool is on the host: use configure(device=0)")
        else:
            return None
        if written and not array.flags.writeable:
            raise ArgumentError(f"{name} is read-only: pass a writable array")
        return array, None

    def tensor_behind(self, array: Array) -> Any:
        return owner if is_tensor(owner := getattr(_base(array), "owner", None)) else None

    def is_on_device(self, array: Array) -> bool:
        """Only the pool's own arrays count."""
        return bool(self.base_address_of(array))

    def set_bytes(self, address: int, value: int, size: int, stream: StreamState) -> None:
        ctypes.memset(address, value, size)

    def copy_bytes(self, to: int, source: int, size: int, stream: StreamState) -> None:
        ctypes.memmove(to, source, size)

    def load(self, recipe: Recipe, may_wait: bool) -> Callable[[Values], Any]:
        return lambda values: _Work(recipe.on_host, values)

    def launch(self, work: Any, stream: StreamState, skipped: int = 0) -> None:
        work(stream)

    def kernel_limits(self, source: Source) -> KernelLimits:
        raise StateError(
            f"{source.name}: a Kernel needs a GPU, and the pool is on the host: use configure(device=0), "
            "or write this step with transform"
        )

    @contextlib.contextmanager
    def catching(self, stream: StreamState) -> Iterator[Catcher]:
        token = is_capturing.set(True)
        try:
            with self.making_current(stream):
                yield Catcher()
        finally:
            is_capturing.reset(token)

    def unread(self, array: Array) -> Array:
        return array.view(Unread)

    def build_loop(self, entries: Sequence[Entry], stream: StreamState, state: int, may_wait: bool) -> Loop:
        return HostLoop(entries, state)
