"""Hearing every library's CUDA calls through CUPTI. A process has room for one subscriber, so audits share it."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from poolalgo.diagnostics import cuda_calls, cupti
from poolalgo.errors import CudaError, StateError

Listener = Callable[[str, str, float], None]  # The kind of call, its description, and its seconds.

_PROBE = "cuDeviceGetCount"  # A harmless call that shows whether the callbacks arrive.
_TAKEN = (
    "another tool, such as Nsight, compute-sanitizer or torch.profiler, holds CUPTI: run without it. torch.profiler "
    "keeps CUPTI after its block has ended, unless the process is started with TEARDOWN_CUPTI=1"
)

_lock = threading.Lock()
_listeners: list[Listener] = []
_subscription: "_Subscription | None" = None


class _ThreadState(threading.local):
    call: tuple[tuple[int, int], tuple[str, str], float] | None = None  # The one being timed: key, finding, start.
    probed = False


class _Subscription:
    def __init__(self) -> None:
        self._thread = _ThreadState()
        self._names: dict[tuple[int, int], str] = {}
        self._failure: BaseException | None = None
        self._is_enabled = False
        try:
            self._handle = cupti.subscribe(_callback)
        except cupti.CuptiError as error:
            if error.status == cupti.MULTIPLE_SUBSCRIBERS:
                raise StateError(f"audit cannot see CUDA's calls: {_TAKEN}") from None
            raise

    def enable(self) -> None:
        if self._is_enabled:
            return
        for domain in (cupti.DRIVER_API, cupti.RUNTIME_API):
            for number, function in cupti.functions(domain).items():
                if (name := cuda_calls.plain_name(function)) in cuda_calls.WATCHED or name == _PROBE:
                    self._names[domain, number] = name
                    cupti.enable(self._handle, domain, number)
        self._is_enabled = True

    def called(self, domain: int, number: int, data: cupti.CallbackData) -> None:
        """Runs on the calling thread, before and after the call. Only the outermost call with a finding counts."""
        try:
            key, thread = (domain, number), self._thread
            name = self._names.get(key)
            if name == _PROBE:
                thread.probed = True
            elif not data.is_leaving:
                if name and thread.call is None and (finding := cuda_calls.classify(name, data.parameters)):
                    thread.call = key, finding, time.perf_counter()
            elif thread.call is not None and thread.call[0] == key:
                (finding, start), thread.call = thread.call[1:], None
                for listener in tuple(_listeners):
                    listener(*finding, time.perf_counter() - start)
        except BaseException as error:  # Nothing can be raised through CUDA.
            self._failure = error

    def check(self) -> None:
        """Silence must mean that nothing happened, not that nothing was heard."""
        from cuda.bindings import driver as cu

        failure, self._failure = self._failure, None
        if isinstance(failure, Exception):
            raise CudaError(f"audit could not read a CUDA call, so its lists are incomplete: {failure!r}") from failure
        if failure is not None:
            raise failure
        self._thread.probed = False
        cu.cuDeviceGetCount()
        if not self._thread.probed:
            raise StateError(f"audit does not hear CUDA's calls: {_TAKEN}")

    def close(self) -> None:
        with contextlib.suppress(cupti.CuptiError):  # Another tool may have shut CUPTI down.
            cupti.unsubscribe(self._handle)


def _pass_on(_: None, domain: int, number: int, data: Any) -> None:
    if subscription := _subscription:
        subscription.called(domain, number, data[0])


_callback = cupti.Callback(_pass_on)  # It outlives every subscription, since a thread may be inside it when one ends.


@contextlib.contextmanager
def watching(listener: Listener) -> Iterator[None]:
    """Tell `listener` of each call that waits or allocates, on any thread. Raises if it could have missed one."""
    global _subscription
    with _lock:
        subscription = _subscription = _subscription or _Subscription()
        _listeners.append(listener)
    try:
        subscription.enable()
        subscription.check()
        yield
        subscription.check()
    finally:
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                _subscription = None
                subscription.close()
