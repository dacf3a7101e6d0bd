"""One GPU's streams and events, ours and other libraries'."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import cupy
from cuda import core
from cuda.bindings import driver as cu
from cupy.cuda import get_current_stream

from poolalgo.backends.cuda.driver import LEGACY_STREAM, PER_THREAD_STREAM, CudaEvent, check, is_ready
from poolalgo.backends.interface import Backend, DeviceEvent, StreamState
from poolalgo.errors import ArgumentTypeError, StateError

_MAX_SPARE_EVENTS = 4096
_NO_CHANGE = contextlib.nullcontext()


class _ThreadState(threading.local):
    has_context = False
    per_thread_stream: StreamState | None = None


class CudaStreams(Backend):
    device: int

    def __init__(self, device: int) -> None:
        self.device = device
        self._thread = _ThreadState()
        self._core = core.Device(device)
        self._spare_events: list[Any] = []
        self._own: weakref.WeakValueDictionary[int, StreamState] = weakref.WeakValueDictionary()  # By handle.
        self._foreign: weakref.WeakValueDictionary[int, StreamState] = weakref.WeakValueDictionary()  # By identity.
        self._streams_lock = threading.RLock()
        # PyTorch frees into RMM on the stream that allocated a tensor, and holds only that stream's handle.
        self._open_for_good: set[StreamState] = set()
        self.stream_attribute = f"_poolalgo_stream_{device}"  # CuPy's null stream is one object for all devices.
        self.activate()
        self._legacy = self._make_stream("default", LEGACY_STREAM, cupy.cuda.Stream.null)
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

    def _make_stream(self, name: str | None, handle: int, native: Any = None) -> StreamState:
        stream = StreamState(name, handle)
        stream.driver, stream.cupy = cu.CUstream(handle), native or cupy.cuda.Stream.from_external(stream)
        if handle == PER_THREAD_STREAM:
            # That handle means another stream on each thread. The legacy stream is ordered with all of them.
            stream.order_handle = LEGACY_STREAM
        else:
            setattr(stream.cupy, self.stream_attribute, stream)
        return stream

    def new_stream(self, name: str | None, priority: int = 0) -> StreamState:
        with self._active():
            _, least, greatest = cu.cuCtxGetStreamPriorityRange()
            options = core.StreamOptions(nonblocking=True, priority=max(greatest, min(priority, least)))
            owner = self._core.create_stream(options=options)
        stream = self._own[int(owner.handle)] = self._make_stream(name, int(owner.handle))
        stream.owners[type(owner)] = owner
        return stream

    def current_stream(self) -> StreamState:
        native = get_current_stream(self.device)
        stream: StreamState | None = native.__dict__.get(self.stream_attribute)
        if stream is None:
            stream = self.stream_by_handle(native.ptr, native)
            if native.ptr != PER_THREAD_STREAM:
                setattr(native, self.stream_attribute, stream)
        return stream

    def foreign_stream(self, stream: Any) -> StreamState:
        if hasattr(stream, "__cuda_stream__"):
            return self.stream_by_handle(int(stream.__cuda_stream__()[1]), stream)
        if hasattr(stream, "cuda_stream"):
            return self.stream_by_handle(stream.cuda_stream, stream)
        raise ArgumentTypeError(
            f"stream={stream!r} is not a stream: pass one from poolalgo, CuPy, PyTorch, Numba, RMM or cuda.core"
        )

    def torch_stream(self, torch: Any) -> StreamState:
        stream = torch.cuda.current_stream(self.device)
        native = get_current_stream(self.device)
        return self.current_stream() if stream.cuda_stream == native.ptr else self.foreign_stream(stream)

    def stream_by_handle(self, handle: int, owner: Any) -> StreamState:
        if handle in (0, LEGACY_STREAM):
            return self._legacy
        if handle == PER_THREAD_STREAM:
            if self._thread.per_thread_stream is None:
                self._thread.per_thread_stream = self._make_stream(None, handle, cupy.cuda.Stream.ptds)
            return self._thread.per_thread_stream
        if (stream := self._own.get(handle)) is not None:
            return stream
        if any(answer := cu.cuStreamIsCapturing(driver := cu.CUstream(handle))):
            _refuse_capture(answer)
        identity = int(check(cu.cuStreamGetId(driver)))  # Unlike a handle, never used again.
        with self._streams_lock:
            if (stream := self._foreign.get(identity)) is None:
                self.check_device("the stream", int(check(cu.cuStreamGetDevice(driver))))
                stream = self._foreign[identity] = self._make_stream(None, handle)
            stream.owners.setdefault(type(owner), owner)
        return stream

    def current_streams(self) -> set[StreamState]:
        torch = _torch_in_use()
        return {self.current_stream(), self.torch_stream(torch)} if torch else {self.current_stream()}

    @contextlib.contextmanager
    def making_current(self, stream: StreamState, captured: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._switched())
            stack.callback(get_current_stream().use)  # Leaving `with` forgets a stream that `use` had set.
            stack.enter_context(stream.cupy)
            if (torch := _torch_in_use()) and not captured:
                if torch.cuda.get_allocator_backend() == "pluggable":
                    self._open_for_good.add(stream)
                legacy = stream is self._legacy
                theirs = torch.cuda.default_stream() if legacy else torch.cuda.ExternalStream(stream.handle)
                stack.enter_context(torch.cuda.stream(theirs))
            yield

    def record_event(self, stream: StreamState) -> DeviceEvent:
        spare = self._spare_events
        with self._active():
            try:
                raw = spare.pop()
                while len(spare) > _MAX_SPARE_EVENTS:
                    check(cu.cuEventDestroy(spare.pop()))
            except IndexError:
                raw = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            event = CudaEvent(raw, spare)
            check(cu.cuEventRecord(raw, self._for_ordering(stream)))
        return event

    def _for_ordering(self, stream: StreamState) -> Any:
        own = stream.order_handle == stream.handle or stream is self._thread.per_thread_stream
        return stream.driver if own else self._legacy.driver

    def is_idle(self, stream: StreamState) -> bool:
        with self._active():
            return is_ready(cu.cuStreamQuery(self._for_ordering(stream)))

    def wait_on_device(self, stream: StreamState, event: Any) -> None:
        with self._active():
            check(cu.cuStreamWaitEvent(self._for_ordering(stream), event.raw, 0))

    def refuse_foreign_capture(self, stream: StreamState) -> None:
        if not self._thread.has_context:
            self.activate()
        if any(answer := cu.cuStreamIsCapturing(stream.driver)):
            _refuse_capture(answer)


def _refuse_capture(answer: tuple[Any, Any]) -> NoReturn:
    if answer[0] != cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        check(answer)
    raise StateError("another library is capturing this stream, and would not hold our memory: use pa.capture")


def _torch_in_use() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized() else None
