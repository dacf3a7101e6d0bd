"""Call PyTorch on the benchmark's arrays and stream. It is imported only when a row needs it."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import cupy

from profiling.model import Array, Call, Contender, unchanged


@cache
def load() -> Any:
    import torch

    torch.cuda.set_stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr))
    return torch


def release_memory() -> None:
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _signed(array: Array) -> Array:
    """PyTorch has few operations on unsigned types, so it gets signed ones in the same order."""
    if array.dtype.kind != "u":
        return array
    return (array ^ array.dtype.type(1 << 8 * array.itemsize - 1)).view(f"i{array.itemsize}")


def unsigned(*arrays: Array) -> list[Array]:
    """A `read` for outputs that began as unsigned inputs."""
    views = [array.view(f"u{array.itemsize}") for array in arrays]
    return [_signed(view).view(view.dtype) for view in views]


def call(function: Callable[..., Any], *arrays: Array, read: Callable[..., Any] = unchanged) -> Contender:
    """`function` takes the torch module, then `arrays` as tensors."""

    def set_up() -> Call:
        torch = load()
        tensors = [torch.from_dlpack(_signed(array)) for array in arrays]
        return Call(lambda: function(torch, *tensors), read)

    return set_up
