"""Functions that are never stored, random numbers, and a loop in each row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy

import poolalgo as pa
from profiling import data
from profiling.data import LARGE
from profiling.model import OURS, Array, Call, Case, Race, plain
from profiling.peers import cpp, pytorch
from profiling.peers.cpp import COUNT, Out, like

CELLS = 4096
SIDE = 160  # Of the cube whose points are the rows of a matrix.


def signed_square(x: Any) -> Any:
    return x * abs(x)


def cell_of(x: Any) -> Any:
    return (x * CELLS).astype("i4")


def reduce(apply: Callable[..., Any]) -> Case:
    x = data.addends(LARGE)
    contenders = {
        OURS: plain(lambda: pa.reduce(apply(signed_square, x))),
        "cub": cpp.call("cub_mapped.reduce", x, Out(1, "f4"), LARGE),
    }
    return Case(signed_square(x).astype("i8").sum(), contenders, 4 * LARGE)


def scan(apply: Callable[..., Any]) -> Case:
    x = data.addends(LARGE)
    contenders = {
        OURS: plain(lambda: pa.scan(apply(signed_square, x))),
        "cub": cpp.call("cub_mapped.scan", x, like(x), LARGE),
    }
    return Case(cupy.cumsum(signed_square(x).astype("i8")), contenders, 8 * LARGE)


def select(apply: Callable[..., Any]) -> Case:
    x = data.uniform(LARGE)
    contenders = {
        OURS: plain(lambda: pa.select(apply(signed_square, x), lambda y: y < 0.5)),
        "cub": cpp.call("cub_mapped.select_if", x, like(x), COUNT, LARGE, read=cpp.counted),
    }
    kept = (x * x)[x * x < 0.5]
    return Case(kept, contenders, 4 * (LARGE + kept.size))


def bincount(apply: Callable[..., Any]) -> Case:
    x = data.uniform(LARGE)
    contenders = {
        OURS: plain(lambda: pa.bincount(apply(cell_of, x), CELLS)),
        "cub": cpp.call("cub_mapped.bincount", x, Out(CELLS, "i4"), CELLS, LARGE),
    }
    return Case(cupy.bincount(cell_of(x), minlength=CELLS), contenders, 4 * LARGE)


def chain() -> Case:
    x, steps = data.addends(LARGE), (lambda x: x + 1, signed_square, lambda x: 3 * x - 2)
    first, second, third = steps
    contenders = {
        OURS: plain(lambda: pa.transform(third, pa.transform(second, pa.transform(first, x)))),
        f"{OURS} one function": plain(lambda: pa.transform(lambda x: third(second(first(x))), x)),
    }
    return Case(third(second(first(x))), contenders, 8 * LARGE)


def draws(name: str) -> Case:
    """Each library has numbers of its own, so the answer is their mean and variance, to two places."""
    random, generator, is_normal = pa.Random(0), cupy.random.default_rng(0), name == "normal"
    method = "standard_normal" if is_normal else "random"
    contenders = {
        OURS: plain(lambda: getattr(random, name)(size=LARGE, dtype="f4")),
        "cupy Generator": plain(lambda: getattr(generator, method)(LARGE, dtype=cupy.float32)),
        "cupy legacy": plain(lambda: getattr(cupy.random, method)(LARGE, dtype=cupy.float32)),
        "torch": pytorch.call(lambda torch: (torch.randn if is_normal else torch.rand)(LARGE, device="cuda")),
    }

    def moments(x: Array) -> Array:
        return cupy.rint(100 * cupy.stack([x.sum(dtype="f8"), (x * x).sum(dtype="f8")]) / LARGE)

    return Case(cupy.array([0, 100] if is_normal else [50, 33]), contenders, 4 * LARGE, moments)


def sparse_product(pattern: str) -> Case:
    """The seven neighbours in a cube, or 0 to 14 columns at random."""
    from cupyx.scipy import sparse

    n = SIDE**3
    lengths = cupy.full(n, 7) if pattern == "stencil" else data.integers(n, 15, "i8")
    starts = cupy.concatenate([cupy.zeros(1, "i8"), lengths.cumsum()]).astype("i4")
    if pattern == "stencil":
        steps = cupy.array([-SIDE * SIDE, -SIDE, -1, 0, 1, SIDE, SIDE * SIDE])
        columns = ((cupy.arange(n)[:, None] + steps) % n).astype("i4").ravel()
    else:
        columns = data.integers(int(starts[-1]), n, seed=6)
    entries, x = data.addends(columns.size), data.integers(n, 9, "f4", seed=7)

    def row(start: Any, stop: Any) -> Any:
        def add(j: Any, total: Any) -> Any:
            return total + pa.gather(entries, j) * pa.gather(x, pa.gather(columns, j))

        return pa.for_range(start, stop, add, 0)

    def theirs() -> Call:
        matrix = sparse.csr_matrix((entries, columns, starts), (n, n))
        return Call(lambda: matrix @ x)

    sums = cupy.concatenate([cupy.zeros(1, "i8"), (entries * x[columns]).astype("i8").cumsum()])
    contenders = {OURS: plain(lambda: pa.transform(row, starts[:-1], starts[1:])), "cupy": theirs}
    return Case(cupy.diff(sums[starts]), contenders, 8 * columns.size + 12 * n)


ROWS = [
    *(
        Race(f"{form}/{case.__name__}", partial(case, apply), {"cub": 0.95})
        for form, apply in (("mapped", pa.mapped), ("fused", pa.transform))
        for case in (reduce, bincount, scan, select)
    ),
    Race("fused/three-transforms", chain, {f"{OURS} one function": 0.95}),
    *(Race(f"random/{name}", partial(draws, name), {"cupy|torch": 1.0}) for name in ("uniform", "normal")),
    *(Race(f"for_range/sparse/{name}", partial(sparse_product, name), {"cupy": 0.8}) for name in ("stencil", "random")),
]
