"""Time and peak pool memory of a sort on two Dask workers with fixed pools, at one size and at ten times it."""

import argparse
import itertools
import json
import logging
import time
import uuid
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, futures_of

import poolalgo as pa
from poolalgo.distributed import PoolPlugin, cluster_stats, sort_by_key

WORKERS = 2
ITEMS = 2**24
CHUNKS = 2  # At the smaller size. The larger has chunks of the same size.
PAIR_BYTES = 8
POOL_CHUNKS = 4  # Each pool holds this many chunks' bytes, so both together hold less than half of the larger size.
MIN_POOL = 2**23
MAX_ITEMS = 2**32 // 10  # Positions are uint32.


def key_of(positions: Any) -> Any:
    """A hash, so that any row of the result can be checked by itself. Dropping a bit makes ties."""
    keys = positions * np.uint32(0x9E3779B1)
    keys ^= keys >> 15
    keys *= np.uint32(0x85EBCA6B)
    return keys | np.uint32(1)


def summary(keys: Any, positions: Any, items: int) -> tuple[bool, list[int], int]:
    """Whether a chunk has only input rows, in strictly rising (key, position) order; its ends; and its length."""
    pairs = keys.astype("u8") << 32 | positions
    is_right = (pairs[1:] > pairs[:-1]).all() and (keys == key_of(positions)).all() and (positions < items).all()
    return bool(is_right), pairs[:1].tolist() + pairs[1:][-1:].tolist(), len(pairs)


def is_stably_sorted(client: Any, keys: Any, positions: Any, items: int) -> bool:
    """As many distinct input rows as the input has are all of them."""
    chunks = zip(keys.to_delayed(), positions.to_delayed(), strict=True)
    summaries = dask.compute(*(dask.delayed(summary)(*chunk, items) for chunk in chunks), scheduler=client)
    rights, ends, lengths = zip(*summaries, strict=True)
    return all(rights) and sum(lengths) == items and all(a < b for a, b in itertools.pairwise(itertools.chain(*ends)))


def on_workers(client: Any, *arrays: Any) -> list[Any]:
    persisted = client.persist(list(arrays))
    client.gather(client.map(len, futures_of(persisted)))  # Unlike `wait`, this raises a task's error.
    return persisted


def measure(client: Any, items: int, chunk: int) -> dict[str, Any]:
    """From NumPy chunks on the workers to NumPy chunks on the workers, in new pools."""
    limit = max(POOL_CHUNKS * chunk * PAIR_BYTES, MIN_POOL)
    client.register_plugin(PoolPlugin(limit))
    positions = da.arange(items, dtype="u4", chunks=chunk)
    # A new name, or Dask could answer with what is left of an earlier run.
    pairs = on_workers(client, positions.map_blocks(key_of, dtype="u4", name=f"keys-{uuid.uuid4().hex}"), positions)
    start = time.perf_counter()
    result = on_workers(client, *sort_by_key(*pairs))
    seconds = time.perf_counter() - start
    if not is_stably_sorted(client, *result, items):
        raise SystemExit(f"the sort of {items} pairs is wrong")
    peaks = [stats.peak for stats in cluster_stats(client).workers.values()]
    return {"items": items, "chunk_items": chunk, "seconds": seconds, "pool_bytes": limit, "peak_pool_bytes": peaks}


def device_name() -> str:
    pool = pa.current_pool()
    if pool.device == "cpu":
        return "the host back end"
    return pool.xp.cuda.runtime.getDeviceProperties(pool.device)["name"].decode()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m profiling.cluster", description=__doc__)
    parser.add_argument("--items", type=int, default=ITEMS, help="uint32 pairs at the smaller size")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    if not CHUNKS <= arguments.items <= MAX_ITEMS:
        parser.error(f"--items must lie between {CHUNKS} and {MAX_ITEMS}")
    chunk = -(-arguments.items // CHUNKS)
    cluster = LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.ERROR,
    )
    with cluster, Client(cluster) as client:
        measure(client, arguments.items, chunk)  # Compiles the kernels, and opens the workers' connections.
        rows = [measure(client, arguments.items * times, chunk) for times in (1, 10)]
        device = client.submit(device_name).result()
    print(f"sort_by_key of uint32 pairs in NumPy chunks: {WORKERS} workers on {device}, Dask {dask.__version__}\n")
    print("| Pairs | Data, MiB | Seconds | Pool of a worker, MiB | Peak of each, MiB |\n|---|---|---|---|---|")
    for row in rows:
        data, pool = row["items"] * PAIR_BYTES / 2**20, row["pool_bytes"] / 2**20
        peaks = ", ".join(f"{peak / 2**20:.1f}" for peak in row["peak_pool_bytes"])
        print(f"| {row['items']:,} | {data:.0f} | {row['seconds']:.2f} | {pool:.0f} | {peaks} |")
    if arguments.json:
        record = {"device": device, "dask": dask.__version__, "workers": WORKERS, "rows": rows}
        arguments.json.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
