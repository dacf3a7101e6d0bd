"""Loaded kernels, and launching them with little work on the host."""

import array
import collections
import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu
from cupy.cuda import driver as quick

from poolalgo.backends.cuda.compiler import Cubin, Source, compile_all
from poolalgo.backends.cuda.driver import check
from poolalgo.backends.interface import Capture, Lane, Launch, open_captures

MAX_KERNELS = 2048
_DEAD_MODULES_AT_ONCE = 64
_raising_shared = threading.RLock()


class LoadedKernel:
    """Stays loaded while a plan, a graph or the table refers to it."""

    def __init__(self, cubin: Cubin, architecture: int, dead: list[Any]) -> None:
        self.can_start_early = architecture >= 90
        self._dead = dead
        self._module = None
        self._module = check(cu.cuModuleLoadData(cubin.image))
        self.function = check(cu.cuModuleGetFunction(self._module, cubin.symbol.encode()))
        check(cu.cuFuncLoad(self.function))  # Lazy loading would put this wait in the first launch.
        self._shared = 0

    def allow_shared(self, size: int) -> None:
        if size > self._shared:
            attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with _raising_shared:  # Or one thread could lower what another has just raised.
                size = max(size, self._shared)
                check(cu.cuFuncSetAttribute(self.function, attribute, size))
                self._shared = size

    def __del__(self) -> None:
        if self._module is not None:
            self._dead.append(self._module)


class KernelTable:
    """The kernels of one device that were used last."""

    def __init__(self, architecture: int) -> None:
        self._architecture = architecture
        self._loaded: collections.OrderedDict[Source, LoadedKernel] = collections.OrderedDict()
        self._dead: list[Any] = []
        self._lock = threading.RLock()

    def load(self, sources: Sequence[Source]) -> list[LoadedKernel]:
        found = {source: self._loaded.get(source) for source in sources}
        missing = [source for source, kernel in found.items() if kernel is None]
        if missing:
            self._unload_dead()
            for source, cubin in zip(missing, compile_all(missing, self._architecture), strict=True):
                found[source] = LoadedKernel(cubin, self._architecture, self._dead)
        with self._lock:
            kernels = {source: self._loaded.setdefault(source, kernel) for source, kernel in found.items() if kernel}
            for source in kernels:
                self._loaded.move_to_end(source)
            while len(self._loaded) > MAX_KERNELS:
                self._loaded.popitem(last=False)
        return [kernels[source] for source in sources]

    def _unload_dead(self) -> None:
        """Done at a first use, which may wait in any case."""
        if len(self._dead) >= _DEAD_MODULES_AT_ONCE and not open_captures:
            with self._lock:
                modules = [self._dead.pop() for _ in range(len(self._dead))]
            if not cu.cuCtxSynchronize()[0]:
                for module in modules:
                    check(cu.cuModuleUnload(module))


def pack(launches: Sequence[Launch], kernels: Sequence[LoadedKernel], words: list[int]) -> Any:
    """One buffer holds the words and, after them, each launch's pointer to its own."""
    buffer = array.array("Q", words + [0] * len(launches))
    base = buffer.buffer_info()[0]
    steps = []
    for slot, (launch, kernel) in enumerate(zip(launches, kernels, strict=True), len(words)):
        buffer[slot] = base + 8 * launch.first_word
        kernel.allow_shared(launch.shared)
        function = int(kernel.function)
        steps.append((function, launch.grid, launch.threads, launch.shared, base + 8 * slot, launch.cooperative))
    return steps, buffer, kernels


def launch(work: Any, lane: Lane) -> None:
    if lane.capture is not None:
        return _record(work, lane.capture)
    try:  # CuPy's bindings of these two take plain integers, and are the quicker for it.
        for function, grid, threads, shared, parameters, cooperative in work[0]:
            if cooperative:
                quick.launchCooperativeKernel(function, grid, 1, 1, threads, 1, 1, shared, lane.handle, parameters)
            else:
                quick.launchKernel(function, grid, 1, 1, threads, 1, 1, shared, lane.handle, parameters, 0)
    except quick.CUDADriverError as error:
        check((cu.CUresult(error.status),))


def _record(work: Any, capture: Capture) -> None:
    """The same launches, each free to start early: see `follow_previous_launch` in kernels/common.cuh."""
    early, together = cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
    early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = True
    together.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    steps, _, kernels = work
    for (_, grid, threads, shared, parameters, cooperative), kernel in zip(steps, kernels, strict=True):
        together.value.cooperative = cooperative
        attributes = [together, early] if kernel.can_start_early else [together]
        config = cu.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.sharedMemBytes = grid, threads, shared
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream, config.attrs, config.numAttrs = capture.lane.stream, attributes, len(attributes)
        check(cu.cuLaunchKernelEx(config, kernel.function, parameters, 0))
    capture.held.append(work)
