"""Programs whose control depends on their data, beside CuPy, which has to wait for each decision."""

import runpy
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np

import poolalgo as pa
from profiling import gpu
from profiling.model import OURS, Array, Call, Case, Race

THREADS = 128
DISCS, STEPS, LOG_EVERY = 10_000, 300, 100
SPEED = 2**18  # The most, along each axis. The neighbour list then lasts for about 20 steps.
RATE = 10.0  # A solve then takes about 100 iterations.

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "conjugate_gradients.py"


def launcher(library: str, source: str, name: str, n: int) -> Any:
    kernel = (pa.Kernel if library == OURS else cupy.RawKernel)(gpu.source(source), name)
    grid, rows = (-(-n // THREADS),), np.int32(n)
    return lambda *arguments: kernel(grid, (THREADS,), (*arguments, rows))


def discs_in(library: str, start: tuple[Array, Array]) -> Call:
    """The kernels of discs.cu. Each library brings its own sort, sum and control."""
    names = "advance", "find_cells", "list_neighbours", "push"
    advance, find_cells, list_neighbours, push = (launcher(library, "discs", name, DISCS) for name in names)
    position, velocity, listed_at = (x.copy() for x in (*start, start[0]))
    cells, counts, neighbours = cupy.zeros(DISCS, "u4"), cupy.zeros(DISCS, "i4"), cupy.zeros(32 * DISCS, "i4")
    is_stale, ids, log = cupy.zeros((), "i4"), cupy.arange(DISCS), cupy.zeros(STEPS // LOG_EVERY, "i8")

    def rebuild() -> None:
        find_cells(position, cells)
        by_cell = pa.sort_by_key(cells, ids) if library == OURS else (cells[order := cupy.argsort(cells)], order)
        list_neighbours(position, *by_cell, neighbours, counts, listed_at, is_stale)

    def reset() -> None:
        position[:], velocity[:], is_stale[...], logged[...] = *start, 1, 0

    def from_python() -> tuple[Array, ...]:
        for t in range(1, STEPS + 1):
            advance(position, velocity, listed_at, is_stale)
            if is_stale:
                rebuild()
            push(position, velocity, neighbours, counts)
            if t % LOG_EVERY == 0:
                log[t // LOG_EVERY - 1] = abs(velocity).sum()
        return position, velocity, log

    def step() -> None:
        advance(position, velocity, listed_at, is_stale)
        pa.cond(is_stale, rebuild)
        push(position, velocity, neighbours, counts)

    def steps_and_log() -> None:
        pa.repeat(step, LOG_EVERY)
        entries.append(pa.reduce(pa.transform(abs, velocity.ravel()), dtype="i8"))

    logged = cupy.zeros((), "i8")
    reset()
    if library != OURS:
        return Call(from_python, reset=reset, operations=STEPS)
    entries = pa.Vector.wrap(log, logged, on_overflow="drop")
    graph = pa.capture(steps_and_log)
    return Call(lambda: graph.replay(len(log)) or (position, velocity, log), reset=reset, operations=STEPS)


def discs() -> Case:
    rng = np.random.default_rng(0)
    position = cupy.asarray(rng.integers(2**32, size=(DISCS, 2), dtype="u4"))
    velocity = cupy.asarray(rng.integers(-SPEED, SPEED, (DISCS, 2), "i4"))
    start, log = (position.copy(), velocity.copy()), []
    push = launcher("cupy", "discs", "push_all_pairs", DISCS)
    for _ in range(STEPS):
        position += velocity.view("u4")
        push(position, velocity)
        log.append(abs(velocity).sum())
    expected = position, velocity, cupy.stack(log[LOG_EVERY - 1 :: LOG_EVERY])
    return Case(expected, {library: partial(discs_in, library, start) for library in (OURS, "cupy")})


def conjugate_gradients(side: int) -> Case:
    """The example's solver, with a Kernel for the product. The solution is whole numbers, so it rounds exactly."""
    from cupyx.scipy import sparse
    from cupyx.scipy.sparse.linalg import cg

    example, n = runpy.run_path(str(EXAMPLE)), side * side
    parts = zip(example["diffusion"](side, RATE), ("f8", "i4", "i4"), strict=True)
    rows = tuple(cupy.asarray(part, dtype) for part, dtype in parts)
    matrix, solution = sparse.csr_matrix(rows, (n, n)), cupy.asarray(np.random.default_rng(0).integers(1, 99, n), "f8")
    b = matrix @ solution

    def ours() -> Call:
        kernel = launcher(OURS, "sparse", "multiply", n)

        def multiply(x: Array) -> Array:
            kernel(*rows, x, product := pa.empty(n))
            return product

        graph = pa.capture(example["solve"], multiply, b)
        return Call(lambda: graph.replay() or graph.result[0], cupy.rint)

    def theirs() -> Call:
        return Call(lambda: cg(matrix, b, rtol=example["TOLERANCE"])[0], cupy.rint)

    return Case(solution, {OURS: ours, "cupy": theirs})


ROWS = [
    Race("loop/molecular-dynamics/1e4", discs, {"cupy": 1.5}, calls=1, eager=True),
    Race("loop/conjugate-gradients/1e4", partial(conjugate_gradients, 100), {"cupy": 5}, calls=1, eager=True),
    Race("loop/conjugate-gradients/1e6", partial(conjugate_gradients, 1000), {"cupy": 1.2}, calls=1, eager=True),
]
