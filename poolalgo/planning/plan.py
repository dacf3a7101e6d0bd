"""What a planner works with."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from poolalgo.backends.declarations import Argument
from poolalgo.backends.dtypes import DType, as_dtype
from poolalgo.backends.interface import Backend
from poolalgo.errors import ArgumentError
from poolalgo.planning.computed import stored_of
from poolalgo.planning.inputs import Inputs
from poolalgo.planning.launches import Counter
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


class Plan(Inputs):
    """Scratch and launches (see `Launches`), what they read (see `Inputs`), and their results."""

    planner: Callable[..., HostVersion]
    arguments: Sequence[Any]  # The `signature.Entry`s that the operands stand for.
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
        self.checks: list[tuple[Length, Ref | None]] = []
        self.results = Results(self, outs, self.inputs)
        self._outs = outs

    def run(self, planner: Callable[..., HostVersion], operands: Sequence[Any], options: Sequence[Any]) -> None:
        self.planner, self.operands, self.options = planner, operands, options
        self.host_version = planner(self, *operands, *options)
        self.checks = self.lengths_to_check()
        self.results.deliver(self.checks)
        self.outputs += [layout for part in self.results.parts for layout in part.layouts]
        for states in self.draws.values():
            self.add_count_update(Length(len(states)), [Counter(states[0].address.plus(8), None, 0, adds=True)])
            self.outputs.append(states[0])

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

        The launches must be right if a column is the same memory as its counterpart in `over`, or as any column that
        `over_any` is made from; only for `over` may the planner look whether it is. An `out` that is any other input
        is written through scratch.
        """
        anywhere = stored_of(column for table in over_any for column in table)
        return self.results.of_length(form, rows, _reusable(form, over, anywhere), anywhere, is_0d)

    def dynamic_result(
        self,
        capacity: int,
        *forms: Form,
        over: Sequence[Table | None] = (),
        over_any: Sequence[Table] = (),
        is_vector: bool = True,
    ) -> tuple[Argument, list[Table]]:
        """The next parts of the result, with one length that a kernel finds and commits to the returned sink.

        Kernels write only the rows below `sink.capacity`. With `over` (one for each form) or `over_any`, as in
        `result` but with no looking, the sink may hold an input's count, so commit only when all blocks have read that.
        Later launches can use a table's `length`. Without `is_vector` the length must come to `capacity`, and new
        results are arrays.
        """
        tables = [*over, *[None] * (len(forms) - len(over))]
        anywhere = stored_of(column for table in over_any for column in table)
        reusable = [_reusable(form, table, anywhere) for form, table in zip(forms, tables, strict=True)]
        return self.results.dynamic_result(forms, capacity, is_vector, reusable)


def _reusable(form: Form, over: Table | None, anywhere: Sequence[Column]) -> list[list[Column]]:
    return [[*(over.columns[index : index + 1] if over else ()), *anywhere] for index in range(len(form.dtypes))]
