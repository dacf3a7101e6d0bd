"""The stand-ins that a traced function is called with."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from poolalgo.backends.dtypes import DType, as_dtype
from poolalgo.context import names_a_stream
from poolalgo.errors import ArgumentTypeError
from poolalgo.expressions.instructions import COMPARISONS
from poolalgo.expressions.operands import SCALAR_TYPES, describe, key_of
from poolalgo.expressions.promotion import SPECIAL, UFUNCS, Kind, ufunc_named
from poolalgo.expressions.steps import Operand, Step, require_number

# Nothing ever follows it, so a value that outlives its trace always reaches the check in `Tracer.apply`.
ENDED = Step(None)

ESCAPED = (
    "a traced value from another call is used here; "
    "it stands for one row of that call only, so pass its column to this call too"
)
OUT_OF_LOOP = "a value from the body of for_range is used after it; carry it in `init`, and use what for_range returns"
SUPPORTED = "use operators, numpy.where, numpy.clip, x.astype(dtype) and common ufuncs such as numpy.sqrt"

_CUPY_NAMES = {"true_divide": "divide", "mod": "remainder"}

FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # More of NumPy's, which other modules trace.


class _Current(threading.local):
    tracer: "Tracer | None" = None  # That of the function that is running.


current = _Current()


class Tracer:
    """One run of a function: where it is in the tree of steps, and the run-time arguments met so far."""

    maybe_scalars: tuple[int, ...] = ()  # Positions in `arguments`: see `tracer._unwrap_scalars`.
    weak: dict[int, Kind] = {}  # The slots that stand for Python numbers while a loop's types are found.
    tables: dict[int, "Value"] = {}  # By the id of each.

    def __init__(self, step: Step) -> None:
        self.step = step
        self.arguments: list[Any] = []

    def apply(self, op: str, operands: tuple[Any, ...], target: DType | None = None) -> "Value":
        key: list[Any] = [op] if target is None else [op, target]
        outside = []
        for operand in operands:
            kind = type(operand)
            if kind is Value:
                if operand._tracer is not self:
                    raise ArgumentTypeError(ESCAPED)
                key.append(operand._slot)
            else:
                key.append(kind if kind in SCALAR_TYPES else key_of(operand))
                outside.append(operand)
        step = self.step.following.get(tuple(key))
        if step is None:
            step = self.step.following[tuple(key)] = self._new_step(op, operands, target)
        if outside:
            before = len(self.arguments)
            try:
                for position, bind in enumerate(step.binders):
                    bind(self.arguments, outside[position])
            except Exception:
                del self.arguments[before:]  # The function may catch the error and go on.
                raise
        self.step = step
        return Value(self, step.slot, step.dtype)

    def convert(self, x: Any, dtype: DType | None = None) -> "Value":
        """A traced value, a number or a 0-d array as a traced value."""
        return self.apply("result", (x,), dtype)

    def emit(self, op: str, dtype: DType, *operands: "Value") -> "Value":
        """An instruction whose operands come from `convert` or `emit`, and have the right types already."""
        slots = tuple(operand._slot for operand in operands)
        if self.step is ENDED:
            raise ArgumentTypeError(ESCAPED)
        following, key = self.step.following, (None, op, dtype, slots)
        self.step = following.get(key) or following.setdefault(key, self.step.then_exactly(op, dtype, slots))
        return Value(self, self.step.slot, dtype)

    def argument(self, kind: str, dtype: DType, item: Any) -> "Value":
        value = self.emit(kind, dtype)
        self.arguments.append(item)
        return value

    def check_in_scope(self, x: "Value") -> None:
        if any(x._slot in body for body in self.step.ended):
            raise ArgumentTypeError(OUT_OF_LOOP)

    def _describe(self, x: Any) -> Operand:
        if type(x) is not Value:
            return describe(x)
        self.check_in_scope(x)
        return Operand(x._slot, self.weak.get(x._slot) or require_number(x.dtype, "a column"))

    def _new_step(self, op: str, operands: tuple[Any, ...], target: DType | None) -> Step:
        if self.step is ENDED:
            raise ArgumentTypeError(ESCAPED)
        described = list(map(self._describe, operands))
        if target is not None:
            require_number(target, "the conversion's result")
        return self.step.then(op, described, target)


def tracer_of(name: str, query: Any, out: Any, stream: Any) -> Tracer | None:
    """That of the running function, if the algorithm is asked for one row's look-up."""
    if (tracer := current.tracer) is None:
        return None
    if isinstance(query, tuple) or getattr(query, "ndim", 0) != 0 or hasattr(query, "capacity"):
        return None
    if out is not None or names_a_stream(stream):
        raise ArgumentTypeError(f"{name} gives one value for each row here: leave out out and stream")
    return tracer


