"""A C++ kernel on one device: its parameters, how a call's arguments are taken in, and the planner of a launch."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.backends.compiler import Source
from poolalgo.backends.interface import Backend, Launch, Shape
from poolalgo.dispatch.pool_call import PoolCall
from poolalgo.errors import ArgumentError, CudaError
from poolalgo.planning.layouts import Arrays
from poolalgo.planning.plan import Plan
from poolalgo.user_kernels.pointers import words_of
from poolalgo.user_kernels.shapes import MAX_THREADS, check_block
from poolalgo.user_kernels.signature import POINTER, VALUE, VECTOR, parameters_of
from poolalgo.user_kernels.values import converter

MAX_KERNELS = 256
_FEW_REGISTERS = "--maxrregcount=64"  # Any block has room for so many.


class CompiledKernel:
    def __init__(self, source: Source, backend: Backend) -> None:
        self._source, self._backend, limits = source, backend, backend.kernel_limits(source)
        self.max_threads, self._max_shared = limits.threads, limits.shared_bytes
        # For each parameter: its name, its converter if it is taken by value, whether it is written, and its type.
        self._intake: list[tuple[str, Any, bool, Any]] = []
        for index, parameter in enumerate(parameters_of(source, limits.architecture)):
            if parameter.size != limits.parameter_size(index):
                raise CudaError(f"{source.name}: the compiler and the driver disagree on the size of parameter {index}")
            name = f"args[{index}]"
            convert = converter(f"{source.name}: {name}", parameter.items[0]) if parameter.form == VALUE else None
            self._intake.append((name, convert, not all(item.is_const for item in parameter.items), parameter))
        self.parameter_count = len(self._intake)

    def for_block(self, threads: int, shared: int) -> "CompiledKernel":
        options = self._source.options
        if self.max_threads < threads <= MAX_THREADS[0] and not any("maxrregcount" in option for option in options):
            smaller = self._source._replace(options=(*options, _FEW_REGISTERS))
            return compiled_for(smaller, self._backend).for_block(threads, shared)
        check_block(threads, shared, self.max_threads, self._max_shared)
        return self

    def queue(self, call: PoolCall, args: Sequence[Any], shape: Shape) -> None:
        array_type = call.core.backend.array_type
        for x, (name, convert, written, parameter) in zip(args, self._intake, strict=False):
            if convert:
                call.numbers += convert(x)
            elif type(x) is not array_type and parameter.form == POINTER and _is_address(x):
                call.numbers.append(_address(call, name, x))
            else:
                call.memory(name, x, written)
        call.numbers += shape
        call.run(self, None, parts=0)

    def __call__(self, plan: Plan, *given: Arrays) -> Any:
        """Plan a launch. The call's numbers are the words of the other arguments, and then the launch's shape."""
        memory, parameters = {arrays.name: arrays for arrays in given}, []
        for name, _, written, parameter in self._intake:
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


def _is_address(x: Any) -> bool:
    """None, an integer, or CuPy's `array.data`."""
    is_integer = isinstance(x, int | np.int64 | np.uint64) and not isinstance(x, bool)
    return is_integer or x is None or type(x).__name__ == "MemoryPointer"


def _address(call: PoolCall, name: str, x: Any) -> int:
    if hasattr(x, "ptr"):
        call.arrays.append(x)
        return x.ptr
    address = int(x or 0)
    if not 0 <= address < 2**64:
        raise ArgumentError(f"{call.name}: {name} is out of range for an address: pass an array")
    if address and not isinstance(x, np.uint64):  # Other integers may be lengths in the wrong place.
        call.core.backend.check_address(f"{call.name}: {name}", address)
    return address
