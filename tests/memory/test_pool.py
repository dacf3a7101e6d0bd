"""Opening and closing pools, their limits and their figures."""

import dataclasses
import gc
import json
import weakref

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.memory.sizes import parse_size
from tests.support import assert_same, held, on_gpu

KiB, MiB = 2**10, 2**20
every_kind = pytest.mark.parametrize("kind", ["pool", "binned", "async"])


@every_kind
@pytest.mark.parametrize("size", [None, "8MiB"])
def test_blocks_of_all_sizes_are_aligned_and_distinct(kind, size):
    pool = pa.configure(size, kind=kind, staging="1MiB")
    data = [np.full(n, index, "u1") for index, n in enumerate([1, 255, 256, 257, 4096, 4097, 100_000, MiB + 1] * 2)]
    arrays = tuple(map(pa.asarray, data))
    assert all(pa.pointer(x) % 256 == 0 for x in arrays)
    assert_same(pa.to_host(arrays), tuple(data))
    del arrays
    assert pool.stats().in_use == 0


@every_kind
def test_a_fixed_pool_refuses_what_does_not_fit_and_goes_on(kind, capfd):
    pool = pa.configure("8MiB", kind=kind, staging="1MiB")
    with pa.tag("mesh"):
        mesh = pa.zeros(4 * MiB, "u1")
    with pytest.raises(pa.OutOfMemory) as raised:
        pa.empty(6 * MiB, "u1")
    assert isinstance(raised.value, MemoryError)
    for part in ("cannot allocate 6 MiB", "4 MiB in use", "0 B cached", "reserved", "mesh 4 MiB", "at least '10MiB'"):
        assert part in str(raised.value)
    assert pool.stats().in_use == mesh.nbytes
    del mesh, raised
    assert pa.empty(6 * MiB, "u1").nbytes == 6 * MiB
    assert capfd.readouterr().err == ""


@every_kind
@pytest.mark.parametrize("size", [2**45, 2**56])
def test_more_than_the_device_has_is_refused(kind, size):
    pool = pa.configure(kind=kind, staging="1MiB")
    with pytest.raises(pa.OutOfMemory, match="no more to give"):
        pa.empty(size, "f8")
    assert pool.stats().in_use == 0
    assert_same(pa.to_host(pa.zeros(3, "i4")), np.zeros(3, "i4"))


def test_a_pool_larger_than_the_device_leaves_none_open():
    with pytest.raises(pa.OutOfMemory, match="cannot reserve"):
        pa.configure("2000TiB", staging="1MiB")
    assert pa.configure("1MiB", staging="1MiB").stats().limit == MiB


def test_a_pool_grows_up_to_max_size():
    pool = pa.configure("1MiB", max_size="16MiB", staging="1MiB")
    assert (pool.stats().reserved, pool.stats().driver_allocations) == (MiB, 1)
    arrays = [pa.empty(MiB, "u1") for _ in range(6)]
    stats = pool.stats()
    assert stats.in_use == len(arrays) * MiB <= stats.reserved <= stats.limit == 16 * MiB
    assert stats.driver_allocations > 1
    with pytest.raises(pa.OutOfMemory, match="limit is 16 MiB"):
        pa.empty(11 * MiB, "u1")


def test_a_request_that_only_fits_exactly_is_not_rounded():
    pool = pa.configure(MiB + 256, staging="1MiB")
    x = pa.empty(MiB + 256, "u1")
    assert pool.stats().in_use == x.nbytes


@pytest.mark.parametrize("size", [2049, 4097, 65_537, 1_000_001, 2**22 + 1])
def test_rounding_wastes_at_most_an_eighth(pool, size):
    x = pa.empty(size, "u1")
    assert x.nbytes <= pool.stats().in_use <= size * 1.125


def test_stats_follow_allocations_streams_and_tags(pool):
    stream = pa.Stream("io")
    with pa.tag("outer"):
        a = pa.empty(4 * KiB, "u1")
        with pa.tag("inner"):
            b = pa.empty(8 * KiB, "u1", stream=stream)
    c = pa.empty(KiB, "u1")
    stats = pool.stats()
    assert stats.by_tag == {"inner": 8 * KiB, "outer": 4 * KiB, "untagged": KiB}
    assert stats.by_stream == {"io": 8 * KiB, "default": 5 * KiB}
    del a, b
    again = pa.empty(4 * KiB, "u1")
    stats = pool.stats()
    assert (stats.in_use, stats.peak, stats.cached) == (c.nbytes + again.nbytes, 13 * KiB, 8 * KiB)
    assert (stats.allocations, stats.cache_hits, stats.limit, stats.device) == (4, 1, None, pool.device)
    assert json.loads(json.dumps(stats.to_dict()))["peak"] == 13 * KiB
    assert "13 KiB" in str(stats) and ("host back end" in str(stats)) == (not on_gpu())
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.in_use = 0


