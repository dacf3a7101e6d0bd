"""What a long run leans on: loops that never allocate or wait, threads, crowded pools, and caches with bounds."""

import contextlib
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.dispatch import call
from poolalgo.memory import cache
from profiling import server_soak, soak
from tests.support import assert_same, held, on_gpu

MiB = 2**20


def test_the_particle_loop_neither_allocates_nor_waits():
    rng, dt, frames, times = np.random.default_rng(0), 1e-3, 5, 20
    x0, v0 = rng.random(20_000, "f4"), rng.random(20_000, "f4") * 2 - 1
    pool = pa.configure("16MiB", staging="4MiB")
    with pa.Stream():
        particles = pa.Vector(25_000, ("f4", "f4"))
        particles.extend((x0, v0))
        x, v = particles

        def step():
            pa.transform(lambda x, v: x + v * dt, x, v, out=x)
            pa.select(particles, lambda x, v: (x >= 0) & (x < 1), out=particles)
            cell = pa.transform(lambda x: (x * 4096).astype("u4"), x)
            pa.sort_by_key(cell, particles, out=(cell, particles))
            return pa.bincount(cell, 4096)

        loop = pa.capture(step)
        before, futures = pool.stats(), []
        with held():
            for _ in range(frames):
                loop.replay(times=times)
                futures.append(pa.fetch(loop.result))
            assert pool.stats() == before
        final = pa.to_host(particles)

    for future in futures:
        for _ in range(times):
            x0 = x0 + v0 * dt
            x0, v0 = (column[(x0 >= 0) & (x0 < 1)] for column in (x0, v0))
            order = np.argsort((x0 * 4096).astype("u4"), kind="stable")
            x0, v0 = x0[order], v0[order]
        assert_same(future.result(), np.bincount((x0 * 4096).astype("u4"), minlength=4096))
    assert_same(final, (x0, v0))
    assert 0 < len(x0) < 20_000


def test_graphs_keep_their_own_scratch(pool):
    rng, streams = np.random.default_rng(0), (pa.Stream(), pa.Stream())
    sizes = (1000, 1_000_000, 2_000_000) if on_gpu() else (1000, 20_000, 40_000)
    *data, larger = (rng.integers(0, 2**31, n, "i4") for n in sizes)
    graphs = [pa.capture(pa.sort, pa.asarray(keys)) for keys in data]
    for _ in range(2):
        result = pa.sort(pa.asarray(larger))
        for graph, stream in zip(graphs, streams, strict=True):
            graph.replay(times=2, stream=stream)
        assert_same(pa.to_host(result), np.sort(larger))
        for graph, stream, keys in zip(graphs, streams, data, strict=True):
            assert_same(pa.to_host(graph.result, stream=stream), np.sort(keys))
        streams = streams[::-1]


def test_ones_that_are_freed_while_a_busy_stream_sums_them(pool):
    a, b = pa.Stream(), pa.Stream()
    ones = pa.full(100_000, 1, "i4", stream=a)
    b.wait(a)
    pa.reduce(ones, stream=b)
    with held(b):
        total = pa.reduce(ones, stream=b)
        del ones
        pa.zeros(100_000, "i4", stream=a)
    assert pa.to_host(total, stream=b) == 100_000


@pytest.mark.gpu
@pytest.mark.xdist_group("torch")
def test_a_tensor_filled_on_pytorchs_busy_stream_is_summed_on_another(pool):
    torch = pytest.importorskip("torch")
    b = pa.Stream()
    with pa.Stream():
        tensor = torch.zeros(100_000, dtype=torch.int32, device="cuda")
        pa.reduce(tensor.fill_(1), stream=b)
        b.synchronize()
        with held():
            total = pa.reduce(tensor.fill_(2), stream=b)
    assert pa.to_host(total, stream=b) == 200_000


def test_a_thread_that_waits_holds_up_no_other(pool):
    busy, own, keys = pa.Stream(), pa.Stream(), np.arange(1000, dtype="i4")

    def sort():
        with own.unordered():
            return pa.to_host(pa.sort(pa.asarray(keys[::-1])))

    sort()
    with ThreadPoolExecutor(2) as threads, held(busy):
        waiting = threads.submit(busy.synchronize)
        assert_same(threads.submit(sort).result(), keys)
        assert not (on_gpu() and waiting.done())
    waiting.result()


