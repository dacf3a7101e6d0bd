"""One GPU, through cuda-python and CuPy."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
import numpy as np
import rmm
from cuda import core
from cuda.bindings import driver as cu
from cupy.cuda.memory import MemoryPointer, UnownedMemory
from numpy.typing import NDArray

from poolalgo.backends.compiler import Source
from poolalgo.backends.cuda import contexts, foreign_work, graphs, intake, kernels, loops
from poolalgo.backends.cuda.driver import PinnedMemory, check, relaxed
from poolalgo.backends.cuda.streams import CudaStreams
from poolalgo.backends.dtypes import DType
from poolalgo.backends.foreign import is_tensor, span
from poolalgo.backends.install import MIN_ARCHITECTURE
from poolalgo.backends.interface import Adopted, Array, KernelLimits, Lease, Recipe, Shape, Values
from poolalgo.backends.loops import Catcher, Entry, Loop
from poolalgo.backends.streams import StreamState
from poolalgo.errors import ArgumentError, CudaError

_DEAD_GRAPHS_AT_ONCE = 64

current_device = cupy.cuda.runtime.getDevice


class _Lease(UnownedMemory):  # type: ignore[misc]
    """CuPy's PythonFunctionAllocator will not do: in a reference cycle, it loses its callback before it calls it."""

    __slots__ = ("__del__",)


class _Foreign(UnownedMemory):  # type: ignore[misc]
    __slots__ = ("owner",)


class CudaBackend(CudaStreams):
    xp = cupy
    array_type = writable_type = cupy.ndarray
    lease = _Lease
    libraries = frozenset({"cupy", "numba", "torch"})

    def __init__(self, device: int) -> None:
        card = core.Device(device)
        major, minor = card.compute_capability
        self.architecture = 10 * major + minor
        if self.architecture < MIN_ARCHITECTURE:
            raise CudaError(f"{card.name} is sm_{self.architecture}; poolalgo needs sm_{MIN_ARCHITECTURE} or later")
        self.multiprocessors = card.properties.multiprocessor_count
        self.shared_bytes = card.properties.max_shared_memory_per_block_optin
        self.cache_bytes = card.properties.l2_cache_size
        self.total_memory = check(cu.cuDeviceTotalMem(device))
        self.describe = operator.attrgetter("data.ptr", "dtype", "shape", "strides", "data.device_id")
        self.address_of = operator.attrgetter("data.ptr")
        self.base_address_of = operator.attrgetter("data.mem.ptr")
        self._kernels = kernels.KernelTable(self.architecture, self.synchronize)
        self._in_foreign_graphs: set[kernels.LoadedKernel] = set()  # Nothing tells when those are gone.
        self._dead_pinned: list[int] = []
        self._dead_graphs: graphs.Dead = []
        self.nothing = MemoryPointer(UnownedMemory(0, 0, None, device), 0)  # For arrays of no bytes.
        super().__init__(device)

    def synchronize(self) -> None:
        with contexts.current(self._primary.handle):  # A green context would wait only for its own work.
            check(cu.cuCtxSynchronize())
            graphs.destroy(self._dead_graphs)
            while self._dead_pinned:
                check(cu.cuMemFreeHost(self._dead_pinned.pop()))

    # Memory

    def pinned(self, size: int) -> NDArray[np.uint8]:
        return np.asarray(PinnedMemory(size, self._dead_pinned))

    def array_over(self, lease: Lease | None, shape: Shape, dtype: DType) -> Array:
        return cupy.ndarray(shape, dtype, MemoryPointer(lease, 0) if lease else self.nothing)

    def view(self, address: int, shape: Shape, dtype: DType, strides: Shape | None = None, owner: Any = None) -> Array:
        low, high = span(shape, strides, dtype.itemsize) if strides else (0, int(np.prod(shape)) * dtype.itemsize)
        memory = _Foreign(address + low, high - low, None, self.device)
        memory.owner = owner
        return cupy.ndarray(shape, dtype, MemoryPointer(memory, -low), strides if high else None)

    def adopt(self, name: str, x: Any, stream: StreamState, written: bool, home: StreamState) -> Adopted | None:
        return intake.adopt(self, name, x, stream, written, home)

    def tensor_behind(self, array: Array) -> Any:
        memory = array.data.mem
        return memory.owner if type(memory) is _Foreign and is_tensor(memory.owner) else None

    def rmm_resource(self) -> Any:
        resource = rmm.mr.get_per_device_resource(self.device)
        return None if type(resource) is rmm.mr.CudaMemoryResource else resource

    def check_address(self, name: str, address: int) -> None:
        failed, ordinal = cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        if failed:
            raise ArgumentError(f"{name} ({address:#x}) is not memory that CUDA knows: use asarray for host data")
        self.check_device(name, int(ordinal))

    def set_bytes(self, address: int, value: int, size: int, stream: StreamState) -> None:
        if size:
            check(cu.cuMemsetD8Async(address, value, size, stream.driver))

    def copy_bytes(self, to: int, source: int, size: int, stream: StreamState) -> None:
        if size:
            check(cu.cuMemcpyAsync(to, source, size, stream.driver))

    # Work

    def load(self, recipe: Recipe, may_wait: bool) -> Callable[[Values], Any]:
        loaded = relaxed(self._kernels.load, [launch.source for launch in recipe.launches], may_wait)
        return kernels.packer(recipe.launches, loaded)

    launch = staticmethod(kernels.launch)

    def launch_captured(self, work: Any, stream: StreamState) -> None:
        self._in_foreign_graphs.update(work[2])
        stream.driver = cu.CUstream(stream.handle)
        kernels.launch_early(work, stream, graphs.follows_a_kernel(stream))

    def kernel_limits(self, source: Source) -> KernelLimits:
        return relaxed(self._kernels.load, [source], False)[0].limits(self.architecture, self.shared_bytes)

    def catching(self, stream: StreamState) -> AbstractContextManager[Catcher]:
        return foreign_work.catching(self, stream, self._dead_graphs)

    def build_loop(self, entries: Sequence[Entry], stream: StreamState, state: int, may_wait: bool) -> Loop:
        if may_wait and len(self._dead_graphs) >= _DEAD_GRAPHS_AT_ONCE:
            graphs.destroy(self._dead_graphs)
        return relaxed(loops.CudaLoop, self._kernels, entries, stream, state, self._dead_graphs)
