"""Making arrays, and moving them to and from the host."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

import poolalgo as pa
from tests.support import assert_same, held, on_gpu

RECORD = np.dtype([("id", "i4"), ("position", "f4", 3), ("flag", "u1")])
MOVED = ["?", "i1", "u2", "f2", ml_dtypes.bfloat16, "f4", "i8", "c16", "S3", "M8[s]", RECORD]


def noise(shape, dtype):
    dtype, rng = np.dtype(dtype), np.random.default_rng(0)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape).copy()


@pytest.mark.parametrize("shape", [(), 0, 5, (3, 4), (2, 0)])
def test_empty_zeros_and_full(pool, shape):
    x = pa.empty(shape, "f4")
    assert isinstance(x, pool.xp.ndarray) and (x.shape, x.dtype) == (np.empty(shape).shape, "f4")
    del x
    assert_same(pa.to_host(pa.full(shape, 2.5, "f4")), np.full(shape, 2.5, "f4"))
    assert_same(pa.to_host(pa.zeros(shape, "f4")), np.zeros(shape, "f4"))


@pytest.mark.parametrize("value", [7, -0.0, True, np.float16(1.5), np.uint64(2**64 - 1), ml_dtypes.bfloat16(3)])
def test_full_takes_its_dtype_from_the_value(pool, value):
    assert_same(pa.to_host(pa.full(3000, value)), np.full(3000, value))


def test_full_of_a_value_on_the_device(pool):
    assert_same(pa.to_host(pa.full(9, pa.asarray(np.int32(4)))), np.full(9, 4, "i4"))


@pytest.mark.parametrize(
    "arguments", [(5000,), (0,), (3, -8, -2), (5, 2), (0.0, 1.0, 0.1), (0.5, 90, 0.3, "f4"), (250, 256, 1, "u1")]
)
def test_arange(pool, arguments):
    assert_same(pa.to_host(pa.arange(*arguments)), np.arange(*arguments))


@pytest.mark.parametrize("dtype", MOVED, ids=str)
def test_any_fixed_size_dtype_makes_the_round_trip(pool, dtype):
    data = noise(1001, dtype)
    x = pa.asarray(data)
    assert pa.to_host(x).tobytes() == pa.to_host(pa.copy(x)).tobytes() == data.tobytes()
    assert pa.to_host(x).dtype == pa.zeros(2, dtype).dtype == data.dtype


@pytest.mark.parametrize("dtype", ["f4", RECORD], ids=str)
@pytest.mark.parametrize("view", [lambda x: x[::-1], lambda x: x[3:, 1], lambda x: x.T, lambda x: x[2:3, 2:3]])
def test_views_go_up_and_come_down(pool, dtype, view):
    data = noise((50, 7), dtype)
    expected = np.ascontiguousarray(view(data)).tobytes()
    assert pa.to_host(pa.asarray(view(data))).tobytes() == expected
    assert pa.to_host(view(pa.asarray(data))).tobytes() == expected


def test_asarray_of_host_data(pool):
    assert_same(pa.to_host(pa.asarray([[1, 2], [3, 4]], "u2")), np.array([[1, 2], [3, 4]], "u2"))
    assert_same(pa.to_host(pa.asarray(2.5)), np.array(2.5))
    assert_same(pa.to_host(pa.asarray(np.arange(3, dtype=">i4"))), np.arange(3, dtype="i4"))
    assert_same(pa.to_host(pa.asarray([])), np.array([]))


def test_asarray_copies_a_device_array_only_to_convert_it(pool):
    x = pa.asarray(np.arange(5, dtype="i4"))
    assert pa.pointer(pa.asarray(x)) == pa.pointer(pa.asarray(x, "i4")) == pa.pointer(x)
    assert_same(pa.to_host(pa.asarray(x, "f8")), np.arange(5.0))


def test_copy_into_out_and_of_tuples(pool):
    out = pa.zeros(6, "f8")
    assert pa.copy(np.arange(3, dtype="i4"), out=(view := out[::2])) is view
    assert_same(pa.to_host(pa.copy((out, np.ones(6, "u1")))), (np.array([0.0, 0, 1, 0, 2, 0]), np.ones(6, "u1")))


def test_transfers_return_at_once_and_keep_stream_order(pool):
    buffer = np.arange(100_000, dtype="i4")
    x = pa.copy(buffer)
    with pa.Stream():
        with held():
            y = pa.asarray(buffer)
            buffer[:] = -1
            first = pa.fetch(y)
            pa.copy(buffer, out=y)
            second = pa.fetch((x, (y,)))
            del y
            assert first.done() != on_gpu()
        assert_same(second.result(), (np.arange(100_000, dtype="i4"), (buffer,)))
        assert first.done()
        assert_same(first.result(timeout=0), np.arange(100_000, dtype="i4"))


@pytest.mark.parametrize("size", [1023, 1024, 1025, 4096, 100_001])
def test_transfers_larger_than_staging(size):
    pa.configure(staging=4096)
    data = noise(size, "u1")
    x = pa.asarray(data)
    assert_same(pa.to_host(x), data)
    assert_same(pa.fetch(x).result(), data)


def test_fetch_does_not_wait_when_staging_is_full():
    pa.configure("4MiB", staging="16KiB")
    data = noise((20, 3000), "u1")
    x = pa.asarray(data)
    with pa.Stream(), held():
        futures = [pa.fetch(row) for row in x]
    assert_same(np.stack([future.result() for future in reversed(futures)]), data[::-1])


def test_unread_futures_do_not_fill_staging():
    pool = pa.configure("1MiB", staging="16KiB")
    x, futures = pa.asarray(np.arange(500)), []
    for _ in range(100):
        futures.append(pa.fetch(x))
        pa.current_stream().synchronize()
    assert pool.stats().driver_allocations == 1
    assert_same(futures[0].result(), np.arange(500))


def test_a_future_outlives_its_pool(pool):
    future = pa.fetch(pa.asarray(np.arange(9)))
    pool.close()
    assert_same(future.result(), np.arange(9))


@pytest.mark.gpu
def test_a_future_times_out_and_can_be_asked_again(pool):
    x = pa.zeros(4)
    with pa.Stream(), held():
        future = pa.fetch(x)
        with pytest.raises(TimeoutError, match="wait again"):
            future.result(timeout=0.01)
    assert_same(future.result(), np.zeros(4))


def test_awaiting_a_future_lets_other_tasks_run(pool):
    x = pa.asarray(np.arange(4))

    async def main():
        with pa.Stream(), held():
            task = asyncio.ensure_future(pa.fetch(x))
            await asyncio.sleep(0.01)
            assert task.done() != on_gpu()
        return await task

    assert_same(asyncio.run(main()), np.arange(4))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: pa.empty(-1), ValueError, "shape"),
        (lambda: pa.empty(2.0), TypeError, "shape"),
        (lambda: pa.empty((2**40, 2**40)), MemoryError, "cannot allocate"),
        (lambda: pa.empty(1, object), TypeError, "dtype"),
        (lambda: pa.zeros(1, "nonsense"), TypeError, "dtype"),
        (lambda: pa.full(1, "a"), TypeError, "fill_value"),
        (lambda: pa.full(1, 300, "u1"), ValueError, "300"),
        (lambda: pa.arange(0, 5, 0), ValueError, "step"),
        (lambda: pa.asarray([[1], [1, 2]]), ValueError, "not an array"),
        (lambda: pa.asarray([None]), TypeError, "dtype"),
        (lambda: pa.copy(pa.zeros(3), out=pa.zeros(4)), ValueError, "out"),
        (lambda: pa.to_host([1]), TypeError, "list"),
        (lambda: pa.fetch(pa.zeros(1)).result(timeout="soon"), TypeError, "timeout"),
        (pa.Future, TypeError, "fetch"),
    ],
)
def test_bad_arguments_leak_nothing(pool, call, error, text):
    with pytest.raises(error, match=text) as raised:
        call()
    assert isinstance(raised.value, pa.PoolalgoError)
    del raised
    assert pool.stats().in_use == 0


@pytest.mark.gpu
def test_algorithms_refuse_host_arrays(pool):
    with pytest.raises(pa.ArgumentTypeError, match="asarray"):
        pa.transform(lambda x: x, np.zeros(3))
