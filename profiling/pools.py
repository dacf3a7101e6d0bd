"""What each allocator reserves for the same patterns of allocations, and how long a request and its free take."""

import argparse
import contextlib
import functools
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cupy
import numpy as np
import rmm
from cuda.bindings import driver as cu
from rmm.pylibrmm.stream import Stream

import poolalgo as pa
from poolalgo.backends.cuda.driver import check
from profiling.allocation_patterns import MIB, PATTERNS, STREAMS, Step, peak_live

PASSES = 3  # The last one is warm.
MAX_OF_CUPY, MAX_OF_LIVE = 1.1, 1.15
HELD_TO_LIVE = ("ramp", "growing")


class Allocator(NamedTuple):
    allocate: Callable[[int, Any], tuple[Any, int]]  # From a size and a CuPy stream to what owns it, and its address.
    reserved: Callable[[], int]
    driver_allocations: Callable[[], int | None] = lambda: None


class Result(NamedTuple):
    reserved: int
    microseconds: float
    warm_allocations: int | None


def _through_cupy(size: int, stream: Any) -> tuple[Any, int]:
    with stream:
        return (memory := cupy.cuda.alloc(size)), memory.ptr


def _through_rmm(resource: Any, size: int, stream: Any) -> tuple[Any, int]:
    return (buffer := rmm.DeviceBuffer(size=size, stream=Stream(stream), mr=resource)), buffer.ptr


@contextlib.contextmanager
def poolalgo() -> Iterator[Allocator]:
    with pa.configure() as pool:
        usage = pool._core.cache.freed.upstream.usage  # `stats` would tidy the cache.
        yield Allocator(_through_cupy, lambda: usage().reserved or 0, lambda: usage().driver_allocations)


@contextlib.contextmanager
def cupys() -> Iterator[Allocator]:
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        yield Allocator(_through_cupy, pool.total_bytes)
    pool.free_all_blocks()


@contextlib.contextmanager
def pytorchs() -> Iterator[Allocator]:
    import torch

    theirs = functools.cache(torch.cuda.ExternalStream)

    def allocate(size: int, stream: Any) -> tuple[Any, int]:
        with torch.cuda.stream(theirs(stream.ptr)):
            return (tensor := torch.empty(size, dtype=torch.uint8, device="cuda")), tensor.data_ptr()

    yield Allocator(allocate, lambda: torch.cuda.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["current"])
    torch.cuda.empty_cache()


@contextlib.contextmanager
def rmms() -> Iterator[Allocator]:
    pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), 0)
    yield Allocator(functools.partial(_through_rmm, pool), pool.pool_size)


@contextlib.contextmanager
def drivers() -> Iterator[Allocator]:
    pool, names = check(cu.cuDeviceGetDefaultMemPool(cupy.cuda.Device().id)), cu.CUmemPool_attribute
    check(cu.cuMemPoolSetAttribute(pool, names.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cu.cuuint64_t(2**64 - 1)))
    yield Allocator(
        functools.partial(_through_rmm, rmm.mr.CudaAsyncViewMemoryResource(pool)),
        lambda: int(check(cu.cuMemPoolGetAttribute(pool, names.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT))),
    )
    cupy.cuda.Device().synchronize()
    check(cu.cuMemPoolTrimTo(pool, 0))


ALLOCATORS = {"poolalgo": poolalgo, "CuPy": cupys, "PyTorch": pytorchs, "RMM": rmms, "driver": drivers}


def measure(allocator: Allocator, steps: list[Step], streams: list[Any]) -> Result:
    """Each array is filled on its stream, so the streams are busy as in a real program."""
    most = 0
    for _ in range(PASSES):
        before = allocator.driver_allocations()
        arrays: dict[object, Any] = {}
        seconds = 0.0
        for name, size, stream in steps:
            start = time.perf_counter()
            arrays[name], address = allocator.allocate(size, streams[stream]) if size else (None, 0)
            seconds += time.perf_counter() - start
            if size:
                cupy.cuda.runtime.memsetAsync(address, 1, size, streams[stream].ptr)
                most = max(most, allocator.reserved())
        cupy.cuda.Device().synchronize()
    warm = None if before is None else (allocator.driver_allocations() or 0) - before
    return Result(most, seconds / sum(bool(step.size) for step in steps) * 1e6, warm)


def misses(name: str, live: int, results: dict[str, Result | None]) -> list[str]:
    ours, theirs = results["poolalgo"], results["CuPy"]
    if ours is None:
        return [f"{name}: poolalgo ran out"]
    found = {
        f"over {MAX_OF_CUPY} times CuPy's": theirs and ours.reserved > MAX_OF_CUPY * theirs.reserved,
        f"over {MAX_OF_LIVE} times the live bytes": name.startswith(HELD_TO_LIVE)
        and ours.reserved > MAX_OF_LIVE * live,
        f"{ours.warm_allocations} driver allocations once warm": ours.warm_allocations,
    }
    return [f"{name}: {miss}" for miss, is_so in found.items() if is_so]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m profiling.pools", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="run the patterns whose names match")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    streams, missed = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)], []
    print(f"| Pattern | Live MiB | {' | '.join(ALLOCATORS)} |\n|---|---|{'---|' * len(ALLOCATORS)}")
    for name in filter(re.compile(options.only).search, PATTERNS):
        steps = list(PATTERNS[name](np.random.default_rng(options.seed)))
        live, results = peak_live(steps), dict[str, Result | None].fromkeys(ALLOCATORS)
        for label, opened in ALLOCATORS.items():
            with opened() as allocator, contextlib.suppress(MemoryError):
                results[label] = measure(allocator, steps, streams)
            del allocator
        cells = [f"{r.reserved / live:.2f} ({r.microseconds:.0f})" if r else "ran out" for r in results.values()]
        print(f"| {name} | {live // MIB:,} | {' | '.join(cells)} |", flush=True)
        missed += misses(name, live, results)
    print("\n".join(["", "Peak reserved over peak live (warm microseconds an array).", *(missed or ["No miss."])]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