def _unary(op: str) -> Callable[["Value"], "Value"]:
    def method(self: "Value") -> "Value":
        tracer = self._tracer
        step = tracer.step.following.get((op, self._slot))
        if step is None:
            return tracer.apply(op, (self,))
        tracer.step = step
        return Value(tracer, step.slot, step.dtype)

    return method


def _binary(op: str, *, reflected: bool = False) -> Callable[["Value", Any], Any]:
    """`Tracer.apply`, with a short cut for a step that is known and whose operands are of the usual types."""

    def method(self: "Value", other: Any) -> "Value":
        tracer = self._tracer
        kind = type(other)
        key = other._slot if kind is Value and other._tracer is tracer else kind
        step = tracer.step.following.get((op, key, self._slot) if reflected else (op, self._slot, key))
        if step is None:
            return tracer.apply(op, (other, self) if reflected else (self, other))
        if kind is not Value:
            step.binders[0](tracer.arguments, other)
        tracer.step = step
        return Value(tracer, step.slot, step.dtype)

    return method


def _operator(op: str) -> tuple[Callable[["Value", Any], Any], Callable[["Value", Any], Any]]:
    return _binary(op), _binary(op, reflected=True)


def _refuse(message: str) -> Callable[..., NoReturn]:
    def method(*_: Any, **__: Any) -> NoReturn:
        raise ArgumentTypeError(message)

    return method


