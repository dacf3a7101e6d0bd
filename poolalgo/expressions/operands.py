"""What a function may use besides its parameters: scalars and 0-d arrays."""

from typing import Any

import numpy as np

from poolalgo.backends.dtypes import as_dtype
from poolalgo.errors import ArgumentTypeError
from poolalgo.expressions.promotion import BOOL
from poolalgo.expressions.steps import Operand, require_number

# Scalar types whose dtype follows from the type alone, so that the type can stand for the operand in a key.
SCALAR_TYPES = frozenset({bool, int, float} | {np.dtype(code).type for code in "?bhilqBHILQefd"})


def key_of(thing: Any) -> Any:
    """A hashable that is equal for operands that are traced alike."""
    if isinstance(thing, np.generic | int | float):
        return type(thing)
    if getattr(thing, "ndim", None) == 0 and hasattr(thing, "dtype"):
        return (thing.dtype,)
    if hasattr(thing, "capacity") or hasattr(thing, "ndim"):
        raise ArgumentTypeError(
            f"the function uses a whole {type(thing).__name__}, but it sees one row at a time and can use only scalars "
            "and 0-d arrays; pass it as another column, or look items up first with poolalgo.gather(table, indices)"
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
    dtype = thing.dtype
    if not isinstance(dtype, np.dtype):
        dtype = as_dtype(str(dtype).removeprefix("torch."), "a 0-d array's dtype")
    return Operand("array", require_number(dtype, "a 0-d array"))
