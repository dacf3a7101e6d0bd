"""Nested arguments as the flat lists that an operator takes, and a literal that says how they nest."""

import ast
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from poolalgo.algorithms.random import Random
from poolalgo.errors import ArgumentTypeError
from poolalgo.torch.vector import Vector, vector_over


class Packer:
    """Numbers are kept out of the literal, since torch.compile may make them symbols."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.written: list[Any] = []
        self.ints: list[int] = []
        self.floats: list[float] = []

    def arguments(self, arguments: dict[str, Any]) -> str:
        return "{" + "".join([f"{name!r}: {self.pack(x, name == 'out')}, " for name, x in arguments.items()]) + "}"

    def pack(self, x: Any, is_written: bool = False) -> str:
        if isinstance(x, torch.Tensor):
            (self.written if is_written else self.tensors).append(x)
            return "('written',)" if is_written else "('tensor',)"
        if x is None or isinstance(x, bool | str) or (isinstance(x, int) and not -(2**63) <= x < 2**63):
            return f"('constant', {x!r})"
        if isinstance(x, int | torch.SymInt):
            self.ints.append(x)
            return "('int',)"
        if isinstance(x, float):
            self.floats.append(x)
            return "('float',)"
        if isinstance(x, torch.dtype):
            return f"('dtype', {str(x)!r})"
        if isinstance(x, tuple | list):
            kind = "list" if isinstance(x, list) else "tuple"
            return f"({kind!r}, {''.join([f'{self.pack(item, is_written)}, ' for item in x])})"
        if isinstance(x, Vector):
            place = x._is_tuple, x._first, x._width
            return f"('vector', {''.join([f'{self.pack(y, is_written)}, ' for y in (x._columns, x._count, *place)])})"
        if isinstance(x, Random):
            return f"('random', {self.pack(x._state, True)})"
        if isinstance(x, np.generic):
            return self.pack(x.item())
        raise ArgumentTypeError(f"poolalgo.torch takes tensors, its own Vectors and plain values, not a {type(x)}")


def unpack(
    form: str, tensors: Iterable[Any], written: Iterable[Any], ints: Sequence[int], floats: Sequence[float]
) -> Any:
    sources = {"tensor": iter(tensors), "written": iter(written), "int": iter(ints), "float": iter(floats)}
    if isinstance(parsed := _parsed(form), dict):
        return {name: _build(sources, *node) for name, node in parsed.items()}
    return _build(sources, *parsed)


_parsed = functools.lru_cache(1024)(ast.literal_eval)


def _build(sources: dict[str, Iterator[Any]], kind: str, *details: Any) -> Any:
    if kind in sources:
        return next(sources[kind])
    if kind == "constant":
        return details[0]
    if kind == "dtype":
        return getattr(torch, details[0].removeprefix("torch."))
    items = [_build(sources, *node) for node in details]
    if kind == "vector":
        return vector_over(*items)
    if kind == "random":
        random = Random.__new__(Random)
        (random._state,) = items
        return random
    return items if kind == "list" else tuple(items)


def tensors_in(x: Any) -> list[Any]:
    """In a tensor, a Vector's data, a generator, or any nesting of tuples."""
    if isinstance(x, tuple):
        return [tensor for item in x for tensor in tensors_in(item)]
    if isinstance(x, Vector):
        return list(x._columns)
    if isinstance(x, Random):
        return tensors_in(x._state)
    return [x] if isinstance(x, torch.Tensor) else []
