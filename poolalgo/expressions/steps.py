"""A tree of every sequence of operations traced so far: the tracer's one cache.

Many functions are traced again on each call, and nearly always do what they did before. So an operation's work
(promotion, casts, choosing how to pack its scalars) is done once and kept in a Step; a repeat is one dict look-up.
Steps never change but for their two dicts, where a race between threads only does the same work twice.
"""

import itertools
from typing import Any, NamedTuple, cast

import numpy as np

from poolalgo.backends.dtypes import DType, is_number
from poolalgo.errors import ArgumentTypeError
from poolalgo.expressions import scalars
from poolalgo.expressions.instructions import ARGUMENT_TYPES, COMPARISONS, Instruction
from poolalgo.expressions.program import Program
from poolalgo.expressions.promotion import Kind, resolve

Parameters = tuple[DType | tuple[DType, ...], ...]

MAX_STEPS = 1 << 15

roots: dict[Parameters, "Root"] = {}
_made = itertools.count(1)


class Operand(NamedTuple):
    """`origin` is the slot of a traced value, "scalar" or "array"."""

    origin: int | str
    kind: Kind


class Step:
    """One operation, after all those on the way from the root. Its value is in `slot`, with type `dtype`."""

    __slots__ = ("parent", "added", "size", "arguments", "slot", "dtype", "binders", "ended", "following", "programs")

    def __init__(self, parent: "Step | None") -> None:
        self.parent = parent
        self.added: list[Instruction] = []
        self.size: int = parent.size if parent else 0
        self.arguments: int = parent.arguments if parent else 0
        self.ended: tuple[range, ...] = parent.ended if parent else ()  # The slots of the loops' bodies so far.
        self.slot = -1
        self.dtype: DType = np.dtype(np.void)
        self.binders: list[scalars.Binder] = []  # One for each operand that is not a traced value.
        self.following: dict[tuple[Any, ...], Step] = {}
        self.programs: dict[tuple[Any, ...], Program] = {}
        count()

    def then(self, op: str, operands: list[Operand], target: DType | None) -> "Step":
        """A new step that applies `op`. `target` is the dtype that "view" gives, or that "result" converts to."""
        step = Step(self)
        if target is None:
            *dtypes, step.dtype = resolve(op, [operand.kind for operand in operands])
            step.slot = step._apply(op, operands, dtypes)
        else:
            step.dtype = target
            if op == "view":
                step.slot = step._convert(op, int(operands[0].origin), operands[0].kind, target)
            else:
                step.slot = step._apply(op, operands, [target])
        return step

    def then_exactly(self, op: str, dtype: DType, slots: tuple[int, ...]) -> "Step":
        """A new step that is just this instruction, with no promotion."""
        step = Step(self)
        step.dtype = dtype
        step.slot = step._argument(op, dtype) if op in ARGUMENT_TYPES else step._add(Instruction(op, dtype, slots))
        if op in ("end", "discard"):
            step.ended += (range(slots[0], step.slot),)
        return step

    def program(self, results: tuple[int, ...], is_tuple: bool, by_value: tuple[int, ...]) -> Program:
        """The program that ends here. The 0-d arrays at the positions `by_value` have been replaced by their bits."""
        count()
        path = [self]
        while path[-1].parent:
            path.append(path[-1].parent)
        instructions = tuple(
            entry._replace(op="scalar") if entry.op == "array" and entry.source in by_value else entry
            for step in reversed(path)
            for entry in step.added
        )
        program, start = Program(instructions, results, is_tuple), cast(Root, path[-1])
        return start.distinct.setdefault((program.name, is_tuple, program.used, *program.reads), program)

    def _apply(self, op: str, operands: list[Operand], dtypes: list[DType]) -> int:
        slots, excess = [], []
        for position, ((origin, kind), dtype) in enumerate(zip(operands, dtypes, strict=True)):
            weak_integer = kind is int and dtype.kind in "iu"
            if isinstance(origin, int):
                slots.append(self._convert("cast", origin, kind, dtype))
            elif origin == "array":
                self.binders.append(scalars.bind_array)
                slots.append(self._convert("cast", self._argument("array", kind), kind, dtype))
            else:
                slots.append(self._argument("scalar", dtype))
                if weak_integer and op in COMPARISONS:
                    self.binders.append(scalars.bind_compared(dtype))
                    excess.append(self._argument("scalar", np.dtype(np.int8)))
                elif weak_integer and position and op.startswith("clip"):
                    self.binders.append(scalars.bind_bound(dtype, upper=position == 2 or op == "clip_minimum"))
                else:
                    self.binders.append(scalars.bind_scalar(dtype))
        if op == "result":
            return slots[0]
        if excess and operands[0].kind is int:
            op, slots = _MIRRORED[op], slots[::-1]
        if op == "power" and self.dtype.kind not in "iu" and isinstance(operands[1].origin, str):
            op = "scalar_power"
        return self._add(Instruction(op.removeprefix("clip_"), self.dtype, (*slots, *excess)))

    def _convert(self, op: str, slot: int, source: DType, target: DType) -> int:
        return slot if source == target else self._add(Instruction(op, target, (slot,)))

    def _argument(self, op: str, dtype: DType) -> int:
        self.arguments += 1
        return self._add(Instruction(op, dtype, source=self.arguments - 1))

    def _add(self, instruction: Instruction) -> int:
        self.added.append(instruction)
        self.size += 1
        return self.size - 1


_MIRRORED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
    "equal": "equal",
    "not_equal": "not_equal",
}


class Root(Step):
    """The step before any operation: the columns, in its first slots."""

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(None)
        self.memos: dict[int, Any] = {}  # See memos.py.
        # One object for programs that do the same, as when a threshold is an int on one call and a float on the next.
        self.distinct: dict[tuple[Any, ...], Program] = {}
        for parameter in parameters:
            for dtype in parameter if isinstance(parameter, tuple) else (parameter,):
                self._add(Instruction("column", dtype, source=self.size))


def root(parameters: Parameters) -> Root:
    return roots.get(parameters) or roots.setdefault(parameters, Root(parameters))


def require_number(dtype: DType, what: str) -> DType:
    if not is_number(dtype):
        raise ArgumentTypeError(
            f"{what} has dtype {dtype}, which can be moved but not computed with; "
            "the function can use only bools, integers and floats of up to 64 bits"
        )
    return dtype


def count() -> None:
    # Starting afresh bounds the tree at no cost to a hit. A trace under way keeps its own path alive.
    if next(_made) % MAX_STEPS == 0:
        roots.clear()
