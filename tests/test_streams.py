"""Streams, events, and the lifetime of memory across them."""

import asyncio
import contextlib
import contextvars
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import poolalgo as pa
from tests.support import assert_same, held, on_gpu

pytestmark = pytest.mark.usefixtures("pool")
DATA = np.arange(1, 5001, dtype="i4")


@pytest.fixture
def x():
    """DATA, ready on every stream, with the kernel that copies it loaded."""
    x = pa.asarray(DATA)
    pa.to_host(pa.copy(x))
    return x


def test_with_makes_a_stream_current_and_nests():
    outside, a, b = pa.current_stream(), pa.Stream("a"), pa.Stream(priority=-100)
    with a as entered:
        assert pa.current_stream() == entered == a != b
        with b.unordered(), b, a:
            assert pa.current_stream().name == "a"
        with pytest.raises(KeyError), b:
            raise KeyError
        assert pa.current_stream() == a
    assert pa.current_stream() == outside


def test_the_current_stream_belongs_to_the_thread():
    outside = pa.current_stream()
    with pa.Stream(), ThreadPoolExecutor(1) as thread:
        assert thread.submit(pa.current_stream).result() == outside


def test_a_new_thread_can_start_with_any_call(x):
    stream = pa.Stream()
    for first in (
        pa.Stream,
        stream.record,
        stream.done,
        stream.record().done,
        pa.current_pool().stats,
        pa.fetch(x).result,
    ):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(first).result()
    with ThreadPoolExecutor(1) as thread:
        assert_same(thread.submit(lambda: pa.to_host(pa.copy(x))).result(), DATA)


def test_entering_and_leaving_order_the_streams(x):
    outer, inner = pa.Stream(), pa.Stream()
    with outer, held():
        y = pa.copy(x)
        with inner:
            z = pa.copy(y)
        assert inner.done() != on_gpu()
    with outer:
        with held(inner):
            with inner:
                pa.copy(y, out=z)
            future = pa.fetch(z)
            assert future.done() != on_gpu()
        assert_same(future.result(), DATA)


@pytest.mark.parametrize("error", [False, True])
def test_leaving_orders_even_by_an_exception(error):
    outer, inner = pa.Stream(), pa.Stream()
    with outer, held(inner):
        try:
            with inner:
                assert not error
        except AssertionError:
            pass
        with pytest.raises(pa.Timeout) if on_gpu() else pa.tag("no wait"):
            pa.fetch(pa.zeros(1)).result(timeout=0.05)


def test_unordered_work_overtakes_a_busy_stream(x):
    other = pa.Stream()
    with pa.Stream(), held():
        with other.unordered():
            assert_same(pa.to_host(pa.copy(x)), DATA)
        assert_same(pa.to_host(pa.copy(x, stream=other), stream=other), DATA)


@pytest.mark.parametrize("by_event", [False, True])
def test_wait_orders_on_the_device(x, by_event):
    a, b = pa.Stream(), pa.Stream()
    with held(a):
        y = pa.copy(x, stream=a)
        event = a.record()
        b.wait(event if by_event else a)
        future = pa.fetch(y, stream=b)
        assert event.done() == a.done() == b.done() != on_gpu()
    event.synchronize()
    b.synchronize()
    assert event.done() and b.done()
    assert_same(future.result(), DATA)


@pytest.mark.parametrize("as_vector", [False, True])
@pytest.mark.parametrize("trim", [False, True])
def test_memory_in_use_on_another_stream_is_not_reused(pool, x, trim, as_vector):
    a, b = pa.Stream(), pa.Stream()
    y = pa.select(x, x, stream=a) if as_vector else pa.copy(x, stream=a)
    b.wait(a)
    with held(b):
        result = pa.copy(y, stream=b)
        del y
        if trim:
            pool.trim()
        zeros = [pa.zeros(DATA.size, "i4", stream=a) for _ in range(3)]
    assert_same(pa.to_host(result, stream=b), DATA)
    assert not any(z.any() for z in pa.to_host(tuple(zeros), stream=a))


def test_memory_is_reused_once_the_other_stream_is_done(pool, x):
    a, b = pa.Stream(), pa.Stream()
    for _ in range(50):
        y = pa.copy(x, stream=a)
        b.wait(a)
        pa.copy(y, out=x, stream=b)
        b.synchronize()
    assert pool.stats().in_use + pool.stats().cached <= 5 * x.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("as_list", [False, True])
def test_keep_covers_another_librarys_work(pool, x, as_list):
    a, b, result = pa.Stream(), pa.Stream(), pool.xp.zeros_like(x)
    pool.xp.add(x, x, out=result)
    pa.current_stream().synchronize()
    y = pa.copy(x, stream=a)
    b.wait(a)
    with held(b):
        with b.unordered():
            pool.xp.add(y, x, out=result)
        b.keep([y] if as_list else y[1:])
        del y
        pa.zeros(DATA.size, "i4", stream=a)
        a.synchronize()
    assert_same(pa.to_host(result, stream=b), 2 * DATA)


