"""`Random`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from poolalgo.algorithms.transform import mapped_with
from poolalgo.arrays.checks import as_shape, flag, whole_number
from poolalgo.arrays.copying import store
from poolalgo.arrays.creation import asarray, copy
from poolalgo.arrays.transfers import to_host
from poolalgo.arrays.vector import new_call
from poolalgo.backends.dtypes import as_dtype
from poolalgo.backends.interface import Array
from poolalgo.context import names_a_stream, refuse_in_capture
from poolalgo.dispatch.call import is_scalar
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions import draws
from poolalgo.expressions.values import current


class Random:
    """Philox4x32-10, with its counter on the device.

    The methods take the arguments of NumPy's `Generator`. Outside a traced function they give an array, of the shape
    of `size`, or else of `out` or the parameters. Inside one, each call is a new draw for each row.
    """

    __slots__ = ("_state",)

    def __init__(self, seed: int, *, stream: Any = None) -> None:
        refuse_in_capture("Making a Random")
        words = [whole_number("Random: seed", seed, most=2**64 - 1), 0]
        self._state = asarray(np.array(words, np.uint64), stream=stream)

    @property
    def state(self) -> Array:
        """The seed and the number of draws so far, as two uint64 on the device. Assign a saved copy to resume."""
        return self._state

    @state.setter
    def state(self, saved: Any) -> None:
        if saved is self._state:
            raise ArgumentError("this is the generator's own state, which has moved on: save it with copy or to_host")
        copy(saved, out=self._state)

    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: Any = None,
        *,
        dtype: Any = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Floats from `low` up to `high`."""
        return self._draw("uniform", draws.uniform, (low, high), size, dtype, out, stream)

    def normal(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: Any = None,
        *,
        dtype: Any = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Floats with the mean `loc` and the standard deviation `scale`."""
        return self._draw("normal", draws.normal, (loc, scale), size, dtype, out, stream)

    def exponential(
        self, scale: Any = 1.0, size: Any = None, *, dtype: Any = None, out: Any = None, stream: Any = None
    ) -> Any:
        """Floats with the mean `scale`."""
        return self._draw("exponential", draws.exponential, (scale,), size, dtype, out, stream)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = None,
        endpoint: bool = False,
        *,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Integers from `low` up to `high`, or from 0 up to `low`. With `endpoint` the upper end is among them."""
        draw = functools.partial(draws.integers, endpoint=flag("integers: endpoint", endpoint))
        return self._draw("integers", draw, (0, low) if high is None else (low, high), size, dtype, out, stream)

    def _draw(
        self,
        name: str,
        draw: Callable[..., Any],
        parameters: tuple[Any, ...],
        size: Any,
        dtype: Any,
        out: Any,
        stream: Any,
    ) -> Any:
        if dtype is None and out is not None:
            dtype = new_call(name, stream).table("out", out)[0]
        dtype = as_dtype(("i8" if name == "integers" else "f8") if dtype is None else dtype, f"{name}: dtype")
        if (tracer := current.tracer) is not None:
            if size is not None or out is not None or names_a_stream(stream):
                raise ArgumentTypeError(f"{name} gives one number for each row here: leave out size, out and stream")
            return draw(tracer, self._state, dtype, *parameters)

        places = [at for at, x in enumerate(parameters) if not is_scalar(x) and getattr(x, "ndim", 1) != 0]

        def one_row(*items: Any) -> Any:
            own = dict(enumerate(parameters)) | dict(zip(places, items, strict=False))
            return draw(current.tracer, self._state, dtype, *own.values())

        call, columns = new_call(name, stream), [parameters[at] for at in places]
        shape = () if size is None else as_shape(size)
        if size is not None:
            _require_within(name, columns, shape)
        if size is not None or not columns:
            columns.append(out if size is None and out is not None else call.blank(self._state, shape))
        return store(call.another(), mapped_with(call, one_row, columns), out)

    def __reduce__(self) -> tuple[Any, ...]:
        """It waits. Pickles outlive releases, so they name only this class."""
        return type(self), (0,), to_host(self._state).tolist()

    def __setstate__(self, words: list[int]) -> None:
        self.state = np.array(words, np.uint64)


def _require_within(name: str, parameters: list[Any], size: tuple[int, ...]) -> None:
    """They may broadcast to `size`, but not it to them."""
    for x in parameters:
        shape = getattr(x, "shape", (1,) * getattr(x, "ndim", 1))
        if len(shape) > len(size) or any(n not in (1, own) for n, own in zip(shape[::-1], size[::-1], strict=False)):
            raise ArgumentError(
                f"{name}: a parameter has shape {tuple(shape)}, which does not broadcast to size={size}"
            )
