"""CuPy chunks, and workers that have an RMM resource of their own."""

import numpy as np
import pytest
from distributed import WorkerPlugin, futures_of

from poolalgo import context
from poolalgo import distributed as pad
from poolalgo.backends import devices
from tests.distributed.clusters import ROWS, check, chunked, connected, stable_order

pytestmark = pytest.mark.xdist_group("dask")

KEYS = np.random.default_rng(0).zipf(2.0, ROWS).astype("f4")
POSITIONS = np.arange(ROWS)


def on_gpu(x, *chunks):
    import cupy

    return chunked(x, *chunks).map_blocks(cupy.asarray, meta=cupy.empty(0, x.dtype))


def from_gpu(x):
    """Only CuPy chunks have `get`."""
    if isinstance(x, tuple):
        return tuple(map(from_gpu, x))
    assert type(x._meta).__module__.startswith("cupy")
    return x.map_blocks(lambda chunk: chunk.get(), meta=np.empty(0, x.dtype))


@pytest.mark.gpu
def test_cupy_chunks_give_cupy_chunks(client):
    keys, positions, order = on_gpu(KEYS), on_gpu(POSITIONS), stable_order(KEYS, True)
    check(client, from_gpu(pad.sort_by_key(keys, positions, descending=True)), (KEYS[order], order))
    check(client, from_gpu(pad.sort(on_gpu(KEYS, 140))), np.sort(KEYS))
    check(client, from_gpu(pad.top_k(keys, 300)), (KEYS[order[:300]], order[:300]))
    check(client, from_gpu(pad.select(keys, lambda x: x > 2)), KEYS[KEYS > 2])
    check(client, from_gpu(pad.histogram(keys, 7, (0, 7))), np.histogram(KEYS, 7, (0, 7))[0])
    distinct = np.unique(KEYS)
    totals = np.array([POSITIONS[key == KEYS].sum() for key in distinct])
    check(client, from_gpu(pad.group_reduce(keys, positions)), (distinct, totals))


@pytest.mark.gpu
def test_cupy_chunks_stay_in_the_pools_unchanged(client):
    keys = client.persist(on_gpu(KEYS))
    ordered = client.persist(pad.sort(keys))
    assert sum(client.gather(client.map(len, futures_of(ordered)))) == ROWS
    assert pad.cluster_stats(client).total.in_use >= 2 * KEYS.nbytes
    check(client, from_gpu((keys, ordered)), (KEYS, np.sort(KEYS)))


@pytest.mark.gpu
def test_a_task_ends_only_when_its_gpu_work_has(pool):
    import cupy

    from poolalgo.distributed import chunks

    spin = cupy.RawKernel(
        'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 200000000;) {} }', "spin"
    )

    def step():
        result = cupy.empty(1)
        spin((1,), (1,), ())
        return (result,)

    chunks.run("test", 8, step)
    assert cupy.cuda.get_current_stream().done


class OwnResource(WorkerPlugin):
    name = "own-resource"

    def setup(self, worker):
        import rmm

        self.before = rmm.mr.get_current_device_resource()
        worker.resource = rmm.mr.StatisticsResourceAdaptor(rmm.mr.PoolMemoryResource(self.before, 2**25, 2**25))
        rmm.mr.set_current_device_resource(worker.resource)

    def teardown(self, worker):
        import rmm

        rmm.mr.set_current_device_resource(self.before)


@pytest.mark.gpu
def test_the_pool_builds_on_the_workers_resource(client):
    client.unregister_worker_plugin(pad.PoolPlugin.name)
    client.register_plugin(OwnResource())
    try:
        client.register_plugin(pad.PoolPlugin("8MiB", staging="1MiB"))
        taken = client.run(lambda dask_worker: dask_worker.resource.allocation_counts.current_bytes)
        assert list(taken.values()) == [2**23] * 2
        check(client, pad.sort(chunked(KEYS)), np.sort(KEYS))
    finally:
        client.unregister_worker_plugin(pad.PoolPlugin.name)
        client.unregister_worker_plugin(OwnResource.name)


def test_a_dask_cuda_cluster():
    """Not marked `gpu`, since dask-cuda is in no extra, and a GPU run may lack it."""
    if devices.backend_for(None).device == "cpu":
        pytest.skip("needs a GPU")
    dask_cuda = pytest.importorskip("dask_cuda")
    with connected(dask_cuda.LocalCUDACluster, n_workers=1, rmm_pool_size="64MiB") as client:
        client.register_plugin(pad.PoolPlugin("16MiB", staging="1MiB"))
        upstreams = client.run(lambda: type(context.current_pool().settings.resource).__name__)
        assert list(upstreams.values()) == ["PoolMemoryResource"]
        check(client, from_gpu(pad.sort(on_gpu(KEYS))), np.sort(KEYS))
