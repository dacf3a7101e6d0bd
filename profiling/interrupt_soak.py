"""Ctrl-C at random moments in a loop of calls, uploads, captures, growth and replays, with checked work after each."""

import faulthandler
import os
import signal
import sys
import time
import traceback
from typing import Any

import numpy as np

import poolalgo as pa
from profiling.readings import Reading

ITEMS = 3000
STAGING_BYTES = 1 << 16  # Less than one upload, so that a piece that is lost would soon show.
TURNS = 5
HANG_SECONDS = 60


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
    """What went wrong. After a hang it prints the stacks, and exits."""
    rng, wrong, seconds = np.random.default_rng(seed), [0] * TURNS, [0.0] * TURNS
    caught, swallowed, lost, place = 0, 0, [], []

    def interrupt(number: int, frame: Any) -> None:
        place[:] = [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)][1:4]
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGALRM, lambda number, frame: os.kill(os.getpid(), signal.SIGINT))
    sys.unraisablehook = lambda report: lost.append(report.exc_type)  # Python drops one that lands in a callback.

    def timed_turn(kind: int, data: np.ndarray) -> None:
        start = time.perf_counter()
        wrong[kind] += not turn(kind, data, loop, total)
        seconds[kind] = time.perf_counter() - start

    with pa.configure(staging=STAGING_BYTES) as pool:
        ones, total = pa.full(ITEMS, 1), pa.zeros((), "i8")
        loop = pa.capture(lambda: pa.transform(lambda a, b: a + b, total, pa.reduce(pa.gather(ones, ones)), out=total))
        for kind in [*range(TURNS)] * 2:
            timed_turn(kind, rng.integers(1 << 30, size=ITEMS))
        resident = pool.stats().in_use
        while caught < interrupts and not swallowed:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            kind, data, before = int(rng.integers(TURNS)), rng.integers(1 << 30, size=ITEMS), len(lost)
            delay = rng.uniform(1e-6, seconds[kind])
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    wrong[kind] += not turn(kind, data, loop, total)
                deadline = time.monotonic() + 1  # The signal may still be on its way.
                while len(lost) == before and time.monotonic() < deadline:
                    time.sleep(1e-3)
                swallowed += len(lost) == before
            except KeyboardInterrupt:
                caught += 1
            timed_turn(kind, data)
        faulthandler.cancel_dump_traceback_later()
        pa.current_stream().synchronize()
        leaked = Reading.of(pool).in_use - resident
    print(f"{caught:,} interrupts; {len(lost)} more landed in callbacks; {leaked:,} bytes were left in use", flush=True)
    others = [kind for kind in lost if kind is not KeyboardInterrupt]
    found = {
        f"wrong results of each kind: {wrong}": any(wrong),
        f"errors in callbacks: {others}": others,
        f"an interrupt was swallowed at {place}": swallowed,
    }
    return [problem for problem, is_so in found.items() if is_so]
