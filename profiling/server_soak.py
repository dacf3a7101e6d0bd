"""A server loop: threads take requests, each on a new stream, and one in a hundred has a bad index."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import poolalgo as pa
from profiling.readings import Reading, problems

THREADS = 8
PHASES = 4
TABLE_ROWS = 10_000
MAX_INDICES = 2000
BAD_SHARE = 0.01
MAX_SLOWDOWN = 1.5  # Of the last phase against the second.


def serve(table: pa.Vector, indices: np.ndarray) -> int | None:
    """The sum of the table's even items at `indices`; None if the request fails."""
    with pa.Stream().unordered():
        future = pa.fetch(pa.reduce(pa.select(pa.gather(table, pa.asarray(indices)), lambda x: x % 2 == 0)))
    try:
        return int(future.result())
    except pa.DeviceFault:
        return None


def run(requests: int, seed: int) -> list[str]:
    """What went wrong."""
    per_phase, values = -(-requests // (PHASES * THREADS)), np.arange(TABLE_ROWS) * 3

    def phase(number: int, thread: int) -> tuple[int, int]:
        rng, bad, wrong = np.random.default_rng([seed, number, thread]), 0, 0
        for _ in range(per_phase):
            indices = rng.integers(TABLE_ROWS, size=rng.integers(1, MAX_INDICES))
            expected: int | None = int(values[indices][values[indices] % 2 == 0].sum())
            if rng.random() < BAD_SHARE:
                indices[-1], expected, bad = TABLE_ROWS, None, bad + 1
            wrong += serve(table, indices) != expected
        return bad, wrong

    print("requests   bad  wrong  us a request  reserved MiB  driver allocations  host MiB")
    readings, seconds, found = [], [], []
    with pa.configure("64MiB", staging="4MiB") as pool, ThreadPoolExecutor(THREADS) as threads:
        table = pa.asarray(values)
        pa.current_stream().synchronize()
        resident = pool.stats().in_use
        for number in range(PHASES):
            start = time.perf_counter()
            bad, wrong = map(sum, zip(*threads.map(phase, [number] * THREADS, range(THREADS)), strict=True))
            seconds.append(time.perf_counter() - start)
            now = Reading.of(pool)
            readings.append(now._replace(in_use=now.in_use - resident))
            found += [f"{wrong} requests got the wrong answer or the wrong fault"] * bool(wrong)
            print(
                f"{THREADS * per_phase:8,}  {bad:4}  {wrong:5}  {seconds[-1] / (THREADS * per_phase) * 1e6:12.0f}  "
                f"{(now.reserved or 0) >> 20:12}  {now.driver_allocations:18}  {now.host >> 20:8}",
                flush=True,
            )
    found += ["requests became slower"] * (seconds[-1] > MAX_SLOWDOWN * seconds[1])
    return found + problems(readings[1], readings[-1])
