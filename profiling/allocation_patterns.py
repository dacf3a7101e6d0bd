"""Seeded sequences of allocations and frees, of the kinds that make pools waste memory."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

MIB = 1 << 20
STREAMS = 4


class Step(NamedTuple):
    """Bind `name` to a new array of `size` bytes, and then drop the one that it had. A size of 0 only drops."""

    name: object
    size: int = 0
    stream: int = 0


Pattern = Callable[[np.random.Generator], Iterator[Step]]


def ramp(rng: np.random.Generator) -> Iterator[Step]:
    for size in range(100, 1001, 100):
        yield from (Step("x", size * MIB), Step("x"))


def power_law(rng: np.random.Generator) -> Iterator[Step]:
    """From 1 KiB to 256 MiB, each a tenth as likely as one a thousand times smaller. A random one makes way."""
    sizes = np.minimum(1024 * (1 + rng.pareto(1 / 3, 6000)), rng.uniform(64, 256, 6000) * MIB)
    for size in sizes:
        yield Step(int(rng.integers(500)), int(size))


def training(rng: np.random.Generator) -> Iterator[Step]:
    """Weights stay. Activations pile up going forward, and make way for gradients going back. Workspaces are brief."""
    widths = [int(width) for width in rng.integers(256, 4096, 25)]
    layers = list(enumerate(itertools.pairwise(widths)))
    yield from (Step(("weight", i), 4 * a * b) for i, (a, b) in layers)
    for batch in map(int, rng.integers(4096, 8192, 5)):
        for i, (a, b) in layers:
            yield from (Step("work", 2 * batch * a), Step(("output", i), 4 * batch * b), Step("work"))
            yield Step(("statistics", i), 8 * b)
        for i, (a, b) in reversed(layers):
            yield from (Step(("gradient", i), 4 * a * b), Step("flow", 4 * batch * a))
            yield from (Step(("output", i)), Step(("statistics", i)))
        yield from (Step("flow"), *(Step(("gradient", i)) for i, _ in layers))


def growing(rng: np.random.Generator) -> Iterator[Step]:
    """Eight arrays, each replaced by one that is a percent larger, until they are four times as large."""
    sizes = rng.uniform(8, 64, 8) * MIB
    for round in range(140):
        yield from (Step(index, int(size * 1.01**round)) for index, size in enumerate(sizes))


def on_streams(pattern: Pattern) -> Pattern:
    """Each stream runs the pattern with a seed of its own, and they take turns."""

    def interleaved(rng: np.random.Generator) -> Iterator[Step]:
        for steps in zip(*map(pattern, rng.spawn(STREAMS)), strict=True):
            yield from (Step((stream, step.name), step.size, stream) for stream, step in enumerate(steps))

    return interleaved


def peak_live(steps: list[Step]) -> int:
    sizes: dict[object, int] = {}
    live = peak = 0
    for name, size, _ in steps:
        peak = max(peak, live + size)
        live += size - sizes.get(name, 0)
        sizes[name] = size
    return peak


_PLAIN: dict[str, Pattern] = {"ramp": ramp, "power-law": power_law, "training": training, "growing": growing}
PATTERNS = _PLAIN | {f"{name}/{STREAMS}-streams": on_streams(pattern) for name, pattern in _PLAIN.items()}
