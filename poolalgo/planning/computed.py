"""Columns that kernels compute as they read them, and the C++ struct that does it."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from poolalgo.backends.declarations import Argument, Passable, struct
from poolalgo.backends.dtypes import DType, c_name, is_float, is_number
from poolalgo.backends.interface import Shape
from poolalgo.expressions.program import COSTLY, Program
from poolalgo.planning.operands import Column, Length, Table
from poolalgo.walks import reachable


class Broadcasting(NamedTuple):
    """In place of a Program, for a node that has no inputs and loads each item from where it is."""

    dtypes: tuple[DType, ...]
    reads: Sequence[int] = ()
    may_fault: bool = False
    needs_real_rows: bool = True
    cost: int = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A function of each item of some `rows`. Its inputs may be computed too."""

    function: Argument
    program: Program | Broadcasting
    inputs: Sequence[Column]
    shape: Shape
    rows: Length
    faults: Argument

    @property
    def outputs(self) -> tuple[Column, ...]:
        return tuple(Column(dtype, self.shape, Output(self, at)) for at, dtype in enumerate(self.program.dtypes))

    @functools.cached_property
    def may_fault(self) -> bool:
        return self.program.may_fault or any(x.is_computed and x.address.node.may_fault for x in self.inputs)

    @functools.cached_property
    def needed(self) -> list[Column]:
        """The inputs that it reads, and those whose faults must not be lost."""
        reads = self.program.reads
        return [x for at, x in enumerate(self.inputs) if at in reads or (x.is_computed and x.address.node.may_fault)]


class Output(NamedTuple):
    """What a computed column has in place of an address."""

    node: Node
    position: int


def nodes_of(columns: Iterable[Column]) -> list[Node]:
    """Those that reading the columns runs, each after its inputs."""
    found: dict[Node, None] = {}

    def visit(columns: Iterable[Column]) -> None:
        for column in columns:
            if column.is_computed and (node := column.address.node) not in found:
                visit(node.needed)
                found[node] = None

    visit(columns)
    return list(found)


def stored_of(columns: Iterable[Column]) -> list[Column]:
    """The columns in memory that those are made from, row by row."""
    found = reachable(columns, lambda column: column.address.node.inputs if column.is_computed else ())
    return [column for column in found if not column.is_computed]


def loaded(table: Table) -> list[Column]:
    """What a kernel loads for the table's rows."""
    if not (nodes := nodes_of(table)):
        return list(table)
    columns = [x for x in (*(x for node in nodes for x in node.needed), *table) if not x.is_computed]
    return list({_key(column): column for column in reversed(columns)}.values())[::-1]


def loaded_dtypes(table: Table) -> tuple[DType, ...]:
    return tuple(column.dtype for column in loaded(table))


def tiled_dtypes(table: Table, totals: Sequence[DType]) -> tuple[DType, ...]:
    """Those that a kernel's tiles are cut to. The tiles shape a float total, which must be that of the stored rows."""
    return table.dtypes if any(map(is_float, totals)) else loaded_dtypes(table) or table.dtypes


def is_costly(columns: Iterable[Column]) -> bool:
    return sum(node.program.cost for node in nodes_of(columns)) >= COSTLY


def reader(table: Table, *, is_inlined: bool = False) -> Argument:
    """The table as a kernel's input: see `columns` in detail/types.cuh.

    Most kernels would have dozens of copies of `map`, so they call a costly one. With `is_inlined` there are few.
    """
    if not (nodes := nodes_of(table)):
        return table.argument
    stored = loaded(table)
    places = {_key(column): index for index, column in enumerate(stored)}

    def item(column: Column) -> str:
        if column.is_computed:
            source = f"get<{column.address.position}>(r{nodes.index(column.address.node)})"
        else:
            source = f"get<{places[_key(column)]}>(in)"
        return f"ufunc::view<{c_name(column.dtype)}>({source})"

    def call(node: Node) -> str:
        items = (item(x) if x in node.needed else f"{c_name(x.dtype)}{{}}" for x in node.inputs if is_number(x.dtype))
        return f"const auto r{nodes.index(node)} = f{nodes.index(node)}({{{', '.join(items)}}}, index, faults);"

    members: dict[str, Passable] = {f"c{index}": column for index, column in enumerate(stored)}
    members |= {f"f{index}": node.function for index, node in enumerate(nodes)}
    types = [column.argument.type for column in stored] + [node.function.type for node in nodes]
    may_fault = any(node.may_fault for node in nodes)
    inlining = "__device__ __noinline__" if is_costly(table) and not is_inlined else "POOLALGO_DEVICE"
    lines = [
        *(f"  {type} {name};" for type, name in zip(types, members, strict=True)),
        "  fault_log faults;" if may_fault else "",
        f"  using row_type = row<{', '.join(map(c_name, table.dtypes))}>;",
        f"  using stored_type = columns<{', '.join(c_name(column.dtype) for column in stored)}>;",
        f"  static constexpr bool needs_real_rows = {sum(x.program.needs_real_rows for x in nodes)} > 0;",
        f"  POOLALGO_DEVICE stored_type stored() const {{ return {{{', '.join([*members][: len(stored)])}}}; }}",
        "  POOLALGO_DEVICE row_type load(i64 index) const { return map(stored().load(index), index); }",
        f"  {inlining} row_type map(stored_type::row_type in, i64 index) const {{",
        "" if may_fault else "    const fault_log faults{};",
        *(f"    {call(node)}" for node in nodes),
        f"    return {{{', '.join(map(item, table))}}};",
        "  }",
    ]
    body = "\n".join(lines)
    name = f"computed_{hashlib.sha256(body.encode()).hexdigest()[:20]}"
    argument = struct(name, **members, **({"faults": nodes[0].faults} if may_fault else {}))
    return argument._replace(definitions=(*argument.definitions, f"struct {name} {{\n{body}\n}};\n"))


def _key(column: Column) -> object:
    return column.address, column.dtype.itemsize
