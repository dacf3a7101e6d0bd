"""The host back end: NumPy arrays, and streams on which work is done as soon as it is queued."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends.dtypes import DType
from poolalgo.backends.foreign import is_tensor, tensor_layout
from poolalgo.backends.interface import Array, Backend, Condition, Lane, Lease, Mark, Recording, Shape
from poolalgo.errors import ArgumentError, ArgumentTypeError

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
    def __init__(self, address: int, size: int, free: Callable[[], None], device: str) -> None:
        self.ptr = address
        self._free = free

    def __del__(self) -> None:
        self._free()


def view(address: int, shape: Shape, dtype: DType, strides: Shape | None = None, owner: Any = None) -> NDArray[Any]:
    return np.asarray(_Memory(address, shape, dtype, strides, owner)).view(dtype)


def _base_address(array: Any) -> int:
    while isinstance(array, np.ndarray):
        array = array.base
    return array.address if isinstance(array, _Memory) else 0


class _Past:
    def done(self) -> bool:
        return True


class _Steps:
    """A recording: the same loop as kernels/loop.cuh, over Python callables."""

    def __init__(self, steps: list[Callable[[], None]], state: int) -> None:
        self._steps = steps
        self._state = view(state, (2,), np.dtype(np.int64))

    def launch(self, lane: Lane, times: int, condition: Condition) -> None:
        def holds() -> bool:
            word = int.from_bytes(ctypes.string_at(condition.address, condition.size), "little")
            return bool(word & condition.mask)

        state = self._state  # Rounds so far, and the stop word.
        state[:] = 0
        while state[0] < times and not state[1] and (not condition.address or holds()):
            for step in self._steps:
                step()
            state[0] += 1

    def close(self) -> None:
        self._steps = []


class HostBackend(Backend):
    device = "cpu"
    xp = np
    array_type = np.ndarray
    lease = _Lease
    multiprocessors = 132  # Calls are planned as for a large GPU, so that they take as much scratch as they do there.
    shared_bytes = 227 << 10
    runs_kernels = False

    def __init__(self) -> None:
        super().__init__()
        self.total_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self.describe = lambda array: (array.dtype, array.shape, array.strides, self.device)
        self.address_of = lambda array: array.ctypes.data
        self.base_address_of = _base_address
        self._default = Lane("default")
        self._thread = threading.local()
        self._recording: dict[Lane, list[Callable[[], None]]] = {}

    def new_lane(self, name: str | None, priority: int = 0) -> Lane:
        return Lane(name)

    def current_lane(self) -> Lane:
        return getattr(self._thread, "lane", self._default)

    def foreign_lane(self, stream: Any) -> Lane:
        raise ArgumentTypeError(f"stream={stream!r} is not a stream of the host back end: make one with Stream()")

    def current_lanes(self) -> set[Lane]:
        return {self.current_lane()}

    @contextlib.contextmanager
    def making_current(self, lane: Lane) -> Iterator[None]:
        previous, self._thread.lane = self.current_lane(), lane
        try:
            yield
        finally:
            self._thread.lane = previous

    def mark(self, lane: Lane) -> Mark:
        return _Past()

    def is_idle(self, lane: Lane) -> bool:
        return True

    def wait_on_device(self, lane: Lane, mark: Mark) -> None:
        """Everything queued is done already."""

    def refuse_foreign_capture(self, lane: Lane) -> None:
        """No other library can capture a host stream."""

    def synchronize(self) -> None:
        """Everything queued is done already."""

    def pinned(self, size: int) -> NDArray[np.uint8]:
        return np.empty(size, np.uint8)

    def array_over(self, lease: Lease | None, shape: Shape, dtype: DType) -> Array:
        return view(lease.ptr if lease else 0, shape, dtype, None, lease)

    def view(self, address: int, shape: Shape, dtype: DType, strides: Shape | None = None, owner: Any = None) -> Array:
        return view(address, shape, dtype, strides, owner)

    def adopt(self, name: str, x: Any, lane: Lane, written: bool = False) -> tuple[Array, Lane | None] | None:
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

    def check_address(self, name: str, address: int) -> None:
        """The host cannot tell whether an address is valid."""

    def set_bytes(self, address: int, value: int, size: int, lane: Lane) -> None:
        self.launch(lambda: ctypes.memset(address, value, size), lane)

    def copy_bytes(self, to: int, source: int, size: int, lane: Lane) -> None:
        self.launch(lambda: ctypes.memmove(to, source, size), lane)

    def launch(self, work: Any, lane: Lane) -> None:
        if lane.capture is None:
            work()
        else:
            self._recording[lane].append(work)

    def record(self, lane: Lane, body: Callable[[], None], state: int) -> Recording:
        steps = self._recording[lane] = []
        try:
            body()
        finally:
            del self._recording[lane]
        return _Steps(steps, state)
