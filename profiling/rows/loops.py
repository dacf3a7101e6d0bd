"""Whole simulation loops. Times are for one step; every sample starts again from the same state."""

from functools import partial
from typing import Any

import cupy
import numpy as np

import poolalgo as pa
from profiling import data, gpu
from profiling.model import OURS, Array, Call, Case, Race
from profiling.peers import cpp

STEPS = 50

CELLS = 4096
# About 0.3% of the particles leave in a sample. A power of two makes v * DT exact, so a fused multiply-add agrees.
DT = 2.0**-13

RING_ITEMS, RING_RADIUS, RING_THREADS = 2048, 2**26, 256


def particles_at_start(n: int) -> tuple[Array, Array]:
    return data.uniform(n), data.uniform(n, seed=1) * 2 - 1


def particles_in_poolalgo(x0: Array, v0: Array) -> Call:
    particles = pa.Vector(x0.size, ("f4", "f4"))
    particles.extend((x0, v0))
    x, v = particles

    def step() -> tuple[Any, Array]:
        pa.transform(lambda x, v: x + v * DT, x, v, out=x)
        pa.select(particles, lambda x, v: (x >= 0) & (x < 1), out=particles)
        cell = pa.transform(lambda x: (x * CELLS).astype("u4"), x)
        pa.sort_by_key(cell, particles, out=(cell, particles))
        return particles, pa.bincount(cell, CELLS)

    return Call(step, reset=lambda: particles.assign((x0, v0)))


def particles_in_arrays(xp: Any, x0: Array, v0: Array) -> Call:
    """The loop as it is written in NumPy or CuPy."""
    x, v = x0, v0

    def reset() -> None:
        nonlocal x, v
        x, v = x0, v0

    def step() -> tuple[Array, ...]:
        nonlocal x, v
        x = x + v * DT
        inside = xp.flatnonzero((x >= 0) & (x < 1))
        x, v = x[inside], v[inside]
        cell = (x * CELLS).astype("i4")
        order = xp.argsort(cell, kind="stable")
        x, v = x[order], v[order]
        return x, v, xp.bincount(cell, minlength=CELLS)

    return Call(step, reset=reset)


def particles_in_thrust(x0: Array, v0: Array) -> Call:
    x, v, count = x0.copy(), v0.copy(), np.array([x0.size], "i8")
    cell, ends, counts = cupy.zeros(x.size, "u4"), cupy.zeros(CELLS + 1, "i4"), cupy.zeros(CELLS, "i4")
    bound = cpp.Bound("thrust.particle_step", x, v, count, cell, ends, counts, CELLS, DT)

    def reset() -> None:
        x[:], v[:], count[0] = x0, v0, x0.size

    def step() -> tuple[Array, ...]:
        bound()
        return x, v, count, counts

    return Call(step, lambda x, v, count, counts: (cpp.counted(x, v, count), counts), reset)


def particles(n: int) -> Case:
    start = particles_at_start(n)
    reference = particles_in_arrays(np, *map(cupy.asnumpy, start))
    for _ in range(STEPS):
        expected = reference.run()
    contenders = {
        OURS: partial(particles_in_poolalgo, *start),
        "cupy": partial(particles_in_arrays, cupy, *start),
        "thrust": partial(particles_in_thrust, *start),
    }
    return Case(expected, contenders)


def ring_in(library: str, start: Array) -> Call:
    """The kernels of ring.cu, around `library`'s sort."""
    n = start.size
    position, force, keys, ids = start.copy(), cupy.zeros(n, "i4"), cupy.zeros(n, "u4"), cupy.zeros(n, "u4")
    kernel = pa.Kernel if library == OURS else cupy.RawKernel
    update, all_pairs = (kernel(gpu.source("ring"), name) for name in ("update", "all_pairs"))
    sizes = np.int32(n), np.int32(RING_RADIUS)

    def from_python() -> tuple[Array, Array]:
        update((n // RING_THREADS,), (RING_THREADS,), (position, force, keys, ids))
        if library == OURS:
            pa.sort_by_key(keys, ids, out=(keys, ids))
            pairs = keys, ids
        else:
            order = cupy.argsort(keys)
            pairs = keys[order], ids[order]
        all_pairs((n * 32 // RING_THREADS,), (RING_THREADS,), (*pairs, force, *sizes))
        return pairs

    def reset() -> None:
        position[:] = start
        force.fill(0)

    if library != "thrust":
        return Call(lambda: (from_python(), position, force), reset=reset)
    bound = cpp.Bound("thrust.ring_step", position, force, keys, ids, n, RING_RADIUS, RING_THREADS)

    def from_cpp() -> tuple[Array, ...]:
        bound()
        return keys, ids, position, force

    return Call(from_cpp, reset=reset)


def ring() -> Case:
    start = data.words(RING_ITEMS, "u4")
    position, force = start, cupy.zeros(RING_ITEMS, "i4")
    for _ in range(STEPS):
        position = position + force.view("u4") * np.uint32(2**16)
        gap = (position[:, None] - position).view("i4")
        force = (cupy.sign(gap) * ((gap < RING_RADIUS) & (gap > -RING_RADIUS))).sum(axis=1).astype("i4")
    ids = cupy.argsort(position)
    contenders = {library: partial(ring_in, library, start) for library in (OURS, "cupy", "thrust")}
    return Case((position[ids], ids, position, force), contenders)


ROWS = [
    Race("loop/particles/1e4", partial(particles, 10**4), {"cupy": 8, "thrust": 4.5}, calls=STEPS),
    Race("loop/particles/1e5", partial(particles, 10**5), {"cupy": 8, "thrust": 4}, calls=STEPS),
    Race("loop/all-pairs", ring, {"cupy": None, "thrust": None}, calls=STEPS),
]
