"""Ctrl-C at random moments in a loop of calls, uploads, captures, growth and replays, with checked work after each."""

import os
import signal
import sys
import time
from typing import Any

import numpy as np

import poolalgo as pa
from profiling.readings import Reading

ITEMS = 3000
STAGING_BYTES = 1 << 16  # Less than one upload, so that a piece that is lost would soon show.
TURNS = 5


def turn(kind: int, data: np.ndarray, loop: pa.Graph, total: Any) -> bool:
    """Whether one kind of work gave the right result."""
    if kind == 0:
        x = pa.asarray(data)
        return np.array_equal(pa.to_host(pa.sort(pa.select(x, lambda x: x % 2 == 0))), np.sort(data[data % 2 == 0]))
    if kind == 1:
        wide = np.tile(data, 4)
        return np.array_equal(pa.fetch(pa.asarray(wide)[-9:]).result(), wide[-9:])
    if kind == 2:
        x = pa.asarray(data)
        graph = pa.capture(lambda: pa.reduce(pa.gather(x, pa.argsort(x))))
        graph.replay(2)
        return bool(pa.to_host(graph.result) == data.sum())
    if kind == 3:
        pa.empty(3 << 20, "u1")
        x = pa.full(1 << 20, data[0])
        pa.current_pool().trim()
        return bool(pa.to_host(pa.reduce(x[::1024])) == 1024 * data[0])
    with pa.Stream():
        pa.copy(0, out=total)
        loop.replay(3)
        loop.replay()
    return bool(pa.to_host(total) == 4 * ITEMS)


def run(interrupts: int, seed: int) -> list[str]:
    """What went wrong."""
    rng, wrong, caught, lost = np.random.default_rng(seed), [0] * TURNS, 0, []
    signal.signal(signal.SIGALRM, lambda number, frame: os.kill(os.getpid(), signal.SIGINT))
    sys.unraisablehook = lambda report: lost.append(report.exc_type)  # Python drops one that lands in a callback.
    with pa.configure(staging=STAGING_BYTES) as pool:
        ones, total = pa.full(ITEMS, 1), pa.zeros((), "i8")
        loop = pa.capture(lambda: pa.transform(lambda a, b: a + b, total, pa.reduce(pa.gather(ones, ones)), out=total))
        data, seconds = rng.integers(1 << 30, size=ITEMS), []
        for kind in [*range(TURNS)] * 2:
            start = time.perf_counter()
            wrong[kind] += not turn(kind, data, loop, total)
            seconds.append(time.perf_counter() - start)
        resident = pool.stats().in_use
        while caught < interrupts:
            kind, data, before = int(rng.integers(TURNS)), rng.integers(1 << 30, size=ITEMS), len(lost)
            delay = rng.uniform(1e-6, seconds[TURNS + kind])
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while len(lost) == before:
                    wrong[kind] += not turn(kind, data, loop, total)
            except KeyboardInterrupt:
                caught += 1
            wrong[kind] += not turn(kind, data, loop, total)
        pa.current_stream().synchronize()
        leaked = Reading.of(pool).in_use - resident
    print(f"{caught:,} interrupts; {len(lost)} more landed in callbacks; {leaked:,} bytes were left in use", flush=True)
    others = [kind for kind in lost if kind is not KeyboardInterrupt]
    return [f"wrong results of each kind: {wrong}"] * any(wrong) + [f"errors in callbacks: {others}"] * bool(others)
