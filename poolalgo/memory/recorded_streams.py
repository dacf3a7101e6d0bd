"""`Tensor.record_stream` for a pool that PyTorch shares. RMM's allocator would ignore it, and reuse the block too soon.

The free must wait for those streams, and only Python can see to that. So from the first `record_stream` on, RMM's
current resource is one that calls back. Programs that never use it pay nothing.
"""

import atexit
import ctypes
import functools
import threading
from typing import Any

import rmm
from cuda.bindings import driver as cu
from rmm.pylibrmm.stream import Stream

from poolalgo import context
from poolalgo.backends.cuda import unofficial
from poolalgo.backends.cuda.driver import check, relaxed

_recorded: dict[int, set[int]] = {}  # The streams' handles, by address.
_watched: dict[Any, Any] = {}  # The resource that calls back, by pool.
_lock = threading.RLock()


def honour_record_stream(allocator: Any) -> None:
    unofficial.on_record_stream(allocator, ctypes.cast(_RECORD, ctypes.c_void_p).value or 0)
    atexit.register(_stop_watching)


def _record(address: int | None, handle: int | None) -> None:
    with _lock:
        if address:
            _recorded.setdefault(address, set()).add(handle or 0)
        for device, core in list(context.pools.items()):
            if core.resource is not None and core not in _watched:
                free = functools.partial(_free, core.resource, core.backend.create_stream(0))
                _watched[core] = rmm.mr.CallbackMemoryResource(core.resource.allocate, free)
                rmm.mr.set_per_device_resource(device, _watched[core])


_RECORD = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(_record)


def _free(resource: Any, aside: Any, address: int, size: int, stream: Any) -> None:
    """The block goes back on a stream of ours that waits for the others, so that theirs go on."""
    if others := _recorded.pop(address, None):
        event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        for handle in (stream.__cuda_stream__()[1], *others):
            check(cu.cuEventRecord(event, handle))
            check(cu.cuStreamWaitEvent(aside.driver, event, 0))
        check(cu.cuEventDestroy(event))
        stream = Stream(aside)
    relaxed(resource.deallocate, address, size, stream)


def _stop_watching() -> None:
    """PyTorch may free tensors after Python has ended."""
    for core in _watched:
        if core.resource is not None:
            rmm.mr.set_per_device_resource(core.backend.device, core.resource)
