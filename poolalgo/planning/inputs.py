"""The part of a plan that takes inputs as kernels can read them, and matches their lengths."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from poolalgo.backends.declarations import Word, struct
from poolalgo.backends.dtypes import c_name, is_number
from poolalgo.backends.interface import Shape
from poolalgo.errors import ArgumentError
from poolalgo.expressions import Program, trace
from poolalgo.planning import computed, moves
from poolalgo.planning.computed import Broadcasting, Node
from poolalgo.planning.launches import Counter, Launches
from poolalgo.planning.layouts import Drawn, Formula, FunctionArgument, Given, Layout, layouts_of, row_columns
from poolalgo.planning.operands import Column, Function, Length, Table
from poolalgo.planning.places import places, steps_within
from poolalgo.planning.values import Ref

MIN_COSTLY_TILED_ROWS = 1 << 20  # Fewer make too few tiles to fill the GPU, so it is quicker to store them first.


class Inputs(Launches):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.inputs: dict[Column, Layout] = {}
        self.given: dict[Column, Given] = {}  # What the host back end reads for a column.
        self.tables: dict[str, list[Given]] = {}
        self.lengths: dict[str, Length] = {}
        self.draws: dict[Ref, list[Layout]] = {}  # A state for each draw, by its address.
        self._mapped_checks: dict[Length, Ref] = {}
        self._nodes: dict[Formula, Node] = {}
        self._stored: dict[Node, tuple[Column, ...]] = {}

    def take_column(self, given: Given, strided: bool = False, is_computed: bool = False) -> Column:
        """An input as kernels can read it: itself, or a contiguous copy."""
        if isinstance(given, Layout):
            column = given.column
            if column.strides is not None and not strided:
                column = self.scratch(given.dtype, given.shape)
                moves.move(self, Length(column.capacity), given.column, column)
            self.inputs[column] = given
        else:
            column = self._node(given.formula).outputs[given.position]
            column = column if is_computed else self._store(column)
        self.given[column] = given
        return column

    def take_table(self, name: str, given: list[Given], is_tuple: bool, strided: bool, is_computed: bool) -> Table:
        self.tables[name] = given
        columns = tuple(self.take_column(each, strided, is_computed) for each in given)
        return Table(name, columns, self.rows(name), is_tuple)

    def take_function(self, name: str, program: Program, arguments: Sequence[FunctionArgument]) -> Function:
        words: list[Word] = []
        for kind, argument in zip(program.kinds, arguments, strict=True):
            if isinstance(argument, Ref):
                words.append(argument)
            elif isinstance(argument, Drawn):
                words += self.take_column(argument.state).address, argument.offset
                self.draws.setdefault(argument.state.address, []).append(argument.state)
            elif kind == "table":
                table = self.take_table(f"table {len(self.tables)}", [argument], False, False, False)
                if len(shape := table.columns[0].shape) != 1:
                    raise ArgumentError(f"{name} looks up a table of shape {shape}: ravel it, and compute the index")
                words += table.columns[0].address, *table.length.argument.words
            else:
                words.append(self.take_column(argument).address)
        self.faults(are_possible=program.may_fault)
        return Function(name, program, tuple(words), arguments)

    # Computed columns

    def applied(self, function: Function, inputs: Table, rows: Length) -> Table:
        """The function of each row, as computed columns."""
        shape, faults = (rows.capacity, *inputs.shape[1:])[: len(inputs.shape)], self.faults(are_possible=False)
        node = Node(function.argument, function.program, self.readable(inputs, rows).columns, shape, rows, faults)
        return Table(function.name, node.outputs, rows, function.program.is_tuple)

    def mapped(self, fn: Callable[..., Any], inputs: Table) -> Table:
        """The same for a planner's own function, which uses nothing but its parameters and numbers."""
        program, words = trace(fn, inputs.dtypes, self.name)
        return self.applied(Function(inputs.name, program, tuple(words), ()), inputs, inputs.length)

    def broadcast(self, table: Table, shape: Shape) -> Table:
        """The columns in that shape, which has the table's rows."""
        return table.with_columns([self._broadcast(column, shape, table.length) for column in table])

    def _broadcast(self, column: Column, shape: Shape, rows: Length) -> Column:
        steps, dtype = steps_within(column.shape, shape), column.dtype
        if len(column.shape) == len(shape) and steps == steps_within(shape, shape) and column.row_shape == shape[1:]:
            return column
        column = self._store(column) if column.is_computed else column
        if not is_number(dtype):
            strides = tuple(step * dtype.itemsize for step in steps)
            moves.move(self, rows, Column(dtype, shape, column.address, strides), copy := self.scratch(dtype, shape))
            return copy
        function = struct(f"broadcast<{c_name(dtype)}, {{places}}>", items=column, places=places(shape, steps))
        return Node(function, Broadcasting((dtype,)), (), shape, rows, self.faults(are_possible=False)).outputs[0]

    def readable(self, table: Table, rows: Length, *, in_tiles: bool = False, skips_rows: bool = False) -> Table:
        """The table for a kernel that reads `rows` of it. It is stored if a fault in another row could be lost."""
        if in_tiles and computed.is_costly(table) and rows.capacity < MIN_COSTLY_TILED_ROWS:
            return self.stored(table)
        nodes = [column.address.node for column in table if column.is_computed]
        return self.stored(table) if any(x.may_fault and (skips_rows or x.rows != rows) for x in nodes) else table

    def stored(self, table: Table) -> Table:
        """With its computed columns in scratch."""
        return table.with_columns([self._store(column) if column.is_computed else column for column in table])

    def _store(self, column: Column) -> Column:
        node: Node = column.address.node
        if node not in self._stored:
            source = Table("mapped", node.outputs, node.rows)
            target = source.with_columns([self.scratch(x.dtype, x.shape) for x in source])
            moves.store(self, node.rows, source, target)
            self._stored[node] = target.columns
        return Column(column.dtype, column.shape, self._stored[node][column.address.position].address)

    def _node(self, formula: Formula) -> Node:
        if formula not in self._nodes:
            unread = [at not in formula.program.reads and is_number(x.dtype) for at, x in enumerate(formula.columns)]
            columns = tuple(self.take_column(x, skip, True) for x, skip in zip(formula.columns, unread, strict=True))
            inputs = self.broadcast(
                Table("mapped", columns, self._join(layouts_of(formula.row_columns))), formula.shape
            )
            function = self.take_function("mapped", formula.program, formula.arguments)
            self._nodes[formula] = self.applied(function, inputs, inputs.length).columns[0].address.node
            if inputs.length.counts:
                self._mapped_checks.setdefault(inputs.length, formula.site)
        return self._nodes[formula]

    # Lengths

    def rows(self, *operands: Any) -> Length:
        """The common length of the tables among `operands`, which match row by row."""
        names = [x if isinstance(x, str) else x.name for x in operands if isinstance(x, Table | str)]
        rows = self._join(layouts_of([given for name in names for given in self.tables[name]]))
        self.lengths |= dict.fromkeys(names, rows)
        return rows

    def row_tables(self, *tables: Table) -> list[Table]:
        """Of tables that broadcast, those that match row by row."""
        columns = row_columns([given for table in tables for given in self.tables[table.name]])
        return [table for table in tables if self.tables[table.name][0] in columns]

    def scaled(self, rows: Length, factor: int) -> Length:
        """So many items for each row."""
        if factor == 1 or not rows.counts:
            return rows if factor == 1 else Length(rows.capacity * factor)
        items, sink = self.scratch_length(rows.capacity * factor)
        moves.commit(self, rows, sink, factor)
        return Length(items.capacity, rows.counts, items.counts)

    def flattened(self, table: Table, rows: Length) -> Table:
        """All items of those rows, of columns of one shape, as rows."""
        items = self.scaled(rows, math.prod(table.require_one_shape().shape[1:]))
        return Table(table.name, tuple(column.flat for column in table), items, table.is_tuple)

    def _join(self, layouts: Sequence[Layout]) -> Length:
        counts = tuple(dict.fromkeys(layout.counted.count for layout in layouts if layout.counted))
        for layout in layouts if not counts else ():
            if layout.column.capacity != layouts[0].column.capacity:
                raise ArgumentError(
                    f"{layouts[0].name} has {layouts[0].column.capacity} rows and {layout.name} has "
                    f"{layout.column.capacity}; they are matched row by row, so make them equally long"
                )
        capacity = min(layout.column.capacity for layout in layouts)
        rows = Length(capacity, counts, self._fold(capacity, counts))
        if rows.folded:  # Checked here, since a check at the first launch would come before the folds.
            self.add_count_update(rows)
        return rows

    def _fold(self, capacity: int, counts: tuple[Ref, ...]) -> tuple[Ref, ...]:
        if len(counts) <= 2:
            return ()
        while len(counts) > 2:
            least = self.scratch("i8", 1).address
            self.add_count_update(Length(capacity, counts[:2]), [Counter(least, None, capacity)])
            counts = (least, *counts[2:])
        return counts

    def lengths_to_check(self) -> list[tuple[Length, Ref | None]]:
        """Those whose counts could disagree with each other or with a plain array's length, and a `mapped`'s site."""
        unsure = [
            rows
            for name, rows in self.lengths.items()
            if len(rows.counts) > 1
            or any(x.counted and x.shape[0] > rows.capacity for x in layouts_of(self.tables[name]))
        ]
        return [*self._mapped_checks.items(), *((rows, None) for rows in dict.fromkeys(unsure))]
