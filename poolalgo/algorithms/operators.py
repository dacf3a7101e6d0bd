"""The `op`, `init` and `dtype` of a reduction or a scan.

dtypes = call.table("values", values)
choice = take_operator(call, values, dtypes, op, init, dtype, out)      # After all other operands.
return call.run(planner, out, choice)

def planner(plan, values, *taken):          # Operands, then `choice`; your own options may follow it.
    op = Operator(plan, values, taken)
    result = plan.result(Form.of(*op.dtypes, is_tuple=values.is_tuple), ...)
    launch(op=op, input=op.reading(values), out=op.writing(result), ...)   # `operation` in kernels/operators.cuh.

    def on_host(note, values, *taken):
        host = op.on_host(taken)
        return [host.finish(host.scan(host.lift(values)))]
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from poolalgo.algorithms.host_operators import HostMean, HostOperator
from poolalgo.backends.declarations import Argument, row, struct
from poolalgo.backends.dtypes import DType, as_dtype, c_name, is_float, is_number, to_word
from poolalgo.dispatch.call import Call
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning import computed
from poolalgo.planning.operands import Column, Function, Scalar, Table, check_cast, number
from poolalgo.planning.plan import Plan

# By the names that NumPy and `op_name` in C++ share.
UFUNCS = {
    "sum": "add",
    "prod": "multiply",
    "min": "minimum",
    "max": "maximum",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
_COUNT = np.dtype(np.uint32)
_ON_BOOLS = {"maximum": "bitwise_or", "minimum": "bitwise_and"}


class Choice(NamedTuple):
    """What the signature must hold besides the operands."""

    name: str | None  # None for a function.
    dtype: DType | tuple[DType, ...] | None


def take_operator(
    call: Call,
    values: Any,
    dtypes: tuple[DType, ...],
    op: Any,
    init: Any = None,
    dtype: Any = None,
    out: Any = None,
    *,
    needs_init: bool = True,
    names: Collection[str] = UFUNCS,
) -> Choice:
    """Give `call` the function, if any, and a scalar for each column of `init`. `out` is where the totals go."""
    if dtype is not None:
        name = f"{call.name}: dtype"
        dtype = tuple(as_dtype(each, name) for each in dtype) if isinstance(dtype, tuple) else as_dtype(dtype, name)
    if isinstance(op, str) and op in names:
        choice = Choice(op, dtype)
    elif callable(op):
        if init is None and needs_init:
            raise ArgumentError(f"{call.name}: op is a function, so it needs init: the result for no items")
        wanted = dtypes
        if dtype is not None:
            wanted = dtype if isinstance(dtype, tuple) else (dtype,) * len(dtypes)
        elif out is not None:
            wanted = call.another().table("out", out)
        if len(wanted) != len(dtypes) or not all(map(is_number, wanted)):
            wanted = dtypes  # The planner refuses the call, and says why.
        types = tuple(map(computed_in, wanted))
        is_tuple = isinstance(getattr(values, "dtype", values), tuple)
        take_combiner(call, op, (types, types) if is_tuple else types * 2)
        choice = Choice(None, dtype)
    else:
        error = ArgumentError if isinstance(op, str) else ArgumentTypeError
        raise error(f"{call.name}: op is {op!r:.40}; give one of {', '.join(names)}, or a function of two values")
    if isinstance(init, tuple):
        if len(init) != len(dtypes) or any(item is None for item in init):
            raise ArgumentError(f"{call.name}: init must have a value for each of the {len(dtypes)} columns of values")
        for index, item in enumerate(init):
            call.scalar(f"init[{index}]", item)
    elif init is not None:
        for _ in dtypes:
            call.scalar("init", init)
    return choice


def part_of(out: Any, index: int) -> Any:
    """Of the `out` of a call with two parts. None if it has no such part, which the call then refuses."""
    parts = tuple(out) if isinstance(getattr(out, "dtype", out), tuple) else ()
    return parts[index] if len(parts) == 2 else None


def take_combiner(call: Call, op: Any, parameters: tuple[Any, ...]) -> None:
    program = call.function("op", op, parameters)
    if program.needs_real_rows or {"table", "stream"} & {*program.kinds}:
        raise ArgumentTypeError(
            f"{call.name}: op runs in any order and any number of times, so it cannot look up, draw or loop: "
            "do that in a mapped of the values"
        )


class Operator:
    """`dtypes` are the result's, and `accumulators` those that the work is done in. `part` is the totals' in `out`."""

    def __init__(self, plan: Plan, values: Table, taken: Sequence[Any], part: int = 0) -> None:
        self.name, asked = next(item for item in taken if isinstance(item, Choice))
        is_bitwise = self.name in ("and", "or", "xor")
        values.require(ndim=None, kinds="biu" if is_bitwise else "biuf")
        self.dtypes = plan.dtypes([usual_result(self.name, dtype) for dtype in values.dtypes], asked, part)
        if is_bitwise and any(map(is_float, self.dtypes)):
            raise ArgumentTypeError(f"op={self.name!r} cannot give floats: make out or dtype an integer type")
        self.accumulators = tuple(map(computed_in, self.dtypes))
        self._function: Function | None = None if self.name else taken[0]
        scalars = [item for item in taken if isinstance(item, Scalar)]
        self._init = [scalar.cast(dtype) for scalar, dtype in zip(scalars, self.dtypes, strict=False)]
        self.has_init = bool(scalars)
        self._ufuncs = [_ufunc(self.name, dtype) for dtype in self.dtypes] if self.name else []
        if self._function:
            returned = self._function.dtypes
            if len(returned) != len(self.dtypes):
                raise ArgumentError(f"op returns {len(returned)} values, and must return {len(self.dtypes)}")
            for source, target in zip(returned, self.accumulators, strict=True):
                check_cast("keeping op's result in the type of its operands", source, target)

    @property
    def argument(self) -> Argument:
        if self._function:
            combine = struct("function_op<{function}>", function=self._function)
        else:
            names = ", ".join(f"op_name::{ufunc}" for ufunc in self._ufuncs)
            identities = map(_identity, self._ufuncs, self.accumulators)
            combine = struct(f"named_op<{names}>", identities=list(map(to_word, identities)))
        value = ", ".join(c_name(self._kernel_type(dtype)) for dtype in self.accumulators)
        init = row(*map(self._initial, range(len(self.dtypes))))
        kind = f"operation<row<{value}>, {{combine}}, {{init}}>"
        return struct(kind, combine=combine, init=init, has_init=self.has_init)

    def reading(self, values: Table) -> Table:
        """`values` as the kernel takes them: unsigned, unless the conversion needs their sign."""
        columns = []
        for column, into in zip(values, self.accumulators, strict=False):
            only_bits = column.dtype.kind == "b" or (not is_float(into) and column.dtype.itemsize >= into.itemsize)
            columns.append(_retyped(column, _unsigned(column.dtype)) if only_bits else column)
        return values.with_columns(columns)

    def tile_input(self, values: Table) -> tuple[Argument, tuple[DType, ...]]:
        """Readable `values` for a single-pass kernel, and the dtypes that its tiles are cut to."""
        values = self.reading(values)
        return computed.reader(values), computed.tiled_dtypes(values, self.accumulators)

    def writing(self, result: Table) -> Table:
        """A table of `dtypes` as the kernel takes it."""
        return result.with_columns([_retyped(column, self._kernel_type(column.dtype)) for column in result])

    def on_host(self, taken: Sequence[Any]) -> HostOperator:
        """The NumPy version, from the operands that the host version got for `taken`."""
        function, init = (taken[0], taken[1:]) if self._function else (None, taken)
        initial = init or [self._default_initial(index) for index in range(len(self.dtypes))]
        ufuncs = [getattr(np, ufunc) for ufunc in self._ufuncs]
        return HostOperator(ufuncs, function, initial, self.accumulators, self.dtypes)

    def _kernel_type(self, dtype: DType) -> DType:
        """Unsigned wherever only bits matter, so that types share kernels."""
        keeps = self.name is None or is_float(dtype) or (self.name in ("min", "max") and dtype.kind == "i")
        return dtype if keeps else _unsigned(dtype)

    def _default_initial(self, index: int) -> np.generic:
        dtype = self.dtypes[index]
        value: np.generic = dtype.type(0) if self.name in (None, "sum") else _identity(self._ufuncs[index], dtype)
        return value

    def _initial(self, index: int) -> Argument:
        dtype = self._kernel_type(self.dtypes[index])
        return self._init[index].as_type(dtype) if self._init else number(dtype, to_word(self._default_initial(index)))


class Mean(Operator):
    """`mean` in C++: sums, with one more accumulator that counts."""

    def __init__(self, plan: Plan, values: Table, taken: Sequence[Any], part: int) -> None:
        usual = [dtype if is_float(dtype) else np.dtype(np.float64) for dtype in values.require(ndim=None).dtypes]
        dtypes = plan.dtypes(usual, taken[0].dtype, part)
        counted = values.with_columns([*values, Column(_COUNT, (), None)])
        super().__init__(plan, counted, [Choice("sum", (*map(computed_in, dtypes), _COUNT))])
        self._sums, self.dtypes = super().argument, dtypes

    @property
    def argument(self) -> Argument:
        return self._sums._replace(type=f"mean<{self._sums.type}>")

    def on_host(self, taken: Sequence[Any]) -> HostOperator:
        return HostMean(
            [np.add] * len(self.accumulators), None, [0] * len(self.accumulators), self.accumulators, self.dtypes
        )


def usual_result(name: str | None, dtype: DType) -> DType:
    if name in ("sum", "prod") and not is_float(dtype):
        return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
    return dtype


def computed_in(dtype: DType) -> DType:
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize == 2 else dtype


def _ufunc(name: str, dtype: DType) -> str:
    return _ON_BOOLS.get(UFUNCS[name], UFUNCS[name]) if dtype.kind == "b" else UFUNCS[name]


def _identity(ufunc: str, dtype: DType) -> np.generic:
    value: Any
    if ufunc in ("minimum", "maximum"):
        limits = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        value = limits[ufunc == "minimum"]
    else:
        value = {"add": -0.0, "multiply": 1, "bitwise_and": -1}.get(ufunc, 0)
    identity: np.generic = np.array([value]).astype(dtype)[0]
    return identity


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _retyped(column: Column, dtype: DType) -> Column:
    return Column(dtype, column.shape, column.address, column.strides)
