"""A traced function, without the values of its scalars."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from poolalgo.backends.dtypes import DType
from poolalgo.expressions import device, host
from poolalgo.expressions.instructions import Instruction, needed


class Program:
    """`source` defines the C++ functor `name`; `evaluate` does the same work in NumPy."""

    __slots__ = ("dtypes", "is_tuple", "name", "reads", "source", "_code", "_results")

    def __init__(self, instructions: tuple[Instruction, ...], results: tuple[int, ...], is_tuple: bool) -> None:
        self.dtypes: tuple[DType, ...] = tuple(instructions[slot].dtype for slot in results)
        self.is_tuple = is_tuple
        self._code = needed(instructions, results)
        self._results = results
        self.name, self.source = device.functor(instructions, self._code, results)
        # The C++ does not show columns that are not numbers, but they move the positions that `evaluate` reads.
        self.reads = [entry.source for entry in self._code.values() if entry.op == "column"]

    def evaluate(self, columns: Sequence[NDArray[Any]], arguments: Sequence[Any]) -> tuple[NDArray[Any], ...]:
        """New arrays of the columns' shape. The 0-d arrays among `arguments` are read now."""
        return host.evaluate(self._code, self._results, columns, arguments)

    def __repr__(self) -> str:
        return f"<Program {self.name} -> {', '.join(dtype.name for dtype in self.dtypes)}>"
