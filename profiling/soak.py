"""Long runs with checked results: mixed work on many threads and streams, a server loop, and random interrupts."""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import poolalgo as pa
from profiling import interrupt_soak, server_soak
from profiling.readings import Reading, problems

THREADS = 8
PHASES = 4  # Memory is read after each. Caches fill during the first half, and must not grow in the second.
POOL_BYTES = 128 << 20
MAX_EAGER_ITEMS, MAX_GRAPH_ITEMS, MAX_TIMES = 100_000, 2000, 1000
CALLS_PER_STEP = 8
BINS = 256
SHIFT = 0x9E3779 * BINS  # Reorders the keys and keeps their low byte, so any number of steps is quick to predict.


class Work:
    """Keys that are shifted and sorted in place, and a running total. A wrong step spoils all that follow."""

    def __init__(self, rng: np.random.Generator, n: int) -> None:
        self.start = rng.choice(2**32, n, replace=False).astype("u4")
        self.keys, self.ids, self.total = pa.asarray(self.start), pa.arange(n, dtype="u4"), pa.zeros(1, "i8")

    def step(self) -> None:
        pa.transform(lambda key: key + SHIFT, self.keys, out=self.keys)
        pa.sort_by_key(self.keys, self.ids, out=(self.keys, self.ids))
        odd = pa.select(self.keys, lambda key: key % 2 == 1)
        counts = pa.bincount(pa.transform(lambda key: key % BINS, odd), BINS)
        amount = pa.reduce(pa.scan(counts))
        pa.transform(lambda total: total + amount, self.total, out=self.total)

    def fetch(self, steps: int) -> tuple[pa.Future, tuple[Any, ...]]:
        """The state, and what NumPy says that it should be."""
        future = pa.fetch((self.keys, self.ids, self.total))
        keys = self.start + np.uint32(steps * SHIFT % 2**32)
        order = np.argsort(keys)
        amount = np.bincount(keys[keys % 2 == 1] % BINS, minlength=BINS).cumsum().sum()
        return future, (keys[order], order, [steps * amount])


def one_round(rng: np.random.Generator, own: pa.Stream, other: pa.Stream, sizes: tuple[int, int], times: int) -> None:
    """One step on another thread's stream, with its arrays dropped while it is queued, and a new graph on our own."""
    with own.unordered():
        eager, looped = (Work(rng, n) for n in sizes)
        other.wait(own)
        with other.unordered():
            eager.step()
            checks = [eager.fetch(1)]
        del eager
        graph = pa.capture(looped.step)
        graph.replay(times)
        checks.append(looped.fetch(times))
    for (future, expected), n in zip(checks, sizes, strict=True):
        if not all(map(np.array_equal, future.result(), expected)):
            raise AssertionError(f"a wrong result for {n} items")


def soak(pool: pa.Pool, executions: int, seed: int) -> list[Reading]:
    per_phase = -(-executions // (PHASES * THREADS * CALLS_PER_STEP))  # Steps of each thread.
    times = min(max(per_phase // 4, 1), MAX_TIMES)
    rounds = -(-per_phase // (times + 1))
    streams = [pa.Stream(f"soak {index}") for index in range(THREADS)]

    def phase(number: int, thread: int) -> None:
        rng = np.random.default_rng([seed, number, thread])
        for _ in range(rounds):
            sizes = int(MAX_EAGER_ITEMS ** rng.random()), int(rng.integers(1, MAX_GRAPH_ITEMS))
            one_round(rng, streams[thread], streams[rng.integers(THREADS)], sizes, times)

    # Compile most kernels once, rather than on every thread.
    one_round(np.random.default_rng(seed), streams[0], streams[1], (MAX_EAGER_ITEMS, MAX_GRAPH_ITEMS), 1)
    print("executions  seconds  in use  reserved MiB  driver allocations  host MiB  device MiB (all processes)")
    readings, start = [], time.perf_counter()
    with ThreadPoolExecutor(THREADS) as threads:
        for number in range(PHASES):
            list(threads.map(phase, [number] * THREADS, range(THREADS)))
            readings.append(now := Reading.of(pool))
            done = (number + 1) * THREADS * rounds * (times + 1) * CALLS_PER_STEP
            print(
                f"{done:10,}  {time.perf_counter() - start:7.1f}  {now.in_use:6}  {(now.reserved or 0) >> 20:12}  "
                f"{now.driver_allocations:18}  {now.host >> 20:8}  {now.device >> 20:10}",
                flush=True,
            )
    return readings


def mixed(executions: int, seed: int) -> list[str]:
    with pa.configure(POOL_BYTES) as pool:
        pa.zeros(POOL_BYTES, "u1")  # On the host back end, pages count as host memory only once they are touched.
        pool.trim()
        readings = soak(pool, executions, seed)
    print(pool.stats())
    return problems(readings[PHASES // 2 - 1], readings[-1])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m profiling.soak", description=__doc__)
    parser.add_argument("--executions", type=int, default=10**7, help="algorithm runs, replays included")
    parser.add_argument("--requests", type=int, default=100_000, help="of the server loop")
    parser.add_argument("--interrupts", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(vars(options).values()) < 0:
        parser.error("no number may be below 0; a count of 0 leaves that part out")
    parts = (mixed, options.executions), (server_soak.run, options.requests), (interrupt_soak.run, options.interrupts)
    found = [problem for run, count in parts if count for problem in run(count, options.seed)]
    print("; ".join(found) or "every check passed")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