class Value:
    """One item of a column, or something computed from such items."""

    __slots__ = ("_tracer", "_slot", "dtype")

    def __init__(self, tracer: Tracer, slot: int, dtype: DType) -> None:
        self._tracer = tracer
        self._slot = slot
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"<traced {self.dtype}>"

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __mod__, __rmod__ = _operator("remainder")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("left_shift")
    __rshift__, __rrshift__ = _operator("right_shift")
    _power, __rpow__ = _operator("power")
    __lt__ = _binary("less")
    __le__ = _binary("less_equal")
    __gt__ = _binary("greater")
    __ge__ = _binary("greater_equal")
    __eq__ = _binary("equal")
    __ne__ = _binary("not_equal")
    __neg__ = _unary("negative")
    __pos__ = _unary("positive")
    __abs__ = _unary("absolute")
    __invert__ = _unary("invert")
    _square = _unary("square")

    def __pow__(self, exponent: Any) -> "Value":
        return self._square() if type(exponent) is int and exponent == 2 else self._power(exponent)

    def __divmod__(self, other: Any) -> tuple["Value", "Value"]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple["Value", "Value"]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def astype(self, dtype: Any, *, copy: bool = True) -> "Value":
        return self._tracer.convert(self, as_dtype(dtype))

    def view(self, dtype: Any) -> "Value":
        target = as_dtype(dtype)
        if target.itemsize != self.dtype.itemsize:
            raise ArgumentTypeError(
                f"{self.dtype} cannot be viewed as {target}, which has another size; "
                f"use x.view('u{self.dtype.itemsize}') for its bits, or x.astype('{target}') for its value"
            )
        return self._tracer.apply("view", (self,), target)

    def clip(self, min: Any = None, max: Any = None, out: None = None) -> "Value":
        return _clip(self._tracer, self, min, max, out)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or ufunc_named(name) is not ufunc:
            raise ArgumentTypeError(f"{name}.{method} cannot be traced; {SUPPORTED}".replace(".__call__", ""))
        tracer = self._tracer
        position = len(tracer.arguments)
        result = _call_ufunc(tracer, name, inputs, options)
        if name in COMPARISONS and type(inputs[0]) is np.ndarray and inputs[0].base is None:
            tracer.maybe_scalars += (position,)
        return result

    def __array_function__(self, function: Any, types: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if function is np.where and len(inputs) == 3:
            return self._tracer.apply("where", inputs)
        if function is np.clip:
            return _clip(self._tracer, *inputs, **options)
        if function in FUNCTIONS:
            return FUNCTIONS[function](self._tracer, *inputs, **options)
        if function is np.where:
            raise ArgumentTypeError("numpy.where needs both branches here, as in numpy.where(x > 0, x, 0)")
        raise ArgumentTypeError(f"numpy.{function.__name__} cannot be traced; {SUPPORTED}")

    def __cupy_override_elementwise_kernel__(self, kernel: Any, /, *inputs: Any, **options: Any) -> Any:
        name = kernel.name.removeprefix("cupy_")
        if name == "where":
            return self._tracer.apply(name, inputs)
        return _call_ufunc(self._tracer, _CUPY_NAMES.get(name, name), inputs, options)

    __bool__ = _refuse(
        "a traced value is neither true nor false, as it stands for every row. Write numpy.where(c, a, b) for `if`; "
        "(a > 0) & (b > 0), | and ~ for `and`, `or` and `not`; (0 < x) & (x < 1) for 0 < x < 1; "
        "numpy.minimum(a, b) and numpy.maximum(a, b) for min and max; poolalgo.for_range for `while`"
    )
    __float__ = __complex__ = _refuse(
        "a traced value cannot become a Python or NumPy number. "
        "Write x.astype('f8') for float(x), and numpy.sqrt(x) for math.sqrt(x) and its like"
    )
    __int__ = _refuse("a traced value cannot become a Python or NumPy number. Write x.astype('i8') for int(x)")
    __round__ = __floor__ = __ceil__ = __trunc__ = _refuse(
        "a traced value cannot become a Python int. Round it with numpy.rint, numpy.floor, numpy.ceil or numpy.trunc"
    )
    __index__ = __array__ = __hash__ = _refuse(
        "a traced value cannot be an index, a key or an array. Write poolalgo.gather(table, i) for table[i]; "
        "poolalgo.for_range(start, stop, lambda j, value: ..., init) for a loop over range(start, stop); "
        "x.astype('f4') for numpy.float32(x)"
    )
    __getitem__ = __setitem__ = __iter__ = __len__ = __matmul__ = __rmatmul__ = _refuse(
        "a traced value is one number, with no items. Take one parameter for each column, as in lambda x, y: x + y, "
        "and reach other rows with poolalgo.gather(table, i)"
    )


def _call_ufunc(tracer: Tracer, name: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if options:
        raise ArgumentTypeError(
            f"{name} cannot be traced with {next(iter(options))}=; "
            f"pass only its operands and use what it returns, as in numpy.{name}(...).astype('f4')"
        )
    if name in UFUNCS or (name in SPECIAL and ufunc_named(name)):
        return tracer.apply(name, inputs)
    if name == "divmod":
        return tracer.apply("floor_divide", inputs), tracer.apply("remainder", inputs)
    raise ArgumentTypeError(f"{name} cannot be traced; {SUPPORTED}")


def _clip(
    tracer: Tracer,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Value:
    if out is not None:
        raise ArgumentTypeError("clip cannot be traced with out=; use what it returns")
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    if high is None:
        return a if low is None else tracer.apply("clip_maximum", (a, low))
    return tracer.apply("clip_minimum", (a, high)) if low is None else tracer.apply("clip", (a, low, high))
