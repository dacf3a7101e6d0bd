"""Reductions, scans and histograms."""

from functools import partial

import cupy

import poolalgo as pa
from profiling import data
from profiling.data import LARGE
from profiling.model import FASTEST, OURS, Case, Race, plain
from profiling.peers import compute, cpp, pytorch
from profiling.peers.cpp import COUNT, Out, like
from profiling.rows.segments import sums_before
from profiling.rows.selections import run_bounds

CELLS = 4096


def reduce(n: int = LARGE) -> Case:
    x = data.addends(n)
    contenders = {
        OURS: plain(lambda: pa.reduce(x)),
        "cub": cpp.call("cub_sums.sum", x, Out(1, "f4"), n),
        "thrust": cpp.call("thrust.sum", x, Out(1, "f4", host=True), n),
        "cupy": plain(x.sum),
        "torch": pytorch.call(lambda _, x: x.sum(), x),
        "cuda.compute": partial(compute.reduce, x),
    }
    return Case(x.astype("i8").sum(), contenders, 4 * n)


def extreme(name: str, n: int = LARGE) -> Case:
    x = data.uniform(n)
    best = x.min() if name == "argmin" else x.max()
    contenders = {
        OURS: plain(lambda: getattr(pa, name)(x)),
        "cub": cpp.call(f"cub_sums.{name}", x, Out(1, "f4"), Out(1, "i8"), n, read=lambda _, index: index),
        "cupy": plain(getattr(x, name)),
        "torch": pytorch.call(lambda _, x: getattr(x, name)(), x),
    }
    return Case(cupy.flatnonzero(x == best)[:1], contenders, 4 * n)


def scan(n: int = LARGE, dtype: str = "f4") -> Case:
    x = data.addends(n, dtype)
    out = cupy.empty_like(x)  # without it, our integer sums would be twice as wide as the peers'
    contenders = {
        OURS: plain(lambda: pa.scan(x, out=out)),
        "cub": cpp.call(f"cub_sums.scan_{x.dtype}", x, like(x), n),
        "cupy": plain(lambda: cupy.cumsum(x, dtype=dtype)),
        "torch": pytorch.call(lambda _, x: x.cumsum(0, dtype=x.dtype), x),
        "cuda.compute": partial(compute.scan, x),
    }
    if dtype == "f4":
        contenders["thrust"] = cpp.call("thrust.scan", x, like(x), n)
    return Case(cupy.cumsum(x.astype("i8")), contenders, 8 * n)


def offsets(n: int = LARGE) -> Case:
    counts = data.integers(n, 9, "i8")
    contenders = {
        OURS: plain(lambda: pa.offsets(counts)),
        "cub": cpp.call("cub_sums.offsets", counts, Out(n + 1, "i8"), n),
        "cupy": plain(lambda: sums_before(counts)),
        "torch": pytorch.call(lambda torch, counts: torch.nn.functional.pad(counts.cumsum(0), (1, 0)), counts),
    }
    return Case(sums_before(counts), contenders, 16 * n)


def reduce_by_key(n: int = LARGE) -> Case:
    keys, x = data.runs(n, 16), data.addends(n)
    bounds = run_bounds(keys)
    contenders = {
        OURS: plain(lambda: pa.reduce_by_key(keys, x)),
        "cub": cpp.call("cub_sums.reduce_by_key", keys, x, like(keys), like(x), COUNT, n, read=cpp.counted),
    }
    return Case((keys[bounds[:-1]], cupy.diff(sums_before(x)[bounds])), contenders, 8 * (n + bounds.size))


def scan_by_key(n: int = LARGE) -> Case:
    keys, x = data.runs(n, 16), data.addends(n)
    bounds, sums = run_bounds(keys), sums_before(x)
    contenders = {
        OURS: plain(lambda: pa.scan_by_key(keys, x)),
        "cub": cpp.call("cub_sums.scan_by_key", keys, x, like(x), n),
    }
    return Case(sums[1:] - sums[bounds][data.segment_of(bounds)], contenders, 12 * n)


def histogram(n: int = LARGE, bins: int = compute.HISTOGRAM_BINS) -> Case:
    x = data.uniform(n)
    contenders = {
        OURS: plain(lambda: pa.histogram(x, bins, (0, 1))),
        "cub": cpp.call("cub_sums.histogram", x, Out(bins, "i4"), bins, n),
        "cupy": plain(lambda: cupy.histogram(x, bins, (0, 1))[0]),
        "torch": pytorch.call(lambda torch, x: torch.histc(x, bins, 0, 1), x),
        "cuda.compute": partial(compute.histogram, x),
    }
    return Case(cupy.bincount((x * bins).astype("i4"), minlength=bins), contenders, 4 * n)


def histogram_by_edges(n: int = LARGE, bins: int = 256) -> Case:
    x, edges = data.uniform(n), (cupy.arange(bins + 1, dtype="f4") / bins)
    edges = edges * edges
    contenders = {
        OURS: plain(lambda: pa.histogram(x, edges)),
        "cub": cpp.call("cub_sums.histogram_edges", x, edges, Out(bins, "i4"), bins, n),
        "cupy": plain(lambda: cupy.histogram(x, edges)[0]),
    }
    return Case(cupy.diff(cupy.searchsorted(cupy.sort(x), edges)), contenders, 4 * n)


def bincount(n: int = LARGE) -> Case:
    cells = data.integers(n, CELLS)
    contenders = {
        OURS: plain(lambda: pa.bincount(cells, CELLS)),
        "cub": cpp.call("cub_sums.bincount", cells, Out(CELLS, "i4"), CELLS, n),
        "cupy": plain(lambda: cupy.bincount(cells, minlength=CELLS)),
        "torch": pytorch.call(lambda torch, cells: torch.bincount(cells, minlength=CELLS), cells),
    }
    return Case(cupy.diff(cupy.searchsorted(cupy.sort(cells), cupy.arange(CELLS + 1, dtype="i4"))), contenders, 4 * n)


def weighted_bincount(n: int = LARGE) -> Case:
    cells, x = data.integers(n, CELLS), data.addends(n)
    contenders = {
        OURS: plain(lambda: pa.bincount(cells, CELLS, weights=x)),
        "cupy": plain(lambda: cupy.bincount(cells, x, CELLS)),
        "torch": pytorch.call(lambda torch, cells, x: torch.bincount(cells, x, CELLS), cells, x),
    }
    return Case(cupy.bincount(cells, x, CELLS), contenders, 8 * n)


NEAR_CUB = {"cub": 0.95, FASTEST: 0.8}

ROWS = [
    Race("reduce", reduce, NEAR_CUB, compute="reduce"),
    Race("scan/f32", scan, NEAR_CUB, compute="scan"),
    Race("histogram", histogram, NEAR_CUB, compute="histogram"),
    Race("scan/i32", partial(scan, dtype="i4"), NEAR_CUB),
    Race("reduce_by_key", reduce_by_key, {"cub": 1.0, FASTEST: 0.8}),
    Race("scan_by_key", scan_by_key, {"cub": 1.0, FASTEST: 0.8}),
    Race("offsets", offsets),
    Race("argmin", partial(extreme, "argmin")),
    Race("argmax", partial(extreme, "argmax")),
    Race("histogram/edges", histogram_by_edges),
    Race("bincount", bincount),
    Race("bincount/weights", weighted_bincount),
]
