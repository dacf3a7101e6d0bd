"""Figures of poolalgo's own: scratch, scaling, start-up and growth."""

import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import cupy

import poolalgo as pa
from profiling import gpu
from profiling.data import LARGE
from profiling.measure import measure
from profiling.model import OURS, Case, Figure, Gauge
from profiling.peers import cpp
from profiling.rows import loops, selections, sorts, sums

GROWTH_BATCH = 1000
FIRST_USES = 3


def scratch(n: int = LARGE) -> list[Figure]:
    figures = []
    for bits in (32, 64):
        with gpu.own_memory():
            keys, values = cupy.empty(n, f"uint{bits}"), cupy.empty(n, "u4")
            cub = cpp.Bound(f"cub_sorts.sort_pairs_uint{bits}", keys, values, keys, values, n, bits).scratch_bytes
        ours = pa.prepare(pa.sort_by_key, keys, values)
        figures.append(Figure(f"scratch/u{bits}", ours / cub, "x CUB's", 1.1, {"bytes": ours, "cub_bytes": cub}))
    return figures


def scaling(name: str, make: Callable[[int], Case], n: int = LARGE // 4) -> list[Figure]:
    times = []
    for size in (n, 10 * n):
        with gpu.own_memory():
            case = make(size)
        result = measure(case, OURS, calls=2)
        if "wrong" in result:
            raise RuntimeError(f"wrong at {size} items: {result['wrong']}")
        times.append(result["us"])
    return [Figure(name, times[1] / times[0], "x the time for 10 x 2^24 items", 11, {"us": times})]


def first_use(script: str, limits: dict[str, float]) -> list[Figure]:
    """The script's time in a process with an empty cache, and then in each later one."""
    command, row = [sys.executable, "-m", f"profiling.{script}"], script.replace("_", "-")
    seconds: dict[str, list[float]] = {name: [] for name in limits}
    for _ in range(FIRST_USES):
        with tempfile.TemporaryDirectory() as cache:
            # NVRTC keeps results in the driver's cache too, which would hide the compile.
            environment = os.environ | {"POOLALGO_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            for name in limits:
                result = subprocess.run(
                    command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=30
                )
                if result.returncode:
                    raise RuntimeError(result.stderr)
                seconds[name].append(float(result.stdout.split()[-1]))
    unit = f"s, the median of {FIRST_USES}"
    return [Figure(f"{row}/{name}", median(s), unit, limits[name], {"s": s}) for name, s in seconds.items()]


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth(name: str, steps: int, step: Callable[[], object], reset: Callable[[], object]) -> list[Figure]:
    def memory_after(count: int) -> tuple[int, int]:
        for _ in range(count // GROWTH_BATCH):
            reset()
            for _ in range(GROWTH_BATCH):
                step()
        gpu.synchronize()
        gc.collect()
        return pa.current_pool().stats().reserved, resident_bytes()

    before, after = memory_after(3 * GROWTH_BATCH), memory_after(steps)
    unit = f"MiB in {steps:,} steps"
    return [
        Figure(f"{name}/reserved", (after[0] - before[0]) / 2**20, unit, 0),
        # Resident memory moves in steps; a leak of one small object a call would be several times this limit.
        Figure(f"{name}/host", (after[1] - before[1]) / 2**20, unit, 1),
    ]


def loop_growth(name: str, steps: int, *, captured: bool) -> list[Figure]:
    call = loops.particles_in_poolalgo(*loops.particles_at_start(1000))
    assert call.reset
    if not captured:
        return growth(name, steps, call.run, call.reset)
    with closing(pa.capture(call.run)) as graph:
        return growth(name, steps, graph.replay, call.reset)


SCALED: dict[str, Callable[[int], Case]] = {
    "scaling/pairs/u32": partial(sorts.pairs, dtype="u4"),
    "scaling/pairs/u64": partial(sorts.pairs, dtype="u8"),
    "scaling/select": selections.select,
    "scaling/scan": sums.scan,
}

ROWS = [
    Gauge("scratch", scratch),
    *(Gauge(name, partial(scaling, name, make)) for name, make in SCALED.items()),
    Gauge("first-sort", partial(first_use, "first_sort", {"compile": 5, "disk-cache": 0.3})),
    Gauge("first-capture", partial(first_use, "first_capture", {"compile": 15})),
    Gauge("growth/replay", partial(loop_growth, "growth/replay", 100_000, captured=True)),
    Gauge("growth/eager", partial(loop_growth, "growth/eager", 20_000, captured=False)),  # 100,000 calls
]
