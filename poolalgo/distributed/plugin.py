"""Giving each worker its pool."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from distributed import Status, WorkerPlugin, threadpoolexecutor

from poolalgo import context
from poolalgo.backends import devices
from poolalgo.backends.interface import Backend
from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError
from poolalgo.memory.pool import Pool, configure
from poolalgo.memory.settings import check_settings
from poolalgo.memory.sizes import parse_size

_THREAD_POOLS = concurrent.futures.ThreadPoolExecutor, threadpoolexecutor.ThreadPoolExecutor


class PoolPlugin(WorkerPlugin):  # type: ignore[misc]
    """Opens a pool on every worker, now and later: `client.register_plugin(PoolPlugin("8GiB"))`.

    The arguments are those of `configure`, except that `upstream` is a function that makes the resource or buffer on
    the worker. Without one, a worker that has an RMM resource already, as dask-cuda's may, builds its pool on that.
    The new pool replaces any that the worker has open.
    """

    name = "poolalgo"  # One name, so that registering another replaces this one.

    def __init__(
        self,
        size: int | str | None = None,
        *,
        max_size: int | str | None = None,
        kind: str = "pool",
        bins: Sequence[int | str] | None = None,
        upstream: Callable[[], Any] | None = None,
        staging: int | str = "64MiB",
        device: int | str | None = None,
        share: Sequence[str] = ("cupy",),
    ) -> None:
        if upstream is not None and not callable(upstream):
            raise ArgumentTypeError(
                f"upstream is a {type(upstream).__name__}, which cannot be sent to a worker: "
                "give a function that makes it there"
            )
        if device not in (None, "cpu") and (type(device) is not int or device < 0):
            raise ArgumentError(f"device={device!r} is not a device: give a GPU's ordinal, such as 0, or 'cpu'")
        # Checked here as far as it can be, since the scheduler keeps even a plugin that fails.
        sizes = _unless_a_share("size", size), _unless_a_share("max_size", max_size)
        refused = upstream if kind == "async" else None  # For the other kinds only the worker can check it.
        check_settings(devices.backend_for("cpu"), *sizes, kind, bins, refused, staging, share)
        self._options: dict[str, Any] = {"size": size, "max_size": max_size, "kind": kind, "bins": bins}
        self._options |= {"staging": staging, "share": share}
        self._upstream, self._device = upstream, device
        self._pool: Pool | None = None
        self._failure: str | None = None  # Why this worker has no pool. Dask only logs a late worker's error.

    def setup(self, worker: Any) -> None:
        try:
            backend = devices.backend_for(self._device)
            for core in [context.pools.get(device) for device in {"cpu", backend.device}]:
                if core is not None:  # A host pool would take a GPU's calls.
                    core.public.close()
            backend.activate()
            upstream = self._upstream() if self._upstream else _workers_resource(backend, self._options["kind"])
            self._pool = configure(**self._options, upstream=upstream, device=backend.device)
        except Exception as error:
            self._failure = str(error)
            raise
        # CUDA's current device belongs to the thread, and Dask's executors have no hook for starting one.
        for name, executor in list(worker.executors.items()):
            if name == "offload":  # Its one thread unpacks large messages, and Dask reaches it by other ways too.
                executor.submit(backend.activate)
            elif isinstance(executor, _THREAD_POOLS):
                worker.executors[name] = _DeviceThreadPoolExecutor(executor, backend)

    def teardown(self, worker: Any) -> None:
        for name, executor in list(worker.executors.items()):
            if isinstance(executor, _DeviceThreadPoolExecutor):
                worker.executors[name] = executor.inner
        # Tasks may still run on a closing worker. If they lost their pool they would fail, and not be run elsewhere.
        if self._pool is not None and worker.status not in (Status.closing, Status.closing_gracefully):
            with contextlib.suppress(StateError):  # A pool shared with PyTorch or Numba stays open.
                self._pool.close()


def _unless_a_share(name: str, size: Any) -> Any:
    """None for a percentage, which only the worker can turn into bytes."""
    if isinstance(size, str) and "%" in size:
        parse_size(name, size, 0)
        return None
    return size


def _workers_resource(backend: Backend, kind: str) -> Any:
    """The RMM resource that something has set up for the device, if any."""
    resource = backend.rmm_resource()
    if resource is not None and kind == "async":
        raise ArgumentError(f"kind='async' cannot build on this worker's {type(resource).__name__}: use kind='pool'")
    return resource


class _DeviceThreadPoolExecutor(concurrent.futures.Executor):
    """Makes the device current before each task. Dask tells thread pools from others by the name of their class."""

    def __init__(self, inner: Any, backend: Backend) -> None:
        self.inner = inner
        self._backend = backend

    def submit(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        return self.inner.submit(self._on_device, function, args, options)

    def _on_device(self, function: Callable[..., Any], args: Any, options: Any) -> Any:
        self._backend.activate()
        return function(*args, **options)
