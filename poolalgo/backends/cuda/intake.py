"""Other libraries' GPU arrays as CuPy views, ordered by events and never by a wait on the host."""

import contextlib
import ctypes
from typing import Any

import cupy
import numpy as np

from poolalgo.backends.cuda.driver import LEGACY_STREAM
from poolalgo.backends.cuda.streams import CudaStreams
from poolalgo.backends.foreign import is_tensor, tensor_layout
from poolalgo.backends.interface import Adopted
from poolalgo.backends.streams import StreamState
from poolalgo.errors import ArgumentError, ArgumentTypeError

_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13
_READ_ONLY, _FLAGS_OFFSET = 1, 24  # In DLManagedTensorVersioned.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _OnStream:
    """Has the producer order its work before our stream, where CuPy would name its own current one."""

    is_read_only = False

    def __init__(self, x: Any, handle: int) -> None:
        self._x, self._handle = x, handle
        self.__dlpack_device__ = x.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        try:
            capsule = self._x.__dlpack__(stream=self._handle, max_version=(1, 0))
        except TypeError:  # The standard's way to tell a producer from before version 1.
            return self._x.__dlpack__(stream=self._handle)
        with contextlib.suppress(ValueError):  # It may give the older kind even so.
            flags = ctypes.c_uint64.from_address(_capsule_pointer(capsule, b"dltensor_versioned") + _FLAGS_OFFSET)
            self.is_read_only = bool(flags.value & _READ_ONLY)
            flags.value &= ~_READ_ONLY  # CuPy has no such arrays.
        return capsule


def adopt(gpu: CudaStreams, name: str, x: Any, stream: StreamState, written: bool, home: StreamState) -> Adopted | None:
    producer = None
    if isinstance(x, cupy.ndarray):
        array = x
        if x.size:
            gpu.check_device(name, x.data.device_id)
    elif is_tensor(x):
        if not x.is_cuda:
            return None
        gpu.check_device(name, x.device.index)
        array = gpu.view(*tensor_layout(name, x), owner=x.detach())
        producer = gpu.torch_stream()
    elif _uses_dlpack(x):
        kind, ordinal = x.__dlpack_device__()
        if kind not in (_DLPACK_CUDA, _DLPACK_MANAGED):
            return None
        gpu.check_device(name, ordinal)
        is_jax = type(x).__module__.startswith("jax")
        if written and is_jax:
            raise ArgumentError(f"{name} is a JAX array, and those are read-only: pass a writable array")
        # In a capture, -1 asks for no ordering. JAX would take that for a handle; its work is never being captured.
        handle = home.handle if stream is home or is_jax else -1
        try:
            array = cupy.from_dlpack(shared := _OnStream(x, handle))
        except (BufferError, TypeError, RuntimeError) as error:
            raise ArgumentTypeError(f"{name} could not be shared through DLPack: {error}") from error
        if written and shared.is_read_only:
            raise ArgumentError(f"{name} is read-only: pass a writable array")
    elif (interface := getattr(x, "__cuda_array_interface__", None)) is not None:
        array, producer = _from_interface(gpu, name, x, interface, written)
    else:
        return None
    return array, producer


def _uses_dlpack(x: Any) -> bool:
    # Numba's interface names the array's stream, and that also tells where its next use will be.
    return hasattr(x, "__dlpack_device__") and not hasattr(x, "__cuda_ndarray__")


def _from_interface(gpu: CudaStreams, name: str, x: Any, interface: dict[str, Any], written: bool) -> Adopted:
    address, read_only = interface["data"]
    if written and read_only:
        raise ArgumentError(f"{name} is read-only: pass a writable array")
    if interface.get("mask") is not None:
        raise ArgumentTypeError(f"{name} is a masked array: pass its data, and its mask to select")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and len(interface.get("descr", ())) > 1:
        dtype = np.dtype(interface["descr"])
    shape = tuple(interface["shape"])
    if 0 not in shape:
        gpu.check_address(name, address)
    array = gpu.view(address or 0, shape, dtype, interface.get("strides"), owner=x)
    stream = getattr(x, "stream", None)
    if hasattr(stream, "__cuda_stream__"):
        return array, gpu.foreign_stream(stream)
    # With no stream named, the default one is the best guess, and is right for rmm.DeviceBuffer's own default.
    return array, gpu.stream_by_handle(interface.get("stream") or LEGACY_STREAM, None)
