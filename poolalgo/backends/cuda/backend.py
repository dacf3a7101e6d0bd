"""One GPU, through cuda-python and CuPy."""

import contextlib
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import cupy
import numpy as np
from cuda import core
from cuda.bindings import driver as cu
from cupy.cuda import get_current_stream
from cupy.cuda.memory import MemoryPointer, UnownedMemory
from numpy.typing import NDArray

from poolalgo.backends.cuda import graphs, intake, kernels
from poolalgo.backends.cuda.compiler import Source
from poolalgo.backends.cuda.driver import LEGACY_STREAM, PER_THREAD_STREAM, CudaMark, PinnedMemory, check, is_ready
from poolalgo.backends.cuda.leases import CudaLease, nothing
from poolalgo.backends.dtypes import DType
from poolalgo.backends.foreign import span
from poolalgo.backends.interface import (
    Array,
    Backend,
    Lane,
    Launch,
    Lease,
    Mark,
    Recording,
    Shape,
    open_captures,
    this_thread,
)
from poolalgo.errors import ArgumentError, ArgumentTypeError, CudaError, StateError

_MAX_SPARE_EVENTS = 4096
_DEAD_GRAPHS_AT_ONCE = 64
_OLDEST_ARCHITECTURE = 80
_NO_CHANGE = contextlib.nullcontext()

current_device = cupy.cuda.runtime.getDevice


class _ThreadState(threading.local):
    has_context = False
    per_thread_lane: Lane | None = None


