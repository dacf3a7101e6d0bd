"""A kernel on one device: its parameters, the limits of its launches, and the planner of a launch."""

import functools
import itertools
from typing import Any

from poolalgo.arrays.checks import whole_number
from poolalgo.backends.compiler import Source
from poolalgo.backends.interface import Backend, Launch, Shape
from poolalgo.errors import ArgumentError, CudaError
from poolalgo.planning.layouts import Arrays
from poolalgo.planning.plan import Plan
from poolalgo.user_kernels.pointers import words_of
from poolalgo.user_kernels.signature import VALUE, VECTOR, parameters_of
from poolalgo.user_kernels.values import converter

MAX_KERNELS = 256
_MAX_BLOCKS = 2**31 - 1, 65535, 65535
_MAX_THREADS = 1024, 1024, 64


class CompiledKernel:
    def __init__(self, backend: Backend, source: Source) -> None:
        self._source, self._limits = source, backend.kernel_limits(source)
        # For each parameter: its name, its converter if it is taken by value, whether it is written, and its type.
        self.intake: list[tuple[str, Any, bool, Any]] = []
        for index, parameter in enumerate(parameters_of(source, self._limits.architecture)):
            if parameter.size != self._limits.parameter_size(index):
                raise CudaError(f"{source.name}: the compiler and the driver disagree on the size of parameter {index}")
            name = f"args[{index}]"
            convert = converter(f"{source.name}: {name}", parameter.items[0]) if parameter.form == VALUE else None
            self.intake.append((name, convert, not all(item.is_const for item in parameter.items), parameter))

    def launch_shape(self, grid: Any, block: Any, shared: Any) -> Shape:
        """Three extents each for the grid and the block, and the bytes of dynamic shared memory."""
        limits = self._limits
        grid, block = _extents("grid", grid, _MAX_BLOCKS), _extents("block", block, _MAX_THREADS)
        if (threads := block[0] * block[1] * block[2]) > limits.threads:
            raise ArgumentError(
                f"block has {threads} threads, and this kernel can run {limits.threads} at most: use fewer"
            )
        return *grid, *block, whole_number("shared_mem", shared, most=limits.shared_bytes)

    def __call__(self, plan: Plan, *given: Arrays) -> Any:
        """Plan a launch. The call's numbers are the words of the other arguments, and then the launch's shape."""
        memory, parameters = {arrays.name: arrays for arrays in given}, []
        for name, _, written, parameter in self.intake:
            if arrays := memory.get(name):
                faults = plan.faults(are_possible=parameter.form == VECTOR)
                parameters.append(words_of(parameter, arrays.layouts, arrays.is_tuple, faults))
                plan.inputs |= {layout.column: layout for layout in arrays.layouts}
                plan.outputs += arrays.layouts * written
            else:
                parameters.append([*itertools.islice(plan.numbers, -(-parameter.size // 8))])
        plan.is_opaque = True
        plan.add(Launch(self._source, [*itertools.islice(plan.numbers, 7)], parameters))


compiled_for = functools.lru_cache(MAX_KERNELS)(CompiledKernel)


def _extents(name: str, extents: Any, most: Shape) -> Shape:
    if not isinstance(extents, tuple):
        return whole_number(name, extents, 1, most[0]), 1, 1
    if not 1 <= len(extents) <= 3:
        raise ArgumentError(f"{name} has {len(extents)} dimensions: give 1 to 3")
    return tuple(whole_number(f"{name}[{axis}]", n, 1, most[axis]) for axis, n in enumerate((*extents, 1, 1)[:3]))
