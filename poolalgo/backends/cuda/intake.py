"""Other libraries' GPU arrays as CuPy views, ordered by events and never by a wait on the host."""

import sys
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from poolalgo.backends.cuda.driver import LEGACY_STREAM
from poolalgo.backends.foreign import is_tensor, tensor_layout
from poolalgo.backends.interface import Array, Lane
from poolalgo.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from poolalgo.backends.cuda.backend import CudaBackend

_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13


class _OnStream:
    """Has the producer order its work before our stream, where CuPy would name its own current one."""

    def __init__(self, x: Any, handle: int) -> None:
        self._x, self._handle = x, handle
        self.__dlpack_device__ = x.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        return self._x.__dlpack__(stream=self._handle)


def adopt(backend: "CudaBackend", name: str, x: Any, lane: Lane, written: bool) -> tuple[Array, Lane | None] | None:
    producer = None
    if isinstance(x, cupy.ndarray):
        array = x
        if x.size:
            backend.check_device(name, x.data.device_id)
    elif is_tensor(x):
        if not x.is_cuda:
            return None
        backend.check_device(name, x.device.index)
        array = backend.view(*tensor_layout(name, x), owner=x.detach())
        producer = backend.torch_lane(sys.modules["torch"])
    elif _uses_dlpack(x):
        kind, ordinal = x.__dlpack_device__()
        if kind not in (_DLPACK_CUDA, _DLPACK_MANAGED):
            return None
        backend.check_device(name, ordinal)
        is_jax = type(x).__module__.startswith("jax")
        if written and is_jax:
            raise ArgumentError(f"{name} is a JAX array, and those are read-only: pass a writable array")
        # In a capture, -1 asks for no ordering. JAX would take that for a handle; its work is never being captured.
        handle = lane.handle if lane.capture is None else lane.capture.home.handle if is_jax else -1
        try:
            array = cupy.from_dlpack(_OnStream(x, handle))
        except (BufferError, TypeError, RuntimeError) as error:
            raise ArgumentTypeError(f"{name} could not be shared through DLPack: {error}") from error
    elif (interface := getattr(x, "__cuda_array_interface__", None)) is not None:
        array, producer = _from_interface(backend, name, x, interface, written)
    else:
        return None
    if producer is not None and producer is not lane:
        earlier = lane.capture.home if lane.capture else lane  # A graph's first replay follows its home stream.
        backend.refuse_foreign_capture(producer)
        if producer.capture is None:
            backend.order(earlier, producer)
    return array, producer


def _uses_dlpack(x: Any) -> bool:
    # Numba's interface names the array's stream, and that also tells where its next use will be.
    return hasattr(x, "__dlpack_device__") and not hasattr(x, "__cuda_ndarray__")


def _from_interface(
    backend: "CudaBackend", name: str, x: Any, interface: dict[str, Any], written: bool
) -> tuple[Array, Lane | None]:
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
        backend.check_address(name, address)
    array = backend.view(address or 0, shape, dtype, interface.get("strides"), owner=x)
    stream = getattr(x, "stream", None)
    if hasattr(stream, "__cuda_stream__"):
        return array, backend.foreign_lane(stream)
    # With no stream named, the default one is the best guess, and is right for rmm.DeviceBuffer's own default.
    return array, backend.lane_by_handle(interface.get("stream") or LEGACY_STREAM, None)
