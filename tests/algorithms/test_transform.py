import numpy as np
import pytest

import poolalgo as pa
from tests.algorithms import data
from tests.algorithms.shared import Case, shared_checks
from tests.support import assert_same, vector_of


def move(x, v):
    return x + v * 0.1, v < 0.5


CASES = [
    Case(
        "transform",
        lambda *columns, **options: pa.transform(move, *columns, **options),
        lambda rng, n, dtype: (data.modest(rng, n, dtype), data.modest(rng, n, dtype)),
        move,
        dtypes=("f4", "f8", "f2", "i4", "u1"),
        thresholds=(1024,),
        rows=(0, 1),
        in_place=lambda x, v: (v, pa.Vector(v.capacity, bool)),
    ),
    Case(
        "copy",
        pa.copy,
        lambda rng, n, dtype: ((data.anything(rng, n, dtype), data.anything(rng, 3 * n, "i2").reshape(n, 3)),),
        lambda x: x,
        dtypes=("i4", "u1", "f8", "c16"),
        thresholds=(4096,),
        in_place=lambda x: x,
    ),
]
TestShared = shared_checks(CASES)


def test_arrays_of_any_one_shape(pool):
    for shape in ((), (3, 5), (2, 3, 4)):
        x = np.random.default_rng(0).random(shape)
        assert_same(pa.to_host(pa.transform(lambda x: x * 2, pa.asarray(x))), np.asarray(x) * 2)
    with pytest.raises(pa.ArgumentError, match="do not broadcast"):
        pa.transform(np.add, pa.zeros((3, 5)), pa.zeros((3, 4)))


def test_a_new_threshold_plans_nothing(pool):
    x, limit = pa.arange(10), pa.full((), 4)
    for threshold in range(10):
        assert pa.to_host(pa.transform(lambda x: x < threshold, x)).sum() == threshold  # noqa: B023
        if threshold == 0:
            plans = len(pool._core.plans)
    assert len(pool._core.plans) == plans
    assert pa.to_host(pa.transform(lambda x: x < limit, x)).sum() == 4


def test_out_sets_the_dtype_but_never_drops_fractions(pool):
    x = pa.arange(5, dtype="f8")
    assert_same(pa.to_host(pa.transform(lambda x: x / 3, x, out=pa.empty(5, "f4"))), (np.arange(5) / 3).astype("f4"))
    with pytest.raises(pa.ArgumentTypeError, match="float64 into int32"):
        pa.transform(lambda x: x / 3, x, out=pa.empty(5, "i4"))


def test_partial_overlap_is_refused_and_interleaved_views_are_not(pool):
    x = pa.arange(10)
    with pytest.raises(pa.ArgumentError, match="overlap"):
        pa.transform(np.negative, x[:-1], out=x[1:])
    with pytest.raises(pa.ArgumentError, match="overlap"):
        pa.transform(np.negative, x, out=x[::-1])
    pa.transform(np.negative, x[::2], out=x[1::2])
    assert pa.to_host(x).tolist() == [0, 0, 2, -2, 4, -4, 6, -6, 8, -8]


def test_a_column_as_out_leaves_the_shared_count_alone(pool):
    rows = vector_of((np.arange(4), np.arange(4)), 10)
    pa.transform(np.negative, pa.arange(3), out=rows[0])
    with pytest.raises(pa.DeviceFault, match="3 rows"):
        pa.to_host(rows)
    assert pa.to_host(rows.count) == 4


def test_many_vectors_must_all_agree(pool):
    columns = [vector_of(np.arange(5), 8 + extra) for extra in range(4)]
    assert pa.to_host(pa.transform(lambda a, b, c, d: a + b + c + d, *columns)).tolist() == [0, 4, 8, 12, 16]
    for index in range(4):
        unequal = [*columns[:index], vector_of(np.arange(4), 8), *columns[index + 1 :]]
        with pytest.raises(pa.DeviceFault, match="row by row"):
            pa.to_host(pa.transform(lambda a, b, c, d: a + b + c + d, *unequal))
