import itertools

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.algorithms import runs, tiles
from tests.algorithms import data
from tests.algorithms.oracles import (
    by_column,
    compose,
    composed,
    in_segments,
    ranks,
    running_sum,
    sums_before,
)
from tests.algorithms.shared import Case, each, shared_checks
from tests.support import assert_same, on_device, vector_of


def run_bounds(keys):
    return np.cumsum([0, *(len(list(run)) for _, run in itertools.groupby(ranks(keys)))])


def encoded(keys):
    bounds = run_bounds(keys)
    return each(lambda column: column[bounds[:-1]], keys), np.diff(bounds)


def reduced(scan, keys, values):
    bounds = run_bounds(keys)
    return encoded(keys)[0], in_segments(scan, values, bounds)[bounds[1:] - 1]


def keys_and_values(rng, n, dtype):
    return data.runs(rng, n, "i4"), data.modest(rng, n, dtype)


def keys_and_rows(rng, n, dtype):
    return data.runs(rng, n, "i4"), data.modest(rng, 3 * n, dtype).reshape(n, 3)


CASES = [
    Case(
        "run_length_encode",
        pa.run_length_encode,
        lambda rng, n, dtype: (data.runs(rng, n, dtype),),
        encoded,
        dtypes=data.NUMBERS,
        thresholds=(640, 5120),
        in_place=lambda x: (x, pa.Vector(x.capacity, "i8")),
    ),
    Case(
        "reduce_by_key",
        pa.reduce_by_key,
        keys_and_values,
        lambda keys, values: reduced(running_sum, keys, values),
        dtypes=("f4", "i4", "f8", "f2", "?"),
        thresholds=(512, 4096),
        rows=(0, 1),
        in_place=lambda keys, values: (keys, values),
        compare="close",
    ),
    Case(
        "reduce_by_two_keys",
        lambda keys, values, **options: pa.reduce_by_key(keys, values, "min", **options),
        lambda rng, n, dtype: ((data.runs(rng, n, dtype), data.runs(rng, n, "u1")), data.anything(rng, n, "i2")),
        lambda keys, values: reduced(np.minimum.accumulate, keys, values),
        dtypes=("f4", "i8"),
        rows=(0, 1),
    ),
    Case(
        "scan_by_key",
        pa.scan_by_key,
        keys_and_values,
        lambda keys, values: in_segments(running_sum, values, run_bounds(keys)),
        dtypes=("f4", "i4", "f8"),
        thresholds=(4096, 6144),
        rows=(0, 1),
        in_place=lambda keys, values: values,
        compare="close",
    ),
    Case(
        "scan_by_key_exclusive",
        lambda keys, x, **options: pa.scan_by_key(keys, x, exclusive=True, init=7, dtype=x.dtype, **options),
        keys_and_values,
        lambda keys, values: in_segments(sums_before, values, run_bounds(keys)),
        rows=(0, 1),
        in_place=lambda keys, values: keys,
    ),
    Case(
        "reduce_by_key-rows",
        pa.reduce_by_key,
        keys_and_rows,
        lambda keys, rows: (encoded(keys)[0], by_column(lambda x: reduced(running_sum, keys, x)[1], rows)),
        dtypes=("f4", "i1"),
        thresholds=(64, 4096),
        rows=(0, 1),
        in_place=lambda keys, values: (keys, values),
        compare="close",
    ),
    Case(
        "scan_by_key-rows",
        lambda keys, x, **options: pa.scan_by_key(keys, x, exclusive=True, init=7, dtype=x.dtype, **options),
        keys_and_rows,
        lambda keys, rows: by_column(lambda x: in_segments(sums_before, x, run_bounds(keys)), rows),
        thresholds=(64, 4096),
        rows=(0, 1),
        in_place=lambda keys, values: values,
    ),
]
TestShared = shared_checks(CASES)


def test_nans_are_one_run_and_a_run_keeps_its_first_key(pool):
    keys = np.array([-0.0, 0.0, -np.nan, np.nan, 0.0, -0.0], "f4")
    assert_same(pa.to_host(pa.run_length_encode(pa.asarray(keys))), (keys[::2], np.array([2, 2, 2])))
    assert_same(pa.to_host(pa.unique(pa.asarray(keys), return_counts=True)), (keys[[0, 2]], np.array([4, 2])))


@pytest.mark.parametrize("long_rows", [runs.LONG_ROWS_PER_SM, 0])
@pytest.mark.parametrize("length", [1, 512, 4096, 5120, 200_000])
def test_runs_of_one_length_in_place(pool, monkeypatch, length, long_rows):
    monkeypatch.setattr(runs, "LONG_ROWS_PER_SM", long_rows)
    keys = np.arange(200_000, dtype="i4") // length
    firsts, counts = np.unique(keys, return_counts=True)
    assert_same(pa.to_host(pa.run_length_encode(pa.asarray(keys))), (firsts, counts))
    rows = vector_of((keys, np.ones(len(keys), "f4")), 300_000)
    assert_same(pa.to_host(pa.reduce_by_key(*rows, out=rows)), (firsts, counts.astype("f4")))


