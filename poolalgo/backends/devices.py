"""The one place that chooses between the back ends."""

import atexit
import contextlib
import ctypes
import functools
import os
import threading
from typing import Any

from poolalgo.backends import install
from poolalgo.backends.host.backend import HostBackend
from poolalgo.backends.interface import Backend
from poolalgo.errors import ArgumentError, CudaError, StateError

_backends: dict[int | str, Backend] = {}
_lock = threading.Lock()
_forked = False
_pid = os.getpid()


@functools.cache
def gpu_count() -> int:
    """How many GPUs the NVIDIA driver shows. Asked directly, because the packages of the extra may be missing."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, 34, 100):  # A stub library and "no device" both mean no GPU.
        raise CudaError(f"the NVIDIA driver failed to start (error {status}): check nvidia-smi, or use device='cpu'")
    return count.value


def backend_for(device: Any) -> Backend:
    """The back end of an ordinal or "cpu"; None means POOLALGO_DEVICE, else CuPy's current GPU, else the host."""
    name = "device"
    if device is None and (device := os.environ.get("POOLALGO_DEVICE", "").strip().lower() or None):
        name, device = "POOLALGO_DEVICE", int(device) if device.isdecimal() else device
    if device is None:
        device = cuda().current_device() if gpu_count() else "cpu"
    if device != "cpu":
        if not isinstance(device, int) or isinstance(device, bool):
            raise ArgumentError(f"{name}={device!r} is not a device: give a GPU's ordinal, such as 0, or 'cpu'")
        if not 0 <= device < gpu_count():
            raise ArgumentError(f"{name}={device}, but this machine shows {gpu_count()} GPUs; 'cpu' needs none")
    with _lock:
        if device not in _backends:
            _backends[device] = HostBackend() if device == "cpu" else cuda().CudaBackend(device)
        return _backends[device]


@functools.cache
def cuda() -> Any:
    if _forked:
        raise StateError("CUDA cannot be used after a fork: start processes with multiprocessing's 'spawn' method")
    if problem := install.old_driver() or (install.driver_lacks_13() and install.wrong_builds()):
        raise CudaError(": ".join(problem))
    try:
        import cuda.cccl  # noqa: F401
        import rmm  # noqa: F401

        from poolalgo.backends.cuda import backend as gpu
    except ImportError as error:
        found = f"{error.name} is missing" if isinstance(error, ModuleNotFoundError) else f"an import failed ({error})"
        found, fix = install.wrong_builds() or (found, f"run {install.command()}")
        raise CudaError(f"this machine has a GPU, but {found}: {fix}, or set POOLALGO_DEVICE=cpu") from error
    return gpu


def abandon_gpus(table: dict[int | str, Any], forget: bool = False) -> None:
    """Never destroy the GPUs' items: their destructors would call CUDA, or Python, when that no longer works."""
    for device in set(table) - {"cpu"}:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(table.pop(device) if forget else table[device]))


def _after_fork() -> None:
    global _forked, _lock
    _lock = threading.Lock()
    _forked = _forked or any(device != "cpu" for device in _backends)
    abandon_gpus(_backends, forget=True)
    cuda.cache_clear()


def _at_exit() -> None:
    abandon_gpus(_backends)
    for backend in list(_backends.values()) if os.getpid() == _pid else ():  # A forked child has its parent's.
        with contextlib.suppress(CudaError):
            backend.faults.print_unraised()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
