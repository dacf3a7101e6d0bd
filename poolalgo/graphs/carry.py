"""`capture(carry=)`: a round ends by assigning what the function returned to the arrays that were given."""

from typing import Any

import numpy as np

from poolalgo.arrays.checks import device_array
from poolalgo.arrays.copying import copy_with, stored
from poolalgo.arrays.vector import ArrayCall, Vector
from poolalgo.backends.host import backend as host
from poolalgo.backends.interface import Backend
from poolalgo.backends.loops import overlap
from poolalgo.errors import ArgumentError, ArgumentTypeError

COPY = "carry"  # The name of the calls that assign.


def check_carry(backend: Backend, carry: Any, stream: Any) -> None:
    items = carry if isinstance(carry, tuple) else (carry,)
    earlier: list[Any] = []
    for name, item in zip(_names(carry), items, strict=True):
        if isinstance(item, Vector):
            item._whole("capture")
        layouts = map(backend.describe, _arrays(item if isinstance(item, Vector) else device_array(name, item, stream)))
        own = [host.view(address, shape, dtype, strides) for address, dtype, shape, strides, _ in layouts]
        if any(np.shares_memory(a, b) for a in own for b in earlier):
            raise ArgumentError(f"{name} shares memory with an earlier item: give each its own, with copy")
        earlier += own


def assign(backend: Backend, carry: Any, result: Any) -> None:
    """All at once, so that a result may be any of the items, or a view of one."""
    is_tuple, result = isinstance(carry, tuple), stored(ArrayCall, result, None)
    if is_tuple and not (isinstance(result, tuple) and len(result) == len(carry)):
        raise ArgumentError(f"carry has {len(carry)} items, and the function returned {_shown(result)}: return as many")
    pending = []
    pairs = zip(carry, result, strict=True) if is_tuple else [(carry, result)]
    for name, (given, new) in zip(_names(carry), pairs, strict=True):
        target, source = _own(name, given), _own(f"the result for {name}", new)
        if _form(source) != _form(target):
            raise ArgumentError(f"{name} is {_shown(target)}, and the function returned {_shown(source)} for it")
        if [*map(backend.describe, _arrays(source))] != [*map(backend.describe, _arrays(target))]:
            pending.append((source, given, _spans(backend, target)))
    while pending:
        overwritten = pending[0][2]
        for index, (source, given, spans) in enumerate(pending):
            if any(overlap(a, b) for a in _spans(backend, source) for b in overwritten):
                pending[index] = copy_with(ArrayCall("copy", None), source, None), given, spans
        source, given, _ = pending.pop(0)
        copy_with(ArrayCall(COPY, None), source, given)


def _names(carry: Any) -> list[str]:
    return [f"carry[{index}]" for index in range(len(carry))] if isinstance(carry, tuple) else ["carry"]


def _own(name: str, x: Any) -> Any:
    if x is None or isinstance(x, tuple):
        raise ArgumentTypeError(f"{name} is {_shown(x)}: the function must return an array or a Vector for each item")
    return x if isinstance(x, Vector) else device_array(name, x, None, written=False)


def _columns(x: Any) -> list[Any]:
    return [x._rows.columns[index] for index in x._indices] if isinstance(x, Vector) else [x]


def _arrays(x: Any) -> list[Any]:
    return [*_columns(x), x._rows.count, x._rows.dropped] if isinstance(x, Vector) else [x]


def _form(x: Any) -> tuple[Any, ...]:
    is_vector = isinstance(x, Vector)
    return is_vector, [(column.dtype, column.shape[is_vector:]) for column in _columns(x)]


def _spans(backend: Backend, x: Any) -> list[range]:
    return [backend.span_of(array) for array in _arrays(x)]


def _shown(x: Any) -> str:
    if isinstance(x, Vector):
        return "a Vector of " + ", ".join(f"{dtype}{list(row) or ''}" for dtype, row in _form(x)[1])
    if hasattr(x, "dtype") and hasattr(x, "shape"):
        return f"an array of {x.dtype} with shape {tuple(x.shape)}"
    return f"a tuple of {len(x)}" if isinstance(x, tuple) else "None" if x is None else f"a {type(x).__name__}"
