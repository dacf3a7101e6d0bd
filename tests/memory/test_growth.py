"""How a pool grows, gives memory back and runs out. Both back ends must give the same figures."""

import gc
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.backends import devices, observers
from poolalgo.backends.host.pages import HostPages
from poolalgo.memory import mapped_arena, upstream
from poolalgo.memory.arena import SlabArena
from profiling import allocation_patterns
from tests.support import assert_same, fail_each_allocation, held, on_gpu

MiB = 2**20
large = pytest.mark.xdist_group("large")


def pages_type():
    if devices.backend_for(None).device == "cpu":
        return HostPages
    from poolalgo.backends.cuda.pages import DevicePages

    return DevicePages


@pytest.fixture(params=["mapped", "slabs"])
def either_arena(request, monkeypatch):
    def refuse(*arguments):
        raise OSError("no virtual memory")

    if request.param == "slabs":
        monkeypatch.setattr(pages_type(), "__init__", refuse)
    return request.param


@pytest.fixture
def two_gib_device(monkeypatch):
    """The driver refuses more, though the pool knows of no limit."""
    kind, sizes = pages_type(), {}
    map_, move, unmap = kind.map, kind.move, kind.unmap

    def limited(pages, address, size):
        if sum(sizes.values()) + size > 2048 * MiB:
            raise MemoryError
        map_(pages, address, size)
        sizes[address] = size

    def moving(pages, source, address, size):
        move(pages, source, address, size)
        sizes[address] = sizes.pop(source)

    monkeypatch.setattr(kind, "map", limited)
    monkeypatch.setattr(kind, "move", moving)
    monkeypatch.setattr(
        kind, "unmap", lambda pages, address, size: (sizes.pop(address, 0), unmap(pages, address, size))
    )


def mib(n, **options):
    return pa.empty(int(n * MiB), "u1", **options)


def trimmed(pool):
    """What is reserved once the device has passed the trim, which may take a while if other processes share it."""
    pool.trim()
    pool._core.backend.synchronize()
    return pool.stats().reserved / MiB


@large
@pytest.mark.parametrize("sizes", [(1000, 1100), range(100, 1001, 100)], ids=str)
def test_freed_memory_joins_up_with_new(two_gib_device, pool, sizes):
    for size in sizes:
        mib(size)
    assert size <= pool.stats().reserved / MiB <= 1.04 * size


@large
def test_a_full_device_has_the_pool_use_its_free_memory(two_gib_device, pool):
    first, kept = mib(1000), mib(20)
    kept[:] = 7
    del first
    second = mib(1900)
    with pytest.raises(pa.OutOfMemory, match="no more to give"):
        mib(200)
    assert (pa.to_host(kept) == 7).all() and second.nbytes < pool.stats().reserved <= 2048 * MiB


@large
def test_a_small_array_takes_a_small_step_and_trim_gives_all_back(either_arena, pool):
    big, small = mib(1000), pa.full(1, 5)
    assert 1000 <= pool.stats().reserved / MiB <= 1030
    del big
    assert trimmed(pool) <= 16 and pa.to_host(small) == 5
    del small
    assert trimmed(pool) == 0
    assert_same(pa.to_host(pa.arange(3)), np.arange(3))


def test_another_thread_may_trim(pool):
    mib(16)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(trimmed, pool).result() == 0


def test_trim_keeps_the_size_that_was_configured(either_arena):
    pool = pa.configure("8MiB", max_size="256MiB", staging="1MiB")
    mib(100)
    assert trimmed(pool) == 8
    pool.close()
    assert trimmed(pa.configure("8MiB", staging="1MiB")) == 8


@large
@pytest.mark.parametrize("kind", ["pool", "binned"])
def test_max_size_is_only_a_cap(either_arena, kind):
    pool = pa.configure(max_size="1GiB", kind=kind, staging="1MiB")
    kept = pa.zeros(1)
    assert pool.stats().reserved <= 4 * MiB
    mib(600), mib(400)
    mib(1000)
    assert pool.stats().reserved <= 1024 * MiB and not pa.to_host(kept)


