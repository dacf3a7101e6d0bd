"""The `configure` line that would have served a recorded run with no growth."""

import collections
import math

from poolalgo.memory.settings import BLOCKS_PER_BIN
from poolalgo.memory.sizes import size_class
from poolalgo.memory.trace import Trace

HEADROOM = 1.125  # RMM keeps a free list for each stream, so its gaps differ a little from the recorder's.
LARGEST_BIN = 64 << 10
_DEFAULT_STAGING = 64 << 20
_MIB = 1 << 20


def advice(trace: Trace) -> str:
    bins = _bins(trace)
    # Other libraries' blocks were not seen one by one, so allow as much again for the gaps between them.
    needed = (trace.span + 2 * trace.direct) * HEADROOM + sum(size * blocks for size, blocks in bins.items())
    arguments = [_in_mib(size_class(math.ceil(needed)))]
    if bins:
        arguments += ['kind="binned"', f"bins={sorted(bins)}"]
    if trace.staging > _DEFAULT_STAGING:
        arguments.append(f"staging={_in_mib(trace.staging)}")
    return f"pa.configure({', '.join(arguments)})"


def _bins(trace: Trace) -> dict[int, int]:
    """The blocks that each bin would take. A bin pays off for a small size that often misses the cache."""
    if trace.direct:  # Requests of unknown sizes would be rounded up to the bins too.
        return {}
    misses: collections.Counter[int] = collections.Counter()
    for entry in trace.sizes:
        if 0 < entry.size <= LARGEST_BIN:
            misses[1 << (entry.size - 1).bit_length()] += entry.count - entry.hits
    held = {size: 0 for size in sorted(misses) if misses[size] >= BLOCKS_PER_BIN}
    for entry in trace.sizes:
        if serving := next((size for size in held if size >= entry.size), None):
            held[serving] += entry.most_held
    return {size: max(math.ceil(blocks / BLOCKS_PER_BIN), 1) * BLOCKS_PER_BIN for size, blocks in held.items()}


def _in_mib(size: int) -> str:
    return f'"{max(math.ceil(size / _MIB), 1)}MiB"'
