import functools

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.algorithms import hashed_groups
from tests.algorithms import data
from tests.algorithms.oracles import compose, composed, ranks, running_sum
from tests.algorithms.shared import Case, each, leaves, shared_checks
from tests.support import assert_same, on_device, on_gpu, vector_of

EVERYTHING = {"return_index": True, "return_inverse": True, "return_counts": True}


def members(keys):
    """The rows of each group, in the keys' order."""
    groups = {}
    for row, rank in enumerate(ranks(keys)):
        groups.setdefault(rank, []).append(row)
    return [groups[rank] for rank in sorted(groups)]


def distinct(keys):
    groups, inverse = members(keys), np.zeros(len(leaves(keys)[0]), "i8")
    for number, rows in enumerate(groups):
        inverse[rows] = number
    index = np.array([rows[0] for rows in groups], "i8")
    return each(lambda column: column[index], keys), index, inverse, np.array(list(map(len, groups)), "i8")


def grouped(total, keys, values):
    """`total` works along the first axis."""
    groups = members(keys)

    def totals(column):
        model = np.asarray(total(np.zeros_like(column, shape=(1, *column.shape[1:]))))
        return np.array([total(column[rows]) for rows in groups], model.dtype).reshape(-1, *model.shape)

    return distinct(keys)[0], each(totals, values)


def summed(x):
    return running_sum(x.T).T[-1]


def mean(x):
    return x.astype("f8").mean(0).astype(x.dtype if data.is_float(x.dtype) else "f8")


def hashing(function, *fixed, **settings):
    """Small inputs take the path of large ones."""

    def call(*arguments, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hashed_groups, "MIN_ROWS", 1)
            return function(*arguments, *fixed, **settings, **options)

    return call


def keys_and_values(key_dtype, groups, *row):
    return lambda rng, n, dtype: (
        data.few(rng, n, key_dtype, groups),
        data.modest(rng, n * int(np.prod(row)), dtype).reshape(n, *row),
    )


CASES = [
    Case(
        "unique",
        pa.unique,
        lambda rng, n, dtype: (data.few(rng, n, dtype, 500),),
        lambda x: distinct(x)[0],
        dtypes=("i4", "f4", "u1", "f8"),
        thresholds=(5120,),
        in_place=lambda x: x,
    ),
    Case(
        "unique_rows_with_counts",
        functools.partial(pa.unique, return_counts=True),
        lambda rng, n, dtype: ((data.few(rng, n, dtype), data.few(rng, n, "i4")),),
        lambda rows: distinct(rows)[::3],
        dtypes=("f4",),
    ),
    Case(
        "unique-everything",
        functools.partial(pa.unique, **EVERYTHING),
        lambda rng, n, dtype: (data.few(rng, n, dtype, 500),),
        distinct,
        dtypes=("f4", "i8"),
        thresholds=(2048,),
    ),
    Case(
        "unique-hashed",
        hashing(pa.unique),
        lambda rng, n, dtype: (data.few(rng, n, dtype, 200),),
        lambda x: distinct(x)[0],
        dtypes=("i8", "f2", "?"),
        in_place=lambda x: x,
    ),
    Case(
        "unique-everything-hashed",
        hashing(pa.unique, **EVERYTHING),
        lambda rng, n, dtype: (data.few(rng, n, dtype, 900),),
        distinct,
        dtypes=("f8", "u1"),
        thresholds=(8192,),
    ),
    Case(
        "group_reduce",
        pa.group_reduce,
        keys_and_values("f4", 300),
        functools.partial(grouped, summed),
        dtypes=("f4", "i1"),
        rows=(0, 1),
        in_place=lambda keys, values: (keys, values),
        compare="close",
    ),
    Case(
        "group_reduce-hashed",
        hashing(pa.group_reduce),
        keys_and_values("i8", 900),
        functools.partial(grouped, summed),
        dtypes=("f4", "i4", "f8", "f2", "?"),
        thresholds=(8192,),
        rows=(0, 1),
        in_place=lambda keys, values: (keys, values),
        compare="close",
    ),
    Case(
        "group_reduce-mean-of-rows",
        lambda keys, values, **options: pa.group_reduce(keys, values, "mean", **options),
        keys_and_values("i2", 30, 3),
        functools.partial(grouped, mean),
        dtypes=("f4", "i2", "f2"),
        thresholds=(4096,),
        rows=(0, 1),
        in_place=lambda keys, values: (keys, values),
        compare="close",
    ),
]
TestShared = shared_checks(CASES)


