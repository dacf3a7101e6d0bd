"""NumPy dtypes, and their names in kernels."""

from typing import Any

import numpy as np

from poolalgo.errors import ArgumentTypeError

DType = np.dtype[Any]

_C_NAMES = {"bool": "bool", "bfloat16": "bf16"} | {
    np.dtype(f"{kind}{size}").name: f"{kind}{8 * size}"
    for kind, sizes in (("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)), ("f", (2, 4, 8)))
    for size in sizes
}


def as_dtype(dtype: Any, name: str = "dtype") -> DType:
    """Any fixed-size dtype in the machine's byte order."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        if isinstance(dtype, str) and dtype == "bfloat16":
            import ml_dtypes  # noqa: F401  (registers the name)
        found: DType = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name}={dtype!r} is not a dtype ({error}); try 'f4' or numpy.int64") from None
    if dtype is None or found.hasobject or not found.itemsize or not found.isnative or found.subdtype:
        raise ArgumentTypeError(f"{name}={dtype!r} cannot live on a GPU: use a fixed-size dtype in native byte order")
    return np.dtype(found.type) if found.metadata and is_number(found) else found


def is_number(dtype: DType) -> bool:
    """Whether kernels can compute with it. Other dtypes can only be moved."""
    return dtype.name in _C_NAMES and dtype.isnative


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_mixed_64(a: DType, b: DType) -> bool:
    """Whether they are integers that no one type holds. NumPy would round both to float64."""
    return {a.kind, b.kind} == {"i", "u"} and np.dtype(np.uint64) in (a, b)


def c_name(dtype: DType) -> str:
    """The type in detail/types.cuh."""
    return _C_NAMES[dtype.name]


def to_word(value: np.generic) -> int:
    """A NumPy scalar's bits, as a kernel argument."""
    return int.from_bytes(value.tobytes(), "little")
