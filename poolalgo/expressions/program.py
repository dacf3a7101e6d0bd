"""A traced function, without the values of its scalars."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from poolalgo.backends.dtypes import DType
from poolalgo.expressions import device, host
from poolalgo.expressions.instructions import ARGUMENT_TYPES, CHECKS, DRAWS, SEARCHES, Instruction, needed
from poolalgo.expressions.promotion import LIBRARY_CALLS

COSTLY = 128  # Machine instructions for a row. Kernels take such functions a row or a few at a time.

_COSTS = dict.fromkeys(LIBRARY_CALLS | DRAWS, 32) | dict.fromkeys({"loop", *SEARCHES}, COSTLY)
_FREE = frozenset({"column", *ARGUMENT_TYPES})


class Program:
    """`source` defines the C++ functor `name`; `evaluate` does the same work in NumPy."""

    def __init__(self, instructions: tuple[Instruction, ...], results: tuple[int, ...], is_tuple: bool) -> None:
        self.dtypes: tuple[DType, ...] = tuple(instructions[slot].dtype for slot in results)
        self.is_tuple = is_tuple
        self._code = code = needed(instructions, results)
        self._results = results
        arguments = [slot for slot, entry in code.items() if entry.op in ARGUMENT_TYPES]
        self.used = tuple(code[slot].source for slot in arguments)  # Positions among all that the trace met.
        self.kinds = tuple(code[slot].op for slot in arguments)
        code |= {slot: code[slot]._replace(source=position) for position, slot in enumerate(arguments)}
        self.name, self.source = device.functor(instructions, code, results)
        # The C++ does not show columns that are not numbers, but they move the positions that `evaluate` reads.
        self.reads = [entry.source for entry in code.values() if entry.op == "column"]
        ops = [entry.op for entry in code.values()]
        self.may_fault = not CHECKS.isdisjoint(ops)
        self.needs_real_rows = self.may_fault or "loop" in ops  # So it must not see a tile's padding.
        self.cost = sum(_COSTS.get(op, 1) for op in ops if op not in _FREE)

    def evaluate(
        self, columns: Sequence[NDArray[Any]], arguments: Sequence[Any], note: host.Note | None = None
    ) -> tuple[NDArray[Any], ...]:
        """New arrays of the columns' shape. Among `arguments` a table is an array, and a draw its state and offset."""
        return host.evaluate(self._code, self._results, columns, arguments, note)

    def __repr__(self) -> str:
        return f"<Program {self.name} -> {', '.join(dtype.name for dtype in self.dtypes)}>"