def test_a_view_keeps_its_block(pool):
    view = pa.zeros(KiB, "u1")[10:20]
    assert pool.stats().in_use == KiB
    del view
    assert pool.stats().in_use == 0


def test_a_results_count_keeps_none_of_its_columns(pool):
    count = pa.select(pa.arange(KiB), lambda x: x < 3).count
    assert pool.stats().in_use == 256 and pa.to_host(count) == 3


def test_an_array_in_a_reference_cycle_is_freed(pool):
    cycle = [pa.empty(KiB, "u1"), pool.xp.empty(KiB, "u1")]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert pool.stats().in_use == 0


@every_kind
def test_stats_trim_and_allocation_never_wait(kind):
    pool = pa.configure("8MiB", kind=kind, staging="1MiB")
    with pa.Stream(), held():
        pa.empty(MiB, "u1")
        assert pool.stats().cached == MiB
        pool.trim()
        pool.check()
        assert pool.stats().cached == 0


def test_zero_bytes_leave_the_counters_balanced():
    pool = pa.configure(kind="binned", bins=[256, "1KiB"], staging="1MiB")
    before = pool.stats()
    for _ in range(1000):
        assert pa.empty(0, "f4").size == pool.xp.empty(0).size == 0
    assert pool.stats() == before


def test_a_buffer_as_upstream_is_the_one_slab():
    with pa.configure(staging="1MiB"):
        buffer = pa.zeros(MiB, "u1")
        start = pa.pointer(buffer)
    pool = pa.configure(upstream=buffer, staging="1MiB")
    del buffer
    x = pa.asarray(np.arange(1000))
    assert start <= pa.pointer(x) < start + MiB
    assert (pool.stats().limit, pool.stats().driver_allocations) == (MiB, 0)
    with pytest.raises(pa.OutOfMemory):
        pa.empty(MiB, "u1")
    assert_same(pa.to_host(x), np.arange(1000))


def test_closing_lets_go_of_the_upstream_at_once():
    """Left to the cycle collector, its free would wait for the device in the middle of some later loop."""
    with pa.configure(staging="1MiB"):
        buffer = pa.zeros(MiB, "u1")
    with pa.configure(upstream=buffer, staging="1MiB") as pool:
        pa.zeros(KiB, "u1")
    memory = weakref.ref(buffer)
    del buffer
    assert memory() is None and pool.stats().limit == MiB


@every_kind
def test_arrays_outlive_their_pool(kind):
    with pa.configure(kind=kind, staging="1MiB") as pool:
        x = pa.asarray(np.arange(5000))
    assert pool.stats().in_use >= x.nbytes and "closed" in repr(pool)
    with pytest.raises(pa.StateError, match="closed"):
        pool.trim()
    pool.close()
    del pool
    gc.collect()
    other = pa.zeros(5000, "i8")
    assert_same(pa.to_host((pa.copy(x), other)), (np.arange(5000), np.zeros(5000, "i8")))


def test_a_closed_pool_keeps_its_last_figures():
    with pa.configure("1MiB", staging="1MiB") as pool:
        x = pa.zeros(KiB, "u1")
        last = pool.stats()
    assert pool.stats() == last and last.in_use == x.nbytes


def test_first_use_opens_the_one_pool_of_the_device():
    x = pa.empty(256, "u1")
    assert pa.current_pool().stats().in_use == x.nbytes
    with pytest.raises(pa.StateError, match="open pool already"):
        pa.configure("1MiB")


@pytest.mark.parametrize(
    ("text", "size"),
    [("2TiB", 2**41), ("1.5 gib", 3 * 2**29), ("2 gb", 2 * 10**9), ("50%", 500), (" 7 ", 7), (1e6, 10**6)],
)
def test_sizes_are_parsed(text, size):
    assert parse_size("size", text, total=1000) == size


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"size": "-1GB"}, ValueError, "negative"),
        ({"size": ""}, ValueError, "empty"),
        ({"size": "9" * 500}, ValueError, "too large"),
        ({"size": "3 parsecs"}, ValueError, "unknown unit"),
        ({"size": "101%"}, ValueError, "more than all"),
        ({"size": float("nan")}, ValueError, "whole number"),
        ({"size": 0}, ValueError, "0 bytes"),
        ({"size": True}, TypeError, "not a size"),
        ({"size": "2MiB", "max_size": "1MiB"}, ValueError, "above max_size"),
        ({"kind": "arena"}, ValueError, "pool, binned, async"),
        ({"bins": [256]}, ValueError, "binned"),
        ({"size": "1MiB", "kind": "binned", "bins": ["1MiB"]}, ValueError, "smaller bins"),
        ({"staging": 1}, ValueError, "staging"),
        ({"staging": "2000TiB"}, MemoryError, "smaller staging"),
        ({"share": ("tensorflow",)}, ValueError, "cupy, torch, numba"),
        ({"upstream": "memory"}, TypeError, "upstream"),
        ({"device": 99}, ValueError, "device=99"),
        ({"device": "gpu"}, ValueError, "not a device"),
    ],
)
def test_bad_settings_are_refused_and_open_nothing(options, error, text):
    with pytest.raises(error, match=text) as raised:
        pa.configure(**options)
    assert isinstance(raised.value, pa.PoolalgoError)
    assert pa.configure("1MiB", staging="1MiB").stats().in_use == 0


