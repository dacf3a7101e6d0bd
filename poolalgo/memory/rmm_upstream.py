"""The stack of RMM resources behind a GPU's pool."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import rmm
from cuda.bindings import driver as cu

from poolalgo import context
from poolalgo.backends.cuda import contexts
from poolalgo.backends.cuda.driver import check, relaxed
from poolalgo.backends.cuda.pages import DevicePages
from poolalgo.backends.foreign import torch_in_use
from poolalgo.backends.streams import StreamState
from poolalgo.context import captures
from poolalgo.errors import ArgumentTypeError
from poolalgo.memory.arena import ADDRESS_SPACE, Arena
from poolalgo.memory.free_list import Span
from poolalgo.memory.mapped_arena import MappedArena
from poolalgo.memory.rmm_heap import OnDevice, RmmHeap
from poolalgo.memory.settings import BLOCKS_PER_BIN, Settings
from poolalgo.memory.sizes import aligned
from poolalgo.memory.upstream import Upstream, Usage, new_arena

_ATTRIBUTE = cu.CUmemPool_attribute
# Each gives back the memory of a closed pool whose last array is gone, and says whether it could.
_retired: collections.deque[Callable[[], bool]] = collections.deque()
_closed_lock = threading.RLock()


class _OnFailure:
    """What RMM calls when another library's request fails. It tries again if this returns True."""

    def __init__(self, make_room: Callable[[int], bool]) -> None:
        self.make_room = make_room

    def __call__(self, size: int) -> bool:
        return self.make_room(size)


class RmmUpstream(Upstream):
    """Our cache draws from `_inner`. Other libraries draw from `resource`, which counts what they take, and calls
    `make_room` before it lets them fail."""

    def __init__(self, settings: Settings, backend: Any, make_room: Callable[[int], bool]) -> None:
        self.ceiling = settings.limit or (backend.total_memory if settings.resource is None else ADDRESS_SPACE)
        self._device = device = backend.device
        self._primary = backend.default_stream.context.handle
        self._on_failure = _OnFailure(make_room)
        self._size, self._bins = settings.size, settings.bins
        self._from_driver = settings.slab is None
        self._driver_pool = None
        self._unlimited = settings.limit is None
        self._previous_level = rmm.get_logging_level()
        rmm.set_logging_level(rmm.level_enum.critical)  # RMM logs each failure, even one that we recover from.
        try:
            self._inner = self._stack(settings, backend)
        except BaseException:
            rmm.set_logging_level(self._previous_level)
            raise
        self._calls = OnDevice(self._inner, backend)
        self._recent = rmm.mr.StatisticsResourceAdaptor(
            rmm.mr.FailureCallbackResourceAdaptor(self._inner, self._on_failure)
        )
        self._recent.push_counters()
        self._direct_at_reset = 0
        self.resource = rmm.mr.StatisticsResourceAdaptor(self._recent)
        self._previous = rmm.mr.get_per_device_resource(device)
        rmm.mr.set_per_device_resource(device, self.resource)

    def _stack(self, settings: Settings, backend: Any) -> Any:
        if settings.debug and settings.slab is None:
            self._counted = rmm.mr.StatisticsResourceAdaptor(_upstream(settings))
            return _limited(self._counted, settings.limit)
        if settings.kind == "async":
            view = rmm.mr.CudaAsyncViewMemoryResource(self._make_driver_pool())
            if settings.size:
                view.deallocate(view.allocate(settings.size), settings.size)
                check(cu.cuStreamSynchronize(cu.CU_STREAM_LEGACY))  # From here on any stream may use it.
            return _limited(view, settings.limit)
        heap, slabs = RmmHeap(backend), OnDevice(_upstream(settings), backend)
        pages = functools.partial(DevicePages, backend)
        self.arena = new_arena(settings, backend.total_memory, heap, slabs, pages)
        pool = _limited(heap.resource, settings.limit if isinstance(self.arena, MappedArena) else None)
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
        return self._calls.allocate(size, stream)

    def deallocate(self, address: int, size: int, stream: StreamState) -> None:
        self._calls.deallocate(address, size, stream)

    def usage(self) -> Usage:
        direct = self.resource.allocation_counts
        recent_peak = self._direct_at_reset + self._recent.allocation_counts.peak_bytes
        others = direct.current_bytes, direct.total_count, direct.peak_bytes, recent_peak
        if self.arena:
            return Usage(self.arena.reserved, self.arena.steps * self._from_driver, *others)
        if self._driver_pool is not None:
            attribute = _ATTRIBUTE.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
            return Usage(int(check(relaxed(cu.cuMemPoolGetAttribute, self._driver_pool, attribute))), None, *others)
        counts = self._counted.allocation_counts
        return Usage(counts.current_bytes, counts.total_count, *others)

    def taken_for(self, size: int) -> int:
        return _taken_for(self._bins, size)

    def reset_peak(self) -> None:
        self._recent.pop_counters()
        self._recent.push_counters()
        self._direct_at_reset = self.resource.allocation_counts.current_bytes

    def release_closed_pools(self) -> bool:
        return self._unlimited and _release_retired()

    def trim(self, patience: float) -> None:
        super().trim(patience)
        if self._driver_pool is not None:
            check(relaxed(cu.cuMemPoolTrimTo, self._driver_pool, self._size))

    def close(self, outliving: list[Span]) -> None:
        rmm.mr.set_per_device_resource(self._device, self._previous)
        rmm.set_logging_level(self._previous_level)
        _release_retired()
        if self._driver_pool is not None:
            _keep_unused(self._driver_pool, 0)
        self._on_failure.make_room = functools.partial(_grow_after_closing, self.arena, self._bins)
        release = functools.partial(_release, self._primary, self._inner, outliving, self.arena, self._driver_pool)
        # The callback lives as long as `resource`, which other libraries' buffers keep as well as this object.
        weakref.finalize(self._on_failure, _retire, self._device, release).atexit = False


def _taken_for(bins: tuple[int, ...], size: int) -> int:
    return next((BLOCKS_PER_BIN * bin for bin in bins if bin >= size), aligned(size))


def _grow_after_closing(arena: Arena | None, bins: tuple[int, ...], size: int) -> bool:
    """An RMM buffer that outlives its pool may still be resized."""
    with _closed_lock:
        return arena is not None and arena.grow(_taken_for(bins, size), 0, rearrange=True)


def _retire(device: int, release: Callable[[], bool]) -> None:
    """Giving memory back to the driver waits for the device, which would stall an open pool's loop, and break a
    capture of PyTorch's."""
    if device in context.pools or _may_be_capturing(torch_in_use()) or not release():
        _retired.append(release)


def _may_be_capturing(torch: Any) -> bool:
    """Nothing tells of another thread's capture, and the collector runs on any thread, such as one that compiles."""
    is_main = threading.current_thread() is threading.main_thread()
    return torch is not None and (not is_main or torch.cuda.is_current_stream_capturing())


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


def _release(primary: int, resource: Any, blocks: list[Span], arena: Arena | None, driver_pool: Any) -> bool:
    """Whether it is done."""
    with contexts.current(primary):
        check(cu.cuCtxSynchronize())
        if arena:
            arena.close()
            return True
        while blocks:
            resource.deallocate(*blocks.pop())
        if driver_pool is not None:
            check(cu.cuCtxSynchronize())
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
    if settings.resource is None:
        return rmm.mr.CudaMemoryResource()
    if not isinstance(settings.resource, rmm.mr.DeviceMemoryResource):
        raise ArgumentTypeError(f"upstream is a {type(settings.resource).__name__}, not an RMM memory resource")
    return settings.resource
