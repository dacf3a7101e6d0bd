"""A traced function, without the values of its scalars."""

import functools
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from poolalgo.runtime.dtypes import DType
from poolalgo.tracing import device, host
from poolalgo.tracing.instructions import Instruction, needed


class Program:
    """`source` defines the C++ functor `name`; `evaluate` does the same work in NumPy."""

    __slots__ = ("dtypes", "is_tuple", "name", "reads", "source", "_code", "_results", "_identity")

    def __init__(self, instructions: tuple[Instruction, ...], results: tuple[int, ...], is_tuple: bool) -> None:
        self.dtypes: tuple[DType, ...] = tuple(instructions[slot].dtype for slot in results)
        self.is_tuple = is_tuple
        self._code = needed(instructions, results)
        self._results = results
        self.name, self.source = device.functor(instructions, self._code, results)
        # The C++ does not show columns that are not numbers, but they move the positions that `evaluate` reads.
        self.reads = [entry.source for entry in self._code.values() if entry.op == "column"]
        self._identity = f"{self.name} {is_tuple} {self.reads}"

    def evaluate(self, columns: Sequence[NDArray[Any]], arguments: Sequence[Any]) -> tuple[NDArray[Any], ...]:
        """New arrays of the columns' shape. The 0-d arrays among `arguments` are read now."""
        return host.evaluate(self._code, self._results, columns, arguments)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    def __repr__(self) -> str:
        return f"<Program {self.name} -> {', '.join(dtype.name for dtype in self.dtypes)}>"


# Different routes can lead to one program: a threshold may be an int on one call and a float on the next.
shared_program = functools.lru_cache(maxsize=1024)(Program)
