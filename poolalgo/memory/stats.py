"""A snapshot of a pool."""

import dataclasses
from typing import Any

from poolalgo.memory.sizes import format_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """Sizes are in bytes. What cannot be known is None."""

    device: int | str | None
    in_use: int
    peak: int
    cached: int
    reserved: int | None
    largest_free: int | None = None
    limit: int | None
    allocations: int
    cache_hits: int
    driver_allocations: int | None
    by_stream: dict[str, int]
    by_tag: dict[str, int]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        def size(value: int | None, otherwise: str = "unknown") -> str:
            return otherwise if value is None else format_size(value)

        rows = [
            ("in use", size(self.in_use)),
            ("peak", size(self.peak)),
            ("cached", size(self.cached)),
            ("reserved", size(self.reserved)),
            ("largest free", size(self.largest_free)),
            ("limit", size(self.limit, "none")),
            ("allocations", f"{self.allocations:,}"),
            ("cache hits", f"{self.cache_hits:,}"),
            ("driver allocations", "unknown" if self.driver_allocations is None else f"{self.driver_allocations:,}"),
            *((f"stream: {name}", size(value)) for name, value in self.by_stream.items()),
            *((f"tag: {name}", size(value)) for name, value in self.by_tag.items()),
        ]
        left, right = (max(map(len, column)) for column in zip(*rows, strict=True))
        titles: dict[Any, str] = {"cpu": "pool on the host back end (NumPy)", None: "pools on several devices"}
        title = titles.get(self.device, f"pool on GPU {self.device}")
        return "\n".join([title, *(f"  {name:<{left}}  {value:>{right}}" for name, value in rows)])


def out_of_memory_message(request: int, stats: Stats) -> str:
    holders = ", ".join(f"{name} {format_size(size)}" for name, size in list(stats.by_tag.items())[:5]) or "nobody"
    reserved = "an unknown amount" if stats.reserved is None else format_size(stats.reserved)
    if stats.limit is not None and stats.in_use + request > stats.limit:
        needed = -(-(stats.in_use + request) // 2**20)
        advice = f"The limit is {format_size(stats.limit)}: free some arrays, or configure at least '{needed}MiB'"
    elif stats.in_use + request <= (stats.reserved or 0):
        largest = "" if stats.largest_free is None else f" (the largest is {format_size(stats.largest_free)})"
        advice = (
            f"That many bytes are free, but not in one piece{largest}: "
            "configure a larger pool, or allocate long-lived arrays first"
        )
    else:
        advice = "The device has no more to give: free some arrays, or work in smaller pieces"
    return (
        f"cannot allocate {format_size(request)} on device {stats.device}: {format_size(stats.in_use)} in use, "
        f"{format_size(stats.cached)} cached, {reserved} reserved. Largest holders by tag: {holders}. {advice}"
    )
