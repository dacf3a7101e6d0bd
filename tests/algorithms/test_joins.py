import numpy as np
import pytest

import poolalgo as pa
from tests.algorithms import data
from tests.algorithms.oracles import ranks
from tests.algorithms.shared import Case, shared_checks
from tests.support import assert_same, on_device, on_gpu, vector_of

CAPACITY = 100_000


def contained(values, test):
    among = set(ranks(test))
    return np.array([rank in among for rank in ranks(values)], bool)


def pairs(left, right, how="inner"):
    rows = {}
    for row, rank in enumerate(ranks(right)):
        rows.setdefault(rank, []).append(row)
    found = [(i, j) for i, rank in enumerate(ranks(left)) for j in rows.get(rank, [-1] * (how == "left"))]
    return tuple(np.array(found, "i8").reshape(-1, 2).T)


def sides(rng, n, dtype):
    choices = data.anything(rng, n + 1, dtype)
    return rng.choice(choices, n), rng.choice(choices, n // 3)


def with_distinct_right(rng, n, dtype):
    return rng.integers(0, n + 1, n).astype(dtype), rng.permutation(n + 1)[: n // 2].astype(dtype)


CASES = [
    Case("isin", pa.isin, sides, contained, dtypes=("i8", "f4", "u1", "f2", "?"), rows=(0, 1), matched=False),
    Case(
        "join",
        lambda left, right, **options: pa.join(left, right, CAPACITY, **options),
        sides,
        pairs,
        dtypes=("f4", "i8", "u2"),
        rows=(0, 1),
        matched=False,
    ),
    Case(
        "join-left",
        lambda left, right, **options: pa.join(left, right, CAPACITY, how="left", **options),
        with_distinct_right,
        lambda left, right: pairs(left, right, "left"),
        rows=(0, 1),
        matched=False,
    ),
]
TestShared = shared_checks(CASES)


def test_nans_and_zeros_match_whatever_their_bits(pool):
    left, right = on_device((np.array([np.nan, 0.0, 1]), np.array([-0.0, -np.nan, 0.0])))
    assert pa.to_host(pa.isin(left, right)).tolist() == [True, True, False]
    assert np.transpose(pa.to_host(pa.join(left, right, 9, how="left"))).tolist() == [[0, 1], [1, 0], [1, 2], [2, -1]]


@pytest.mark.parametrize(
    ("values", "test"),
    [
        (np.array([2**64 - 1, 2**60 + 1, 5], "u8"), np.array([-1, 2**60, 5], "i8")),
        (np.array([1, 2, 3], "i1"), np.array([257, 2.5, 3], "f4")),
        ((np.array([1, 1, 2]), np.array([0.5, 3, 3], "f4")), (np.array([2, 1], "u1"), np.array([3, 4.0]))),
    ],
)
def test_sides_of_other_dtypes_and_tuples(pool, values, test):
    for a, b in ((values, test), (test, values)):
        assert_same(pa.to_host(pa.isin(*on_device((a, b)))), contained(a, b))
        assert_same(pa.to_host(pa.join(*on_device((a, b)), 9)), pairs(a, b))


@pytest.mark.parametrize("shapes", [((4, 3), (2, 2)), ((), (5,)), ((5,), ()), ((2, 3), (0,))], ids=str)
def test_isin_takes_any_shapes(pool, shapes):
    values, test = (np.random.default_rng(0).integers(0, 6, shape) for shape in shapes)
    assert_same(pa.to_host(pa.isin(pa.asarray(values), pa.asarray(test))), np.isin(values, test))
    if values.ndim and test.ndim:
        assert_same(pa.to_host(pa.isin(vector_of(values, 9), vector_of(test, 9))), np.isin(values, test))


def test_too_many_pairs_are_an_overflow(pool):
    keys = pa.zeros(100_000, "i4")
    left, right = pa.join(keys, keys, 5)
    with pytest.raises(pa.CapacityError, match="10000000000 items"):
        pa.to_host(left)
    assert pa.to_host((left, right, left.dropped))[1].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("repeats", [1, 3])
def test_large_sides_of_keys_with_equal_low_bits(pool, repeats):
    rng, n = np.random.default_rng(0), 3_000_000 if on_gpu() else 3000
    numbers, wanted = rng.permutation(n) // repeats, rng.integers(0, n, n)
    sides, is_found = on_device((wanted << 32, numbers << 32)), wanted < n // repeats
    assert_same(pa.to_host(pa.isin(*sides)), is_found)
    rows = numbers.argsort(kind="stable").reshape(-1, repeats)
    expected = np.flatnonzero(is_found).repeat(repeats), rows[wanted[is_found]].ravel()
    assert_same(pa.to_host(pa.join(*sides, 2 * n)), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pa.join(x, x, 9, how="outer"), pa.ArgumentError, "'inner' or 'left'"),
        (lambda x: pa.join(x, x, -1), pa.ArgumentError, "capacity is -1"),
        (lambda x: pa.join(x, x, 9, how="left", dtype="u4"), pa.ArgumentTypeError, "may be -1"),
        (lambda x: pa.join(x.reshape(3, 2), x, 9), pa.ArgumentError, "must be 1-D"),
        (lambda x: pa.isin((x, x), x), pa.ArgumentError, "as many of each"),
        (lambda x: pa.isin(x, [1, 2]), pa.ArgumentTypeError, "asarray"),
        (lambda x: pa.isin(x, x.view("c8")), pa.ArgumentTypeError, "complex64"),
    ],
)
def test_bad_arguments(pool, call, error, message):
    with pytest.raises(error, match=message):
        call(pa.arange(6))
