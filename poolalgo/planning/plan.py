"""What a planner works with."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from poolalgo.backends.declarations import Argument
from poolalgo.backends.dtypes import DType, as_dtype
from poolalgo.backends.interface import Backend
from poolalgo.errors import ArgumentError
from poolalgo.planning import moves
from poolalgo.planning.launches import Counter, Launches
from poolalgo.planning.layouts import Layout
from poolalgo.planning.operands import Column, Form, Length, Table, check_cast
from poolalgo.planning.results import Results
from poolalgo.planning.values import Ref, Sizes

Columns = tuple[Any, ...]  # NumPy arrays.
Note = Callable[..., None]  # Takes a Fault, the bad value and, if there is one, the bound that it broke.

HostVersion = Callable[..., Sequence[Columns]]
"""Takes a `Note` for faults and then the operands, and returns the columns of each part of the result.

A table arrives as a tuple of its columns' valid rows, a scalar as a NumPy scalar, a length as an int, and a function as
a callable from columns to a tuple of columns. It serves many lengths, so it must not use the planner's.
"""


class Truncated(NamedTuple):
    """A host version's one column, cut to the result's capacity from `total` rows."""

    column: Any
    total: int


class Plan(Launches):
    """Scratch and launches (see `Launches`), and the lengths and results that they work on."""

    planner: Callable[..., HostVersion]
    operands: Sequence[Any]
    options: Sequence[Any]
    host_version: HostVersion
    numbers: Iterator[Ref]  # The call's numbers that no operand stands for.
    is_opaque = False  # Whether its kernels may touch memory that it does not know of.

    def __init__(
        self,
        name: str,
        backend: Backend,
        arguments: int,
        sizes: Sizes,
        debug: bool,
        outs: Sequence[list[Layout] | None],
    ) -> None:
        super().__init__(name, backend, arguments, sizes, debug)
        self.outputs: list[Layout] = []
        self.checks: list[Length] = []
        self.inputs: dict[Column, Layout] = {}
        self.tables: dict[str, list[Layout]] = {}
        self.lengths: dict[str, Length] = {}
        self.results = Results(self, outs, self.inputs)
        self._outs = outs

    def run(self, planner: Callable[..., HostVersion], operands: Sequence[Any], options: Sequence[Any]) -> None:
        self.planner, self.operands, self.options = planner, operands, options
        self.host_version = planner(self, *operands, *options)
        self.checks = self._lengths_to_check()
        self.results.deliver(self.checks)
        self.outputs += [layout for part in self.results.parts for layout in part.layouts]

    def take_column(self, layout: Layout, strided: bool = False) -> Column:
        """An input as kernels can read it: itself, or a contiguous copy."""
        column = layout.column
        if column.strides is not None and not strided:
            column = self.scratch(layout.dtype, layout.shape)
            moves.move(self, Length(column.capacity), layout.column, column)
        self.inputs[column] = layout
        return column

    def take_table(self, name: str, layouts: list[Layout], is_tuple: bool, strided: bool) -> Table:
        self.tables[name] = layouts
        columns = tuple(self.take_column(layout, strided) for layout in layouts)
        return Table(name, columns, self._join([name]), is_tuple)

    def rows(self, *operands: Any) -> Length:
        """The common length of the tables among `operands`, which match row by row."""
        return self._join([operand.name for operand in operands if isinstance(operand, Table)])

    def _join(self, names: Sequence[str]) -> Length:
        layouts = [layout for name in names for layout in self.tables[name]]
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
        self.lengths |= dict.fromkeys(names, rows)
        return rows

    def _fold(self, capacity: int, counts: tuple[Ref, ...]) -> tuple[Ref, ...]:
        if len(counts) <= 2:
            return ()
        while len(counts) > 2:
            least = self.scratch("i8", 1).address
            self.add_count_update(Length(capacity, counts[:2]), [Counter(least, None, capacity)])
            counts = (least, *counts[2:])
        return counts

    def _lengths_to_check(self) -> list[Length]:
        """Those whose counts could disagree with each other, or with a plain array's length."""
        unsure = [
            rows
            for name, rows in self.lengths.items()
            if len(rows.counts) > 1 or any(c.counted and c.shape[0] > rows.capacity for c in self.tables[name])
        ]
        return list(dict.fromkeys(unsure))

    def dtypes(self, usual: Sequence[DType], asked: Any = None, part: int = 0) -> tuple[DType, ...]:
        """The dtypes of a computed result: `asked` (the dtype= option), else those of `out`, else the usual ones."""
        given = self._outs[part]
        if asked is not None:
            chosen = [as_dtype(dtype) for dtype in (asked if isinstance(asked, tuple) else [asked] * len(usual))]
        else:
            chosen = [layout.dtype for layout in given] if given else list(usual)
        if len(chosen) != len(usual):
            raise ArgumentError(
                f"{'out' if asked is None else 'dtype'} has {len(chosen)} columns, and the result has {len(usual)}"
            )
        for source, target in zip(usual, chosen, strict=True):
            check_cast("out" if asked is None else "dtype", source, target)
        return tuple(chosen)

    def result(
        self,
        form: Form,
        rows: Length,
        *,
        over: Table | None = None,
        over_any: Sequence[Table] = (),
        is_0d: bool = False,
    ) -> Table:
        """The next part of the result, with a length that is known before the launches; a Vector if `rows` has counts.

        The launches must be right if a column is the same memory as its counterpart in `over`, or as any column in
        `over_any`; only for `over` may the planner look whether it is. An `out` that is any other input is written
        through scratch.
        """
        anywhere = [column for table in over_any for column in table]
        return self.results.of_length(form, rows, _reusable(form, over, anywhere), anywhere, is_0d)

    def dynamic_result(
        self, capacity: int, *forms: Form, over: Sequence[Table | None] = (), is_vector: bool = True
    ) -> tuple[Argument, list[Table]]:
        """The next parts of the result, with one length that a kernel finds and commits to the returned sink.

        Kernels write only the rows below `sink.capacity`. With `over` (as in `result`, one for each form, but with no
        looking) the sink may hold an input's count, so commit only when all blocks have read that. Later launches can
        use a table's `length`. Without `is_vector` the length must come to `capacity`, and new results are arrays.
        """
        tables = [*over, *[None] * (len(forms) - len(over))]
        reusable = [_reusable(form, table, ()) for form, table in zip(forms, tables, strict=True)]
        return self.results.dynamic_result(forms, capacity, is_vector, reusable)


def _reusable(form: Form, over: Table | None, anywhere: Sequence[Column]) -> list[list[Column]]:
    return [[*(over.columns[index : index + 1] if over else ()), *anywhere] for index in range(len(form.dtypes))]
