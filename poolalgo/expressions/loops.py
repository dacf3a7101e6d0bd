"""`for_range`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from poolalgo.backends.dtypes import DType
from poolalgo.errors import ArgumentTypeError
from poolalgo.expressions.promotion import resolve
from poolalgo.expressions.values import Tracer, Value, current

_INDEX = np.dtype(np.int64)


def for_range(start: Any, stop: Any, body: Callable[[Any, Any], Any], init: Any) -> Any:
    """In a traced function: `value = body(j, value)` for each int64 `j` from `start` up to `stop`, from `init` on.

    The bounds may differ from row to row. `init` may be a tuple. Returns the last value.
    """
    if (tracer := current.tracer) is None:
        raise ArgumentTypeError("for_range works only inside a traced function: for a loop over calls, use repeat")
    bounds = [tracer.convert(bound) for bound in (start, stop)]
    if any(bound.dtype.kind not in "iu" for bound in bounds):
        raise ArgumentTypeError(f"for_range has bounds of {bounds[0].dtype} and {bounds[1].dtype}: give integers")
    bounds = [bound.astype(_INDEX) for bound in bounds]
    is_tuple = isinstance(init, tuple)
    if not (initial := init if is_tuple else (init,)):
        raise ArgumentTypeError("for_range has an empty tuple as init: give at least one value")
    kinds: list[Any] = [type(x) if type(x) in (int, float) else tracer.convert(x).dtype for x in initial]
    while True:  # The types only widen, as they would in the first turns of a loop in NumPy.
        carried = [_carried(tracer, x, kind) for x, kind in zip(initial, kinds, strict=True)]
        loop = tracer.emit("loop", _INDEX, *bounds)
        following = _following(tracer, body(loop, tuple(carried) if is_tuple else carried[0]), is_tuple, len(carried))
        wider = [
            resolve("where", [np.dtype(bool), kind, x.dtype])[-1] for kind, x in zip(kinds, following, strict=True)
        ]
        if _are_settled(kinds, wider):
            break
        tracer.emit("discard", _INDEX, carried[0])
        kinds = wider
    following = [x.astype(dtype) for x, dtype in zip(following, kinds, strict=True)]
    tracer.emit("end", _INDEX, loop, *carried, *following)
    results = tuple(tracer.emit("final", x.dtype, x) for x in carried)
    return results if is_tuple else results[0]


def _carried(tracer: Tracer, initial: Any, kind: Any) -> Value:
    is_weak = isinstance(kind, type)
    value = tracer.emit("guessed" if is_weak else "carried", np.dtype(kind), tracer.convert(initial, np.dtype(kind)))
    if is_weak:
        tracer.weak = tracer.weak | {value._slot: kind}
    return value


def _following(tracer: Tracer, returned: Any, is_tuple: bool, count: int) -> list[Value]:
    items = returned if isinstance(returned, tuple) else (returned,)
    if isinstance(returned, tuple) != is_tuple or len(items) != count or any(item is None for item in items):
        wanted = f"a tuple of {count} values" if is_tuple else "one value"
        raise ArgumentTypeError(f"the body of for_range must return {wanted}, as `init` is")
    return [tracer.convert(item) for item in items]


def _are_settled(kinds: Sequence[Any], wider: Sequence[DType]) -> bool:
    return all(not isinstance(kind, type) and kind == dtype for kind, dtype in zip(kinds, wider, strict=True))
