"""Making an algorithm a function of tensors, and choosing the way of each call."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from poolalgo.algorithms import indexing, transform
from poolalgo.arrays.copying import store
from poolalgo.dispatch.lazy import Mapped
from poolalgo.errors import ArgumentTypeError, StateError
from poolalgo.expressions.values import current
from poolalgo.torch.call import TENSORS, NeedsOperator, TensorCall
from poolalgo.torch.dtypes import torch_dtype
from poolalgo.torch.operators import Arguments, Operator, no_gradient
from poolalgo.torch.packing import tensors_in
from poolalgo.torch.shapes import total_dtype
from poolalgo.torch.tables import counted_like
from poolalgo.torch.unofficial import is_in_transform, is_jit_tracing, is_plain_eager, only_inlined

_P = ParamSpec("_P")
_HALVES = torch.float16, torch.bfloat16


class OnTensors(Generic[_P]):
    """An algorithm as a function of tensors. A plain eager call runs it at once, and any other goes to its operator."""

    def __init__(self, algorithm: Callable[_P, Any]) -> None:
        signature = inspect.signature(algorithm)
        self._algorithm: Callable[..., Any] = algorithm
        self._operator = None if "fn" in signature.parameters else Operator(algorithm)
        self._has_totals = {"op", "dtype"} <= {*signature.parameters}
        self.__name__, self.__doc__, self.__module__ = algorithm.__name__, algorithm.__doc__, "poolalgo.torch"
        self.__signature__ = signature.replace(
            parameters=[x for x in signature.parameters.values() if x.name != "stream"]
        )

    @only_inlined
    def __call__(self, /, *args: _P.args, **options: _P.kwargs) -> Any:
        operator = self._operator
        if "stream" in options:
            raise ArgumentTypeError("poolalgo.torch works on the current stream: call inside torch.cuda.stream(stream)")
        if self._has_totals and (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
            args, options = (), _autocast(operator.bind(args, options))  # type: ignore[assignment, union-attr]
        if not is_dynamo_compiling():
            if is_plain_eager() or current.tracer:
                try:
                    return self._algorithm(*args, stream=TENSORS, **options)
                except NeedsOperator:
                    pass
            _refuse_what_would_miss_it(self.__name__, (*args, *options.values()))
        if operator is None or _has_function((*args, *options.values())):
            return _with_functions(self._algorithm, operator, args, options)
        return _dispatched(operator, operator.bind(args, options))

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<poolalgo.torch.{self.__name__}>"


def _autocast(arguments: Arguments) -> Arguments:
    """As with `torch.sum` on a GPU, sums of 16-bit floats are float32."""
    values, op = arguments["values"], arguments["op"]
    if arguments["dtype"] is not None or arguments["out"] is not None or op not in ("sum", "mean", "prod"):
        return arguments
    tensors = tensors_in(_under_mapped(values))
    if not (tensors and torch.is_autocast_enabled(tensors[0].device.type)):
        return arguments
    dtypes = [torch.float32 if x.dtype in _HALVES else total_dtype(x.dtype, op) for x in _apart(values)]
    return {**arguments, "dtype": tuple(dtypes)}


def _under_mapped(x: Any) -> Any:
    if isinstance(x, Mapped):
        return _under_mapped(tuple(x._application.columns))
    return tuple([_under_mapped(item) for item in x]) if isinstance(x, tuple) else x


def _apart(x: Any) -> list[Any]:
    """Its columns."""
    return list(x) if isinstance(x, tuple) or isinstance(x.dtype, tuple) else [x]


def _has_function(x: Any) -> bool:
    if isinstance(x, tuple):
        return any(_has_function(item) for item in x)
    return isinstance(x, Mapped) or (callable(x) and not isinstance(x, type | torch.Tensor))


def _dispatched(operator: Operator, arguments: Arguments) -> Any:
    if operator.name != "scatter" or arguments["op"] != "sum" or not _needs_gradient(tuple(arguments.values())):
        return operator.call(arguments)
    out = arguments["out"]
    like = counted_like(out, tuple([column.detach() for column in tensors_in(out)]))
    given = {"values": arguments["values"], "indices": arguments["indices"], "like": like, "out": None}
    sums = _scatter_sum.call(given)
    for at, column in enumerate(tensors_in(out)):
        column.add_(sums[at])
    return out


def _needs_gradient(x: Any) -> bool:
    return torch.is_grad_enabled() and any(column.requires_grad for column in tensors_in(x))


def _refuse_what_would_miss_it(name: str, arguments: Any) -> None:
    if is_jit_tracing():
        raise StateError(f"torch.jit.trace cannot record {name}: use torch.compile or torch.export")
    tensors = tensors_in(_under_mapped(arguments))
    if is_in_transform() or any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise StateError(f"{name} has only backward gradients: call it outside torch.func's transforms and forward AD")


def scatter_sum(values: Any, indices: Any, like: Any, *, out: Any, stream: Any) -> None:
    """A `scatter` sum into zeros of the shape and the count of `like`."""
    for column in out:
        column.zero_()
    indexing.scatter(values, indices, out=counted_like(like, out), op="sum", stream=stream)


_scatter_sum = Operator(scatter_sum)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_functions(algorithm: Callable[..., Any], operator: Operator | None, args: Any, options: Arguments) -> Any:
    """No operator can hold a Python function. For a gradient, its results are stored first."""
    name = algorithm.__name__
    if not is_plain_eager() and (get_proxy_mode() is not None or type(torch.empty(0)) is not torch.Tensor):
        raise StateError(f"{name} with a function or a mapped cannot be exported or traced: pass tensors")
    try:
        return algorithm(*args, stream=TENSORS, **options)
    except NeedsOperator:
        pass
    if operator is None:
        raise no_gradient(name, "an argument")
    arguments = operator.bind(args, options)
    if callable(arguments.get("op")):
        raise no_gradient(name, "an argument", " with a function as op")
    if "where" in arguments:
        with torch.no_grad():
            arguments["where"] = _mask(name, arguments["values"], arguments["where"])
    return _dispatched(operator, {key: _stored(name, key, x) for key, x in arguments.items()})


def _mask(name: str, values: Any, where: Any) -> Any:
    if not callable(where):
        return _stored(name, "where", where)
    return transform.transform(where, *map(_as_1d, _apart(values)), stream=TENSORS)


def _as_1d(column: Any) -> Any:
    """The function reads no column of wider rows, and in a `transform` those would broadcast."""
    if isinstance(column, Mapped) or (data := tensors_in(column)[0]).ndim == 1:
        return column
    return counted_like(column, data.new_empty(len(data)))


def _stored(name: str, argument: str, x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(_stored(name, argument, item) for item in x)
    try:
        return store(TensorCall(name), x, None) if isinstance(x, Mapped) else x
    except NeedsOperator:
        raise no_gradient(name, argument, " through a mapped") from None


class _TensorMapped(Mapped):
    __slots__ = ()

    @property
    def dtype(self) -> Any:
        return torch_dtype(super().dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def mapped(fn: Callable[..., Any], *columns: Any) -> Any:
    """A `transform` that is not stored. Each call that reads it computes it, from the columns as they are then."""
    return transform.mapped_with(TensorCall("mapped"), fn, columns, _TensorMapped)
