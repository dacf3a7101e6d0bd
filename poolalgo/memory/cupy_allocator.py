"""What `cupy.cuda.set_allocator` takes."""

import copy
from collections.abc import Callable
from typing import Any

from cupy.cuda import get_current_stream
from cupy.cuda.memory import MemoryPointer, OutOfMemoryError

from poolalgo import errors
from poolalgo.backends.cuda.unofficial import current_context
from poolalgo.backends.streams import StreamState
from poolalgo.context import captures, follow, scopes_in_tasks
from poolalgo.memory.cache import Cache
from poolalgo.memory.sizes import TEXTURE_ALIGNMENT


class OutOfMemory(errors.OutOfMemory, OutOfMemoryError):  # type: ignore[misc]
    """Programs that were written for CuPy catch its error, and may free some arrays and try again."""

    __init__ = MemoryError.__init__

    def __reduce__(self) -> tuple[Any, ...]:
        return errors.OutOfMemory, self.args  # A Dask client may have no CuPy.


def cupy_allocator(backend: Any, cache: Cache) -> Callable[[int], Any]:
    device, attribute, new_lease, allocate = backend.device, backend.stream_attribute, backend.lease, cache.allocate
    below, primary = TEXTURE_ALIGNMENT - 1, backend.default_stream.context.handle
    stand_ins: dict[int, StreamState] = {}

    def stand_in(handle: int) -> StreamState:
        """For a stream that another library is capturing. That graph holds no memory, so its blocks must stay apart."""
        if handle not in stand_ins:
            stream = stand_ins[handle] = copy.copy(backend.pool_stream)
            stream.name, stream.keeps_its_blocks = "captured by CuPy", True
        return stand_ins[handle]

    def malloc(size: int) -> Any:
        if not size:
            return backend.nothing
        if scopes_in_tasks:
            follow()
        native = get_current_stream(device)
        stream = getattr(native, attribute, None)  # The usual case of `current_stream`, since every call shows.
        if not native.ptr:
            stream = stream if current_context() == primary else None  # A green context has its own default stream.
        elif native.is_capturing() and stream not in captures:
            stream = stand_in(native.ptr)
        try:
            block = allocate(size + (-size & below), stream or backend.current_stream())
        except errors.OutOfMemory as error:
            raise OutOfMemory(*error.args) from None
        lease = new_lease(block.address, size, None, device)
        lease.__del__ = block.free
        return MemoryPointer(lease, 0)

    return malloc