class CudaBackend(Backend):
    device: int
    xp = cupy
    array_type = cupy.ndarray
    lease = CudaLease
    runs_kernels = True

    def __init__(self, device: int) -> None:
        self.device = device
        self._thread = _ThreadState()
        self._core = core.Device(device)
        major, minor = self._core.compute_capability
        self.architecture = 10 * major + minor
        if self.architecture < _OLDEST_ARCHITECTURE:
            raise CudaError(f"{self._core.name} is sm_{self.architecture}; poolalgo needs sm_80 (Ampere) or later")
        self.multiprocessors = self._core.properties.multiprocessor_count
        self.shared_bytes = self._core.properties.max_shared_memory_per_block_optin
        self.total_memory = check(cu.cuDeviceTotalMem(device))
        self.describe = operator.attrgetter("dtype", "shape", "strides", "data.device_id")
        self.address_of = operator.attrgetter("data.ptr")
        self.base_address_of = operator.attrgetter("data.mem.ptr")
        self._kernels = kernels.KernelTable(self.architecture)
        self._spare_events: list[Any] = []
        self._dead_pinned: list[int] = []
        self._dead_graphs: list[Any] = []
        self._lanes: weakref.WeakValueDictionary[int, Lane] = weakref.WeakValueDictionary()
        self._lanes_lock = threading.RLock()
        # PyTorch frees into RMM on the stream that allocated a tensor, and holds only that stream's handle.
        self._open_for_good: set[Lane] = set()
        self.lane_attribute = f"_poolalgo_lane_{device}"  # CuPy's null stream is one object for all devices.
        self.activate()
        self._legacy = self._make_lane("default", LEGACY_STREAM, cupy.cuda.Stream.null)
        super().__init__()

    def activate(self) -> None:
        """Make this device current on this thread, for CuPy and for the driver."""
        cupy.cuda.Device(self.device).use()
        self._core.set_current()
        self._thread.has_context = True

    def _active(self) -> contextlib.AbstractContextManager[None]:
        """Inside the block, this device is current."""
        is_current = self._thread.has_context and cupy.cuda.runtime.getDevice() == self.device
        return _NO_CHANGE if is_current else self._switched()

    @contextlib.contextmanager
    def _switched(self) -> Iterator[None]:
        with cupy.cuda.Device(self.device):
            self._core.set_current()
            yield

    # Streams

    def _make_lane(self, name: str | None, handle: int, native: Any = None) -> Lane:
        lane = Lane(name, handle)
        lane.stream, lane.native = cu.CUstream(handle), native or cupy.cuda.Stream.from_external(lane)
        if handle == PER_THREAD_STREAM:
            # That handle means another stream on each thread. The legacy stream is ordered with all of them.
            lane.order_handle = LEGACY_STREAM
        else:
            setattr(lane.native, self.lane_attribute, lane)
        return lane

    def new_lane(self, name: str | None, priority: int = 0) -> Lane:
        with self._active():
            _, least, greatest = cu.cuCtxGetStreamPriorityRange()
            options = core.StreamOptions(nonblocking=True, priority=max(greatest, min(priority, least)))
            stream = self._core.create_stream(options=options)
            return self.lane_by_handle(int(stream.handle), stream, name)

    def current_lane(self) -> Lane:
        native = get_current_stream(self.device)
        lane: Lane | None = native.__dict__.get(self.lane_attribute)
        if lane is None:
            lane = self.lane_by_handle(native.ptr, native)
            if native.ptr != PER_THREAD_STREAM:
                setattr(native, self.lane_attribute, lane)
        return lane

    def foreign_lane(self, stream: Any) -> Lane:
        if hasattr(stream, "__cuda_stream__"):
            return self.lane_by_handle(int(stream.__cuda_stream__()[1]), stream)
        if hasattr(stream, "cuda_stream"):
            return self.lane_by_handle(stream.cuda_stream, stream)
        raise ArgumentTypeError(
            f"stream={stream!r} is not a stream: pass one from poolalgo, CuPy, PyTorch, Numba, RMM or cuda.core"
        )

    def torch_lane(self, torch: Any) -> Lane:
        stream = torch.cuda.current_stream(self.device)
        native = get_current_stream(self.device)
        return self.current_lane() if stream.cuda_stream == native.ptr else self.foreign_lane(stream)

    def lane_by_handle(self, handle: int, owner: Any, name: str | None = None) -> Lane:
        if handle in (0, LEGACY_STREAM):
            return self._legacy
        if handle == PER_THREAD_STREAM:
            if self._thread.per_thread_lane is None:
                self._thread.per_thread_lane = self._make_lane(None, handle, cupy.cuda.Stream.ptds)
            return self._thread.per_thread_lane
        if (capture := this_thread.capture) is not None and handle == capture.lane.handle:
            return capture.lane
        stream = cu.CUstream(handle)
        if any(answer := cu.cuStreamIsCapturing(stream)):
            _refuse_capture(answer)
        identity = int(check(cu.cuStreamGetId(stream)))  # Unlike a handle, never used again.
        with self._lanes_lock:
            lane = self._lanes.get(identity)
            if lane is None:
                self.check_device("the stream", int(check(cu.cuStreamGetDevice(stream))))
                lane = self._lanes[identity] = self._make_lane(name, handle)
            lane.owners.setdefault(type(owner), owner)
        return lane

    def current_lanes(self) -> set[Lane]:
        torch = _torch_in_use()
        return {self.current_lane(), self.torch_lane(torch)} if torch else {self.current_lane()}

    @contextlib.contextmanager
    def making_current(self, lane: Lane) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._switched())
            stack.callback(get_current_stream().use)  # Leaving `with` forgets a stream that `use` had set.
            stack.enter_context(lane.native)
            if (torch := _torch_in_use()) and lane.capture is None:
                if torch.cuda.get_allocator_backend() == "pluggable":
                    self._open_for_good.add(lane)
                legacy = lane is self._legacy
                theirs = torch.cuda.default_stream() if legacy else torch.cuda.ExternalStream(lane.handle)
                stack.enter_context(torch.cuda.stream(theirs))
            yield

    def mark(self, lane: Lane) -> Mark:
        spare = self._spare_events
        with self._active():
            try:
                event = spare.pop()
                while len(spare) > _MAX_SPARE_EVENTS:
                    check(cu.cuEventDestroy(spare.pop()))
            except IndexError:
                event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            mark = CudaMark(event, spare)
            check(cu.cuEventRecord(event, self._for_ordering(lane)))
        return mark

    def _for_ordering(self, lane: Lane) -> Any:
        own = lane.order_handle == lane.handle or lane is self._thread.per_thread_lane
        return lane.stream if own else self._legacy.stream

    def is_idle(self, lane: Lane) -> bool:
        with self._active():
            return is_ready(cu.cuStreamQuery(self._for_ordering(lane)))

    def wait_on_device(self, lane: Lane, mark: Any) -> None:
        with self._active():
            check(cu.cuStreamWaitEvent(self._for_ordering(lane), mark.event, 0))

    def refuse_foreign_capture(self, lane: Lane) -> None:
        if not self._thread.has_context:
            self.activate()
        if lane.capture is None and any(answer := cu.cuStreamIsCapturing(lane.stream)):
            _refuse_capture(answer)

    def synchronize(self) -> None:
        with self._active():
            check(cu.cuCtxSynchronize())
            graphs.destroy(self._dead_graphs)
            while self._dead_pinned:
                check(cu.cuMemFreeHost(self._dead_pinned.pop()))

    # Memory

    def pinned(self, size: int) -> NDArray[np.uint8]:
        return np.asarray(PinnedMemory(size, self._dead_pinned))

    def array_over(self, lease: Lease | None, shape: Shape, dtype: DType) -> Array:
        return cupy.ndarray(shape, dtype, MemoryPointer(lease, 0) if lease else nothing(self.device))

    def view(self, address: int, shape: Shape, dtype: DType, strides: Shape | None = None, owner: Any = None) -> Array:
        low, high = span(shape, strides, dtype.itemsize) if strides else (0, int(np.prod(shape)) * dtype.itemsize)
        memory = UnownedMemory(address + low, high - low, owner, self.device)
        return cupy.ndarray(shape, dtype, MemoryPointer(memory, -low), strides if high else None)

    def adopt(self, name: str, x: Any, lane: Lane, written: bool = False) -> tuple[Array, Lane | None] | None:
        return intake.adopt(self, name, x, lane, written)

    def check_address(self, name: str, address: int) -> None:
        failed, ordinal = cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        if failed:
            raise ArgumentError(f"{name} ({address:#x}) is not memory that CUDA knows: use asarray for host data")
        self.check_device(name, int(ordinal))

    def set_bytes(self, address: int, value: int, size: int, lane: Lane) -> None:
        if size:
            check(cu.cuMemsetD8Async(address, value, size, lane.stream))

    def copy_bytes(self, to: int, source: int, size: int, lane: Lane) -> None:
        if size:
            check(cu.cuMemcpyAsync(to, source, size, lane.stream))

    # Work

    def load(self, sources: Sequence[Source]) -> list[Any]:
        return self._kernels.load(sources)

    def pack(self, launches: Sequence[Launch], loaded: Sequence[Any], words: list[int]) -> Any:
        return kernels.pack(launches, loaded, words)

    launch = staticmethod(kernels.launch)

    def record(self, lane: Lane, body: Callable[[], None], state: int) -> Recording:
        if len(self._dead_graphs) >= _DEAD_GRAPHS_AT_ONCE and len(open_captures) == 1:
            graphs.destroy(self._dead_graphs)
        return graphs.CudaRecording(self._kernels, lane, body, state, self._dead_graphs)


def _refuse_capture(answer: tuple[Any, Any]) -> NoReturn:
    if answer[0] != cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        check(answer)
    raise StateError("another library is capturing this stream, and would not hold our memory: use pa.capture")


def _torch_in_use() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized() else None