@pytest.mark.gpu
def test_a_stream_is_non_blocking_and_current_for_cupy():
    import cupy

    with pa.Stream() as stream:
        native = cupy.cuda.get_current_stream()
        assert native.ptr == stream.__cuda_stream__()[1]
        assert native.is_non_blocking
    assert cupy.cuda.get_current_stream().ptr == 0


def foreign_stream(library):
    import cupy
    from cuda import core
    from rmm.pylibrmm import stream

    return {
        "cupy": lambda: cupy.cuda.Stream(non_blocking=True),
        "null": lambda: cupy.cuda.Stream.null,
        "per-thread": lambda: cupy.cuda.Stream.ptds,
        "rmm": stream.Stream,
        "rmm default": lambda: stream.DEFAULT_STREAM,
        "cuda.core": lambda: core.Device().create_stream(),
    }[library]()


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "null", "per-thread", "rmm", "rmm default", "cuda.core"])
def test_other_libraries_streams(x, library):
    theirs, ours = foreign_stream(library), pa.Stream()
    with held(theirs):
        y = pa.copy(x, stream=theirs)
        ours.wait(theirs)
        future = pa.fetch(y, stream=ours)
        assert not future.done()
    assert_same(future.result(), DATA)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "per-thread"])
def test_no_stream_means_cupys_current_one(x, library):
    with foreign_stream(library) as theirs, held(theirs):
        assert pa.current_stream().__cuda_stream__()[1] == theirs.ptr
        future = pa.fetch(pa.copy(x))
        assert not future.done()
    assert_same(future.result(), DATA)


@pytest.mark.gpu
def test_a_stream_that_cupys_use_set_stays_current():
    theirs = foreign_stream("cupy").use()
    try:
        with pa.Stream():
            pa.capture(lambda: pa.zeros(1, stream=pa.current_pool().xp.cuda.get_current_stream()))
        assert pa.current_stream().__cuda_stream__()[1] == theirs.ptr
    finally:
        foreign_stream("null").use()


@pytest.mark.gpu
def test_a_block_outlives_the_stream_that_it_came_from(pool, x):
    y = pa.copy(x, stream=foreign_stream("cupy"))
    gc.collect()
    pool.xp.cuda.Device().synchronize()
    assert_same(pa.to_host(y), DATA)
    del y
    pool.trim()
    assert pool.stats().cached == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda: pa.Stream(3),
        lambda: pa.Stream(priority="high"),
        lambda: pa.empty(1, stream=7),
        lambda: pa.Stream().wait(None),
        pa.Event,
    ],
)
def test_bad_arguments(call):
    with pytest.raises(pa.ArgumentTypeError):
        call()


def test_dropped_streams_serve_again_with_their_blocks(pool):
    states = set()
    for request in range(300):
        with pa.Stream(f"request {request}").unordered() as stream:
            states.add(stream._state)
            result = pa.full(100, request)
            assert pa.to_host(result)[0] == request
    stats = pool.stats()
    assert len(states) <= 3 and stats.allocations - stats.cache_hits <= 6
    assert stats.by_stream == {"request 299": 1024}


def test_a_stream_is_not_let_again_while_anything_names_it(pool):
    with pa.Stream("first"):
        named, x = pa.current_stream(), pa.empty(256, "u1")
    others = [pa.Stream() for _ in range(100)]
    assert named not in others and named.name == "first"
    del named, others
    assert pa.Stream("second").name == "second" and pool.stats().by_stream == {"first": x.nbytes}


def test_each_asyncio_task_keeps_its_own_stream(pool):
    xp, default = pool.xp, pa.current_stream()
    pa.to_host(xp.asarray(xp.sum(pa.full(1000, 1)))), pa.to_host(pa.reduce(pa.full(1000, 1)))

    async def request(value, busy):
        with pa.Stream().unordered() as stream:
            with held() if busy else contextlib.nullcontext():
                x = pa.full(1000, value)
                await asyncio.sleep(0)
                totals = xp.asarray(xp.sum(x)), pa.reduce(x)
                await asyncio.sleep(0)
                assert pa.current_stream() == stream
            return (await pa.fetch(totals), await asyncio.create_task(current()) == stream)

    async def current():
        return pa.current_stream()

    async def main():
        return await asyncio.gather(request(1, True), request(2, False), current())

    assert asyncio.run(main()) == [((1000, 1000), True), ((2000, 2000), True), default]
    assert pa.current_stream() == default


def test_a_block_outside_any_task_holds_for_its_thread(pool):
    async def current():
        return pa.current_stream()

    with asyncio.Runner() as runner:
        runner.get_loop()
        with pa.Stream() as stream:
            assert runner.run(current()) == stream == contextvars.Context().run(pa.current_stream)
