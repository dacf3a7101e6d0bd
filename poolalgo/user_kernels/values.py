"""Arguments that a kernel takes by value, as the words that hold the parameter's own type."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from poolalgo.backends.dtypes import DType, is_float, is_number
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.user_kernels.signature import OTHER, Item

_CODES = {"b": "?", "i": "bhiq", "u": "BHIQ", "f": "??fd"}  # For struct, by the logarithm of the size.


def is_same_kind(dtype: DType, item: Item) -> bool:
    """Whether the bits mean the same to both, signs aside. Of a struct only the size is known."""
    return item.kind == OTHER or not is_number(dtype) or is_float(dtype) == (item.kind == "f")


def converter(name: str, item: Item) -> Callable[[Any], tuple[int, ...]]:
    """Python numbers take the parameter's type; NumPy scalars and records must have it already."""
    exact = None if item.kind == OTHER else np.dtype(f"{item.kind}{item.size}").type
    pack = None if item.kind == OTHER else struct.Struct("<" + _CODES[item.kind][item.size.bit_length() - 1]).pack

    def convert(x: Any) -> bytes:
        if type(x) is exact:
            return x.tobytes()
        if isinstance(x, np.generic | np.ndarray):
            if x.nbytes == item.size and is_same_kind(x.dtype, item) and x.dtype.isnative and not x.dtype.hasobject:
                return x.tobytes()
            raise _refusal(name, f"a NumPy {x.dtype} of {x.nbytes} bytes", item)
        if pack and (isinstance(x, int) or (isinstance(x, float) and item.kind == "f")):
            try:
                return pack(x)
            except (struct.error, OverflowError):
                raise ArgumentError(f"{name} is out of range for the parameter's {item}: change either") from None
        if isinstance(x, complex) and item.kind == OTHER and item.size in (8, 16):
            return np.array(x, f"c{item.size}").tobytes()
        if pack and item.size == 8 and type(x).__name__ in ("TextureObject", "SurfaceObject"):  # CuPy's.
            return pack(x.ptr)
        raise _refusal(name, f"a {type(x).__name__}", item)

    padding, words = bytes(-item.size % 8), struct.Struct(f"<{-(-item.size // 8)}Q").unpack
    return lambda x: words(convert(x) + padding)


def _refusal(name: str, given: str, item: Item) -> ArgumentTypeError:
    if item.kind == OTHER:
        wanted = f"a NumPy record or scalar of {item.size} bytes (a dtype with align=True is laid out as in C++)"
    else:
        wanted = f"a Python {'float' if item.kind == 'f' else 'int'} or a numpy.{item}"
    return ArgumentTypeError(f"{name} is {given}, and the kernel takes a {item} by value there: pass {wanted}")
