"""PyTorch's dtypes for NumPy's."""

from typing import Any

import torch

from poolalgo.backends.dtypes import as_dtype
from poolalgo.errors import ArgumentTypeError


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def torch_dtype(dtype: Any) -> Any:
    """For anything that `dtype=` takes."""
    if isinstance(dtype, tuple):
        return tuple(map(torch_dtype, dtype))
    if not isinstance(found := getattr(torch, as_dtype(dtype).name, None), torch.dtype):
        raise ArgumentTypeError(f"dtype={dtype!r} is not one of PyTorch's; try torch.float32")
    return found


def can_have_gradient(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)
