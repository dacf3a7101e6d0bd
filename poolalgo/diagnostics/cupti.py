"""CUPTI's callbacks, through ctypes. Its own Python package needs a later library than PyTorch allows beside it."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from poolalgo.backends import install
from poolalgo.errors import CudaError

DRIVER_API, RUNTIME_API = 1, 2
MULTIPLE_SUBSCRIBERS = 39
_MAX_NUMBERS = 4096  # CUDA 13.5 has 877 in its larger domain.


class CallbackData(ctypes.Structure):
    """The start of CUpti_CallbackData."""

    _fields_ = [("is_leaving", ctypes.c_int), ("function", ctypes.c_void_p), ("parameters", ctypes.c_void_p)]


Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(CallbackData))


class CuptiError(CudaError):
    status: int


@functools.cache
def library() -> Any:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)
    except DynamicLibNotFoundError as error:
        raise CudaError(f"audit needs CUPTI on a GPU: run {install.command()}") from error


@functools.cache
def functions(domain: int) -> dict[int, str]:
    """Their names, by callback number."""
    names, name = {}, ctypes.c_char_p()
    for number in range(_MAX_NUMBERS):
        if not library().cuptiGetCallbackName(domain, number, ctypes.byref(name)) and name.value:
            names[number] = name.value.decode()
    return names


def subscribe(callback: Callable[..., None]) -> ctypes.c_void_p:
    """Keep the `Callback` for as long as a call may be under way."""
    _check(library().cuptiSubscribe(ctypes.byref(handle := ctypes.c_void_p()), callback, None))
    return handle


def enable(handle: ctypes.c_void_p, domain: int, number: int) -> None:
    _check(library().cuptiEnableCallback(1, handle, domain, number))


def unsubscribe(handle: ctypes.c_void_p) -> None:
    _check(library().cuptiUnsubscribe(handle))


def _check(status: int) -> None:
    if status:
        library().cuptiGetResultString(status, ctypes.byref(name := ctypes.c_char_p()))
        error = CuptiError(f"audit cannot use CUPTI ({(name.value or b'?').decode()}): `poolalgo doctor` may say why")
        error.status = status
        raise error
