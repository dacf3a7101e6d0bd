"""fill, Vector.append, and copies of numbers."""

import numpy as np
import pytest

import poolalgo as pa
from tests.graphs.steps import captured, eagerly
from tests.support import assert_same, vector_of

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.parametrize("run", [eagerly, captured])]


@pytest.mark.parametrize("part", [np.s_[...], np.s_[1:3], np.s_[:, ::2], np.s_[::-1, 1], np.s_[2, 3, ...], np.s_[:0]])
@pytest.mark.parametrize(("dtype", "value"), [("f4", -0.0), ("u1", 200), ("i8", np.array(-3, "i2"))])
def test_fill_writes_every_item_and_no_other(run, part, dtype, value):
    expected = np.arange(20).reshape(4, 5).astype(dtype)
    x, given = pa.asarray(expected.copy()), pa.asarray(value) if isinstance(value, np.ndarray) else value
    run(lambda: pa.fill(x[part], given), 1)
    expected[part] = value
    assert_same(pa.to_host(x), expected)


def test_fill_of_a_vector_keeps_its_count(run):
    v = vector_of((np.zeros(3, "i4"), np.zeros((3, 2))), 5)
    tail = pa.to_host(v.data[0])[3:]
    run(lambda: (pa.fill(v, (1, 2.5)), pa.fill(v[0], v.count)), 1)
    assert_same(pa.to_host((v, v.data[0][3:])), ((np.full(3, 3, "i4"), np.full((3, 2), 2.5)), tail))


def test_append_takes_numbers_and_0d_arrays(run):
    log, single = pa.Vector(5, ("i4", "f2", "?")), pa.Vector.wrap(pa.zeros(10, "i8")[::2], pa.zeros((), "i8"))
    run(lambda: (log.append((log.count, 0.5, True)), single.append(log.count)), 3)
    expected = np.arange(3, dtype="i4"), np.full(3, 0.5, "f2"), np.ones(3, bool)
    assert_same(pa.to_host((log, single)), (expected, np.arange(1, 4)))


@pytest.mark.parametrize("capacity", [0, 2])
def test_append_to_a_full_vector(run, capacity):
    dropping, raising = pa.Vector(capacity, "i8", on_overflow="drop"), pa.Vector(capacity, "i8")
    run(lambda: dropping.append(dropping.count), 5)
    assert_same(pa.to_host((dropping, dropping.dropped)), (np.arange(capacity), np.int64(5 - capacity)))
    run(lambda: raising.append(1), capacity + 1)
    with pytest.raises(pa.CapacityError, match="Vector.append"):
        pa.to_host(raising)


def test_a_number_can_be_copied(run):
    x, pair, v = pa.zeros((), "f4"), (pa.zeros((), "i2"), pa.zeros(1)), pa.Vector(4, "u1")
    run(lambda: (pa.copy(2, out=x), pa.copy((3, pa.copy(1.5)), out=pair), v.extend(7)), 2)
    assert_same(pa.to_host((x, pair, v)), (np.float32(2), (np.int16(3), np.array([1.5])), np.array([7, 7], "u1")))


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda v: pa.fill(v, (1.5, 1.5)), "no value of int32"),
        (lambda v: pa.fill(v, (1, 2, 3)), "3 items"),
        (lambda v: pa.fill(v, None), "None"),
        (lambda v: pa.fill(v, pa.zeros(2)), "a number or a 0-d array"),
        (lambda v: pa.fill([1], 1), "not an array"),
        (lambda v: v.append(1), "1 items"),
        (lambda v: v.append((1, 2**40)), "no value of int32"),
        (lambda v: v.append((1, pa.zeros(()))), "would turn"),
        (lambda v: v[0].append(1), "one column"),
        (lambda v: pa.Vector(2, "(3,)f4").append(1), "use extend"),
        (lambda v: pa.copy(1.5, out=v.count), "would turn"),
    ],
)
def test_bad_arguments_change_nothing(run, call, text):
    rows = np.arange(2.0), np.arange(2, dtype="i4")
    v = vector_of(rows, 4)
    with pytest.raises((pa.ArgumentError, pa.ArgumentTypeError), match=text):
        run(lambda: call(v), 1)
    assert_same(pa.to_host(v), rows)