@pytest.mark.parametrize("limit", [MiB, 3 * MiB + 256, 32 * MiB])
def test_all_of_max_size_can_be_had_and_no_more(either_arena, limit):
    pool = pa.configure(max_size=limit, staging="1MiB")
    for _ in range(2):
        pa.empty(limit // 3, "u1"), pa.empty(limit // 4, "u1")
        x = pa.empty(limit, "u1")
        with pytest.raises(pa.OutOfMemory, match="limit"):
            pa.empty(1, "u1")
        assert pool.stats().reserved == x.nbytes
        del x
        pool.trim()


def test_large_bins_get_their_blocks(either_arena):
    pool = pa.configure(kind="binned", bins=["64KiB"], staging="1MiB")
    blocks = [pa.empty(64 << 10, "u1") for _ in range(300)]
    assert len(set(map(pa.pointer, blocks))) == 300 and pool.stats().reserved <= 32 * MiB


def test_no_block_spans_two_slabs():
    """The driver refuses a copy that crosses from one allocation into the next, even where they touch."""

    class Touching:
        end = 1 << 30

        def allocate(self, size):
            self.end += size
            return self.end - size

    arena = SlabArena(upstream._HostHeap(), 0, 1 << 30, Touching())
    assert all(arena.grow(size * MiB, 0) for size in (4, 5, 6))
    assert [size // MiB for _, size in arena.free_spans()] == [4, 5, 6]


def test_garbage_is_collected_before_running_out():
    pool = pa.configure(max_size="512MiB", staging="1MiB")
    gc.disable()
    try:
        for _ in range(30):
            cycle = [mib(50), pool.xp.empty(1)]
            cycle.append(cycle)
    finally:
        gc.enable()
    assert 400 * MiB < pool.stats().peak <= 512 * MiB


def test_the_message_says_when_the_bytes_are_there_in_pieces():
    pool = pa.configure("8MiB", staging="1MiB")
    blocks = [mib(1) for _ in range(8)]
    assert pool.stats().largest_free == 0
    del blocks[6], blocks[1:3]
    assert (pool.stats().largest_free, pool.stats().cached) == (2 * MiB, 3 * MiB)
    with pytest.raises(pa.OutOfMemory, match=r"not in one piece \(the largest is 2 MiB\)"):
        mib(3)
    assert mib(2).size == 2 * MiB


def test_the_peak_can_be_reset(pool):
    kept = mib(1)
    mib(8)
    pool.trim()
    assert pool.stats().peak == 9 * MiB
    pool.reset_peak()
    assert pool.stats().peak == kept.nbytes
    mib(2)
    assert pool.stats().peak == 3 * MiB


def test_a_trace_shows_memory_going_back(pool, tmp_path):
    with pool.record() as recording:
        mib(64)
        trimmed(pool)
        mib(2)
    recording.save(tmp_path / "trace.json")
    reserved = [sample["reserved"] // MiB for sample in json.loads((tmp_path / "trace.json").read_text())["timeline"]]
    assert [size for index, size in enumerate(reserved) if size != reserved[index - 1]] == [0, 64, 0, 2]


def test_a_loop_of_modest_arrays_keeps_its_cache(pool):
    def step():
        for size in (1, 3, 8, 5):
            mib(size)

    step()
    before = pool.stats()
    step()
    assert pool.stats().cache_hits == before.cache_hits + 4


@large
@pytest.mark.parametrize(("name", "most"), [("ramp", 1.15), ("growing", 1.15), ("training", 1.2), ("power-law", 1.2)])
def test_patterns_waste_little_and_settle(pool, name, most):
    steps, taken = list(allocation_patterns.PATTERNS[name](np.random.default_rng(5))), []
    for _ in range(3):
        arrays = {}
        for step in steps:
            arrays[step.name] = pa.empty(step.size, "u1")
        taken.append(pool.stats().driver_allocations)
    assert pool.stats().reserved <= most * allocation_patterns.peak_live(steps) and taken[1] == taken[2]


def test_growing_moving_and_trimming_do_not_wait_for_a_busy_stream(pool):
    pa.to_host(pa.copy(pa.full(4 * MiB, 1, "u1")[-9:]))
    pool.trim()
    with pa.Stream(), held():
        first, pin = pa.full(100 * MiB, 1, "u1"), mib(4)
        copy = pa.copy(first[-9:])
        del first
        second = pa.full(200 * MiB, 2, "u1")  # It takes the first one's memory, at another address.
        assert pool.stats().reserved < 260 * MiB
        last = pa.copy(second[-9:])
        del second
        pool.trim()
        assert not on_gpu() or pool.stats().reserved > 200 * MiB
    assert pa.to_host(copy).tolist() == [1] * 9 and pa.to_host(last).tolist() == [2] * 9
    pool._core.backend.synchronize()
    assert pin.nbytes <= pool.stats().reserved <= 48 * MiB


def test_a_stream_does_not_wait_for_a_busy_ones_cached_blocks(pool):
    busy, other = pa.Stream(), pa.Stream()
    pa.to_host(pa.full(9, 1, "u1", stream=other), stream=other)
    mib(100, stream=busy)
    with held(busy):
        assert pa.to_host(pa.full(100 * MiB, 3, "u1", stream=other)[-9:], stream=other).tolist() == [3] * 9


def test_a_pool_that_runs_out_of_addresses_waits_for_the_old_ones(monkeypatch):
    class Late:
        """Work that ends only for somebody who keeps asking."""

        polls = 0

        def done(self):
            self.polls += 1
            return self.polls > 300

    pool, rng, arrays, waits = pa.configure(max_size="128MiB", staging="1MiB"), random.Random(0), {}, []
    monkeypatch.setattr(observers.Observer, "waited", lambda self, what, seconds: waits.append(what))
    with pytest.MonkeyPatch.context() as patch, observers.listening(observers.Observer()):
        patch.setattr(pool._core.cache.freed.upstream.arena._heap, "event", Late)
        for turn in range(400):
            arrays.pop(turn % 2, None)
            arrays[turn % 2] = mib(rng.randrange(8, 56))
    assert set(waits) == {"a pool that ran out of addresses"} and pool.stats().reserved <= 128 * MiB


@pytest.mark.parametrize("seed", range(3))
def test_contents_survive_random_growth_moves_and_trims(either_arena, monkeypatch, seed):
    monkeypatch.setattr(mapped_arena, "MAX_CHUNK", 4 * MiB)
    pool, rng = pa.configure(max_size="192MiB", staging="4MiB"), random.Random(seed)
    streams, arrays, futures = [pa.Stream() for _ in range(3)], {}, []
    for value in range(1, 250):
        if old := arrays.pop(name := rng.randrange(5), None):
            futures.append((pa.fetch(old[0][:: 1 << 16], stream=old[1]), old[2]))
        old, stream = None, rng.choice(streams)
        size = int(2 ** rng.uniform(8, 24.3))
        arrays[name] = pa.full(size, value, "u1", stream=stream), stream, value
        if rng.random() < 0.05:
            pool.trim()
    assert all((future.result() == value).all() for future, value in futures)
    arrays.clear()
    assert trimmed(pool) == 0 == pool.stats().in_use


@pytest.mark.parametrize("kind", ["pool", "binned", "async"])
def test_running_out_at_each_allocation_loses_and_leaks_nothing(kind):
    pool, data = pa.configure(kind=kind, staging="1MiB"), np.random.default_rng(0).integers(99, size=20_000)
    x = pa.asarray(data)
    result = fail_each_allocation(pool, lambda: pa.unique(pa.select(x, lambda x: x % 2 == 1)))
    assert_same(pa.to_host((x, result)), (data, np.arange(1, 99, 2)))


@pytest.mark.gpu
def test_the_users_upstream_gives_exact_slabs_and_gets_idle_ones_back():
    import rmm

    counted = rmm.mr.StatisticsResourceAdaptor(rmm.mr.CudaMemoryResource())
    pool = pa.configure(upstream=rmm.mr.LimitingResourceAdaptor(counted, 128 * MiB), staging="1MiB")
    for size in (32, 64, 96, 120):
        mib(size)
    assert counted.allocation_counts.current_bytes == 120 * MiB
    assert trimmed(pool) == 0 == counted.allocation_counts.current_bytes


@pytest.mark.gpu
def test_rmms_users_make_the_pool_grow_and_keep_their_memory(pool):
    import rmm

    buffers = [rmm.DeviceBuffer.to_device(bytes([size]) * (size * MiB + 100)) for size in (40, 3, 70)]
    del buffers[0]
    assert 73 <= trimmed(pool) <= 90 and pool.stats().peak > 113 * MiB
    pool.reset_peak()
    rmm.DeviceBuffer(size=MiB)
    assert pool.stats().peak // MiB == 74
    assert [set(np.unique(buffer.copy_to_host())) for buffer in buffers] == [{3}, {70}]


@pytest.mark.gpu
def test_a_fixed_pool_has_an_ipc_handle():
    cupy = pa.configure("8MiB", staging="1MiB").xp
    assert len(cupy.cuda.runtime.ipcGetMemHandle(pa.pointer(pa.zeros(9)))) == 64


@pytest.mark.gpu
def test_a_buffer_of_a_closed_pool_grows_that_pool_and_not_the_next():
    import rmm

    with pa.configure(staging="1MiB"):
        buffer = rmm.DeviceBuffer.to_device(b"abc")
    pool = pa.configure(staging="1MiB")
    buffer.resize(40 * MiB)
    assert buffer.tobytes()[:3] == b"abc" and pool.stats().reserved == 0


def test_chunks_that_cannot_move_stay_usable(monkeypatch):
    def refuse(*arguments):
        raise MemoryError

    pool = pa.configure(max_size="128MiB", staging="1MiB")
    first, pin = mib(64), mib(8)
    del first
    with monkeypatch.context() as patch, pytest.raises(pa.OutOfMemory, match="not in one piece"):
        patch.setattr(pages_type(), "move", refuse)
        mib(100)
    assert mib(100).nbytes + pin.nbytes <= pool.stats().reserved <= 128 * MiB