@pytest.mark.gpu
def test_cupy_allocates_from_the_pool_until_it_closes():
    import cupy

    before = cupy.cuda.get_allocator()
    with pa.configure("4MiB", staging="1MiB") as pool:
        x = cupy.ones(KiB, "f4")
        assert pool.stats().in_use == x.nbytes
        with pytest.raises(pa.OutOfMemory):
            cupy.empty(8 * MiB, "u1")
    assert cupy.cuda.get_allocator() == before
    assert int((x + cupy.ones(2 * MiB, "f4")[:KiB]).sum()) == 2 * KiB


@pytest.mark.gpu
def test_cupy_keeps_its_own_allocator_if_not_shared():
    pool = pa.configure(share=(), staging="1MiB")
    x = pool.xp.arange(100)
    assert pool.stats().in_use == 0
    assert_same(pa.to_host(pa.copy(x)), np.arange(100))


@pytest.mark.gpu
@every_kind
def test_rmm_users_share_the_pool_and_can_have_what_it_cached(kind):
    import rmm

    before = rmm.mr.get_current_device_resource()
    with pa.configure("8MiB", kind=kind, staging="1MiB") as pool:
        assert rmm.mr.get_current_device_resource() is pool.resource
        pa.empty(6 * MiB, "u1")
        buffer = rmm.DeviceBuffer(size=6 * MiB)
        stats = pool.stats()
        assert (stats.in_use, stats.cached, stats.by_tag) == (6 * MiB, 0, {"rmm": 6 * MiB})
        with pytest.raises(MemoryError):
            rmm.DeviceBuffer(size=6 * MiB)
    assert rmm.mr.get_current_device_resource() is before
    buffer.copy_from_host(np.full(buffer.size, 7, "u1"))
    assert (buffer.copy_to_host() == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("managed", [False, True])
def test_an_rmm_resource_as_upstream_gets_all_its_memory_back(managed):
    import rmm

    upstream = rmm.mr.StatisticsResourceAdaptor(
        (rmm.mr.ManagedMemoryResource if managed else rmm.mr.CudaMemoryResource)()
    )
    with pa.configure("4MiB", upstream=upstream, staging="1MiB"):
        x = pa.asarray(np.arange(10))
        assert upstream.allocation_counts.current_bytes == 4 * MiB
        assert_same(pa.to_host(pa.copy(x)), np.arange(10))
    assert upstream.allocation_counts.current_bytes == 4 * MiB
    del x
    assert upstream.allocation_counts.current_bytes == 0


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("from_rmm", [False, True])
def test_dropping_the_last_array_of_a_closed_pool_does_not_stall_the_next(kind, from_rmm):
    import rmm

    with pa.configure(kind=kind, staging="1MiB"):
        survivors = [rmm.DeviceBuffer(size=80) if from_rmm else pa.zeros(10)]
    with pa.configure(staging="1MiB"), pa.Stream(), held():
        survivors.clear()


@pytest.mark.gpu
@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_the_drivers_pool_is_destroyed_only_after_its_last_buffer(monkeypatch, in_a_cycle):
    """The other order corrupts the driver's heap, and some later call crashes."""
    import rmm
    from cuda.bindings import driver

    gc.collect()
    pa.configure(staging="1MiB").close()  # Earlier tests' pools go here.
    destroy, in_use = driver.cuMemPoolDestroy, []

    def noting(pool):
        used = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        in_use.append(int(driver.cuMemPoolGetAttribute(pool, used)[1]))
        return destroy(pool)

    monkeypatch.setattr(driver, "cuMemPoolDestroy", noting)
    with pa.configure(kind="async", staging="1MiB"):
        holder = [rmm.DeviceBuffer(size=MiB)]
    holder[0].resize(2 * MiB)
    holder.append(holder if in_a_cycle else None)
    assert not in_use
    del holder
    gc.collect()
    pa.configure(staging="1MiB").close()
    assert in_use == [0]


@pytest.mark.gpu
def test_an_rmm_buffer_as_upstream():
    import rmm

    buffer = rmm.DeviceBuffer(size=MiB)
    pa.configure(upstream=buffer, kind="binned", bins=[256], staging="1MiB")
    assert buffer.ptr <= pa.pointer(pa.empty(10, "f4")) < buffer.ptr + MiB
