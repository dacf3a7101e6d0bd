"""The Monte Carlo example, beside the same step as one hand-written kernel, and in Dr.Jit."""

import runpy
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

import poolalgo as pa
from profiling import gpu
from profiling.model import OURS, Array, Call, Case, Race

STEPS = 60
TOLERANCE = 0.04  # Four standard deviations of the survivors of 1e4.
BY_HAND = f"{OURS} Kernel"

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "monte_carlo.py"
example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def in_python(n: int) -> Call:
    slab = example.Slab(n)
    start = pa.copy(slab.bank)

    def reset() -> None:
        slab.bank.assign(start)
        pa.fill(slab.tally, 0)

    return Call(lambda: slab.loop.replay(STEPS) or (slab.bank.count, slab.tally), reset=reset, operations=STEPS)


def by_hand(n: int) -> Call:
    constants = tuple(f"-D{name}={getattr(example, name)}" for name in ("DEPTH", "CELLS", "ABSORBED", "LEAST_KEPT"))
    kernel = pa.Kernel(gpu.source("transport"), "transport", options=constants)
    banks, tally = [pa.Vector(n, ("f8", "f8", "f8")) for _ in range(3)], pa.zeros(example.CELLS, "i8")
    table, start = (*map(pa.asarray, (example.ENERGIES, example.CROSS_SECTIONS)),), pa.copy(example.source(n))

    def steps() -> None:
        for step in range(STEPS):
            source, target, third = (banks[(step + turn) % 3] for turn in range(3))
            kernel.over(source, (source, target, third.count, *table, len(table[0]), tally, step))

    def reset() -> None:
        banks[0].assign(start)
        banks[1].clear()
        pa.fill(tally, 0)

    reset()
    graph = pa.capture(steps)
    return Call(lambda: graph.replay() or (banks[STEPS % 3].count, tally), reset=reset, operations=STEPS)


def in_drjit(n: int) -> Call:
    """Its `compress` waits for the count of the survivors."""
    import drjit as dr
    from drjit.cuda import PCG32, Float64, UInt32

    start = [Float64(column) for column in example.source(n)]
    energies, cross_sections = Float64(example.ENERGIES), Float64(example.CROSS_SECTIONS)
    generator = PCG32(n)
    dr.eval(generator)

    def interp(e: Any) -> Any:
        e = dr.clip(e, example.ENERGIES[0].item(), example.ENERGIES[-1].item())
        high = dr.binary_search(1, len(energies) - 1, lambda at: dr.gather(Float64, energies, at) <= e)
        e0, e1, s0, s1 = (dr.gather(Float64, x, at) for x in (energies, cross_sections) for at in (high - 1, high))
        return s0 + (e - e0) / (e1 - e0) * (s1 - s0)

    def run() -> tuple[Array, Array]:
        (x, direction, energy), random, tally = start, PCG32(generator), dr.zeros(UInt32, example.CELLS)
        for _ in range(STEPS):
            x = x - direction * dr.log(1 - random.next_float64()) / interp(energy)
            direction = 2 * random.next_float64() - 1
            energy = energy * (example.LEAST_KEPT + (1 - example.LEAST_KEPT) * random.next_float64())
            survives = (x >= 0) & (x < example.DEPTH) & (random.next_float64() >= example.ABSORBED)
            dr.scatter_add(tally, 1, UInt32(x * (example.CELLS / example.DEPTH)), survives)
            dr.eval(x, direction, energy, random, survives, tally)
            kept = dr.compress(survives)
            x, direction, energy, random = (dr.gather(type(y), y, kept) for y in (x, direction, energy, random))
        return np.int64(len(kept)), tally.numpy()

    return Call(run, operations=STEPS)


def summary(n: int, survivors: Any, tally: Any) -> Any:
    """The share that survives, the scatterings for each particle, and their mean distance from the source."""
    distances = abs(np.arange(example.CELLS) + 0.5 - example.CELLS / 2)
    return np.array([survivors / n, tally.sum() / n, tally @ distances / tally.sum()])


@cache
def expected(n: int = 100_000) -> Any:
    rng, (x, direction, energy), tally = np.random.default_rng(0), example.source(n), np.zeros(example.CELLS)
    for _ in range(STEPS):
        x = x + direction * rng.exponential(size=len(x)) / np.interp(energy, example.ENERGIES, example.CROSS_SECTIONS)
        survives = (x >= 0) & (x < example.DEPTH) & (rng.random(len(x)) >= example.ABSORBED)
        x, energy = x[survives], (energy * rng.uniform(example.LEAST_KEPT, 1, len(x)))[survives]
        direction = rng.uniform(-1, 1, len(x))
        tally += np.histogram(x, example.CELLS, (0, example.DEPTH))[0]
    return summary(n, len(x), tally)


def transport(n: int) -> Case:
    """Each contender draws numbers of its own, so the answer is whether its statistics agree with NumPy's."""

    def agrees(survivors: Array, tally: Array) -> Array:
        return abs(summary(n, survivors.item(), tally.get().astype("f8")) / expected() - 1) < TOLERANCE

    forms = {OURS: in_python, BY_HAND: by_hand, "drjit": in_drjit}
    return Case(cupy.ones(3, bool), {name: partial(form, n) for name, form in forms.items()}, canonical=agrees)


ROWS = [
    Race(f"loop/monte-carlo/{size}", partial(transport, int(float(size))), {BY_HAND: 0.5, "drjit": None}, 1, eager=True)
    for size in ("1e4", "1e6")
]
