"""Opening, finding and closing pools."""

import collections
import contextlib
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Self

from poolalgo import context
from poolalgo.backends import devices, observers
from poolalgo.backends.dtypes import DType
from poolalgo.backends.foreign import tell_autograd
from poolalgo.backends.interface import Adopted, Array, Backend, Lease, Shape
from poolalgo.backends.interrupts import Deferred
from poolalgo.backends.streams import StreamState
from poolalgo.context import captures, home_of, refuse_in_capture
from poolalgo.errors import ArgumentTypeError, OutOfMemory, StateError
from poolalgo.memory import sharing
from poolalgo.memory.cache import Cache
from poolalgo.memory.holdings import Holdings
from poolalgo.memory.recorder import Recording, recording
from poolalgo.memory.settings import Settings, check_settings
from poolalgo.memory.sizes import format_size
from poolalgo.memory.staging import Staging
from poolalgo.memory.stats import Stats
from poolalgo.memory.upstream import HostUpstream, Upstream

_lock = threading.RLock()


class PoolCore:
    """An open pool, as the rest of poolalgo sees it."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend = backend
        self.settings = settings
        self.debug = settings.debug
        self.plans: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self.graphs: weakref.WeakSet[Holdings] = weakref.WeakSet()
        self.shared = settings.share & backend.libraries
        sharing.check_in_time(self.shared)
        backend.activate()
        sharing.share_with_numba(self.shared)
        self.staging = Staging(backend, settings.staging)
        self.cache = Cache(backend, self._make_upstream(), settings.limit, settings.debug)
        self.resource = self.cache.freed.upstream.resource
        self.cupy_allocator: Any = None
        if "cupy" in backend.libraries:
            from poolalgo.memory.cupy_allocator import cupy_allocator

            self.cupy_allocator = cupy_allocator(backend, self.cache)
        if "cupy" in self.shared:
            sharing.share_with_cupy(backend.device, self.cupy_allocator)
        sharing.share_with_torch(self.shared)
        self.public = Pool.__new__(Pool)
        self.public._core = self

    def _make_upstream(self) -> Upstream:
        device = self.backend.device
        try:
            if isinstance(device, str):
                return HostUpstream(self.settings, self.backend.total_memory)
            from poolalgo.memory.rmm_upstream import RmmUpstream

            return RmmUpstream(self.settings, self.backend, functools.partial(_make_room, device))
        except MemoryError:
            raise OutOfMemory(
                f"cannot reserve {format_size(self.settings.size)} on device {device}, which has "
                f"{format_size(self.backend.total_memory)} in all: configure a smaller size, or free that memory"
            ) from None

    def lease(self, size: int, stream: StreamState) -> Lease | None:
        if not size:
            return None
        block, backend = self.cache.allocate(size, stream), self.backend
        lease = backend.lease(block.address, size, None, backend.device)
        lease.__del__ = block.free
        return lease

    def empty(self, shape: Shape, dtype: DType, stream: StreamState) -> Array:
        array = self.backend.array_over(self.lease(math.prod(shape) * dtype.itemsize, stream), shape, dtype)
        if side := self.side_stream(stream):
            self.cache.claim([array], side)
        return array

    def side_stream(self, stream: StreamState) -> StreamState | None:
        """Another stream on which PyTorch may go on to use a new array, and will not tell."""
        return None if stream in captures else self.backend.side_stream(stream)

    def adopt(self, name: str, x: Any, stream: StreamState, written: bool = False) -> Adopted | None:
        """Another library's array, ready for `stream`."""
        adopted = self.backend.adopt(name, x, stream, written, home_of(stream))
        if adopted and adopted[1]:
            self.run_after(stream, adopted[1])
        return adopted

    def run_after(self, stream: StreamState, producer: StreamState) -> None:
        if producer is not stream:
            self.backend.refuse_foreign_capture(producer)
            self.backend.order(home_of(stream), producer)

    def wrote(self, arrays: Sequence[Array], stream: StreamState) -> None:
        """Tell autograd of the writes to those that are views of tensors: now, or at each replay."""
        if tensors := [tensor for tensor in map(self.backend.tensor_behind, arrays) if tensor is not None]:
            captures[stream].tensors.extend(tensors) if stream in captures else tell_autograd(tensors)

    def keep(self, items: Sequence[Any], stream: StreamState) -> None:
        """Stop the items' memory from being reused until the stream's work so far has ended."""
        if captures and (capture := captures.get(stream)):
            capture.objects += self.cache.claim(items, stream)
            return
        if stream.is_borrowed:
            self.backend.leave(stream, self.backend.record_event(stream))
        if others := self.cache.claim(items, stream):
            self.backend.hold(others, stream)

    def serving_cupy(self) -> contextlib.AbstractContextManager[Any]:
        """Inside the block, this thread's CuPy arrays come from the pool whether it is shared or not."""
        if self.cupy_allocator is None:
            return contextlib.nullcontext()
        return self.backend.xp.cuda.using_allocator(self.cupy_allocator)

    def serving_torch(self) -> contextlib.AbstractContextManager[Any]:
        """Inside the block, a PyTorch that shares the pool can allocate on a captured stream."""
        if "torch" not in self.shared:
            return contextlib.nullcontext()
        from poolalgo.memory.shared_torch import serving_captures

        return serving_captures(self)

    def stats(self) -> Stats:
        stats = self.cache.stats()
        if stats.driver_allocations is None:
            return stats
        return dataclasses.replace(stats, driver_allocations=stats.driver_allocations + self.staging.extra_slabs)

    def close(self) -> None:
        backend = self.backend
        if permanent := sorted(self.shared & sharing.PERMANENT):
            raise StateError(f"this pool is shared with {' and '.join(permanent)} for good, so it cannot be closed")
        refuse_in_capture("close")
        if any(capture.pool is self for capture in list(captures.values())):
            raise StateError("another thread is capturing with this pool: close it after that capture")
        with Deferred():  # Ctrl-C could not end the wait in any case.
            del context.pools[backend.device]
            if "cupy" in self.shared:
                sharing.share_with_cupy(backend.device, None)
            try:
                with observers.waiting("close"):
                    backend.synchronize()
            finally:
                self._let_go()
        backend.faults.check(most=None)

    def _let_go(self) -> None:
        for holdings in list(self.graphs):
            holdings.release()
        self.staging.close()
        self.final_stats = self.stats()
        self.cache.close()
        self.plans.clear()
        # This object waits for the cycle collector, and freeing the user's upstream then would stall some later loop.
        self.settings = dataclasses.replace(self.settings, resource=None, slab=None)
        self.resource = self.cupy_allocator = None
        self.backend.synchronize()  # Frees the staging memory.


