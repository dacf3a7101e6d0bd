"""Reading other libraries' arrays, without importing those libraries."""

import sys
from typing import Any

from poolalgo.backends.dtypes import DType, as_dtype
from poolalgo.backends.interface import Shape
from poolalgo.errors import ArgumentTypeError

_tensor_dtypes: dict[Any, DType] = {}


def is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def tensor_layout(name: str, tensor: Any) -> tuple[int, Shape, DType, Shape]:
    """A PyTorch tensor's address, shape, dtype and strides in bytes."""
    dtype = _tensor_dtypes.get(tensor.dtype)
    if dtype is None:
        dtype = _tensor_dtypes[tensor.dtype] = as_dtype(str(tensor.dtype).removeprefix("torch."), f"{name}.dtype")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_neg() or tensor.is_conj():
        raise ArgumentTypeError(f"{name} is a sparse or lazily negated tensor: pass a dense copy of it")
    return tensor.data_ptr(), tuple(tensor.shape), dtype, tuple(step * dtype.itemsize for step in tensor.stride())


def span(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The offsets of an array's first byte and of the one past its last, from its first item."""
    if 0 in shape:
        return 0, 0
    reach = [(extent - 1) * step for extent, step in zip(shape, strides, strict=True)]
    return sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + itemsize
