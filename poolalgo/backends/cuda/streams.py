"""One GPU's streams and events, ours and other libraries'."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import cupy
from cuda import core
from cuda.bindings import driver as cu
from cupy.cuda import get_current_stream

from poolalgo.backends.cuda import contexts, unofficial, versions
from poolalgo.backends.cuda.driver import LEGACY_STREAM, PER_THREAD_STREAM, CudaEvent, check, is_ready, relaxed
from poolalgo.backends.cuda.unofficial import current_context
from poolalgo.backends.foreign import torch_in_use
from poolalgo.backends.interface import NO_CHANGE, Backend
from poolalgo.backends.streams import DONE, Context, DeviceEvent, StreamState
from poolalgo.errors import ArgumentTypeError, StateError

_MAX_SPARE_EVENTS = 4096
_JOINS_A_CAPTURE = cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT  # The default stream, beside a blocking one's.

_TorchBlock = Callable[[Any], contextlib.AbstractContextManager[Any]]


class _ThreadState(threading.local):
    has_context = False
    per_thread_stream: StreamState | None = None

    def __init__(self) -> None:
        self.waiting: list[tuple[contextlib.ExitStack, _TorchBlock]] = []  # For PyTorch to start.


class CudaStreams(Backend):
    device: int

    def __init__(self, device: int) -> None:
        self.device = device
        self._thread = _ThreadState()
        self._core = core.Device(device)
        self._spare_events: list[Any] = []
        self._own: dict[int, StreamState] = {}  # By handle.
        self._foreign: weakref.WeakValueDictionary[int, StreamState] = weakref.WeakValueDictionary()  # By identity.
        self._streams_lock = threading.RLock()
        self._torch_handle: Callable[[int], int] | None = None
        self._is_waiting_for_torch = False
        self.stream_attribute = f"_poolalgo_stream_{device}"  # CuPy's null stream is one object for all devices.
        self._primary = contexts.primary(device)
        self.activate()
        self.default_stream = self._make_stream("default", LEGACY_STREAM, self._primary, cupy.cuda.Stream.null)
        setattr(self.default_stream.cupy, self.stream_attribute, self.default_stream)
        self._stand_in = self.create_stream(0)
        self.pool_stream = self.create_stream(0)  # For memory that is on its way into or out of a pool.
        super().__init__()

    def activate(self) -> None:
        """Make this device current on this thread, for CuPy and for the driver. A green context of it stays so."""
        if not self._is_in_green_context():
            cupy.cuda.Device(self.device).use()
            self._core.set_current()
        self._thread.has_context = True

    def _is_in_green_context(self) -> bool:
        is_other = current_context() not in (0, self._primary.handle)
        return is_other and contexts.is_green(LEGACY_STREAM) and cupy.cuda.runtime.getDevice() == self.device

    def active(self) -> contextlib.AbstractContextManager[None]:
        if cupy.cuda.runtime.getDevice() != self.device:
            return self._switched()
        if not self._thread.has_context:
            self.activate()
        return NO_CHANGE

    @contextlib.contextmanager
    def _switched(self, context: Context | None = None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if before := current_context():  # CuPy only knows of primary contexts.
                stack.callback(unofficial.set_current_context, before)
            stack.enter_context(cupy.cuda.Device(self.device))
            self._core.set_current()
            check(cu.cuCtxSetCurrent((context or self._primary).handle))
            yield

    def _context_for(self, stream: StreamState) -> Context:
        """Only a default stream needs its own to be current, since its handle means that of the current context."""
        return stream.context if stream.order_handle == LEGACY_STREAM else self._primary

    def reaching(self, stream: StreamState) -> contextlib.AbstractContextManager[None]:
        """Inside the block, on any thread, its handle means this stream."""
        context = self._context_for(stream).handle
        return NO_CHANGE if current_context() == context else contexts.current(context)

    def _make_stream(self, name: str | None, handle: int, context: Context, native: Any = None) -> StreamState:
        stream = StreamState(name, handle)
        stream.driver, stream.cupy = cu.CUstream(handle), native or cupy.cuda.Stream.from_external(stream)
        stream.context, stream.is_borrowed = context, context != self._primary  # A green context may be destroyed.
        with contexts.current(context.handle):
            stream.is_blocking = not int(check(cu.cuStreamGetFlags(stream.driver))) & 1  # CU_STREAM_NON_BLOCKING
        if handle == PER_THREAD_STREAM:
            # That handle means another stream on each thread. The legacy stream is ordered with all of them.
            stream.order_handle = LEGACY_STREAM
        elif native is None:
            setattr(stream.cupy, self.stream_attribute, stream)
        return stream

    def create_stream(self, priority: int, context: Context | None = None) -> StreamState:
        with contexts.current((context := context or self._primary).handle):
            # The driver brings a priority into the device's range.
            handle = int(check(relaxed(cu.cuStreamCreateWithPriority, 1, max(-(2**31), min(priority, 0)))))
        stream = self._own[handle] = self._make_stream(None, handle, context)
        return stream

    def current_stream(self) -> StreamState:
        native = get_current_stream(self.device)
        stream: StreamState | None = native.__dict__.get(self.stream_attribute)
        if stream is None or (stream is self.default_stream and current_context() != self._primary.handle):
            stream = self.stream_by_handle(native.ptr, native)
            if native.ptr > PER_THREAD_STREAM:
                setattr(native, self.stream_attribute, stream)
        return stream

    def stream_of(self, given: Any) -> StreamState:
        stream = super().stream_of(given)
        return self.stream_by_handle(LEGACY_STREAM, None) if stream.handle == LEGACY_STREAM else stream

    def foreign_stream(self, stream: Any) -> StreamState:
        if hasattr(stream, "__cuda_stream__"):
            return self.stream_by_handle(int(stream.__cuda_stream__()[1]), stream)
        if hasattr(stream, "cuda_stream"):
            return self.stream_by_handle(stream.cuda_stream, stream)
        raise ArgumentTypeError(
            f"stream={stream!r} is not a stream: pass one from poolalgo, CuPy, PyTorch, Numba, RMM or cuda.core"
        )

    def torch_stream(self) -> StreamState | None:
        if (torch := torch_in_use()) is None:
            return None
        stream = torch.cuda.current_stream(self.device)
        native = get_current_stream(self.device)
        return self.current_stream() if stream.cuda_stream == native.ptr else self.foreign_stream(stream)

    def stream_by_handle(self, handle: int, owner: Any) -> StreamState:
        if handle in (0, LEGACY_STREAM):
            if not self._is_in_green_context():
                return self.default_stream
            handle, owner = LEGACY_STREAM, None
        if handle == PER_THREAD_STREAM:
            if self._thread.per_thread_stream is None:
                self._thread.per_thread_stream = self._make_stream(None, handle, self._primary, cupy.cuda.Stream.ptds)
            return self._thread.per_thread_stream
        if (stream := self._own.get(handle)) is not None and not stream.is_borrowed:
            return stream
        if any(answer := cu.cuStreamIsCapturing(driver := cu.CUstream(handle))):
            if stream is not None and not answer[0]:
                return stream  # A green one of ours. Once its context is gone, the handle may be another's.
            _refuse_capture(answer)
        identity = int(check(cu.cuStreamGetId(driver)))  # Unlike a handle, never used again.
        with self._streams_lock:
            if (stream := self._foreign.get(identity)) is None:
                self.check_device("the stream", (context := contexts.of(handle)).device)
                native = cupy.cuda.Stream.null if handle == LEGACY_STREAM else None
                stream = self._foreign[identity] = self._make_stream(None, handle, context, native)
                stream.is_borrowed = True
            if stream.is_borrowed and stream.context == self._primary and unofficial.keeps_its_stream(owner):
                stream.owners[type(owner)], stream.is_borrowed = owner, False
            stream.owners.setdefault(type(owner), owner)
        return stream

    def resident_blocks(self, handle: int) -> int:
        is_primary = contexts.handle_of(handle) == self._primary.handle
        return (self._primary if is_primary else contexts.of(handle)).resident_blocks

    def leave(self, stream: StreamState, last_use: DeviceEvent) -> None:
        super().leave(stream, last_use)
        if stream.handle == LEGACY_STREAM:  # CuPy makes the primary context current, unasked, in `get` and elsewhere.
            self.order(self.default_stream, stream)

    def _torch_side_handle(self) -> int:
        """PyTorch's current stream; 0 for the default one, or if it has not started."""
        if self._torch_handle is None:
            if (torch := torch_in_use()) is None:
                return 0
            self._torch_handle = unofficial.torch_stream_handle(torch)
        return self._torch_handle(self.device)

    def side_stream(self, stream: StreamState) -> StreamState | None:
        if not (handle := self._torch_side_handle()) or handle == stream.handle:
            return None
        return None if sys.modules["torch"].cuda.is_current_stream_capturing() else self.torch_stream()

    def refuse_torch_capture(self) -> None:
        if self._torch_side_handle() and sys.modules["torch"].cuda.is_current_stream_capturing():
            raise StateError(
                "PyTorch is capturing a graph on this thread, and this call would run once, outside it: "
                "call it from poolalgo.torch, or record both with poolalgo.capture"
            )

    @contextlib.contextmanager
    def making_current(self, stream: StreamState) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._switched(self._context_for(stream)))
            stack.callback(get_current_stream().use)  # Leaving `with` forgets a stream that `use` had set.
            stack.enter_context(stream.cupy)
            self.with_torch(stack, functools.partial(self._torch_on, stream))
            yield

    def with_torch(self, stack: contextlib.ExitStack, block: _TorchBlock) -> None:
        """Enter `block(torch)` on the stack: now, or if PyTorch starts on this thread before the stack is closed."""
        if torch := torch_in_use():
            stack.enter_context(block(torch))
        elif hasattr(torch := sys.modules.get("torch"), "cuda"):
            self._thread.waiting.append(waiting := (stack, block))
            stack.callback(self._thread.waiting.remove, waiting)
            if not self._is_waiting_for_torch:
                self._is_waiting_for_torch = True
                unofficial.when_torch_starts(torch, self._torch_started)

    def _torch_started(self) -> None:
        for stack, block in self._thread.waiting:
            stack.enter_context(block(sys.modules["torch"]))

    def _torch_on(self, stream: StreamState, torch: Any) -> Any:
        cuda, is_default = torch.cuda, stream.handle == LEGACY_STREAM
        theirs = cuda.default_stream(self.device) if is_default else cuda.ExternalStream(stream.handle, self.device)
        return cuda.stream(theirs)

    def record_event(self, stream: StreamState) -> DeviceEvent:
        spare = self._spare_events
        with self.reaching(stream):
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
        return stream.driver if own else self.default_stream.driver

    def is_idle(self, stream: StreamState) -> bool:
        with self.reaching(stream):
            failed, is_capturing = cu.cuStreamIsCapturing(driver := self._for_ordering(stream))
            return not is_capturing and failed != _JOINS_A_CAPTURE and is_ready(relaxed(cu.cuStreamQuery, driver))

    def is_at_hand(self, stream: StreamState) -> bool:
        if stream.is_borrowed:
            return False
        with self.reaching(stream):
            return not any(cu.cuStreamIsCapturing(self._for_ordering(stream)))

    def stand_in(self) -> StreamState:
        event: Any = self.record_event(self._stand_in)
        with contexts.current(self._primary.handle):  # Its work takes in that of its green contexts.
            versions.record_whole_context(self._primary.handle, event.raw)
        self.wait_on_device(self._stand_in, event)
        return self._stand_in

    def wait_on_device(self, stream: StreamState, event: Any) -> None:
        if event is not DONE:
            with self.reaching(stream):
                check(cu.cuStreamWaitEvent(self._for_ordering(stream), event.raw, 0))

    def refuse_foreign_capture(self, stream: StreamState) -> None:
        if not self._thread.has_context:
            self.activate()
        try:
            if not stream.cupy.is_capturing():  # CuPy's binding is the quicker one.
                return
        except RuntimeError:  # The driver's answer says why.
            pass
        _refuse_capture(cu.cuStreamIsCapturing(stream.driver))


def _refuse_capture(answer: tuple[Any, Any]) -> NoReturn:
    if answer[0] != _JOINS_A_CAPTURE:
        check(answer)
    raise StateError("another library is capturing this stream, and would not hold our memory: use pa.capture")