def test_a_function_needs_no_init_and_keeps_its_order(pool):
    rng = np.random.default_rng(0)
    keys, (a, b) = data.runs(rng, 20_000, "i4"), data.maps(rng, 20_000, "u4")
    bounds = run_bounds(keys)
    parts = [composed(a[begin:end], b[begin:end], (1, 0)) for begin, end in itertools.pairwise(bounds)]
    scans = tuple(map(np.concatenate, zip(*parts, strict=True)))
    assert_same(pa.to_host(pa.scan_by_key(*on_device((keys, (a, b))), compose)), scans)
    _, totals = pa.to_host(pa.reduce_by_key(*on_device((keys, (a, b))), compose))
    assert_same(totals, each(lambda column: column[bounds[1:] - 1], scans))

    def doubled(x):
        return each(lambda column: np.stack([column, column], 1), x)

    rows = on_device((keys, doubled((a, b))))
    assert_same(pa.to_host(pa.scan_by_key(*rows, compose)), doubled(scans))
    assert_same(pa.to_host(pa.reduce_by_key(*rows, compose))[1], doubled(totals))


@pytest.mark.parametrize("case", CASES[:3], ids=lambda case: case.name)
def test_the_tiles_of_long_inputs(pool, monkeypatch, case):
    monkeypatch.setattr(runs, "LONG_ROWS_PER_SM", 0)
    for dtype, n in itertools.product(case.dtypes, (1, 1023, 1024, 5119, 5120, 12_345)):
        arguments = case.arguments(n, dtype)
        case.check(case.call(*on_device(arguments)), arguments)


@pytest.mark.parametrize(("columns", "long_rows"), [(17, runs.LONG_ROWS_PER_SM), (17, 0), (33, 0)])
def test_keys_wider_than_a_thread_can_stage(pool, monkeypatch, columns, long_rows):
    monkeypatch.setattr(runs, "LONG_ROWS_PER_SM", long_rows)
    rng = np.random.default_rng(0)
    keys = tuple(np.cumsum(rng.random(500) < 0.02) for _ in range(columns))
    assert_same(pa.to_host(pa.run_length_encode(on_device(keys))), encoded(keys))


def test_counts_of_64_bits(pool, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_NARROW_COUNT", 0)
    keys, values = keys_and_values(np.random.default_rng(0), 20_000, "i4")
    assert_same(pa.to_host(pa.run_length_encode(pa.asarray(keys))), encoded(keys))
    assert_same(pa.to_host(pa.reduce_by_key(*on_device((keys, values)))), reduced(running_sum, keys, values))


def test_out_may_have_a_count_for_each_column(pool):
    keys = np.array([5, 5, 6]), np.array([1, 1, 1])
    out = (pa.Vector(3, "i8"), pa.Vector(3, "i8")), pa.Vector(3, "i8")
    assert_same(pa.to_host(pa.run_length_encode(on_device(keys), out=out)), encoded(keys))


def test_out_sets_the_dtype_of_counts(pool):
    out = pa.run_length_encode(pa.asarray(np.array([5, 5, 6], "i4")), out=pa.Vector(3, ("i4", "u1")))
    assert_same(pa.to_host(out), (np.array([5, 6], "i4"), np.array([2, 1], "u1")))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pa.reduce_by_key(x, x[1:]), pa.ArgumentError, "keys has 6 rows and values has 5"),
        (lambda x: pa.reduce_by_key(x[:3], (x[:3], x.reshape(3, 2))), pa.ArgumentError, "one shape"),
        (lambda x: pa.reduce_by_key(x, x, out=pa.Vector(6, "i8")), pa.ArgumentTypeError, "tuple of 2"),
        (lambda x: pa.scan_by_key(x, x, np.add, exclusive=True), pa.ArgumentError, "needs init"),
        (lambda x: pa.scan_by_key(pa.zeros(6, "c8"), x), pa.ArgumentTypeError, "keys has dtype complex64"),
        (lambda x: pa.run_length_encode(pa.zeros(256), out=pa.Vector(9, ("f8", "u1"))), pa.ArgumentError, "reach 256"),
        (lambda x: pa.scan_by_key(x.reshape(3, 2), x[:3]), pa.ArgumentError, "must be 1-D"),
    ],
)
def test_bad_arguments(pool, call, error, message):
    with pytest.raises(error, match=message):
        call(pa.arange(6))


@pytest.mark.gpu
def test_in_place_with_every_multiprocessor_busy(pool):
    for length in (1, 3, 100_000):
        n = 2**24 // length * length
        rows = pa.Vector.wrap((pa.arange(n, dtype="i4") // length, pa.full(n, 1, "f4")), pa.full((), n, "i8"))
        keys, totals = pa.reduce_by_key(*rows, out=rows).trim()
        assert pool.xp.array_equal(keys, pa.arange(n // length)) and (totals == length).all()


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_a_run_longer_than_2_to_the_32(pool):
    x = pa.zeros(2**32 + 9, "u1")
    x[:2], x[-1:] = 1, 2
    values, counts = pa.to_host(pa.run_length_encode(x, out=pa.Vector(5, ("u1", "i8"))))
    assert (values.tolist(), counts.tolist()) == ([1, 0, 2], [2, 2**32 + 6, 1])
