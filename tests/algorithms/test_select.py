import numpy as np
import pytest

import poolalgo as pa
from poolalgo.algorithms import select, tiles
from tests.algorithms import data
from tests.algorithms.shared import Case, each, shared_checks
from tests.support import assert_same, on_device, vector_of


def mask(rng, n):
    """Stretches in which none, few, half and all are set."""
    return rng.random(n) < np.repeat(rng.permutation([0, 0.02, 0.5, 1]), -(-n // 4))[:n]


def by_mask(values, chosen):
    return each(lambda column: column[chosen != 0], values)


def inside(x, v):
    return (x >= 0) & (v < 1)


def two_columns(rng, n, dtype):
    return data.anything(rng, n, dtype), data.anything(rng, n, "i2")


def wide_rows(rng, n, dtype):
    return (data.anything(rng, 3 * n, dtype).reshape(n, 3), data.anything(rng, n, "i4")), mask(rng, n)


CASES = [
    Case(
        "select",
        pa.select,
        lambda rng, n, dtype: (data.anything(rng, n, dtype), mask(rng, n)),
        by_mask,
        dtypes=(*data.NUMBERS, "c8", "c16", "S3"),
        thresholds=(1024, 8192, 32 * 8192),
        rows=(0, 1),
        in_place=lambda values, chosen: values,
    ),
    Case(
        "select_by_function",
        lambda rows, **options: pa.select(rows, inside, **options),
        lambda rng, n, dtype: (two_columns(rng, n, dtype),),
        lambda rows: by_mask(rows, inside(*rows)),
        dtypes=("f4", "f8", "f2", "i1"),
        thresholds=(5120,),
        in_place=lambda rows: rows,
    ),
    Case(
        "select_wide_rows",
        pa.select,
        wide_rows,
        by_mask,
        dtypes=("f4", "u1"),
        rows=(0, 1),
        in_place=lambda values, chosen: values,
    ),
    Case(
        "nonzero",
        pa.nonzero,
        lambda rng, n, dtype: (np.where(mask(rng, n), data.anything(rng, n, dtype), np.zeros(n, dtype)),),
        lambda x: np.array([index for index, item in enumerate(x.tolist()) if item], "i8"),
        dtypes=("?", *data.NUMBERS[:-1]),
        thresholds=(16384,),
    ),
    Case(
        "partition",
        pa.partition,
        lambda rng, n, dtype: (data.anything(rng, n, dtype), mask(rng, n)),
        lambda x, chosen: (x[chosen], x[~chosen]),
        dtypes=("i4", "f8", "u1", "c16"),
        thresholds=(8192,),
        rows=(0, 1),
        in_place=lambda values, chosen: (pa.Vector(values.capacity, values.dtype), values),
    ),
]
TestShared = shared_checks(CASES)


def test_partition_keeps_the_order_on_both_sides(pool):
    kept, rest = pa.to_host(pa.partition(*on_device((np.arange(10, 15), np.array([0, 1, 0, 1, 0])))))
    assert (kept.tolist(), rest.tolist()) == ([11, 13], [10, 12, 14])


def test_negative_zero_is_not_set_and_nan_is(pool):
    assert pa.to_host(pa.nonzero(pa.asarray(np.array([0.0, -0.0, np.nan, 5e-324])))).tolist() == [2, 3]


def test_a_function_reads_the_1d_numbers_and_the_rest_move_along(pool):
    rows = np.arange(60.0).reshape(20, 3), np.arange(20).astype("S2"), np.arange(20)
    assert_same(pa.to_host(pa.select(on_device(rows), lambda point, name, i: i % 3)), by_mask(rows, rows[2] % 3))
    assert_same(pa.to_host(pa.select(on_device(rows[1:]), lambda name, i: i > 7)), by_mask(rows[1:], rows[2] > 7))
    rows = np.arange(40, dtype="f4").reshape(20, 2), rows[2]
    assert_same(pa.to_host(pa.select(on_device(rows), lambda point, i: i > 7)), by_mask(rows, rows[1] > 7))


def test_three_vectors_with_counts_of_their_own(pool):
    x = np.arange(4)
    a, b, chosen = (vector_of(x, 6) for _ in range(3))
    assert_same(pa.to_host(pa.select((a, b), chosen)), (x[1:], x[1:]))
    assert pa.to_host(pa.reduce((a, b, chosen))) == (6, 6, 6)
    with pytest.raises(pa.DeviceFault, match="row by row"):
        pa.to_host(pa.select((a, b), vector_of(x[:3], 6)))


def test_a_function_of_no_column(pool):
    names, everything = np.arange(20).astype("S2"), pa.full((), True)
    assert_same(pa.to_host(pa.select(pa.asarray(names), lambda name: everything)), names)


def test_more_groups_of_tiles_than_a_warp_can_watch(pool, monkeypatch):
    monkeypatch.setattr(select, "THREADS", 32)
    monkeypatch.setattr(select, "MAX_ITEMS", 1)
    chosen = mask(np.random.default_rng(0), 100_000)
    for given in (pa.asarray(chosen), vector_of(chosen)):
        assert_same(pa.to_host(pa.nonzero(given)), np.flatnonzero(chosen))


@pytest.mark.parametrize("columns", [16, 17])
def test_rows_as_wide_as_shared_memory_allows_and_wider(pool, columns):
    rng = np.random.default_rng(0)
    rows, chosen = tuple(data.anything(rng, 700, "i8") for _ in range(columns)), mask(rng, 700)
    vector = vector_of(rows, 800)
    assert_same(pa.to_host(pa.select(vector, pa.asarray(chosen), out=vector)), by_mask(rows, chosen))


def test_a_loop_thins_a_vector_in_place(pool):
    x = np.random.default_rng(0).integers(0, 8, 150_000, "i4")
    vector, limit = vector_of(x, 5_000_000), pa.full((), 0, "i4")

    def step():
        pa.select(vector, lambda x: x > limit, out=vector)
        pa.transform(lambda limit: limit + 1, limit, out=limit)

    with pa.capture(step) as graph:
        graph.replay(5)
        assert_same(pa.to_host(vector), x[x > 4])


def test_overflow_keeps_the_first_rows_and_raises_once(pool):
    out = pa.select(pa.arange(100), pa.full(100, True), out=pa.Vector(10, "i8"))
    with pytest.raises(pa.CapacityError, match="select"):
        pa.to_host(out)
    assert (pa.to_host(out).tolist(), pa.to_host(out.dropped)) == (list(range(10)), 90)


def test_counts_of_64_bits(pool, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_NARROW_COUNT", 0)
    chosen = mask(np.random.default_rng(0), 600_000)
    assert_same(pa.to_host(pa.nonzero(pa.asarray(chosen))), np.flatnonzero(chosen))


def test_positions_may_be_narrow_if_all_fit(pool):
    assert_same(pa.to_host(pa.nonzero(pa.full(256, True), dtype="u1")), np.arange(256, dtype="u1"))
    with pytest.raises(pa.ArgumentError, match="could reach 256"):
        pa.nonzero(pa.full(257, True), out=pa.Vector(257, "u1"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pa.select(x, pa.zeros(5, bool)), pa.ArgumentError, "values has 6 rows and where has 5"),
        (lambda x: pa.select(x, None), pa.ArgumentTypeError, "where is a"),
        (lambda x: pa.select(x, (x, x)), pa.ArgumentTypeError, "where has 2 columns"),
        (lambda x: pa.select(x, pa.zeros(6, "c8")), pa.ArgumentTypeError, "where has dtype complex64"),
        (lambda x: pa.select(x, lambda x: (x > 0, x < 3)), pa.ArgumentError, "must return one"),
        (lambda x: pa.select(x.reshape(3, 2), lambda x: x > 0), pa.ArgumentError, "only 1-D"),
        (lambda x: pa.select(pa.zeros(()), lambda x: x > 0), pa.ArgumentError, "0-d"),
        (lambda x: pa.select(x, x, out=pa.empty(6, "i8")), pa.ArgumentTypeError, "out must be a Vector"),
        (lambda x: pa.partition(x, x, out=tuple(pa.Vector(6, ("i8", "i8")))), pa.ArgumentError, "Vector"),
        (lambda x: pa.nonzero(x.reshape(3, 2)), pa.ArgumentError, "must be 1-D"),
        (lambda x: pa.nonzero(x, dtype="f4"), pa.ArgumentTypeError, "integer type"),
    ],
)
def test_bad_arguments(pool, call, error, message):
    with pytest.raises(error, match=message):
        call(pa.arange(6))


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_positions_past_2_to_the_31(pool):
    chosen = pa.zeros(2**31 + 4, "u1")
    chosen[-1:] = 1
    assert pa.to_host(pa.nonzero(chosen, out=pa.Vector(4, "i8"))).tolist() == [2147483651]


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_32_are_kept(pool):
    x = pa.full(2**32 + 5, 1, "u1")
    x[:2], x[-1:] = 0, 7
    kept = pa.select(x, x).trim()
    assert (len(kept), pa.to_host(kept[-3:]).tolist()) == (2**32 + 3, [1, 1, 7])


@pytest.mark.gpu
def test_in_place_with_every_multiprocessor_busy(pool):
    x = (pa.arange(2**24 + 77, dtype="u4") * np.uint32(2654435761)) >> 8
    for limit in (2**23, 2**24 - 5000, 5000):
        vector = pa.Vector.wrap(x.copy(), pa.full((), len(x), "i8"))
        pa.select(vector, lambda x, limit=limit: x < limit, out=vector)
        assert pool.xp.array_equal(vector.trim(), x[x < limit])
