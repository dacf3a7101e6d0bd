"""Algorithms over segments, and over the rows of a 2-D array."""

from functools import partial

import cupy

import poolalgo as pa
from profiling import data
from profiling.data import LARGE
from profiling.model import FASTEST, OURS, Array, Case, Contender, Race, plain
from profiling.peers import cpp, pytorch
from profiling.peers.cpp import Out, like

ROW_COUNT, ROW_LENGTH = 200_000, 123


def sort_segments(n: int, lengths: str, mean: int) -> Case:
    keys, values, bounds = data.words(n, "u4"), data.words(n, "u4", seed=1), data.offsets(n, lengths, mean)
    order = cupy.argsort(keys)
    order = order[cupy.argsort(data.segment_of(bounds)[order])]
    arguments = keys, values, like(keys), like(values), n, bounds.astype("i4"), bounds.size - 1
    contenders = {
        OURS: plain(lambda: pa.sort_by_key(keys, values, segments=bounds)),
        "cub": cpp.call("cub_segments.segmented_sort", *arguments),
        "cub radix": cpp.call("cub_segments.segmented_radix_sort", *arguments),
    }
    return Case((keys[order], values[order]), contenders, 16 * n)


def row_pairs() -> tuple[Array, Array, tuple[Array, Array], Contender]:
    """Keys, values, their sorted forms, and PyTorch's sort.

    The values are positions in the row, so that `torch.sort` alone gives the whole answer, with no gather after it.
    """
    n = ROW_COUNT * ROW_LENGTH
    keys = data.uniform(n, "f8").reshape(ROW_COUNT, ROW_LENGTH)
    values = (cupy.arange(n, dtype="i4") % ROW_LENGTH).reshape(keys.shape)
    order = cupy.argsort(keys, axis=1)
    with_torch = pytorch.call(lambda torch, keys: torch.sort(keys, dim=1, stable=True), keys)
    return keys, values, (cupy.take_along_axis(keys, order, axis=1), order), with_torch


def sort_rows() -> Case:
    keys, values, expected, with_torch = row_pairs()
    n, bounds = keys.size, cupy.arange(ROW_COUNT + 1, dtype="i4") * ROW_LENGTH
    arguments = keys, values, like(keys), like(values), n, bounds, ROW_COUNT
    contenders = {
        OURS: plain(lambda: pa.sort_by_key(keys, values)),
        "torch": with_torch,
        "cub": cpp.call("cub_segments.segmented_sort_float64", *arguments),
    }
    return Case(expected, contenders, 24 * n)


def top_k_rows(n: int = LARGE, length: int = 4096, k: int = 8) -> Case:
    keys = data.uniform(n).reshape(-1, length)
    best = cupy.sort(keys, axis=1)[:, ::-1][:, :k].copy()
    contenders = {
        OURS: plain(lambda: pa.top_k(keys, k)),
        "torch": pytorch.call(lambda torch, keys: torch.topk(keys, k, dim=1), keys),
    }
    return Case((best, best), contenders, keys.nbytes, lambda top, at: (top, cupy.take_along_axis(keys, at, axis=1)))


def argmax_rows(n: int = LARGE, length: int = 1024) -> Case:
    values = data.uniform(n).reshape(-1, length)
    contenders = {
        OURS: plain(lambda: pa.argmax(values)),
        "cupy": plain(lambda: values.argmax(axis=1)),
        "torch": pytorch.call(lambda _, values: values.argmax(dim=1), values),
    }
    return Case(values.argmax(axis=1), contenders, values.nbytes)


def sums_before(values: Array) -> Array:
    """The sum of the first i items, for i from 0 to their number."""
    return cupy.concatenate([cupy.zeros_like(values[:1]), cupy.cumsum(values, axis=0)])


def reduce_segments(n: int = LARGE) -> Case:
    values, bounds = data.addends(n), data.offsets(n, "random", 1024)
    count = bounds.size - 1
    contenders = {
        OURS: plain(lambda: pa.reduce(values, segments=bounds)),
        "cub": cpp.call("cub_segments.segmented_sum", values, Out(count, "f4"), bounds.astype("i4"), count),
        "torch": pytorch.call(
            lambda torch, x, at: torch.segment_reduce(x, "sum", offsets=at, unsafe=True), values, bounds
        ),
    }
    return Case(cupy.diff(sums_before(values)[bounds]), contenders, values.nbytes)


def scan_segments(n: int = LARGE) -> Case:
    values, bounds = data.addends(n), data.offsets(n, "random", 1024)
    sums = sums_before(values)
    contenders = {
        OURS: plain(lambda: pa.scan(values, segments=bounds)),
        "cub": cpp.call("cub_segments.segmented_scan", values, like(values), bounds.astype("i4"), bounds.size - 1),
    }
    return Case(sums[1:] - sums[bounds][data.segment_of(bounds)], contenders, 8 * n)


ROWS = [
    Race("rows/sort/200000x123", sort_rows, {"torch": 5, FASTEST: 0.8}),
    Race("rows/top_k", top_k_rows),
    Race("rows/argmax", argmax_rows),
    Race("segments/sort/power-law", partial(sort_segments, LARGE // 4, "power-law", 64), {"cub": 2}),
    Race("segments/sort/16x200000", partial(sort_segments, 16 * 200_000, "equal", 200_000), {"cub": 4}),
    Race("segments/sort/mean-64", partial(sort_segments, LARGE, "random", 64)),
    Race("segments/reduce", reduce_segments),
    Race("segments/scan", scan_segments),
]
