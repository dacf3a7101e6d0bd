"""Which calls of CUDA's driver and runtime wait or allocate."""

import ctypes
import re
from typing import Any

WAIT, ALLOCATION = "wait", "allocation"
FIRST_USE = "first use of a kernel"

_WAITS = frozenset(
    {"cuCtxSynchronize", "cuEventSynchronize", "cuStreamSynchronize"}
    | {"cudaDeviceSynchronize", "cudaEventSynchronize", "cudaStreamSynchronize", "cudaThreadSynchronize"}
)
_LOADS = frozenset(
    {"cuModuleLoad", "cuModuleLoadData", "cuModuleLoadDataEx", "cuModuleLoadFatBinary"}
    | {"cuLibraryLoadData", "cuLibraryLoadFromFile"}
)
# Of the runtime's calls only the common ones are here, for their familiar names: the others nest one of the driver's.
_ALLOCATIONS = frozenset(
    {"cuMemAlloc", "cuMemAllocAsync", "cuMemAllocFromPoolAsync", "cuMemAllocManaged", "cuMemAllocPitch", "cuMemCreate"}
    | {"cuMemAllocHost", "cuMemHostAlloc", "cuMemHostRegister", "cuArrayCreate", "cuArray3DCreate"}
    | {"cudaMalloc", "cudaMallocAsync", "cudaMallocFromPoolAsync", "cudaMallocManaged", "cudaMallocPitch"}
    | {"cudaMallocHost", "cudaHostAlloc", "cudaHostRegister"}
)
_FREES = frozenset(
    {"cuMemFree", "cuMemFreeAsync", "cuMemFreeHost", "cuMemHostUnregister", "cuMemRelease", "cuArrayDestroy"}
    | {"cudaFree", "cudaFreeAsync", "cudaFreeHost", "cudaHostUnregister"}
)
_FLAT_COPIES = frozenset({"cuMemcpy", "cuMemcpyDtoH", "cuMemcpyHtoD", "cudaMemcpy"})
_PITCHED_COPIES = frozenset({"cuMemcpy2D", "cuMemcpy2DUnaligned", "cuMemcpy3D"})
_COPIES = frozenset(name + suffix for name in _FLAT_COPIES | _PITCHED_COPIES for suffix in ("", "Async"))
WATCHED = _WAITS | _LOADS | _ALLOCATIONS | _FREES | _COPIES

PAGEABLE, PINNED, DEVICE = "pageable", "pinned", "device"
_INLINE_UPLOAD = 64 << 10  # Up to this size the driver puts an upload's bytes in its queue, and returns.
_VARIANT = re.compile(r"(_v\d+|_pt[sd][sz])+$")


def plain_name(function: str) -> str:
    """cuMemcpyDtoH_v2_ptds is cuMemcpyDtoH."""
    return _VARIANT.sub("", function)


def classify(name: str, parameters: int) -> tuple[str, str] | None:
    """The kind and the description of a watched call, given the address of its parameters; None if it is harmless."""
    if name in _WAITS:
        return WAIT, name
    if name in _LOADS:
        return WAIT, f"{name} ({FIRST_USE})"
    if name in _ALLOCATIONS:
        return ALLOCATION, name
    if name in _FREES:
        return (ALLOCATION, name) if _words(parameters, 1)[0] else None  # Libraries free NULL to start CUDA.
    asynchronous = name.endswith("Async")
    if name.removesuffix("Async") in _FLAT_COPIES:
        to, source, size = _words(parameters, 3)
        reason = why_a_copy_blocks(memory_kind(to), memory_kind(source), size, asynchronous)
    else:
        reason = why_a_copy_blocks(*_pitched(name, _words(parameters, 1)[0]), asynchronous)
    return None if reason is None else (WAIT, f"{name} ({reason})")


def why_a_copy_blocks(to: str, source: str, size: int, asynchronous: bool) -> str | None:
    """The rules of "API synchronization behavior" in CUDA's manual."""
    if not size or to == source == DEVICE:
        return None
    if DEVICE not in (to, source):
        return "host to host"
    direction = "upload" if to == DEVICE else "download"
    if not asynchronous:
        return f"synchronous {direction}"
    if to == PAGEABLE or (source == PAGEABLE and size > _INLINE_UPLOAD):
        return f"pageable {direction}"
    return None


def memory_kind(address: int) -> str:
    from cuda.bindings import driver as cu

    # Unlike the singular form, this one does not fail on memory that CUDA does not know.
    failed, kinds = cu.cuPointerGetAttributes(1, [cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE], address)
    kind = 0 if failed else int(kinds[0])
    return PAGEABLE if not kind else PINNED if kind == cu.CUmemorytype.CU_MEMORYTYPE_HOST else DEVICE


def _pitched(name: str, address: int) -> tuple[str, str, int]:
    from cuda.bindings import driver as cu

    def side(kind: Any, host: Any, device: Any) -> str:
        if kind == cu.CUmemorytype.CU_MEMORYTYPE_HOST:
            return memory_kind(int(host))
        return memory_kind(int(device)) if kind == cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED else DEVICE

    copy = (cu.CUDA_MEMCPY3D if "3D" in name else cu.CUDA_MEMCPY2D)(_ptr=address)
    size = copy.WidthInBytes * copy.Height * getattr(copy, "Depth", 1)
    to = side(copy.dstMemoryType, copy.dstHost, copy.dstDevice)
    return to, side(copy.srcMemoryType, copy.srcHost, copy.srcDevice), size


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))
