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
from poolalgo.backends.interface import (
    Adopted,
    Array,
    Backend,
    Condition,
    DeviceEvent,
    KernelLimits,
    Lease,
    Loop,
    Recipe,
    Shape,
    StreamState,
    Values,
)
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


def _base_address(array: Any) -> int:
    while isinstance(array, np.ndarray):
        array = array.base
    return array.address if isinstance(array, _Memory) else 0


class _Past:
    def done(self) -> bool:
        return True


class _Work(NamedTuple):
    on_host: Any
    values: Values

    def __call__(self, stream: StreamState) -> None:
        self.on_host(self.values)


class _Loop:
    """The same loop as kernels/loop.cuh, over Python callables."""

    def __init__(self, works: Sequence[Any], state: int) -> None:
        self._works = works
        self._state = view(state, (2,), np.dtype(np.int64))

    def launch(self, stream: StreamState, times: int, condition: Condition) -> None:
        def holds() -> bool:
            word = int.from_bytes(ctypes.string_at(condition.address, condition.size), "little")
            return bool(word & condition.mask)

        state = self._state  # Rounds so far, and the stop word.
        state[:] = 0
        while state[0] < times and not state[1] and (not condition.address or holds()):
            for work in self._works:
                work(stream)
            state[0] += 1

    def close(self) -> None:
        self._works = ()


class HostBackend(Backend):
    device = "cpu"
    xp = np
    array_type = np.ndarray
    lease = _Lease
    multiprocessors = 132  # Calls are planned as for a large GPU, so that they take as much scratch as they do there.
    shared_bytes = 227 << 10

    def __init__(self) -> None:
        super().__init__()
        self.total_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self.describe = lambda array: (array.dtype, array.shape, array.strides, self.device)
        self.address_of = lambda array: array.ctypes.data
        self.base_address_of = _base_address
        self._default = StreamState("default")
        self._thread = threading.local()

    def new_stream(self, name: str | None, priority: int = 0) -> StreamState:
        return StreamState(name)

    def current_stream(self) -> StreamState:
        return getattr(self._thread, "stream", self._default)

    def foreign_stream(self, stream: Any) -> StreamState:
        raise ArgumentTypeError(f"stream={stream!r} is not a stream of the host back end: make one with Stream()")

    @contextlib.contextmanager
    def making_current(self, stream: StreamState, captured: bool) -> Iterator[None]:
        previous, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = previous

    def record_event(self, stream: StreamState) -> DeviceEvent:
        return _Past()

    def pinned(self, size: int) -> NDArray[np.uint8]:
        return np.empty(size, np.uint8)

    def array_over(self, lease: Lease | None, shape: Shape, dtype: DType) -> Array:
        return view(lease.ptr if lease else 0, shape, dtype, None, lease)

    def view(self, address: int, shape: Shape, dtype: DType, strides: Shape | None = None, owner: Any = None) -> Array:
        return view(address, shape, dtype, strides, owner)

    def adopt(self, name: str, x: Any, stream: StreamState, written: bool, home: StreamState) -> Adopted | None:
        if isinstance(x, np.ndarray):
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

    def is_on_device(self, array: Array) -> bool:
        """Only the pool's own arrays count."""
        return bool(self.base_address_of(array))

    def set_bytes(self, address: int, value: int, size: int, stream: StreamState) -> None:
        ctypes.memset(address, value, size)

    def copy_bytes(self, to: int, source: int, size: int, stream: StreamState) -> None:
        ctypes.memmove(to, source, size)

    def load(self, recipe: Recipe, may_wait: bool) -> Callable[[Values], Any]:
        return lambda values: _Work(recipe.on_host, values)

    def launch(self, work: Any, stream: StreamState) -> None:
        work(stream)

    def kernel_limits(self, source: Source) -> KernelLimits:
        raise StateError(
            f"{source.name}: a Kernel needs a GPU, and the pool is on the host: use configure(device=0), "
            "or write this step with transform"
        )

    def build_loop(self, works: Sequence[Any], stream: StreamState, state: int, may_wait: bool) -> Loop:
        return _Loop(works, state)
