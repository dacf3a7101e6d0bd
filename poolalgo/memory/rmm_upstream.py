"""The stack of RMM resources behind a GPU's pool."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import cupy
import rmm
from cuda.bindings import driver as cu
from rmm.pylibrmm.stream import Stream

from poolalgo import context
from poolalgo.backends.cuda.driver import check, is_ready, relaxed
from poolalgo.backends.streams import StreamState
from poolalgo.context import captures
from poolalgo.errors import ArgumentTypeError
from poolalgo.memory.settings import Settings
from poolalgo.memory.upstream import Usage

_ATTRIBUTE = cu.CUmemPool_attribute
# Each gives back the memory of a closed pool whose last array is gone, and says whether it could.
_retired: collections.deque[Callable[[], bool]] = collections.deque()


class RmmUpstream:
    """Our cache draws from `_inner`. Other libraries draw from `resource`, which counts what they take, and empties
    our cache before it lets them fail."""

    def __init__(self, settings: Settings, device: int, make_room: Callable[[int], bool]) -> None:
        self._device = device
        self._make_room = make_room
        self._size = settings.size
        self._from_driver = settings.slab is None
        self._driver_pool = None
        self._unlimited = settings.limit is None
        self._on_device = cupy.cuda.Device(device)  # RMM takes a default stream for the current device's.
        self._counted = rmm.mr.StatisticsResourceAdaptor(_upstream(settings))
        self._own_allocations = settings.debug and settings.slab is None
        self._previous_level = rmm.get_logging_level()
        rmm.set_logging_level(rmm.level_enum.critical)  # RMM logs each failure, even one that we recover from.
        try:
            self._inner = self._stack(settings)
        except BaseException:
            rmm.set_logging_level(self._previous_level)
            raise
        self.resource = rmm.mr.StatisticsResourceAdaptor(rmm.mr.FailureCallbackResourceAdaptor(self._inner, make_room))
        self._previous = rmm.mr.get_per_device_resource(device)
        rmm.mr.set_per_device_resource(device, self.resource)

    def _stack(self, settings: Settings) -> Any:
        if self._own_allocations:
            return _limited(self._counted, settings.limit)
        if settings.kind == "async":
            view = rmm.mr.CudaAsyncViewMemoryResource(self._make_driver_pool())
            if settings.size:
                view.deallocate(view.allocate(settings.size), settings.size)
                check(cu.cuStreamSynchronize(cu.CU_STREAM_LEGACY))  # From here on any stream may use it.
            return _limited(view, settings.limit)
        pool = rmm.mr.PoolMemoryResource(self._counted, settings.size, settings.limit)
        if settings.kind == "pool":
            return pool
        binned = rmm.mr.BinningMemoryResource(pool)
        for size in settings.bins:
            binned.add_bin(size)
        return binned

    def _make_driver_pool(self) -> Any:
        """RMM's own async resource gives no handle, and we need one for the stats."""
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._device
        self._driver_pool = pool = check(cu.cuMemPoolCreate(properties))
        _keep_unused(pool, 2**64 - 1)
        return pool

    def allocate(self, size: int, stream: StreamState) -> int:
        with self._on_device:
            try:
                return relaxed(self._inner.allocate, size, Stream(stream))
            except (MemoryError, RuntimeError) as error:
                is_ready(relaxed(cu.cuStreamQuery, stream.driver))  # RMM takes a lost context for a lack of memory.
                if not (isinstance(error, MemoryError) and self._unlimited and _release_retired()):
                    raise
            return relaxed(self._inner.allocate, size, Stream(stream))

    def deallocate(self, address: int, size: int, stream: StreamState) -> None:
        with self._on_device:
            relaxed(self._inner.deallocate, address, size, Stream(stream))

    def usage(self) -> Usage:
        direct = self.resource.allocation_counts
        others = direct.current_bytes, direct.peak_bytes, direct.total_count
        if self._driver_pool is not None:
            attribute = _ATTRIBUTE.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
            return Usage(int(check(relaxed(cu.cuMemPoolGetAttribute, self._driver_pool, attribute))), None, *others)
        counts = self._counted.allocation_counts
        return Usage(counts.current_bytes, counts.total_count if self._from_driver else 0, *others)

    def trim(self) -> None:
        if self._driver_pool is not None:
            check(relaxed(cu.cuMemPoolTrimTo, self._driver_pool, self._size))

    def close(self, outliving: list[tuple[int, int]]) -> None:
        rmm.mr.set_per_device_resource(self._device, self._previous)
        rmm.set_logging_level(self._previous_level)
        _release_retired()
        if self._driver_pool is not None:
            _keep_unused(self._driver_pool, 0)
        release = functools.partial(_release, self._on_device, self._inner, outliving, self._driver_pool)
        # The callback lives as long as `resource`, which other libraries' buffers keep as well as this object.
        weakref.finalize(self._make_room, _retire, self._device, release).atexit = False


def _retire(device: int, release: Callable[[], bool]) -> None:
    """Giving memory back to the driver waits for the device, and a finalizer must not stall an open pool's loop."""
    if device in context.pools or not release():
        _retired.append(release)


def _release_retired() -> bool:
    released = False
    for _ in range(len(_retired)):
        if captures or not _retired:
            break
        if (release := _retired.popleft())():
            released = True
        else:
            _retired.append(release)
    return released


def _release(device: Any, resource: Any, blocks: list[tuple[int, int]], driver_pool: Any) -> bool:
    """Whether it is done. RMM's pool frees its slabs when `resource` goes."""
    with device:
        if blocks:
            device.synchronize()
        while blocks:
            resource.deallocate(*blocks.pop())
        if driver_pool is not None:
            device.synchronize()
            # In a reference cycle, a buffer is freed after this. Destroying its pool first can crash the driver.
            if int(check(cu.cuMemPoolGetAttribute(driver_pool, _ATTRIBUTE.CU_MEMPOOL_ATTR_USED_MEM_CURRENT))):
                return False
            cu.cuMemPoolDestroy(driver_pool)
    return True


def _keep_unused(driver_pool: Any, size: int) -> None:
    check(cu.cuMemPoolSetAttribute(driver_pool, _ATTRIBUTE.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cu.cuuint64_t(size)))


def _limited(resource: Any, limit: int | None) -> Any:
    return resource if limit is None else rmm.mr.LimitingResourceAdaptor(resource, limit)


def _upstream(settings: Settings) -> Any:
    if settings.slab is not None:
        # The pool is as large as the slab and never grows, so it asks once. The closure keeps the buffer alive.
        return rmm.mr.CallbackMemoryResource(lambda size, stream: settings.slab_address, _leave_to_owner)
    if settings.resource is None:
        return rmm.mr.CudaMemoryResource()
    if not isinstance(settings.resource, rmm.mr.DeviceMemoryResource):
        raise ArgumentTypeError(f"upstream is a {type(settings.resource).__name__}, not an RMM memory resource")
    return settings.resource


def _leave_to_owner(address: int, size: int, stream: Any) -> None:
    """The slab is the user's to free."""
