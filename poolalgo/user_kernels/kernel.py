"""`Kernel` and `get_include`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from poolalgo.arrays.checks import whole_number
from poolalgo.backends import install
from poolalgo.backends.compiler import INCLUDE
from poolalgo.backends.interface import Backend, Shape
from poolalgo.dispatch.pool_call import PoolCall
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.extras import require
from poolalgo.storage import VectorBase
from poolalgo.user_kernels.compiled import compiled_for
from poolalgo.user_kernels.options import checked
from poolalgo.user_kernels.shapes import MAX_BLOCKS, block_threads, launch_extents
from poolalgo.user_kernels.signature import described

_THREADS_OVER_ROWS = 256  # A block of this many has room for the most registers that a thread can use.
_MAX_SHAPES = 256


class _Launcher(Protocol):
    """A kernel in either language, for one device."""

    parameter_count: int
    max_threads: int

    def for_block(self, threads: int, shared: int) -> "_Launcher":
        """Itself, or another build that can run such a block. It refuses one that none can."""

    def queue(self, call: PoolCall, args: Sequence[Any], shape: Shape) -> None:
        """Take the arguments in, check them, and run the call."""


def get_include() -> str:
    """The directory to put on a compiler's include path for <poolalgo/vector.cuh> and <poolalgo/sort.cuh>."""
    return str(INCLUDE)


class Kernel:
    """A `__global__` function in CUDA C++ `source`, compiled at its first call. `name` may be "scale<float>".

    `options` are NVRTC's, such as ("-DN=3", "--use_fast_math").
    """

    def __init__(self, source: str, name: str, *, options: Sequence[str] = ()) -> None:
        if not isinstance(source, str) or not isinstance(name, str):
            raise ArgumentTypeError(
                f"Kernel takes its source and name as str, not {type(source).__name__} and {type(name).__name__}: "
                "for a file, pass path.read_text()"
            )
        if not name.strip() or not name.isprintable():
            raise ArgumentError(f"name={name[:40]!r} does not name a kernel: call Kernel(source, 'my_kernel')")
        if "\0" in source:
            raise ArgumentError("source holds a NUL character, and must be C++ text")
        self._start(name, functools.partial(compiled_for, described(source, name, checked(options))))

    @classmethod
    def from_numba(cls, kernel: Any) -> Self:
        """A `numba.cuda.jit` kernel, to be launched as any other Kernel is. It takes arrays, numbers and Vectors."""
        require("numba_cuda", "numba")
        require("cupy", install.extra())
        from poolalgo.user_kernels.numba_kernels.launcher import launcher_for
        from poolalgo.user_kernels.numba_kernels.program import check_kernel

        check_kernel(kernel)
        made = cls.__new__(cls)
        made._start(kernel.py_func.__name__, functools.partial(launcher_for, kernel))
        return made

    def _start(self, name: str, launcher_for: Callable[[Backend], _Launcher]) -> None:
        self._name, self._launcher_for = name, launcher_for
        self._shapes: dict[tuple[Any, ...], tuple[_Launcher, Shape]] = {}

    @property
    def name(self) -> str:
        return self._name

    def __call__(self, grid: Any, block: Any, args: Any, *, shared_mem: int = 0, stream: Any = None) -> None:
        """Queue the kernel on `grid` blocks of `block` threads: each an int, or a tuple of up to three.

        A pointer takes an array, a `poolalgo::vector` a Vector, and a `cuda::std::tuple<T*...>` a tuple of arrays.
        Python numbers take their parameter's type, and a struct is a NumPy record. Anything else is refused.
        """
        self._queue(PoolCall(self._name, stream), grid, block, args, shared_mem)

    def over(self, rows: Any, args: Any, *, stream: Any = None) -> None:
        """Queue the kernel with a thread for each of `rows`: an int, or a Vector, whose count is not waited for.

        There are usually more threads than rows, even for none, so the kernel must test its index.
        """
        call = PoolCall(self._name, stream)
        threads = min(_THREADS_OVER_ROWS, self._launcher_for(call.core.backend).max_threads)
        rows = rows._rows.capacity if isinstance(rows, VectorBase) else rows
        try:
            rows = whole_number("rows", rows, most=MAX_BLOCKS[0] * threads)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"{self._name}: {error}; for a number on the device, pass a Vector") from None
        self._queue(call, -(-rows // threads) or 1, threads, args, 0)

    def _queue(self, call: PoolCall, grid: Any, block: Any, args: Any, shared_mem: Any) -> None:
        try:
            launcher, shape = self._shapes[call.core.backend, grid, block, shared_mem]
        except (KeyError, TypeError):
            launcher = None
        if launcher is None:
            launcher, shape = self._check_shape(call.core.backend, grid, block, shared_mem)
        if not isinstance(args, tuple | list):
            raise ArgumentTypeError(f"{self.name}: args is a {type(args).__name__}: pass a tuple, even of one item")
        if len(args) != launcher.parameter_count:
            raise ArgumentTypeError(
                f"{self.name}: args has {len(args)} items, and the kernel takes {launcher.parameter_count}"
            )
        launcher.queue(call, args, shape)

    def _check_shape(self, backend: Backend, grid: Any, block: Any, shared_mem: Any) -> tuple[_Launcher, Shape]:
        launcher = self._launcher_for(backend)
        grid, block = (tuple(x) if isinstance(x, list) else x for x in (grid, block))
        try:
            extents = launch_extents(grid, block)
            found = launcher.for_block(block_threads(extents), shared_mem), (*extents, int(shared_mem))
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"{self.name}: {error}") from None
        if len(self._shapes) >= _MAX_SHAPES:
            self._shapes.clear()
        self._shapes[backend, grid, block, shared_mem] = found
        return found

    def __repr__(self) -> str:
        return f"<Kernel {self.name!r}>"
