"""Calls that take a Python function or a `mapped`, which no operator can hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from poolalgo.algorithms import transform
from poolalgo.arrays.copying import store
from poolalgo.dispatch.lazy import Mapped
from poolalgo.errors import StateError
from poolalgo.torch.call import TENSORS, NeedsOperator, TensorCall
from poolalgo.torch.dtypes import torch_dtype
from poolalgo.torch.operators import Arguments, Operator, no_gradient
from poolalgo.torch.packing import tensors_in
from poolalgo.torch.tables import counted_like
from poolalgo.torch.unofficial import is_plain_eager


def under_mapped(x: Any) -> Any:
    if isinstance(x, Mapped):
        return under_mapped(tuple(x._application.columns))
    return tuple([under_mapped(item) for item in x]) if isinstance(x, tuple) else x


def apart(x: Any) -> list[Any]:
    """Its columns."""
    return list(x) if isinstance(x, tuple) or isinstance(x.dtype, tuple) else [x]


def has_function(x: Any) -> bool:
    if isinstance(x, tuple):
        return any(has_function(item) for item in x)
    return isinstance(x, Mapped) or (callable(x) and not isinstance(x, type | torch.Tensor))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def with_functions(algorithm: Callable[..., Any], operator: Operator | None, args: Any, options: Arguments) -> Any:
    """For a gradient, the functions' results are stored, and those go to the operator."""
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
    return operator.call({key: _stored(name, key, x) for key, x in arguments.items()})


def _mask(name: str, values: Any, where: Any) -> Any:
    if not callable(where):
        return _stored(name, "where", where)
    return transform.transform(where, *map(_as_1d, apart(values)), stream=TENSORS)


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
