"""Making an algorithm a function of tensors, and choosing the way of each call."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from poolalgo.errors import ArgumentTypeError, StateError
from poolalgo.expressions.values import current
from poolalgo.torch.call import TENSORS, NeedsOperator
from poolalgo.torch.operators import Arguments, Operator
from poolalgo.torch.packing import tensors_in
from poolalgo.torch.scatters import Put, Scatter
from poolalgo.torch.shapes import total_dtype
from poolalgo.torch.traced import apart, has_function, under_mapped, with_functions
from poolalgo.torch.unofficial import is_in_forward_ad, is_in_transform, is_plain_eager, only_inlined

_P = ParamSpec("_P")
_OPERATORS = {"put_along_axis": Put, "scatter": Scatter}
_HALVES = torch.float16, torch.bfloat16


class OnTensors(Generic[_P]):
    """An algorithm as a function of tensors. A plain eager call runs it at once, and any other goes to its operator."""

    def __init__(self, algorithm: Callable[_P, Any]) -> None:
        signature = inspect.signature(algorithm)
        self._algorithm: Callable[..., Any] = algorithm
        kind = _OPERATORS.get(algorithm.__name__, Operator)
        self._operator = None if "fn" in signature.parameters else kind(algorithm)
        self._has_totals = {"op", "dtype"} <= {*signature.parameters}
        self.__name__, self.__doc__, self.__module__ = algorithm.__name__, algorithm.__doc__, "poolalgo.torch"
        self.__signature__ = signature.replace(
            parameters=[x for x in signature.parameters.values() if x.name != "stream"]
        )

    @only_inlined
    def __call__(self, /, *args: _P.args, **options: _P.kwargs) -> Any:
        operator = self._operator
        if "stream" in options and options.pop("stream") is not None:
            raise ArgumentTypeError("poolalgo.torch works on the current stream: call inside torch.cuda.stream(stream)")
        if self._has_totals and (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
            args, options = (), _autocast(operator.bind(args, options))  # type: ignore[assignment, union-attr]
        if not is_dynamo_compiling() and (is_plain_eager() or current.tracer):
            try:
                return self._algorithm(*args, stream=TENSORS, **options)
            except NeedsOperator:
                pass
        _refuse_what_would_miss_it(self.__name__, (*args, *options.values()))
        if operator is None or has_function((*args, *options.values())):
            return with_functions(self._algorithm, operator, args, options)
        return operator.call(operator.bind(args, options))

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<poolalgo.torch.{self.__name__}>"


def _autocast(arguments: Arguments) -> Arguments:
    """As with `torch.sum` on a GPU, sums of 16-bit floats are float32."""
    values, op = arguments["values"], arguments["op"]
    if arguments["dtype"] is not None or arguments["out"] is not None or op not in ("sum", "mean", "prod"):
        return arguments
    tensors = tensors_in(under_mapped(values))
    if not (tensors and torch.is_autocast_enabled(tensors[0].device.type)):
        return arguments
    dtypes = [torch.float32 if x.dtype in _HALVES else total_dtype(x.dtype, op) for x in apart(values)]
    return {**arguments, "dtype": tuple(dtypes)}


def _refuse_what_would_miss_it(name: str, arguments: Any) -> None:
    if torch.jit.is_tracing():
        raise StateError(f"torch.jit.trace cannot record {name}: use torch.compile or torch.export")
    tensors = tensors_in(under_mapped(arguments)) if is_in_forward_ad() else []
    if is_in_transform() or any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise StateError(f"{name} has only backward gradients: call it outside torch.func's transforms and forward AD")
