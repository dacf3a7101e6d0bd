"""Time work on the current stream with events."""

import time
from collections.abc import Callable
from contextlib import nullcontext

import cupy

from profiling import gpu

SAMPLING_SECONDS = 0.04
FEWEST_SAMPLES, MAX_SAMPLES = 5, 21


def wall_seconds(run: Callable[[], object]) -> float:
    gpu.synchronize()
    start = time.perf_counter()
    run()
    gpu.synchronize()
    return time.perf_counter() - start


def waits(run: Callable[[], object]) -> bool:
    """Whether a warm `run` returns only after the work queued ahead of it has ended."""
    with gpu.held_stream() as released:
        run()
        return bool(released.done)


def samples(launch: Callable[[], object], *, reset: Callable[[], object] | None = None, held: bool) -> list[float]:
    """Microseconds for each of several launches, after one to warm up.

    With `held` they are all queued before the first starts, so that only the GPU's time counts.
    """
    count = min(max(int(SAMPLING_SECONDS / wall_seconds(launch)), FEWEST_SAMPLES), MAX_SAMPLES)
    events = [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(count)]
    with gpu.held_stream() if held else nullcontext():
        for start, end in events:
            if reset:
                reset()
            if not held:
                gpu.synchronize()
            start.record()
            launch()
            end.record()
    gpu.synchronize()
    return [1000 * cupy.cuda.get_elapsed_time(start, end) for start, end in events]
