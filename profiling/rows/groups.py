"""Groups of keys that come in any order, and joins. Keys are int64, spread over all 64 bits unless the name says."""

from functools import partial
from typing import Any

import cupy
import numpy as np

import poolalgo as pa
from profiling import data
from profiling.model import OURS, Array, Case, Race, plain
from profiling.peers import pytorch
from profiling.rows.segments import sums_before
from profiling.rows.selections import run_bounds

BY_SORTING = f"{OURS} sort"
LIBRARIES = "cupy|torch"
N = 2**24
FEATURE_ROWS, FEATURES = 10**6, 64


def sparse(n: int, distinct: int, seed: int = 0) -> Array:
    """Drawn from so many keys, of which fewer are among those of a smaller number."""
    return data.words(distinct, "u8", seed=7).view("i8")[data.integers(n, distinct, seed=seed)]


PATTERNS = {
    "100": lambda: sparse(N, 100),
    "1e5": lambda: sparse(N, 10**5),
    "distinct": lambda: data.words(N, "u8").view("i8"),
    "zipf-1.1": lambda: cupy.asarray(np.random.default_rng(0).zipf(1.1, N)),
    "zipf-1.3": lambda: cupy.asarray(np.random.default_rng(0).zipf(1.3, N)),
    "2^32-apart": lambda: data.integers(N, 10**6, "i8") << 32,
}


def totals_by_key(keys: Array, values: Array) -> tuple[Array, Array]:
    order = cupy.argsort(keys)
    bounds = run_bounds(keys[order])
    return keys[order[bounds[:-1]]], cupy.diff(sums_before(values[order].astype("f8"))[bounds], axis=0)


def group_reduce(pattern: str) -> Case:
    keys, values = PATTERNS[pattern](), data.addends(N)
    contenders = {
        OURS: plain(lambda: pa.group_reduce(keys, values)),
        BY_SORTING: plain(lambda: pa.reduce_by_key(*pa.sort_by_key(keys, values))),
    }
    return Case(totals_by_key(keys, values), contenders, 12 * N)


def unique(pattern: str) -> Case:
    keys = PATTERNS[pattern]()
    contenders = {
        OURS: plain(lambda: pa.unique(keys, return_counts=True)),
        BY_SORTING: plain(lambda: pa.run_length_encode(pa.sort(keys))),
    }
    return Case(cupy.unique(keys, return_counts=True), contenders, 8 * N)


def unique_inverse(n: int, distinct: int) -> Case:
    keys = sparse(n, distinct)
    contenders = {
        OURS: plain(lambda: pa.unique(keys, return_inverse=True)),
        "cupy": plain(lambda: cupy.unique(keys, return_inverse=True)),
        "torch": pytorch.call(lambda torch, keys: torch.unique(keys, return_inverse=True), keys),
    }
    return Case(cupy.unique(keys, return_inverse=True), contenders, 16 * n)


def isin(n: int) -> Case:
    values, test = sparse(n, n), sparse(n, n, seed=1)

    def by_search(xp: Any, values: Array, among: Array) -> Array:
        return among[xp.searchsorted(among, values).clip(0, n - 1)] == values

    contenders = {
        OURS: plain(lambda: pa.isin(values, test)),
        "cupy": plain(lambda: cupy.isin(values, test)),
        "torch": pytorch.call(lambda torch, *sides: torch.isin(*sides), values, test),
        "torch searchsorted": pytorch.call(lambda torch, x, test: by_search(torch, x, test.sort()[0]), values, test),
    }
    return Case(by_search(cupy, values, cupy.sort(test)), contenders, 17 * n)


def join(n: int) -> Case:
    """Keys repeat on both sides, and there are about as many pairs as rows."""
    left, right = sparse(n, n), sparse(n, n, seed=1)

    def with_cupy() -> tuple[Array, Array]:
        among = right[order := cupy.argsort(right)]
        starts = cupy.searchsorted(among, left)
        counts = cupy.searchsorted(among, left, "right") - starts
        owner = cupy.repeat(cupy.arange(n), counts)
        return owner, order[(starts + counts - counts.cumsum())[owner] + cupy.arange(len(owner))]

    def with_torch(torch: Any, left: Array, right: Array) -> tuple[Array, Array]:
        among, order = right.sort(stable=True)
        starts = torch.searchsorted(among, left)
        counts = torch.searchsorted(among, left, right=True) - starts
        owner = torch.repeat_interleave(counts)
        return owner, order[(starts + counts - counts.cumsum(0))[owner] + torch.arange(len(owner), device=owner.device)]

    contenders = {
        OURS: plain(lambda: pa.join(left, right, 2 * n)),
        "cupy": plain(with_cupy),
        "torch": pytorch.call(with_torch, left, right),
    }
    return Case(with_cupy(), contenders, 32 * n)