@pytest.mark.parametrize("kind", ["pool", "binned", "async"])
def test_memory_freed_on_dead_streams_serves_a_new_one(kind):
    pa.configure((9 if kind == "binned" else 8) * MiB, kind=kind, staging=MiB)  # The bins keep nearly 1 MiB.
    blocks = [pa.zeros(MiB, "u1", stream=pa.Stream()) for _ in range(8)]
    del blocks
    gc.collect()
    with pa.Stream():
        assert not pa.to_host(pa.zeros(8 * MiB, "u1")).any()


@pytest.mark.gpu
def test_threads_on_their_per_thread_streams_share_no_block():
    cupy = pa.configure(8 * MiB, staging=MiB).xp
    pa.to_host(pa.full(MiB, 0, "u1"))
    dropped, seen = threading.Event(), threading.Event()

    def first():
        with cupy.cuda.Stream.ptds:
            with held():
                x = pa.full(MiB, 1, "u1")
                future, address = pa.fetch(x[:1000]), pa.pointer(x)
                del x
                dropped.set()
                seen.wait(5)
            return future.result(), address

    def second():
        with cupy.cuda.Stream.ptds:
            dropped.wait(5)
            x = pa.full(MiB, 2, "u1")
            seen.set()
            return pa.to_host(x), pa.pointer(x)

    with ThreadPoolExecutor(2) as threads:
        (ones, one_at), (twos, two_at) = (job.result() for job in [threads.submit(first), threads.submit(second)])
    assert (ones == 1).all() and (twos == 2).all() and one_at != two_at
    assert pa.zeros(8 * MiB, "u1", stream=pa.Stream()).size == 8 * MiB


def test_blocks_freed_on_two_streams_join_for_a_third():
    pa.configure(64 * MiB, staging=MiB)
    streams = pa.Stream(), pa.Stream()
    blocks = [pa.empty(MiB, "u1", stream=streams[index % 2]) for index in range(64)]
    with pytest.raises(pa.OutOfMemory):
        pa.empty(1, "u1")
    del blocks
    assert pa.empty(64 * MiB, "u1", stream=pa.Stream()).size == 64 * MiB


def test_a_fixed_pool_that_served_one_round_serves_the_thousandth():
    pa.configure(MiB, staging=MiB)
    streams = pa.Stream(), pa.Stream()
    for turn in range(1000):
        first, second = streams[turn % 2], streams[turn % 3 % 2]
        arrays = [pa.empty(n, "u1", stream=first) for n in (300_000, 1000, 200_000, 70_000)]
        second.keep(arrays[0])
        del arrays[::2]
        arrays.append(pa.empty(250_000, "u1", stream=second))
        del arrays
        assert pa.empty(MiB, "u1", stream=second).size == MiB


def test_threads_that_share_a_stream_and_a_graph(pool):
    x = pa.zeros(1, "i8")
    graph = pa.capture(lambda: pa.transform(lambda x: x + 1, x, out=x))

    def work(value):
        for turn in range(50):
            graph.replay(times=1 + turn % 2)
            assert (pa.to_host(pa.copy(pa.full(1000, value)[::-1])) == value).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert pa.to_host(x) == 4 * 75


# Bounds


