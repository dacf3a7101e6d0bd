"""Algorithms along axis 0 of a square array, along the middle axis of three, and others that take rows."""

from functools import partial
from typing import Any

import cupy

import poolalgo as pa
from profiling import data
from profiling.data import LARGE
from profiling.model import OURS, Array, Case, Race, plain
from profiling.peers import pytorch

SHAPES = {"0": (8192, 8192), "1": (256, 1024, 256)}
TARGET = {"cupy|torch": 0.9}
K = 8


def race(x: Array, ours: Any, with_cupy: Any, with_torch: Any, passes: int, *others: Array) -> Case:
    """Each function takes `x` and then `others`."""
    contenders = {
        OURS: plain(lambda: ours(x, *others)),
        "cupy": plain(lambda: with_cupy(x, *others)),
        "torch": pytorch.call(with_torch, x, *others),
    }
    return Case(with_cupy(x, *others), contenders, passes * x.nbytes)


def distinct(shape: tuple[int, ...]) -> Array:
    """No two keys are equal, so an order that is not stable is right too."""
    return (cupy.arange(LARGE, dtype="u4") * cupy.uint32(0x9E3779B1)).view("i4").reshape(shape)


def sort(shape: tuple[int, ...], axis: int) -> Case:
    ours, with_cupy = partial(pa.sort, axis=axis), partial(cupy.sort, axis=axis)
    return race(distinct(shape), ours, with_cupy, lambda _, x: x.sort(axis)[0], 2)


def argsort(shape: tuple[int, ...], axis: int) -> Case:
    ours, with_cupy = partial(pa.argsort, axis=axis), partial(cupy.argsort, axis=axis)
    return race(distinct(shape), ours, with_cupy, lambda _, x: x.argsort(axis), 3)


def sort_by_key(shape: tuple[int, ...], axis: int) -> Case:
    def with_cupy(*columns: Array) -> list[Array]:
        order = columns[0].argsort(axis)
        return [cupy.take_along_axis(column, order, axis) for column in columns]

    def with_torch(_: Any, keys: Array, values: Array) -> tuple[Array, Array]:
        keys, order = keys.sort(axis)
        return keys, values.gather(axis, order)

    ours = partial(pa.sort_by_key, axis=axis)
    return race(distinct(shape), ours, with_cupy, with_torch, 4, data.uniform(LARGE).reshape(shape))


def top_k(shape: tuple[int, ...], axis: int) -> Case:
    def with_cupy(x: Array) -> tuple[Array, Array]:
        best = x.argsort(axis).take(cupy.arange(-1, -K - 1, -1), axis)
        return cupy.take_along_axis(x, best, axis), best

    return race(distinct(shape), partial(pa.top_k, k=K, axis=axis), with_cupy, lambda _, x: x.topk(K, axis), 1)


def reduce(shape: tuple[int, ...], axis: int | tuple[int, ...]) -> Case:
    ours, with_cupy = partial(pa.reduce, axis=axis), partial(cupy.sum, axis=axis)
    return race(data.addends(LARGE).reshape(shape), ours, with_cupy, lambda _, x: x.sum(axis), 1)


def argmax(shape: tuple[int, ...], axis: int) -> Case:
    ours, with_cupy = partial(pa.argmax, axis=axis), partial(cupy.argmax, axis=axis)
    return race(data.uniform(LARGE).reshape(shape), ours, with_cupy, lambda _, x: x.argmax(axis), 1)


def scan(shape: tuple[int, ...], axis: int) -> Case:
    ours, with_cupy = partial(pa.scan, axis=axis), partial(cupy.cumsum, axis=axis)
    return race(data.addends(LARGE).reshape(shape), ours, with_cupy, lambda _, x: x.cumsum(axis), 2)


def take_along_axis(shape: tuple[int, ...], axis: int) -> Case:
    ours, with_cupy = partial(pa.take_along_axis, axis=axis), partial(cupy.take_along_axis, axis=axis)
    x = distinct(shape)
    return race(x, ours, with_cupy, lambda _, x, order: x.gather(axis, order), 4, x.argsort(axis).copy())


def put_along_axis(shape: tuple[int, ...], axis: int) -> Case:
    def with_cupy(values: Array, order: Array, x: Array) -> Array:
        cupy.put_along_axis(x, order, values, axis)
        return x

    values = distinct(shape)
    case = race(
        values,
        lambda values, order, x: pa.put_along_axis(x, order, values, axis),
        with_cupy,
        lambda _, values, order, x: x.scatter_(axis, order, values),
        4,
        values.argsort(axis).copy(),
        cupy.zeros_like(values),
    )
    return Case(case.expected.copy(), case.contenders, case.bytes_moved)


def broadcast(other: tuple[int, ...]) -> Case:
    x, y = data.addends(LARGE).reshape(SHAPES["0"]), data.addends(8192).reshape(other)
    return race(x, lambda x, y: pa.transform(cupy.add, x, y), cupy.add, lambda _, x, y: x + y, 2, y)


def search_rows(shape: tuple[int, int] = (4096, 4096)) -> Case:
    keys, queries = (data.integers(LARGE // 4, 2**20, seed=seed).reshape(shape) for seed in (0, 1))
    keys.sort()
    rows = cupy.arange(shape[0])[:, None]

    def with_cupy(keys: Array, queries: Array) -> Array:
        return cupy.searchsorted((keys + (rows << 20)).ravel(), queries + (rows << 20)) - rows * shape[1]

    return race(keys, pa.searchsorted, with_cupy, lambda torch, *sides: torch.searchsorted(*sides), 4, queries)


def weighted_histogram() -> Case:
    def with_torch(torch: Any, x: Array, weights: Array) -> Array:
        return torch.bincount((x * 256).long(), weights, 256)

    def ours(x: Array, weights: Array) -> Array:
        return pa.histogram(x, 256, (0, 1), weights=weights)

    def with_cupy(x: Array, weights: Array) -> Array:
        return cupy.histogram(x, 256, (0, 1), weights=weights)[0]

    return race(data.uniform(LARGE), ours, with_cupy, with_torch, 2, data.addends(LARGE))


ROWS = [
    *(
        Race(f"axis-{axis}/{case.__name__}", partial(case, shape, int(axis)), TARGET)
        for case in (sort, argsort, sort_by_key, top_k, reduce, argmax, scan, take_along_axis, put_along_axis)
        for axis, shape in SHAPES.items()
    ),
    Race("axis-0/reduce/4-columns", partial(reduce, (LARGE // 4, 4), 0), TARGET),
    Race("axis-0-and-2/reduce", partial(reduce, SHAPES["1"], (0, 2)), TARGET),
    Race("rows/take_along_axis", partial(take_along_axis, SHAPES["0"], 1), TARGET),
    Race("rows/put_along_axis", partial(put_along_axis, SHAPES["0"], 1), TARGET),
    Race("rows/searchsorted", search_rows, TARGET),
    Race("broadcast/row", partial(broadcast, (8192,)), TARGET),
    Race("broadcast/column", partial(broadcast, (8192, 1)), TARGET),
    Race("histogram/weights", weighted_histogram, TARGET),
]
