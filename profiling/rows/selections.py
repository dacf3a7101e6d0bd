"""Algorithms whose result's length depends on the data. Selections keep half of the items."""

from typing import Any

import cupy

import poolalgo as pa
from profiling import data
from profiling.data import LARGE
from profiling.model import FASTEST, OURS, Array, Case, Race, plain
from profiling.peers import cpp, pytorch
from profiling.peers.cpp import COUNT, Out, counted, like


def below_half(x: Array) -> Array:
    return x < 0.5


def select(n: int = LARGE) -> Case:
    x = data.uniform(n)
    expected = x[x < 0.5]
    contenders = {
        OURS: plain(lambda: pa.select(x, below_half)),
        "cub": cpp.call("cub_moves.select_if", x, like(x), COUNT, n, read=counted),
        "thrust": cpp.call("thrust.select_if", x, like(x), Out(1, "i8", host=True), n, read=counted),
        "cupy": plain(lambda: x[x < 0.5]),
        "torch": pytorch.call(lambda _, x: x[x < 0.5], x),
    }
    return Case(expected, contenders, x.nbytes + expected.nbytes)


def select_by_mask(n: int = LARGE) -> Case:
    x, mask = data.uniform(n), data.uniform(n, seed=1) < 0.5
    expected = x[mask]
    contenders = {
        OURS: plain(lambda: pa.select(x, mask)),
        "cub": cpp.call("cub_moves.select_flagged", x, mask, like(x), COUNT, n, read=counted),
        "cupy": plain(lambda: x[mask]),
        "torch": pytorch.call(lambda _, x, mask: x[mask], x, mask),
    }
    return Case(expected, contenders, 5 * n + expected.nbytes)


def nonzero(n: int = LARGE) -> Case:
    mask = data.uniform(n) < 0.5
    expected = cupy.flatnonzero(mask)
    contenders = {
        OURS: plain(lambda: pa.nonzero(mask)),
        "cub": cpp.call("cub_moves.nonzero", mask, Out(n, "i8"), COUNT, n, read=counted),
        "cupy": plain(lambda: cupy.flatnonzero(mask)),
        "torch": pytorch.call(lambda torch, mask: torch.nonzero(mask), mask),
    }
    return Case(expected, contenders, n + expected.nbytes)


def partition(n: int = LARGE) -> Case:
    x = data.uniform(n)

    def by_masks(x: Array) -> tuple[Array, Array]:
        mask = x < 0.5
        return x[mask], x[~mask]

    def both_ends(out: Array, count: Array) -> tuple[Array, Array]:
        return out[: int(count[0])], out[int(count[0]) :][::-1]

    contenders = {
        OURS: plain(lambda: pa.partition(x, below_half)),
        "cub": cpp.call("cub_moves.partition", x, like(x), COUNT, n, read=both_ends),
        "cupy": plain(lambda: by_masks(x)),
        "torch": pytorch.call(lambda _, x: by_masks(x), x),
    }
    return Case(by_masks(x), contenders, 8 * n)


def run_bounds(keys: Array) -> Array:
    """The offsets of the runs of equal keys."""
    edge = cupy.ones(1, bool)
    return cupy.flatnonzero(cupy.concatenate([edge, keys[1:] != keys[:-1], edge]))


def run_length_encode(n: int = LARGE) -> Case:
    keys = data.runs(n, 16)
    bounds = run_bounds(keys)
    contenders = {
        OURS: plain(lambda: pa.run_length_encode(keys)),
        "cub": cpp.call("cub_sums.run_length_encode", keys, like(keys), Out(n, "i4"), COUNT, n, read=counted),
        "torch": pytorch.call(lambda torch, keys: torch.unique_consecutive(keys, return_counts=True), keys),
    }
    return Case((keys[bounds[:-1]], cupy.diff(bounds)), contenders, 4 * n + 12 * bounds.size)


def expand(n: int = LARGE) -> Case:
    counts = data.integers(n // 4, 9, "i8")
    bounds = cupy.concatenate([cupy.zeros(1, "i8"), cupy.cumsum(counts)])
    owner = data.segment_of(bounds)

    def with_cupy() -> tuple[Array, Array]:
        owner = cupy.repeat(cupy.arange(counts.size), counts)
        return owner, cupy.arange(owner.size) - (cupy.cumsum(counts) - counts)[owner]

    def with_torch(torch: Any, counts: Array) -> tuple[Array, Array]:
        owner = torch.repeat_interleave(counts)
        return owner, torch.arange(len(owner), device=owner.device) - (counts.cumsum(0) - counts)[owner]

    contenders = {
        OURS: plain(lambda: pa.expand(counts, n + n // 8)),
        "cupy": plain(with_cupy),
        "torch": pytorch.call(with_torch, counts),
    }
    return Case((owner, cupy.arange(owner.size) - bounds[owner]), contenders, counts.nbytes + 2 * owner.nbytes)


ROWS = [
    Race("select", select, {"cub": 1.0, FASTEST: 0.8}),
    Race("select/mask", select_by_mask, {"cub": 0.95, FASTEST: 0.8}),
    Race("nonzero", nonzero),
    Race("partition", partition),
    Race("run_length_encode", run_length_encode),
    Race("expand", expand),
]
