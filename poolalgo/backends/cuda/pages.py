"""A range of device addresses, through the driver's virtual memory."""

import contextlib
from typing import Any

from cuda.bindings import driver as cu

from poolalgo.backends.cuda.driver import check, relaxed
from poolalgo.backends.cuda.streams import CudaStreams

_ATTRIBUTE = cu.CUdevice_attribute
_DEVICE = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE


class DevicePages:
    """Raises OSError if the device has no virtual memory, or no such range is left."""

    def __init__(self, backend: CudaStreams, size: int) -> None:
        self._active, device = backend.active, backend.device

        def has(attribute: Any) -> bool:
            return bool(check(cu.cuDeviceGetAttribute(attribute, device)))

        if not has(_ATTRIBUTE.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED):
            raise OSError("the device has no virtual memory")
        self._kind = kind = cu.CUmemAllocationProp()
        kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type, kind.location.id = _DEVICE, device
        kind.allocFlags.gpuDirectRDMACapable = has(
            _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
        )
        # Enabling peer access does not cover such memory, so each device that could reach it is named here.
        devices = range(check(cu.cuDeviceGetCount()))
        self._access = [_access(d) for d in devices if d == device or check(cu.cuDeviceCanAccessPeer(d, device))]
        least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.granule: int = check(cu.cuMemGetAllocationGranularity(kind, least))
        failed, start = relaxed(cu.cuMemAddressReserve, size, 0, 0, 0)
        if failed:
            raise OSError(failed.name)
        self.start, self.size = int(start), size
        self._handles: dict[int, Any] = {}  # By the address at which each was last mapped.

    def map(self, address: int, size: int) -> None:
        with contextlib.ExitStack() as undo:
            handle = self._call(cu.cuMemCreate, size, self._kind, 0)
            undo.callback(self._call, cu.cuMemRelease, handle)
            self._map(address, size, handle)
            undo.pop_all()

    def move(self, source: int, address: int, size: int) -> None:
        self._map(address, size, self._handles[source])
        del self._handles[source]

    def _map(self, address: int, size: int, handle: Any) -> None:
        with contextlib.ExitStack() as undo:
            self._call(cu.cuMemMap, address, size, 0, handle, 0)
            undo.callback(self._call, cu.cuMemUnmap, address, size)
            self._call(cu.cuMemSetAccess, address, size, self._access, len(self._access))
            undo.pop_all()
        self._handles[address] = handle

    def unmap(self, address: int, size: int) -> None:
        self._call(cu.cuMemUnmap, address, size)
        if address in self._handles:
            self._call(cu.cuMemRelease, self._handles.pop(address))

    def close(self) -> None:
        self._call(cu.cuMemAddressFree, self.start, self.size)

    def _call(self, function: Any, *args: Any) -> Any:
        with self._active():
            result = relaxed(function, *args)
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError
        return check(result)


def _access(device: int) -> Any:
    access = cu.CUmemAccessDesc()
    access.location.type, access.location.id = _DEVICE, device
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access