def _make_room(device: int, size: int) -> bool:
    """For another library's request, which has failed."""
    core = context.pools.get(device)
    return core is not None and core.cache.make_room(size)


class Pool:
    """One device's memory pool. Made by `configure`."""

    _core: PoolCore

    def __init__(self) -> None:
        raise ArgumentTypeError("make a Pool with configure()")

    @property
    def device(self) -> int | str:
        """The GPU's ordinal, or "cpu"."""
        return self._core.backend.device

    @property
    def xp(self) -> Any:
        """The array module: CuPy, or NumPy on the host."""
        return self._core.backend.xp

    @property
    def resource(self) -> Any:
        """The RMM resource that other libraries can allocate from; None on the host."""
        return self._open().resource

    def stats(self) -> Stats:
        """The pool's figures now, or as they were when it closed. Never waits."""
        return self._core.final_stats if self._core.cache.closed else self._core.stats()

    def record(self, *, lines: bool = False) -> contextlib.AbstractContextManager[Recording]:
        """Keep a trace of the block's allocations, in bounded memory; with `lines`, each with its Python line."""
        core = self._open()
        return recording(core.cache, core.staging, lines)

    def trim(self) -> None:
        """Return free memory to the driver, down to `size`. Never waits: what queued work still uses follows later."""
        self._open().cache.trim()

    def reset_peak(self) -> None:
        """Start `Stats.peak` again from what is in use now."""
        self._open().cache.reset_peak()

    def check(self) -> None:
        """Raise a fault that has already happened on any stream, and that no wait has raised. Never waits."""
        backend = self._open().backend
        backend.release_kept()
        backend.faults.check()

    def close(self) -> None:
        """Wait for the device, and give RMM and CuPy their allocators back. Arrays that remain stay valid."""
        with _lock:
            if context.pools.get(self.device) is self._core:
                self._core.close()

    def _open(self) -> PoolCore:
        if context.pools.get(self.device) is not self._core:
            raise StateError("this pool is closed: call configure for a new one")
        return self._core

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        with contextlib.suppress(StateError) if error else contextlib.nullcontext():
            self.close()

    def __repr__(self) -> str:
        limit = self._core.settings.limit
        state = "closed" if self._core.cache.closed else "growing" if limit is None else f"up to {format_size(limit)}"
        return f"<Pool {self._core.settings.kind!r} on device {self.device}, {state}>"


def configure(
    size: int | str | None = None,
    *,
    max_size: int | str | None = None,
    kind: str = "pool",
    bins: Sequence[int | str] | None = None,
    upstream: Any = None,
    staging: int | str = "64MiB",
    device: int | str | None = None,
    share: Sequence[str] = ("cupy",),
) -> Pool:
    """Open a device's pool, and make that device current on this thread.

    With a `size` and no `max_size` the pool is fixed; with neither it starts empty and grows. `kind` is "pool",
    "binned" (RMM's `bins` over its pool) or "async" (the driver's pool). `upstream` is an RMM resource to draw from,
    or a device buffer to use as the one slab. `staging` is pinned memory for transfers. `share` names the libraries
    that allocate from the pool too: any of "cupy", "torch" and "numba".
    """
    refuse_in_capture("configure")
    backend = devices.backend_for(device)
    settings = check_settings(backend, size, max_size, kind, bins, upstream, staging, share)
    with _lock, Deferred():
        if backend.device in context.pools:
            raise StateError(
                f"device {backend.device} has an open pool already (the first call of anything opens a default one): "
                "call configure first, or current_pool().close() before it"
            )
        core = context.pools[backend.device] = PoolCore(backend, settings)
    return core.public


def current_core() -> PoolCore:
    core: PoolCore | None = context.current_pool()
    if core is not None:
        return core
    with _lock:
        return context.current_pool() or configure(device=context.current_backend().device)._core


def current_pool() -> Pool:
    """The pool that calls go to; opens a growing one if the current device has none."""
    return current_core().public
