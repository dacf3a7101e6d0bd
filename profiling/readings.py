"""How much memory a long run holds, and whether that stays flat."""

import gc
import os
from pathlib import Path
from typing import NamedTuple

import poolalgo as pa

MAX_HOST_GROWTH = 32 << 20


class Reading(NamedTuple):
    in_use: int
    reserved: int | None
    driver_allocations: int | None  # Pinned memory counts here too.
    host: int
    device: int  # In use by all processes, so it is shown and not judged.

    @classmethod
    def of(cls, pool: pa.Pool) -> "Reading":
        gc.collect()
        stats = pool.stats()
        host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        free, total = (0, 0) if pool.device == "cpu" else pool.xp.cuda.runtime.memGetInfo()
        return cls(stats.in_use, stats.reserved, stats.driver_allocations, host, total - free)


def problems(middle: Reading, end: Reading) -> list[str]:
    found = {
        f"{end.in_use} bytes are still in use": end.in_use > 0,
        "the pool took more from the driver": end[1:3] != middle[1:3],
        f"host memory grew by {(end.host - middle.host) >> 20} MiB": end.host - middle.host > MAX_HOST_GROWTH,
    }
    return [problem for problem, is_so in found.items() if is_so]
