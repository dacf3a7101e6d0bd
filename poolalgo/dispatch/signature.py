"""From a call's signature to a plan, on the first call that no plan serves.

A signature has one entry for each argument: (kind, name, detail, *leaves). A leaf describes one array but for its
length: (dtype, the shape of a row, strides, device, low bits of its address, a Vector's (index, width, raises) or
None). It is None itself for a number. Arrays take the call's first slots, three for a Vector's column, and numbers the
ones after them. A column of a `mapped` is a `MappedLeaf`, and a draw is its state's leaf and then a number.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from poolalgo.backends.dtypes import DType, as_dtype
from poolalgo.backends.interface import Backend
from poolalgo.expressions import Program
from poolalgo.planning.layouts import Arrays, Counted, Drawn, Formula, Layout, Mapping
from poolalgo.planning.operands import Scalar
from poolalgo.planning.plan import Plan
from poolalgo.planning.values import Ref, Sizes

TABLE, STRIDED, COMPUTED = 0, 1, 2  # A table's kind says which columns its planner can take as they are.
ARRAYS, FUNCTION, SCALAR, LENGTH, OUT, NONE = range(4, 10)
NOTHING = (NONE, "", None)


class MappedLeaf(NamedTuple):
    dtype: DType
    number: int  # That of its application, among the call's.
    position: int
    definition: tuple[Program, tuple[Any, ...], tuple[Any, ...]] | None  # With the leaves of its columns and arguments.


class Entry(NamedTuple):
    kind: int
    name: str
    detail: Any
    items: list[Any]  # What the leaves describe.


def new_plan(
    backend: Backend,
    debug: bool,
    name: str,
    signature: Sequence[Any],
    aliases: Sequence[int],
    numbers: int,
    sizes: Sizes,
    parts: int,
) -> tuple[Plan, list[Any]]:
    """An empty plan, and the operands for its planner."""
    addresses, number_slots, lengths = map(Ref, aliases), map(Ref, itertools.count(len(aliases))), iter(sizes.lengths)

    formulas: dict[int, Formula] = {}

    def function_arguments(name: str, program: Program, leaves: Sequence[Any]) -> list[Any]:
        items = (item(f"an array that {name} uses", leaf) for leaf in leaves)
        return [Drawn(next(items), next(items)) if kind == "stream" else next(items) for kind in program.kinds]

    def item(name: str, leaf: Any) -> Any:
        if leaf is None:
            return next(number_slots)
        if type(leaf) is MappedLeaf:
            if leaf.definition:
                program, columns, arguments = leaf.definition
                given = [item(name, column) for column in columns], function_arguments(name, program, arguments)
                formulas[leaf.number] = Formula(program, *given, next(number_slots))
            return Mapping(formulas[leaf.number], leaf.position)
        dtype, row_shape, strides, device, low_bits, vector = leaf
        shape = (next(lengths), *row_shape) if strides else ()
        if device != backend.device and (vector or 0 not in shape):
            backend.check_device(name, device)
        address = next(addresses)
        counted = vector and Counted(next(addresses), next(addresses), *vector)
        return Layout(name, as_dtype(dtype, f"{name}.dtype"), shape, strides, address, low_bits, counted)

    def entry(kind: int, name: str, detail: Any, *leaves: Any) -> Entry:
        items = function_arguments(name, detail, leaves) if kind == FUNCTION else [item(name, leaf) for leaf in leaves]
        return Entry(kind, name, next(lengths) if kind == LENGTH else detail, items)

    entries = [entry(*each) for each in signature]
    outs = [each.items or None for each in entries if each.kind == OUT] or [None] * parts
    plan = Plan(name, backend, len(aliases) + numbers, sizes, debug, outs)
    plan.numbers, plan.arguments = number_slots, [each for each in entries if each.kind != OUT]

    def operand(kind: int, name: str, detail: Any, items: list[Any]) -> Any:
        if kind < ARRAYS:
            return plan.take_table(name, items, detail, bool(kind & STRIDED), bool(kind & COMPUTED))
        if kind == ARRAYS:
            return Arrays(name, items, detail)
        if kind == FUNCTION:
            return plan.take_function(name, detail, items)
        if kind == SCALAR:
            return Scalar(name, items[0] if isinstance(items[0], Ref) else plan.take_column(items[0]))
        return detail

    return plan, [operand(*each) for each in plan.arguments]
