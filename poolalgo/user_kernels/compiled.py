"""A kernel on one device: its parameters, and the limits of its launches."""

import functools
from typing import Any

from poolalgo.arrays.checks import whole_number
from poolalgo.backends.cuda.compiler import Source
from poolalgo.backends.interface import Backend, Shape
from poolalgo.errors import ArgumentError, CudaError, StateError
from poolalgo.user_kernels.signature import VALUE, parameters_of
from poolalgo.user_kernels.values import converter

MAX_KERNELS = 256
_MAX_BLOCKS = 2**31 - 1, 65535, 65535
_MAX_THREADS = 1024, 1024, 64


class CompiledKernel:
    def __init__(self, backend: Backend, source: Source) -> None:
        self.launcher, architecture = _load(backend, source)
        self.parameters = parameters_of(source, architecture)
        # For each parameter: its name, its converter if it is taken by value, and whether it is written.
        self.intake: list[tuple[str, Any, bool]] = []
        for index, (form, items, size) in enumerate(self.parameters):
            if size != self.launcher.parameter_size(index):
                raise CudaError(f"{source.name}: the compiler and the driver disagree on the size of parameter {index}")
            name = f"args[{index}]"
            convert = converter(f"{source.name}: {name}", items[0]) if form == VALUE else None
            self.intake.append((name, convert, not all(item.is_const for item in items)))

    def launch_shape(self, grid: Any, block: Any, shared: Any) -> tuple[Shape, Shape, int]:
        """Three extents each for the grid and the block, and the bytes of dynamic shared memory."""
        launcher = self.launcher
        grid, block = _extents("grid", grid, _MAX_BLOCKS), _extents("block", block, _MAX_THREADS)
        if (threads := block[0] * block[1] * block[2]) > launcher.max_threads:
            raise ArgumentError(
                f"block has {threads} threads, and this kernel can run {launcher.max_threads} at most: use fewer"
            )
        return grid, block, whole_number("shared_mem", shared, most=launcher.max_shared)


compiled_for = functools.lru_cache(MAX_KERNELS)(CompiledKernel)


def _load(backend: Any, source: Source) -> tuple[Any, int]:
    """The kernel's launcher, and the architecture that it was compiled for."""
    if backend.device == "cpu":
        raise StateError(
            f"{source.name}: a Kernel needs a GPU, and the pool is on the host: use configure(device=0), "
            "or write this step with transform"
        )
    from poolalgo.backends.cuda.user_kernels import Launcher

    return Launcher(backend, source), backend.architecture


def _extents(name: str, extents: Any, most: Shape) -> Shape:
    if not isinstance(extents, tuple):
        return whole_number(name, extents, 1, most[0]), 1, 1
    if not 1 <= len(extents) <= 3:
        raise ArgumentError(f"{name} has {len(extents)} dimensions: give 1 to 3")
    return tuple(whole_number(f"{name}[{axis}]", n, 1, most[axis]) for axis, n in enumerate((*extents, 1, 1)[:3]))
