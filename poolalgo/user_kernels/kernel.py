"""`Kernel` and `get_include`."""

from typing import Any

import numpy as np

from poolalgo.backends.compiler import INCLUDE
from poolalgo.backends.interface import Backend
from poolalgo.dispatch.call import Call
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.user_kernels.compiled import CompiledKernel, compiled_for
from poolalgo.user_kernels.signature import POINTER, described

_MAX_SHAPES = 256


def get_include() -> str:
    """The directory to put on a compiler's include path for <poolalgo/vector.cuh> and <poolalgo/sort.cuh>."""
    return str(INCLUDE)


class Kernel:
    """A `__global__` function in CUDA C++ `source`, compiled at its first call. `name` may be "scale<float>"."""

    def __init__(self, source: str, name: str) -> None:
        if not isinstance(source, str) or not isinstance(name, str):
            raise ArgumentTypeError(
                f"Kernel takes its source and name as str, not {type(source).__name__} and {type(name).__name__}: "
                "for a file, pass path.read_text()"
            )
        if not name.strip() or not name.isprintable():
            raise ArgumentError(f"name={name[:40]!r} does not name a kernel: call Kernel(source, 'my_kernel')")
        if "\0" in source:
            raise ArgumentError("source holds a NUL character, and must be C++ text")
        self._source = described(source, name)
        self._shapes: dict[tuple[Any, ...], tuple[CompiledKernel, Any]] = {}

    @property
    def name(self) -> str:
        return self._source.name

    def __call__(self, grid: Any, block: Any, args: Any, *, shared_mem: int = 0, stream: Any = None) -> None:
        """Queue the kernel on `grid` blocks of `block` threads: each an int, or a tuple of up to three.

        A pointer takes an array, a `poolalgo::vector` a Vector, and a `cuda::std::tuple<T*...>` a tuple of arrays.
        Python numbers take their parameter's type, and a struct is a NumPy record. Anything else is refused.
        """
        call = Call(self._source.name, stream)
        try:
            compiled, shape = self._shapes[call.core.backend, grid, block, shared_mem]
        except (KeyError, TypeError):
            compiled = None
        if compiled is None:
            compiled, shape = self._check_shape(call.core.backend, grid, block, shared_mem)
        if not isinstance(args, tuple | list):
            raise ArgumentTypeError(f"{self.name}: args is a {type(args).__name__}: pass a tuple, even of one item")
        if len(args) != len(compiled.intake):
            raise ArgumentTypeError(
                f"{self.name}: args has {len(args)} items, and the kernel takes {len(compiled.intake)}"
            )
        array_type = call.core.backend.array_type
        for x, (name, convert, written, parameter) in zip(args, compiled.intake, strict=False):
            if convert:
                call.numbers += convert(x)
            elif type(x) is not array_type and parameter.form == POINTER and _is_address(x):
                call.numbers.append(_address(call, name, x))
            else:
                call.memory(name, x, written)
        call.numbers += shape
        call.run(compiled, None, parts=0)

    def _check_shape(self, backend: Backend, grid: Any, block: Any, shared_mem: Any) -> tuple[CompiledKernel, Any]:
        compiled = compiled_for(backend, self._source)
        grid, block = (tuple(x) if isinstance(x, list) else x for x in (grid, block))
        try:
            found = compiled, compiled.launch_shape(grid, block, shared_mem)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"{self.name}: {error}") from None
        if len(self._shapes) >= _MAX_SHAPES:
            self._shapes.clear()
        self._shapes[backend, grid, block, shared_mem] = found
        return found

    def __repr__(self) -> str:
        return f"<Kernel {self.name!r}>"


def _is_address(x: Any) -> bool:
    """None, an integer, or CuPy's `array.data`."""
    is_integer = isinstance(x, int | np.int64 | np.uint64) and not isinstance(x, bool)
    return is_integer or x is None or type(x).__name__ == "MemoryPointer"


def _address(call: Call, name: str, x: Any) -> int:
    if hasattr(x, "ptr"):
        call.arrays.append(x)
        return x.ptr
    address = int(x or 0)
    if not 0 <= address < 2**64:
        raise ArgumentError(f"{call.name}: {name} is out of range for an address: pass an array")
    if address and not isinstance(x, np.uint64):  # Other integers may be lengths in the wrong place.
        call.core.backend.check_address(f"{call.name}: {name}", address)
    return address
