"""Arrays that a capture has not computed yet. NumPy would read them at once, and the graph would keep that answer."""

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np

from poolalgo.errors import StateError

is_capturing = contextvars.ContextVar("poolalgo_is_capturing", default=False)


def _refuse() -> None:
    if is_capturing.get():
        raise StateError(
            "this value is computed only when the graph is replayed, so Python and NumPy cannot read it during the "
            "capture: use poolalgo.cond for `if`, poolalgo.repeat for `while`, and poolalgo.transform for arithmetic"
        )


def _reading(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any) -> Any:
        _refuse()
        return getattr(np.asarray(self), name)(*args)

    return method


def _plain(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, Unread) else x


class Unread(np.ndarray[Any, Any]):
    """Outside a capture it acts as a plain array."""

    __bool__, __int__, __float__, __index__ = map(_reading, ("__bool__", "__int__", "__float__", "__index__"))
    item, tolist, __reduce_ex__ = map(_reading, ("item", "tolist", "__reduce_ex__"))

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        if all(isinstance(x, np.ndarray) or not hasattr(x, "__array_ufunc__") for x in inputs):  # Else it is traced.
            _refuse()
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        return getattr(ufunc, method)(*map(_plain, inputs), **{name: _plain(x) for name, x in options.items()})

    def __repr__(self) -> str:
        return repr(np.asarray(self))
