"""Algorithms that map, look up or interleave items."""

from typing import Any

import cupy

import poolalgo as pa
from profiling import data
from profiling.data import LARGE
from profiling.model import FASTEST, OURS, Array, Case, Race, plain
from profiling.peers import cpp, pytorch
from profiling.peers.cpp import Out, like
from profiling.rows.sorts import cupy_sort_pairs


def add_half(x: Array, v: Array) -> Array:
    return x + v * 0.5


def transform(n: int = LARGE) -> Case:
    x, v = data.uniform(n), data.uniform(n, seed=1)
    fused = cupy.ElementwiseKernel("T x, T v", "T out", "out = x + v * T(0.5)", "add_half")
    contenders = {
        OURS: plain(lambda: pa.transform(add_half, x, v)),
        "cub": cpp.call("cub_moves.transform", x, v, like(x), n),
        "cupy": plain(lambda: fused(x, v)),
        "torch": pytorch.call(lambda torch, x, v: torch.add(x, v, alpha=0.5), x, v),
    }
    return Case(add_half(x, v), contenders, 12 * n)


def gather(n: int = LARGE) -> Case:
    table, indices = data.uniform(n), data.integers(n, n, "i8", seed=1)
    contenders = {
        OURS: plain(lambda: pa.gather(table, indices)),
        "cub": cpp.call("cub_moves.gather", table, indices, like(table), n),
        "cupy": plain(lambda: table[indices]),
        "torch": pytorch.call(lambda _, table, indices: table[indices], table, indices),
    }
    return Case(table[indices], contenders, 16 * n)


def scatter(n: int = LARGE) -> Case:
    expected, indices = data.uniform(n), cupy.argsort(data.words(n, "u4", seed=1))
    x = expected[indices]

    def with_cupy() -> Array:
        out = cupy.empty_like(x)
        out[indices] = x
        return out

    contenders = {
        OURS: plain(lambda: pa.scatter(x, indices, out=pa.empty(n, "f4"))),
        "cupy": plain(with_cupy),
        "torch": pytorch.call(lambda torch, x, indices: torch.empty_like(x).scatter_(0, indices, x), x, indices),
    }
    return Case(expected, contenders, 16 * n)


def scatter_sum(n: int = LARGE) -> Case:
    length = n // 64
    x, indices = data.addends(n), data.integers(n, length, "i8")

    def with_cupy() -> Array:
        out = cupy.zeros(length, "f4")
        cupy.add.at(out, indices, x)
        return out

    def with_torch(_: Any, x: Array, indices: Array) -> Array:
        return x.new_zeros(length).scatter_add_(0, indices, x)

    contenders = {
        OURS: plain(lambda: pa.scatter(x, indices, out=pa.zeros(length, "f4"), op="sum")),
        "cupy": plain(with_cupy),
        "torch": pytorch.call(with_torch, x, indices),
    }
    return Case(cupy.bincount(indices, x, length), contenders, 12 * n)


def sorted_keys(n: int, seed: int) -> Array:
    return cupy.sort(data.integers(n, 2**31, seed=seed))


def merge(n: int = LARGE) -> Case:
    a, b = sorted_keys(n // 2, 0), sorted_keys(n // 2, 1)
    contenders = {
        OURS: plain(lambda: pa.merge(a, b)),
        "cub": cpp.call("cub_moves.merge", a, b, Out(n, "i4"), n // 2),
    }
    return Case(cupy.sort(cupy.concatenate([a, b])), contenders, 8 * n)


def merge_by_key(n: int = LARGE) -> Case:
    a, b, values = sorted_keys(n // 2, 0), sorted_keys(n // 2, 1), cupy.arange(n, dtype="i4")
    sides = a, values[: n // 2], b, values[n // 2 :]
    contenders = {
        OURS: plain(lambda: pa.merge_by_key(*sides)),
        "cub": cpp.call("cub_moves.merge_by_key", *sides, Out(n, "i4"), Out(n, "i4"), n // 2),
    }
    return Case(cupy_sort_pairs(cupy.concatenate([a, b]), values), contenders, 16 * n)


def searchsorted(n: int = LARGE) -> Case:
    table, queries = sorted_keys(n // 64, 0), data.integers(n, 2**31, seed=1)
    contenders = {
        OURS: plain(lambda: pa.searchsorted(table, queries)),
        "cub": cpp.call("cub_moves.lower_bound", table, table.size, queries, Out(n, "i8"), n),
        "cupy": plain(lambda: cupy.searchsorted(table, queries)),
        "torch": pytorch.call(lambda torch, table, queries: torch.searchsorted(table, queries), table, queries),
    }
    return Case(cupy.searchsorted(table, queries), contenders, 12 * n)


ROWS = [
    Race("transform", transform),
    Race("gather", gather),
    Race("scatter", scatter, {"cupy|torch": 1.5, FASTEST: 0.8}),
    Race("scatter/sum", scatter_sum),
    Race("merge", merge),
    Race("merge_by_key", merge_by_key),
    Race("searchsorted", searchsorted, {"cupy|torch": 2.5, FASTEST: 0.8}),
]