def test_threads_that_race_for_freed_blocks_never_share_one(pool):
    owners = {}

    def work(me):
        for turn in range(3000):
            x = pa.empty(256 << turn % 5 // 4, "u1")
            assert owners.setdefault(pa.pointer(x), me) == me
            if turn % 100 == me:
                pool.trim()
            del owners[pa.pointer(x)], x

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert (pool.stats().in_use, pool.stats().allocations) == (0, 12_000)


def test_cached_bytes_are_bounded(pool):
    for size in range(MiB, 16 * MiB, MiB // 8):
        pa.empty(size, "u1")
        assert pool.stats().cached <= cache.MIN_CACHE_BOUND + 16 * MiB
    assert pool.stats().cached > 0


def test_cached_blocks_are_bounded(pool, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHED_BLOCKS", 100)
    blocks = [pa.empty(256, "u1") for _ in range(200)]
    del blocks
    pa.empty(512, "u1")
    assert pool.stats().cached == 512


def test_dropped_streams_are_let_go(pool):
    lasting, states = pa.zeros(1), weakref.WeakSet()
    for _ in range(300):
        stream = pa.Stream()
        states.add(stream._state)
        pa.empty(1, stream=stream)
        stream.keep(lasting)
    pa.current_stream().synchronize()
    gc.collect()
    assert len(states) <= cache.MAX_STREAMS + cache.MAX_USERS + 1


def test_blocks_that_wait_for_a_busy_stream_are_bounded(pool):
    busy = pa.Stream()
    with pa.Stream().unordered(), held(busy):
        for _ in range(100):
            busy.keep(pa.empty(1024, "u1"))
        assert pool.stats().cached <= (cache.MAX_PENDING + 2) * 1024


def test_what_a_stream_keeps_is_let_go_with_no_wait(pool):
    class Foreign:
        pass

    stream, alive = pa.Stream(), weakref.WeakSet()
    for _ in range(100):
        alive.add(item := Foreign())
        stream.keep(item)
        while not stream.done():
            pass
    assert len(alive) == 1


def test_plans_and_their_bindings_are_bounded(pool, monkeypatch):
    monkeypatch.setattr(call, "MAX_SIGNATURES", 10)
    monkeypatch.setattr(call, "MAX_PLANS", 2)
    shapes = [*((1, n) for n in range(1, 30)), *((n, 1) for n in (0, 5000, 0, 1, 5_000_000))]
    for shape, value in [*((shape, 0) for shape in shapes), *(((1, 1), value) for value in range(100))]:
        assert_same(pa.to_host(pa.full(shape, value)), np.full(shape, value))
    plans = pool._core.plans.values()
    assert len(plans) == 10 and max(map(len, plans)) == 2
    assert max(len(routine._bound) for routines in plans for routine in routines) <= 16


def test_dropped_graphs_are_let_go(pool):
    x = pa.zeros(1000)
    for _ in range(50):
        pa.capture(pa.copy, x).replay()
        pa.current_stream().synchronize()
    assert pool.stats().peak <= 3 * 8192 + 1024
    assert (len(pool._core.graphs), len(pool._core.cache.cleanups)) == (0, 0)


@pytest.mark.gpu
def test_spare_events_are_bounded(pool):
    from poolalgo.backends.cuda import streams

    stream = pa.Stream()
    events = [stream.record() for _ in range(streams._MAX_SPARE_EVENTS + 500)]
    del events
    stream.record().synchronize()
    assert len(pool._core.backend._spare_events) <= streams._MAX_SPARE_EVENTS + 1


@pytest.mark.gpu
def test_loaded_kernels_are_bounded(pool, monkeypatch):
    from poolalgo.backends.compiler import Source
    from poolalgo.backends.cuda import kernels

    monkeypatch.setattr(kernels, "MAX_KERNELS", 2)
    monkeypatch.setattr(kernels, "_DEAD_MODULES_AT_ONCE", 2)
    table = kernels.KernelTable(pool._core.backend.architecture, pool._core.backend.synchronize)
    for index in range(7):
        table.load([Source(f'extern "C" __global__ void k{index}() {{}}', f"k{index}")], may_wait=True)
    assert len(table._loaded) == 2 and len(table._dead) <= 2


# The debug mode and the soak command


def test_debug_mode_poisons_and_caches_nothing(monkeypatch):
    monkeypatch.setenv("POOLALGO_DEBUG", "1")
    pool = pa.configure(MiB, staging=MiB)
    pa.zeros(1001, "u1")
    x = pa.empty(1001, "u1")
    assert (pa.to_host(x) == cache.POISON).all()
    stats = pool.stats()
    assert (stats.in_use, stats.cached, stats.cache_hits) == (1001, 0, 0)
    assert not on_gpu() or (stats.reserved <= 1024 and stats.driver_allocations == 2)
    with pytest.raises(pa.OutOfMemory):
        pa.empty(2 * MiB, "u1")
    with pa.capture(lambda: pa.copy(pa.copy(x[::-1]))) as graph:
        graph.replay(times=2)
        assert (pa.to_host(graph.result) == cache.POISON).all()


@pytest.mark.parametrize("spoiled", [False, True])
def test_a_short_soak_checks_its_results(monkeypatch, spoiled):
    monkeypatch.setattr(soak, "MAX_EAGER_ITEMS", 2000)
    if spoiled:
        monkeypatch.setattr(pa.Graph, "replay", lambda graph, times: None)
    pool = pa.configure(32 * MiB, staging=4 * MiB)
    with pytest.raises(AssertionError, match="wrong result") if spoiled else contextlib.nullcontext():
        first, *_, last = soak.soak(pool, executions=1000, seed=0)
        assert not soak.problems(first._replace(host=last.host), last)
        assert soak.problems(first, last._replace(in_use=256, host=2**40))[0] == "256 bytes are still in use"


@pytest.mark.parametrize("spoiled", [False, True])
def test_a_short_server_loop_fails_just_the_bad_requests(monkeypatch, spoiled):
    monkeypatch.setattr(server_soak, "BAD_SHARE", 0.1)
    if spoiled:
        monkeypatch.setattr(server_soak, "serve", lambda table, indices: None)
    assert any("wrong" in problem for problem in server_soak.run(400, seed=0)) == spoiled
