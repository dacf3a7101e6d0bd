import json
import threading
import time

import numpy as np
import pytest
from distributed import Client

import poolalgo as pa
from poolalgo import context
from poolalgo import distributed as pad
from poolalgo.backends import devices
from profiling import cluster as benchmark
from tests.distributed.clusters import check, chunked

pytestmark = pytest.mark.xdist_group("dask")

KEYS = np.arange(100, dtype="f4")


def limits(client):
    return [stats.limit for stats in pad.cluster_stats(client).workers.values()]


def test_a_late_worker_gets_its_pool(client):
    client.cluster.scale(3)
    try:
        client.wait_for_workers(3, timeout=120)
        assert limits(client) == [2**24] * 3
    finally:
        client.cluster.scale(2)
        deadline = time.monotonic() + 60
        while len(client.nthreads()) > 2 and time.monotonic() < deadline:
            time.sleep(0.05)


def test_unregistering_closes_the_pools_and_stats_open_none(client):
    client.unregister_worker_plugin(pad.PoolPlugin.name)
    for _ in range(2):
        stats = pad.cluster_stats(client)
        assert not stats.workers and stats.total.in_use == 0


def test_the_plugin_replaces_a_default_pool(client):
    client.unregister_worker_plugin(pad.PoolPlugin.name)
    client.run(lambda: pa.current_pool().device)
    assert limits(client) == [None] * 2 and pad.cluster_stats(client).total.limit is None
    client.register_plugin(pad.PoolPlugin("1MiB", max_size="3MiB", staging="1MiB"))
    assert limits(client) == [3 * 2**20] * 2


def test_upstream_is_made_on_each_worker(client):
    def slab():
        return devices.backend_for(None).xp.empty(2**21, "u1")

    client.register_plugin(pad.PoolPlugin(upstream=slab, staging="1MiB"))
    assert [limit > 2**21 - 512 and limit <= 2**21 for limit in limits(client)] == [True] * 2
    check(client, pad.sort(chunked(KEYS[::-1], 30)), KEYS)


def test_a_worker_whose_pool_failed_does_not_fall_back_to_a_default_one(client):
    with pytest.raises(pa.ArgumentError, match="device=99"):
        client.register_plugin(pad.PoolPlugin(device=99))
    with pytest.raises(pa.StateError, match="PoolPlugin could not open .*device=99"):
        pad.sort(chunked(KEYS, 30)).compute(scheduler=client)


def test_every_task_makes_the_pools_device_current_on_its_thread(client):
    """With one device or none, the activation itself is all that can be seen."""

    def watch():
        backend = context.current_backend()

        def activate():
            threading.current_thread().activated = backend.device
            type(backend).activate(backend)

        backend.activate = activate

    def task():
        return vars(threading.current_thread()).pop("activated", None) == pa.current_pool().device

    client.run(watch)
    try:
        assert all(client.gather([client.submit(task, pure=False) for _ in range(12)]))
    finally:
        client.run(lambda: delattr(context.current_backend(), "activate"))


def test_stats_of_each_worker_and_their_total(client):
    def hold(size, dask_worker):
        with pa.tag("held"):
            dask_worker.held = pa.empty(size, "u1")

    sizes = dict(zip(sorted(client.nthreads()), (4096, 8192), strict=True))
    for address, size in sizes.items():
        client.run(hold, size, workers=[address])
    stats = pad.cluster_stats(client)
    client.run(lambda dask_worker: delattr(dask_worker, "held"))
    assert {address: worker.in_use for address, worker in stats.workers.items()} == sizes
    total = stats.total
    assert (total.device, total.in_use, total.limit, total.by_tag) == (None, 12288, 2**25, {"held": 12288})
    assert json.loads(json.dumps(stats.to_dict()))["total"]["allocations"] == 2
    assert all(text in str(stats) for text in (*sizes, "12 KiB"))


def test_stats_on_an_asynchronous_client(client):
    async def ask():
        async with Client(client.scheduler.address, asynchronous=True, set_as_default=False) as other:
            return await pad.cluster_stats(other)

    assert client.sync(ask).total.limit == 2**25


def test_the_benchmark_checks_its_results(client, monkeypatch):
    row = benchmark.measure(client, 4000, 1000)
    assert row["items"] == 4000 and len(row["peak_pool_bytes"]) == 2 and max(row["peak_pool_bytes"]) >= 8000
    monkeypatch.setattr(benchmark, "sort_by_key", lambda keys, values: (keys, values))
    with pytest.raises(SystemExit, match="wrong"):
        benchmark.measure(client, 4000, 1000)
