"""What a function may use besides its parameters: scalars, 0-d arrays, tables and random numbers."""

from typing import Any, NamedTuple

import numpy as np

from poolalgo.backends.dtypes import DType, as_dtype
from poolalgo.errors import ArgumentTypeError
from poolalgo.expressions.promotion import BOOL
from poolalgo.expressions.steps import Operand, require_number

# Scalar types whose dtype follows from the type alone, so that the type can stand for the operand in a key.
SCALAR_TYPES = frozenset({bool, int, float} | {np.dtype(code).type for code in "?bhilqBHILQefd"})


class Lookup(NamedTuple):
    """The run-time argument of a table."""

    table: Any


class Draw(NamedTuple):
    """That of one draw. A call numbers its draws from a `state` by their `order`."""

    state: Any
    order: int


def key_of(thing: Any) -> Any:
    """A hashable that is equal for operands that are traced alike."""
    if isinstance(thing, np.generic | int | float):
        return type(thing)
    if getattr(thing, "ndim", None) == 0 and hasattr(thing, "dtype"):
        return (thing.dtype,)
    if hasattr(thing, "capacity") or hasattr(thing, "ndim"):
        raise ArgumentTypeError(
            f"the function uses a whole {type(thing).__name__}, but it sees one row at a time and can use only scalars "
            "and 0-d arrays; pass it as another column, or look an item up with poolalgo.gather(table, i)"
        )
    raise ArgumentTypeError(
        f"the function uses a {type(thing).__name__} as a number; "
        "use its parameters, real scalars and 0-d arrays, as in lambda x: x * 2.5"
    )


def describe(thing: Any) -> Operand:
    """For anything that `key_of` accepts."""
    if isinstance(thing, np.generic):
        return Operand("scalar", require_number(thing.dtype, "a scalar"))
    if isinstance(thing, bool):
        return Operand("scalar", BOOL)
    if isinstance(thing, int | float):
        return Operand("scalar", int if isinstance(thing, int) else float)
    return Operand("array", number_dtype(thing, "a 0-d array"))


def number_dtype(array: Any, what: str) -> DType:
    """That of any library's array."""
    dtype = array.dtype
    if not isinstance(dtype, np.dtype):
        dtype = as_dtype(str(dtype).removeprefix("torch."), f"the dtype of {what}")
    return require_number(dtype, what)
