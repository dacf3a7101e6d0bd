"""Call the C++ peers. `entry.cuh` has the calling convention."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import cupy
import numpy as np

from profiling import machine, peers_build
from profiling.model import Array, Call, Contender, unchanged


@dataclass(frozen=True)
class Out:
    """An argument that is allocated when the contender is set up, and returned by each run."""

    length: int
    dtype: Any
    host: bool = False

    def allocate(self) -> Array:
        return (np if self.host else cupy).zeros(self.length, self.dtype)


COUNT = Out(1, "i8")


def like(array: Array) -> Out:
    return Out(array.size, array.dtype)


def counted(*arrays: Array) -> list[Array]:
    """Cut outputs to the count that follows them."""
    *columns, count = arrays
    return [column[: int(count[0])] for column in columns]


@cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(peers_build.library_path(peers_build.SOURCES / f"{name}.cu", machine.arch())))


def _to_c(argument: Any) -> Any:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    return ctypes.c_void_p(argument.ctypes.data if isinstance(argument, np.ndarray) else argument.data.ptr)


class Bound:
    """The entry point "library.function" with its arguments and scratch, which it keeps alive."""

    def __init__(self, entry: str, *arguments: Any) -> None:
        library, function = entry.split(".")
        self._entry = entry
        self._function = getattr(_library(library), function)
        self._arguments = arguments
        self._packed = [_to_c(argument) for argument in arguments]
        self._bytes = ctypes.c_size_t(0)
        self._scratch_pointer = ctypes.c_void_p(None)
        self()
        self.scratch_bytes = self._bytes.value
        self._scratch = cupy.empty(max(self.scratch_bytes, 1), "u1")
        self._scratch_pointer = _to_c(self._scratch)

    def __call__(self) -> None:
        stream = ctypes.c_void_p(cupy.cuda.get_current_stream().ptr)
        if status := self._function(self._scratch_pointer, ctypes.byref(self._bytes), stream, *self._packed):
            raise RuntimeError(f"{self._entry} returned CUDA error {status}")


def call(entry: str, *arguments: Any, read: Callable[..., Any] = unchanged) -> Contender:
    def set_up() -> Call:
        made = [argument.allocate() if isinstance(argument, Out) else argument for argument in arguments]
        outputs = [array for array, argument in zip(made, arguments, strict=True) if isinstance(argument, Out)]
        bound = Bound(entry, *made)

        def run() -> list[Array]:
            bound()
            return outputs

        return Call(run, read, scratch_bytes=bound.scratch_bytes)

    return set_up
