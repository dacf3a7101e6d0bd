"""Run a particle loop (move, drop those that leave, sort by cell, count), and check it against NumPy."""

import argparse
import functools
import operator
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import poolalgo as pa
from poolalgo.cli import points
from poolalgo.cli.options import add_device
from poolalgo.errors import ArgumentError

DEFAULT_POINTS, DEFAULT_STEPS, MAX_STEPS = 50_000, 200, 10**7
SIDE = 16  # Cells along each axis of the unit cube.
DURATION = 0.2  # Long enough for many particles to leave, however many steps it is cut into.
FRAMES = 20

Columns = tuple[Any, ...]  # The positions along each axis, then the velocities.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--points", type=Path, metavar="FILE.npy", help="shape (n, 2) or (n, 3); default: random ones")
    parser.add_argument("--steps", type=int, default=DEFAULT_STEPS, metavar="N", help="default: %(default)s")
    add_device(parser)


def main(options: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import Progress

    steps = options.steps
    if not 1 <= steps <= MAX_STEPS:
        raise ArgumentError(f"--steps is {steps}: give 1 to {MAX_STEPS:,}")
    start = particles_at(points.load(options.points) if options.points else None)
    console = Console(stderr=True)
    with (
        pa.configure(device=options.device) as pool,
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):

        def bar(name: str) -> Callable[[int], None]:
            return functools.partial(progress.advance, progress.add_task(name, total=steps))

        result, seconds, stats = simulate(start, steps, bar("poolalgo"))
        expected = simulate_in_numpy(start, steps, bar("checking with NumPy"))
    if not all(np.array_equal(*pair) for pair in zip(result, expected, strict=True)):
        print("poolalgo: the result differs from NumPy's: run `poolalgo doctor`", file=sys.stderr)
        return 1
    print(f"back end     {'the host (NumPy), no GPU' if pool.device == 'cpu' else f'GPU {pool.device}'}")
    print(f"particles    {len(start[0]):,} at the start, {len(result[0]):,} after {steps:,} steps")
    print("check        every particle and count agrees with NumPy exactly")
    print(f"time a step  {seconds / steps * 1e6:,.1f} microseconds\n\n{stats}")
    return 0


def particles_at(positions: np.ndarray | None) -> Columns:
    """The positions fitted into the unit cube, with random velocities."""
    random = np.random.default_rng(0)
    if positions is None:
        positions = random.random((DEFAULT_POINTS, 3))
    offsets = positions / 2 - positions.min(axis=0) / 2  # Halved, so that no difference overflows.
    fitted = 0.01 + 0.98 * (offsets / (offsets.max() or 1))
    return tuple(np.hstack([fitted, random.standard_normal(fitted.shape)]).T.astype(np.float32, order="C"))


def simulate(start: Columns, steps: int, advance: Callable[[int], None]) -> tuple[Columns, float, pa.Stats]:
    """Returns the columns followed by the cells' counts, the loop's seconds, and the stats while all is in use."""
    axes, dt = len(start) // 2, np.float32(DURATION / steps)

    def moved(*row: Any) -> Columns:
        return tuple(x + v * dt for x, v in zip(row[:axes], row[axes:], strict=True))

    def inside(*row: Any) -> Any:
        return functools.reduce(operator.and_, ((x >= 0) & (x < 1) for x in row[:axes]))

    def cell_of(*position: Any) -> Any:
        return functools.reduce(lambda cell, x: cell * SIDE + x, ((x * SIDE).astype("u4") for x in position))

    with pa.Stream("demo") as stream:
        with pa.tag("particles"):
            particles = pa.Vector(len(start[0]), ("f4",) * len(start))
        particles.extend(start)
        position = tuple(particles)[:axes]

        def step() -> Any:
            pa.transform(moved, *particles, out=position)
            pa.select(particles, inside, out=particles)
            cell = pa.transform(cell_of, *position)
            pa.sort_by_key(cell, particles, out=(cell, particles), bits=(SIDE**axes - 1).bit_length())
            return pa.bincount(cell, SIDE**axes)

        with pa.tag("loop"):
            loop = pa.capture(step)
        stream.synchronize()
        began, frame = time.perf_counter(), -(-steps // FRAMES)
        for done in range(0, steps, frame):
            loop.replay(times := min(frame, steps - done))
            stream.synchronize()  # Only for the progress bar's sake.
            advance(times)
        seconds = time.perf_counter() - began
        return (*pa.to_host(particles), pa.to_host(loop.result)), seconds, pa.current_pool().stats()


def simulate_in_numpy(start: Columns, steps: int, advance: Callable[[int], None]) -> Columns:
    axes, dt = len(start) // 2, np.float32(DURATION / steps)
    state = np.stack(start)
    for _ in range(steps):
        state[:axes] += state[axes:] * dt
        state = state.compress(((state[:axes] >= 0) & (state[:axes] < 1)).all(axis=0), axis=1)
        cell = np.ravel_multi_index(tuple((state[:axes] * SIDE).astype(int)), (SIDE,) * axes)
        state = state.take(np.argsort(cell, kind="stable"), axis=1)
        advance(1)
    return (*state, np.bincount(cell, minlength=SIDE**axes))
