"""Vectors: a length on the device, overflow, and columns."""

import numpy as np
import pytest

import poolalgo as pa
from tests.support import assert_same, held, vector_of

pytestmark = pytest.mark.usefixtures("pool")


def ints(*values):
    return np.array(values, "i4")


def counts(v):
    return tuple(map(int, pa.to_host((v.count, v.dropped))))


def test_a_new_vector_is_empty():
    v = pa.Vector(10, "i4")
    assert (v.capacity, v.dtype, v.data.shape, v.count.shape, v.count.dtype) == (10, "i4", (10,), (), "i8")
    assert counts(v) == (0, 0)
    assert_same(pa.to_host(v), ints())


def test_extend_takes_host_data_arrays_vectors_and_itself():
    v = pa.Vector(20, "i4")
    for x in ([1, 2], 3, ints(), pa.asarray(ints(5, 4))[::-1], vector_of(ints(6), 9), np.array([7], "i2"), v):
        v.extend(x)
    assert_same(pa.to_host(v), np.tile(np.arange(1, 8, dtype="i4"), 2))


def test_assign_and_clear_replace_the_contents():
    v = pa.Vector(2, "i4", on_overflow="drop")
    v.assign([1, 2, 3])
    assert counts(v) == (2, 1)
    v.assign(vector_of(ints(9), 50))
    assert counts(v) == (1, 0)
    assert_same(pa.to_host(v), ints(9))
    v.extend([1, 2, 3])
    v.clear()
    assert counts(v) == (0, 0)


@pytest.mark.parametrize("wait", [pa.to_host, lambda v: v.trim(), lambda v: pa.current_stream().synchronize()])
def test_overflow_keeps_the_first_items_and_is_raised_once(wait):
    memory = pa.asarray(np.full(8, -1, "i4"))
    v = pa.Vector.wrap(memory[:4], pa.zeros((), "i8"))
    v.extend([1, 2, 3])
    v.extend([4, 5, 6])
    v.extend([7])
    with pytest.raises(pa.CapacityError, match="Vector.extend.*capacity 4"):
        wait(v)
    assert counts(v) == (4, 3)
    assert_same(pa.to_host(memory), ints(1, 2, 3, 4, -1, -1, -1, -1))


def test_closing_raises_a_fault_that_nobody_has_seen(pool):
    pa.Vector(0, "i4").extend([1])
    with pytest.raises(pa.CapacityError):
        pool.close()
    assert pa.current_pool() is not pool


def test_columns_share_one_count():
    v = pa.Vector(5, ("i4", np.dtype("(3,)f4")))
    rows = np.arange(6, dtype="f4").reshape(2, 3)
    v.extend((ints(1, 2), rows))
    ids, positions = v
    assert pa.pointer(ids.count) == pa.pointer(positions.count) == pa.pointer(v.count)
    pa.transform(lambda x: x * 2, ids, out=ids)
    assert_same(pa.to_host(v), (ints(2, 4), rows))
    assert_same(pa.to_host(v.trim()), (ints(2, 4), rows))
    for change in (lambda: ids.extend([1]), ids.clear, lambda: v.extend([1]), lambda: v.extend(([1, 2, 3], rows))):
        with pytest.raises(pa.ArgumentError):
            change()
    assert counts(v) == (2, 0)


def test_unequal_counts_are_a_fault():
    result = pa.transform(lambda a, b: a + b, vector_of(ints(1, 2), 4), vector_of(ints(1, 2, 3), 4))
    with pytest.raises(pa.DeviceFault, match="equal counts"):
        pa.to_host(result)


def test_reserve_moves_the_items_and_the_columns_follow():
    v = pa.Vector(2, ("i4", "i4"))
    first, _ = v
    v.extend(([1, 2], [3, 4]))
    v.reserve(1)
    assert v.capacity == 2
    v.reserve(1000)
    v.extend((5, 6))
    assert first.capacity == 1000
    assert_same(pa.to_host((first, v)), (ints(1, 2, 5), (ints(1, 2, 5), ints(3, 4, 6))))


def test_a_result_goes_on_before_and_after_its_arrays_are_made():
    odd = pa.select((pa.asarray(ints(3, 2, 1)), pa.asarray(ints(4, 5, 6))), lambda x, y: x & 1)
    expected = ints(1, 3), ints(6, 4)
    assert_same(pa.to_host(pa.sort(odd)), expected)
    with pa.capture(pa.sort, odd), pytest.raises(pa.StateError, match="close the graph"):
        odd.reserve(10)
    odd.reserve(10)
    odd.extend((7, 8))
    assert_same(pa.to_host(pa.sort(odd)), (ints(1, 3, 7), ints(6, 4, 8)))


def test_trim_is_a_view():
    v = vector_of(ints(1, 2, 3), 10)
    assert v.trim().shape == (3,) and pa.pointer(v.trim()) == pa.pointer(v)


def test_a_vector_larger_than_staging_comes_to_the_host():
    v = pa.Vector(2_000_000, "i4")
    v.extend([1, 2])
    assert_same(pa.to_host(v), ints(1, 2))
    assert_same(pa.fetch(v).result(), ints(1, 2))


def test_wrap_updates_the_users_own_pair():
    data, count = pa.zeros(4, "i4"), pa.asarray(np.array([1]))
    v = pa.Vector.wrap(data, count)
    v.extend([7, 8])
    assert_same(pa.to_host((data, count)), (ints(0, 7, 8, 0), np.array([3])))
    v.clear()
    assert_same(pa.to_host(count), np.array([0]))
    with pytest.raises(pa.StateError, match="your own memory"):
        v.reserve(10)


def test_nothing_but_trim_waits():
    def work():
        v = pa.Vector(4, "i4")
        v.assign([9])
        v.clear()
        v.extend([1, 2])
        v.reserve(8)
        return pa.fetch(v)

    with pa.Stream():
        work().result()
        with held():
            future = work()
        assert_same(future.result(), ints(1, 2))


@pytest.mark.parametrize("convert", [len, bool, list, np.asarray, lambda v: v[0], pa.asarray])
def test_implicit_conversion_is_refused(convert):
    with pytest.raises(TypeError, match="to_host.*trim"):
        convert(pa.Vector(3, "i4"))


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: pa.Vector(-1, "i4"), "capacity"),
        (lambda: pa.Vector(1, ()), "at least one column"),
        (lambda: pa.Vector(1, "i4", on_overflow="grow"), "on_overflow"),
        (lambda: pa.Vector(1, "i4").extend([1.5]), "float64"),
        (lambda: pa.Vector(1, "u1").extend([300]), "300"),
        (lambda: pa.Vector.wrap(pa.zeros(3), pa.zeros((), "i4")), "int64"),
        (lambda: pa.Vector.wrap((pa.zeros(3), pa.zeros(4)), pa.zeros((), "i8")), "equally long"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(pa.PoolalgoError, match=text):
        call()
