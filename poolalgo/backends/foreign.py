"""Reading other libraries' arrays, without importing those libraries."""

import sys
from collections.abc import Sequence
from typing import Any

from poolalgo.backends.dtypes import DType, as_dtype
from poolalgo.errors import ArgumentError, ArgumentTypeError

_Ints = tuple[int, ...]

_tensor_dtypes: dict[Any, DType] = {}


def is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def torch_in_use() -> Any:
    """PyTorch, if it has started CUDA."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized() else None


def tensor_layout(name: str, tensor: Any) -> tuple[int, _Ints, DType, _Ints]:
    """A PyTorch tensor's address, shape, dtype and strides in bytes."""
    dtype, torch = _tensor_dtypes.get(tensor.dtype), sys.modules["torch"]
    if dtype is None:
        dtype = _tensor_dtypes[tensor.dtype] = as_dtype(tensor.dtype, f"{name}.dtype")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg() or tensor.is_conj():
        raise ArgumentTypeError(f"{name} is a sparse, nested or lazily negated tensor: pass a dense copy of it")
    if type(tensor) is not torch.Tensor and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentTypeError(f"{name} is a {type(tensor).__name__}, which wraps other tensors: pass one of those")
    shape, steps, itemsize = tuple(tensor.shape), tensor.stride(), dtype.itemsize
    strides = (itemsize,) if steps == (1,) else tuple([step * itemsize for step in steps])
    end = tensor.numel() * itemsize if tensor.is_contiguous() else span(shape, strides, itemsize)[1]
    if end and tensor.untyped_storage().nbytes() < tensor.storage_offset() * itemsize + end:
        raise ArgumentError(f"{name} has shape {shape}, but its storage has been freed or shrunk: restore that first")
    return tensor.data_ptr(), shape, dtype, strides


def tell_autograd(tensors: Sequence[Any]) -> None:
    """They were written in place, so a gradient that needs their old values must raise."""
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


def span(shape: _Ints, strides: _Ints, itemsize: int) -> tuple[int, int]:
    """The offsets of an array's first byte and of the one past its last, from its first item."""
    if 0 in shape:
        return 0, 0
    low, high = 0, itemsize
    for extent, step in zip(shape, strides, strict=True):
        low, high = (low + (extent - 1) * step, high) if step < 0 else (low, high + (extent - 1) * step)
    return low, high
