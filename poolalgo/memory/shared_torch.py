"""What RMM's allocator for PyTorch cannot do: honour `Tensor.record_stream`, and allocate during one of our captures.

Only Python can see to those, so RMM's current resource is one that calls back: during a capture, and for good once
PyTorch has used either. Programs that use neither pay nothing.
"""

import atexit
import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from typing import Any

import rmm
from cuda.bindings import driver as cu
from rmm.pylibrmm.stream import Stream

from poolalgo import context
from poolalgo.backends.cuda import unofficial
from poolalgo.backends.cuda.driver import check, relaxed
from poolalgo.memory.blocks import Block

_recorded: dict[int, set[int]] = {}  # The streams' handles, by address.
_captured: dict[int, Block] = {}  # By address.
_watchers: dict[Any, Any] = {}  # The resource that calls back, by pool. RMM may be inside one at any time.
_records_streams = threading.Event()
_lock = threading.RLock()


def honour_record_stream(allocator: Any) -> None:
    unofficial.on_record_stream(allocator, ctypes.cast(_RECORD, ctypes.c_void_p).value or 0)
    atexit.register(_stop_watching)


def _record(address: int | None, handle: int | None) -> None:
    with _lock:
        _records_streams.set()
        if address:
            _recorded.setdefault(address, set()).add(handle or 0)
        for core in list(context.pools.values()):
            if core.resource is not None:
                _watch(core)


_RECORD = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(_record)


def _watch(core: Any) -> None:
    if core not in _watchers:
        free = functools.partial(_free, core.resource, core.backend.create_stream(0))
        _watchers[core] = rmm.mr.CallbackMemoryResource(functools.partial(_allocate, core.resource), free)
    if rmm.mr.get_per_device_resource(core.backend.device) is core.resource:
        rmm.mr.set_per_device_resource(core.backend.device, _watchers[core])


@contextlib.contextmanager
def serving_captures(core: Any) -> Iterator[None]:
    with _lock:
        _watch(core)
    try:
        yield
    finally:
        with _lock:
            if not _records_streams.is_set() and not _captured and len(context.captures) == 1:
                _stop_watching()


def _allocate(resource: Any, size: int, stream: Any) -> int:
    """RMM would record an event on the captured stream, so such a block comes from the cache."""
    handle = stream.__cuda_stream__()[1]
    for capture in list(context.captures.values()):
        if capture.stream.handle == handle:
            block = capture.pool.cache.allocate(max(size, 1), capture.stream)
            block.tag, _captured[block.address] = context.DIRECT, block
            return block.address
    return resource.allocate(size, stream)


def _free(resource: Any, aside: Any, address: int, size: int, stream: Any) -> None:
    """The block goes back on a stream of ours that waits for the others, so that theirs go on."""
    block = _captured.pop(address, None)
    if (others := _recorded.pop(address, None)) and not (block and block.stream in context.captures):
        event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        for handle in others if block else (stream.__cuda_stream__()[1], *others):
            check(cu.cuEventRecord(event, handle))
            check(cu.cuStreamWaitEvent(aside.driver, event, 0))
        check(cu.cuEventDestroy(event))
        stream = Stream(aside)
        if block:
            block.users = {aside, *(block.users or ())}
    block.free() if block else relaxed(resource.deallocate, address, size, stream)


def _stop_watching() -> None:
    """Also at exit, since PyTorch may free tensors after Python has ended."""
    for core in _watchers:
        if core.resource is not None:
            rmm.mr.set_per_device_resource(core.backend.device, core.resource)
