"""Hearing every library's CUDA calls through CUPTI. A process has room for one subscriber, so audits share it."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from poolalgo.backends.devices import INSTALL
from poolalgo.diagnostics import cuda_calls
from poolalgo.errors import CudaError, StateError

Listener = Callable[[str, str, float], None]  # The kind of call, its description, and its seconds.

_PROBE = "cuDeviceGetCount"  # A harmless call that shows whether the callbacks arrive.
_PARAMETERS_OFFSET = 16  # Of functionParams in CUpti_CallbackData, which cupti-python 13.0 does not expose.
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
        try:
            from cupti import cupti
        except ImportError as error:
            raise CudaError(f"audit needs cupti-python on a GPU ({error}): run {INSTALL}") from error
        self._cupti = cupti
        self._entering = int(cupti.ApiCallbackSite.API_ENTER)
        try:
            self._handle = cupti.subscribe(self._called, None)
        except (cupti.cuptiError, RuntimeError) as error:
            if "MULTIPLE_SUBSCRIBERS" in str(error):
                raise StateError(f"audit cannot see CUDA's calls: {_TAKEN}") from error
            raise CudaError(f"audit cannot start CUPTI ({error}): `poolalgo doctor` may say why") from error
        self._enable(cupti.CallbackDomain.DRIVER_API, cupti.driver_api_trace_cbid)
        self._enable(cupti.CallbackDomain.RUNTIME_API, cupti.runtime_api_trace_cbid)

    def _enable(self, domain: Any, functions: Any) -> None:
        for function, number in functions.__members__.items():
            name = cuda_calls.plain_name(function)
            if name in cuda_calls.WATCHED or name == _PROBE:
                self._names[int(domain), int(number)] = name
                with contextlib.suppress(self._cupti.cuptiError):  # The library may be older than its bindings.
                    self._cupti.enable_callback(1, self._handle, domain, number)

    def _called(self, _: None, domain: int, number: int, data: Any) -> None:
        """Runs on the calling thread, before and after the call. Only the outermost call with a finding counts."""
        try:
            key, thread = (int(domain), int(number)), self._thread
            name = self._names.get(key)
            if name == _PROBE:
                thread.probed = True
            elif data.callback_site == self._entering:
                if name is not None and thread.call is None:
                    parameters = ctypes.c_uint64.from_address(data.ptr + _PARAMETERS_OFFSET).value
                    if finding := cuda_calls.classify(name, parameters):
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
        with contextlib.suppress(self._cupti.cuptiError):  # Another tool may have shut CUPTI down.
            self._cupti.unsubscribe(self._handle)


@contextlib.contextmanager
def watching(listener: Listener) -> Iterator[None]:
    """Tell `listener` of each call that waits or allocates, on any thread. Raises if it could have missed one."""
    global _subscription
    with _lock:
        subscription = _subscription = _subscription or _Subscription()
        _listeners.append(listener)
    try:
        subscription.check()
        yield
        subscription.check()
    finally:
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                _subscription = None
                subscription.close()
