"""The workers' pools, as the client sees them."""

import collections
import dataclasses
import os
import uuid
from collections.abc import Collection
from typing import Any

from poolalgo import context
from poolalgo.errors import ArgumentTypeError
from poolalgo.memory.stats import Stats

_THIS_IMPORT = uuid.uuid4().hex  # With the process id, tells processes apart across machines.


@dataclasses.dataclass(frozen=True)
class ClusterStats:
    """`workers` has the Stats of each worker with an open pool, by address. `total` is their sum, with device None."""

    workers: dict[str, Stats]
    total: Stats

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return "\n".join([*(f"{address}: {stats}" for address, stats in self.workers.items()), f"total: {self.total}"])


def cluster_stats(client: Any) -> ClusterStats:
    """Each worker's Stats, and the total. It opens no pool and waits for no GPU. Await it on an asynchronous client."""
    if not hasattr(client, "run_on_scheduler"):
        raise ArgumentTypeError(f"cluster_stats: client is a {type(client).__name__}; give a distributed.Client")
    return client.sync(_ask_workers, client)


async def _ask_workers(client: Any) -> ClusterStats:
    replies = {address: reply for address, reply in sorted((await client.run(_report)).items()) if reply}
    by_process = dict(replies.values())  # Workers in one process share a pool, which counts once.
    return ClusterStats({address: stats for address, (_, stats) in replies.items()}, _total(by_process.values()))


def _report() -> tuple[str, Stats] | None:
    core = context.current_pool()
    return None if core is None else (f"{_THIS_IMPORT} {os.getpid()}", core.public.stats())


def _total(pools: Collection[Stats]) -> Stats:
    totals: dict[str, Any] = {"device": None}
    for name in {field.name for field in dataclasses.fields(Stats)} - {"device"}:
        values = [getattr(stats, name) for stats in pools]
        if name.startswith("by_"):
            totals[name] = dict(sum(map(collections.Counter, values), collections.Counter[str]()).most_common())
        elif None in values:
            totals[name] = None
        else:
            totals[name] = max(values, default=0) if name == "largest_free" else sum(values)
    return Stats(**totals)