@pytest.mark.parametrize("groups", [1, 40, 1500, 9000])
@pytest.mark.parametrize(
    ("op", "total", "dtypes"),
    [
        ("min", functools.partial(np.min, axis=0), ("f4", "i1", "u8")),
        ("max", functools.partial(np.max, axis=0), ("f8", "u2", "?")),
        ("prod", np.prod, ("i8", "u1")),
        ("xor", np.bitwise_xor.reduce, ("i4", "u8")),
        ("and", np.bitwise_and.reduce, ("i1", "?")),
        ("mean", mean, ("i2", "u1")),
    ],
)
def test_named_operators_over_tuples(pool, groups, op, total, dtypes):
    rng, n = np.random.default_rng(groups), 20_000
    numbers = rng.integers(0, groups, n)
    keys = (numbers % 7).astype("u1"), (numbers // 7 * 0.5).astype("f4")
    values = tuple(data.anything(rng, n, dtype) for dtype in dtypes)
    values = tuple(x | 1 for x in values) if op == "prod" else values
    with np.errstate(all="ignore"):
        expected = grouped(total, keys, values)
    found = pa.to_host(hashing(pa.group_reduce, op)(*on_device((keys, values))))
    assert_same(found, expected, "close" if op == "mean" else "values")


@pytest.mark.parametrize(
    ("name", "value"), [("MAX_PROBES", 1), ("MAX_GROUPS", 50), ("MAX_CHUNK", 2048), ("BLOCKS_PER_SM", 1)]
)
def test_a_table_that_is_given_up_loses_nothing(pool, monkeypatch, name, value):
    monkeypatch.setattr(hashed_groups, name, value)
    keys = np.random.default_rng(0).integers(0, 30_000, 300_000) << 32
    assert_same(pa.to_host(hashing(pa.unique, **EVERYTHING)(pa.asarray(keys))), np.unique(keys, **EVERYTHING))


def test_no_key_is_reserved_and_a_group_keeps_its_first(pool):
    bits = np.array([0x80000000, 0, 0xFFFFFFFF, 0x7FC00001, 0x7FFFFFFF, 1], "u4")
    for dtype, firsts, counts in (("f4", [0, 5, 2], [2, 1, 3]), ("i4", [0, 2, 1, 5, 3, 4], [1] * 6)):
        keys = np.tile(bits, 2000).view(dtype)
        found = pa.to_host(hashing(pa.unique, return_counts=True)(pa.asarray(keys)))
        assert_same(found, (keys[firsts], 2000 * np.array(counts)))


def test_a_function_meets_a_groups_values_in_order(pool):
    rng = np.random.default_rng(0)
    keys, (a, b) = rng.integers(0, 5, 9000), data.maps(rng, 9000)
    _, totals = pa.to_host(hashing(pa.group_reduce, compose)(*on_device((keys, (a, b)))))
    expected = [[column[-1] for column in composed(a[keys == key], b[keys == key], (1, 0))] for key in range(5)]
    assert_same(totals, tuple(np.array(expected).T))


def test_unique_flattens_and_its_inverse_has_the_shape_of_the_values(pool):
    x = np.random.default_rng(0).integers(0, 9, (5, 3, 2))
    for given in (pa.asarray(x), vector_of(x, 8)):
        assert_same(pa.to_host(pa.unique(given, **EVERYTHING)), np.unique(x, **EVERYTHING))


def test_parts_of_out_in_numpys_order(pool):
    x, (keys, counts) = np.array([5, 3, 5]), pa.Vector(3, ("i8", "u1"))
    found = pa.unique(pa.asarray(x), return_inverse=True, return_counts=True, out=(keys, None, counts))
    assert found[0] is keys and found[2] is counts
    assert_same(pa.to_host(found), (np.array([3, 5]), np.array([1, 0, 1]), np.array([1, 2], "u1")))
    assert [part.dtype for part in pa.unique(pa.asarray(x), **EVERYTHING, dtype="i2")] == ["i8", "i2", "i2", "i2"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pa.unique(x, return_counts=[]), pa.ArgumentTypeError, "True or False"),
        (lambda x: pa.unique(pa.zeros(300), return_inverse=True, dtype="u1"), pa.ArgumentError, "reach 299"),
        (lambda x: pa.group_reduce(x, x, "median"), pa.ArgumentError, "xor, mean"),
        (lambda x: pa.group_reduce(x, x, "mean", dtype="i8"), pa.ArgumentTypeError, "float64 into int64"),
        (lambda x: pa.group_reduce(x.reshape(3, 2), x[:3]), pa.ArgumentError, "must be 1-D"),
        (lambda x: pa.group_reduce(x, x[1:]), pa.ArgumentError, "keys has 6 rows and values has 5"),
        (lambda x: pa.reduce_by_key(x, x, "mean"), pa.ArgumentError, "op is 'mean'"),
    ],
)
def test_bad_arguments(pool, call, error, message):
    with pytest.raises(error, match=message):
        call(pa.arange(6))


@pytest.mark.parametrize("pattern", ["one", "few", "runs", "many", "distinct", "zipf", "late"])
def test_one_graph_serves_any_keys(pool, pattern):
    """At a size where the device chooses, by the count and by the keys."""
    rng, n = np.random.default_rng(0), 5_000_000 if on_gpu() else 20_000
    keys = {
        "one": lambda: np.zeros(n, "i8"),
        "few": lambda: rng.integers(0, 100, n) << 32,
        "runs": lambda: np.arange(n) // 1000,
        "many": lambda: rng.integers(0, n // 20, n) * 0x9E3779B97F4A7C,
        "distinct": lambda: rng.permutation(n),
        "zipf": lambda: rng.zipf(1.3, n),
        "late": lambda: np.where(np.arange(n) % 10_000 < 8000, 7, np.arange(n)),
    }[pattern]()
    values, rows = rng.integers(-9, 9, n).astype("f4"), pa.Vector(n, ("i8", "f4"))
    graph = pa.capture(lambda: (pa.group_reduce(*rows), pa.unique(rows[0], **EVERYTHING)))
    for count in (n, 1000, 0, n // 2):
        rows.assign((keys[:count], values[:count]))
        graph.replay(2)
        expected = np.unique(keys[:count], **EVERYTHING)
        totals = np.bincount(expected[2], values[:count]).astype("f4")
        assert_same(pa.to_host(graph.result), ((expected[0], totals), expected), "values")
