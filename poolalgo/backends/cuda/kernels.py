"""Loaded kernels, and launching them with little work on the host."""

import array
import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from poolalgo.backends.compiler import Cubin, Source, compile_all, compiled_for
from poolalgo.backends.cuda.driver import check
from poolalgo.backends.cuda.unofficial import LaunchError, launch_cooperative_kernel, launch_kernel
from poolalgo.backends.interface import KernelLimits, Launch, Values
from poolalgo.backends.streams import StreamState
from poolalgo.errors import CudaError, StateError

MAX_KERNELS = 2048
_DEAD_MODULES_AT_ONCE = 64
_ATTRIBUTE = cu.CUfunction_attribute
_raising_shared = threading.RLock()


class LoadedKernel:
    """Stays loaded while a plan, a graph or the table refers to it."""

    def __init__(self, cubin: Cubin, can_start_early: bool, dead: list[Any]) -> None:
        self.can_start_early = can_start_early
        self._dead = dead
        self._module = None
        self._module = check(cu.cuModuleLoadData(cubin.image))
        self.function = check(cu.cuModuleGetFunction(self._module, cubin.symbol.encode()))
        check(cu.cuFuncLoad(self.function))  # Lazy loading would put this wait in the first launch.
        self.shared = 0  # The most dynamic shared memory that it may be launched with.

    def allow_shared(self, size: int) -> None:
        attribute = _ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with _raising_shared:  # Or one thread could lower what another has just raised.
            size = max(size, self.shared)
            check(cu.cuFuncSetAttribute(self.function, attribute, size))
            self.shared = size

    def limits(self, architecture: int, shared_bytes: int) -> KernelLimits:
        def parameter_size(index: int) -> int:
            check(result := cu.cuFuncGetParamInfo(self.function, index))
            return int(result[2])

        static = check(cu.cuFuncGetAttribute(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self.function))
        threads = check(cu.cuFuncGetAttribute(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, self.function))
        return KernelLimits(architecture, threads, shared_bytes - static, parameter_size)

    def __del__(self) -> None:
        if self._module is not None:
            self._dead.append(self._module)


class KernelTable:
    """The kernels of one device that were used last."""

    def __init__(self, architecture: int, synchronize: Callable[[], None]) -> None:
        self._architecture, self._synchronize = architecture, synchronize
        self._loaded: collections.OrderedDict[Source, LoadedKernel] = collections.OrderedDict()
        self._dead: list[Any] = []
        self._lock = threading.RLock()

    def load(self, sources: Sequence[Source], may_wait: bool) -> list[LoadedKernel]:
        found = {source: self._loaded.get(source) for source in sources}
        missing = [source for source, kernel in found.items() if kernel is None]
        if missing:
            if may_wait and len(self._dead) >= _DEAD_MODULES_AT_ONCE:
                self._unload_dead()
            for source, cubin in zip(missing, compile_all(missing, self._architecture), strict=True):
                can_start_early = compiled_for(self._architecture) >= 90 and not source.users
                found[source] = LoadedKernel(cubin, can_start_early, self._dead)
        with self._lock:
            kernels = {source: self._loaded.setdefault(source, kernel) for source, kernel in found.items() if kernel}
            for source in kernels:
                self._loaded.move_to_end(source)
            while len(self._loaded) > MAX_KERNELS:
                self._loaded.popitem(last=False)
        return [kernels[source] for source in sources]

    def _unload_dead(self) -> None:
        """Done at a first use, which may wait in any case."""
        with self._lock:
            modules = [self._dead.pop() for _ in range(len(self._dead))]
        with contextlib.suppress(CudaError):  # Another library may be capturing.
            self._synchronize()
            for module in modules:
                check(cu.cuModuleUnload(module))


def packer(launches: Sequence[Launch], kernels: Sequence[LoadedKernel]) -> Callable[[Values], Any]:
    """What makes, from a call's values, everything about the launches but their stream.

    It is generated as straight-line code, since a call with a new length runs it. One buffer holds each launch's
    parameters and then the pointers to them.
    """
    words: list[int | str] = []
    lines, steps = [], []
    for index, ((_, shape, parameters, cooperative), kernel) in enumerate(zip(launches, kernels, strict=True)):
        *starts, table = itertools.accumulate(map(len, parameters), initial=len(words))
        words += [*itertools.chain(*parameters), *(f"base + {8 * start}" for start in starts)]
        steps.append(f"({int(kernel.function)}, ({', '.join(map(str, shape))}), base + {8 * table}, {cooperative}),")
        if shared := shape[6]:
            lines.append(f"if {shared} > kernels[{index}].shared: kernels[{index}].allow_shared({shared})")
    lines += ["words = template[:]", "base = words.buffer_info()[0]"]
    lines += [f"words[{index}] = {word}" for index, word in enumerate(words) if isinstance(word, str)]
    template = array.array("L", [0 if isinstance(word, str) else word for word in words])  # Quicker to fill than "Q".
    namespace: dict[str, Any] = {"template": template, "kernels": kernels}
    exec("\n    ".join(["def pack(values):", *lines, f"return ({''.join(steps)}), words, kernels"]), namespace)
    return namespace.pop("pack")


def launch(work: Any, stream: StreamState, skipped: int = 0) -> None:
    try:
        for function, (x, y, z, i, j, k, shared), parameters, cooperative in work[0][skipped:]:
            if cooperative:
                launch_cooperative_kernel(function, x, y, z, i, j, k, shared, stream.handle, parameters)
            else:
                launch_kernel(function, x, y, z, i, j, k, shared, stream.handle, parameters, 0)
    except LaunchError as error:
        check((cu.CUresult(error.status),))


def launch_early(work: Any, stream: StreamState, follows_a_kernel: bool) -> None:
    """The same launches for a graph, where ours may start early: see `follow_previous_launch` in kernels/common.cuh."""
    early, together = cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
    early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = True
    together.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    for (_, shape, parameters, cooperative), kernel in zip(work[0], work[2], strict=True):
        if cooperative and shape[0] > stream.context.resident_blocks:
            raise StateError(
                "a graph that was captured for more multiprocessors than this stream's green context has cannot become "
                "part of one there: capture it on this stream too"
            )
        together.value.cooperative = cooperative
        attributes = [together, early] if kernel.can_start_early and follows_a_kernel else [together]
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = shape[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = shape[3:]
        config.hStream, config.attrs, config.numAttrs = stream.driver, attributes, len(attributes)
        check(cu.cuLaunchKernelEx(config, kernel.function, parameters, 0))
        follows_a_kernel = True