def features() -> Array:
    return data.addends(FEATURE_ROWS * FEATURES).reshape(FEATURE_ROWS, FEATURES)


def added_by_index(torch: Any, distinct: Array, index: Array, rows: Array) -> tuple[Array, Array]:
    return distinct, rows.new_zeros(len(distinct), FEATURES).index_add_(0, index, rows)


def group_rows() -> Case:
    keys, rows = sparse(FEATURE_ROWS, 10**4), features()
    contenders = {
        OURS: plain(lambda: pa.group_reduce(keys, rows)),
        "torch": pytorch.call(lambda torch, k, x: added_by_index(torch, *k.unique(return_inverse=True), x), keys, rows),
    }
    return Case(totals_by_key(keys, rows), contenders, rows.nbytes)


def rows_by_key() -> Case:
    keys, rows = data.runs(FEATURE_ROWS, 16), features()

    def with_torch(torch: Any, keys: Array, rows: Array) -> tuple[Array, Array]:
        distinct, counts = keys.unique_consecutive(return_counts=True)
        return distinct, torch.segment_reduce(rows, "sum", lengths=counts, unsafe=True)

    contenders = {OURS: plain(lambda: pa.reduce_by_key(keys, rows)), "torch": pytorch.call(with_torch, keys, rows)}
    return Case(totals_by_key(keys, rows), contenders, rows.nbytes)


def scan_rows_by_key() -> Case:
    keys, rows = data.runs(FEATURE_ROWS, 16), features()

    def with_cupy() -> Array:
        sums = cupy.cumsum(rows, axis=0)
        return sums - (sums - rows)[cupy.searchsorted(keys, keys)]

    return Case(
        with_cupy(), {OURS: plain(lambda: pa.scan_by_key(keys, rows)), "cupy": plain(with_cupy)}, 2 * rows.nbytes
    )


def segments_of_rows(lengths: str) -> Case:
    bounds, rows = data.offsets(FEATURE_ROWS, lengths, 16), features()
    contenders = {
        OURS: plain(lambda: pa.reduce(rows, segments=bounds)),
        "torch": pytorch.call(
            lambda torch, x, at: torch.segment_reduce(x, "sum", offsets=at, unsafe=True), rows, bounds
        ),
    }
    return Case(cupy.diff(sums_before(rows)[bounds], axis=0), contenders, rows.nbytes)


_SIZES = {"1e5": 10**5, "5e6": 5 * 10**6}
ROWS = [
    *(
        Race(
            f"{case.__name__}/{pattern}", partial(case, pattern), {BY_SORTING: {"100": 5, "1e5": 3}.get(pattern, 0.85)}
        )
        for case in (group_reduce, unique)
        for pattern in PATTERNS
    ),
    *(
        Race(f"unique/inverse/{size}/{name}", partial(unique_inverse, n, n // repeats), {LIBRARIES: 2})
        for size, n in _SIZES.items()
        for name, repeats in (("repeated", 20), ("mostly-distinct", 1))
    ),
    *(
        Race(f"{case.__name__}/{size}", partial(case, n), {LIBRARIES: 2})
        for case in (isin, join)
        for size, n in _SIZES.items()
    ),
    Race("features/group_reduce", group_rows, {LIBRARIES: 0.9}),
    Race("features/reduce_by_key", rows_by_key, {LIBRARIES: 0.9}),
    Race("features/scan_by_key", scan_rows_by_key, {LIBRARIES: 0.9}),
    *(
        Race(f"features/segments/{each}", partial(segments_of_rows, each), {LIBRARIES: 0.9})
        for each in ("random", "power-law")
    ),
]
