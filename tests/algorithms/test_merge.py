import bisect

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.algorithms import merge, searchsorted
from tests.algorithms import data
from tests.algorithms.oracles import in_order, ranks, stable_order
from tests.algorithms.shared import Case, each, shared_checks
from tests.support import assert_same, on_device, vector_of

TILE = merge.THREADS * merge.ITEMS[4]


def joined(a, b):
    return tuple(map(joined, a, b)) if isinstance(a, tuple) else np.concatenate([a, b])


def merged_pairs(a, a_values, b, b_values, descending=False):
    order = stable_order(joined(a, b), descending)
    return each(lambda column: column[order], joined((a, a_values), (b, b_values)))


def searched(keys, queries, find=bisect.bisect_left):
    rows = ranks(keys)
    return np.array([find(rows, query) for query in ranks(queries)], "i8")


def sides(rng, n, dtype, descending=False):
    keys = data.few(rng, n, dtype, 300)
    return in_order(keys[: n // 3], descending), in_order(keys[n // 3 :], descending)


def pairs(rng, n, dtype):
    a, b = sides(rng, n, dtype)
    return a, np.arange(len(a), dtype="i4"), b, -np.arange(len(b), dtype="i4")


def rows(rng, n, dtype):
    def side(count):
        keys = in_order((data.few(rng, count, dtype, 2), data.few(rng, count, "f8")), descending=True)
        return keys, (rng.random(count), data.anything(rng, 3 * count, "i2").reshape(count, 3), rng.random(count) < 0.5)

    return *side(n // 2), *side(n - n // 2)


def table_and_queries(rng, n, dtype):
    keys = data.few(rng, 2 * n + 1, dtype, n + 1)
    return in_order(keys[: n + 1]), keys[n + 1 :]


CASES = [
    Case(
        "merge",
        pa.merge,
        sides,
        lambda a, b: in_order(joined(a, b)),
        dtypes=data.NUMBERS,
        thresholds=(TILE,),
        rows=(0, 1),
        matched=False,
    ),
    Case("merge_by_key", pa.merge_by_key, pairs, merged_pairs, dtypes=("i4", "f8"), thresholds=(TILE,), rows=(0, 1)),
    Case(
        "merge_by_key-rows-descending",
        lambda *arguments, **options: pa.merge_by_key(*arguments, descending=True, **options),
        rows,
        lambda *arguments: merged_pairs(*arguments, descending=True),
        dtypes=("i2",),
        rows=(2, 3),
    ),
    Case(
        "searchsorted",
        pa.searchsorted,
        table_and_queries,
        searched,
        dtypes=("i8", *data.NUMBERS[:2], *data.NUMBERS[3:]),
        thresholds=(searchsorted.THREADS * searchsorted.ITEMS,),
        rows=(1, 0),
        matched=False,
        in_place=lambda keys, queries: queries,
    ),
    Case(
        "searchsorted-rows-descending",
        lambda keys, queries, **options: pa.searchsorted(keys, queries, side="right", descending=True, **options),
        lambda rng, n, dtype: (-np.sort(rng.integers(-9, 9, (n, 11))).astype(dtype), rng.integers(-11, 11, (n, 3))),
        lambda keys, queries: (keys[:, None, :] >= queries[:, :, None]).sum(2),
        dtypes=("i8", "f4"),
        rows=(0, 1),
        in_place=lambda keys, queries: queries,
    ),
]
TestShared = shared_checks(CASES)


@pytest.fixture(params=[False, True], ids=["one-launch", "splits-first"])
def either_strategy(request, monkeypatch, pool):
    monkeypatch.setattr(merge, "MAX_TILES_IN_ONE_LAUNCH", 0 if request.param else 2**31)


@pytest.mark.usefixtures("either_strategy")
def test_lopsided_disjoint_and_equal_sides():
    ramp = np.arange(3 * TILE, dtype="i4")
    for a, b in [
        (ramp, ramp[:0]),
        (ramp[:0], ramp),
        (ramp, ramp[77:78]),
        (ramp + len(ramp), ramp),
        (ramp * 0, ramp * 0),
    ]:
        arguments = a, ramp[: len(a)], b, -ramp[: len(b)]
        assert_same(pa.to_host(pa.merge_by_key(*on_device(arguments))), merged_pairs(*arguments))
        assert_same(pa.to_host(pa.merge(vector_of(a, 5 * TILE), pa.asarray(b))), np.sort(joined(a, b)))


@pytest.mark.usefixtures("either_strategy")
def test_unsorted_input_stays_in_bounds():
    a, b = np.random.default_rng(0).integers(0, 2**20, (2, 4 * TILE + 5), "i4")
    keys, values = pa.to_host(pa.merge_by_key(*on_device((a, ~a, b, ~b))))
    assert len(keys) == 2 * len(a) and np.isin(keys, joined(a, b)).all() and (values == ~keys).all()
    found = pa.to_host(pa.searchsorted(*on_device((a, b))))
    assert found.min() >= 0 and found.max() <= len(a)


def test_zeros_and_nans_tie_and_keep_their_bits(pool):
    a, b = np.array([0.0, -np.nan], "f4"), np.array([-0.0, np.inf, np.nan], "f4")
    assert_same(pa.to_host(pa.merge(*on_device((a, b)))), np.array([0.0, -0.0, np.inf, -np.nan, np.nan], "f4"))
    assert pa.to_host(pa.searchsorted(*on_device((b, a)))).tolist() == [0, 2]
    assert pa.to_host(pa.searchsorted(*on_device((b, a)), side="right")).tolist() == [1, 3]


def test_merging_into_one_side(pool):
    a, b = sides(np.random.default_rng(0), 3 * TILE, "i4")
    kept = vector_of(a, 3 * TILE)
    assert_same(pa.to_host(pa.merge(kept, pa.asarray(b), out=kept)), np.sort(joined(a, b)))
    pa.merge(kept, pa.asarray(b), out=kept)
    with pytest.raises(pa.CapacityError):
        pa.to_host(kept)
    assert_same(pa.to_host(kept), np.sort(np.concatenate([a, b, b]))[: 3 * TILE])


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4, 5, 8, 9, 1000, 8191, 8192, 8193, 50_001])
def test_searching_tables_of_any_size(pool, size):
    keys, queries = np.arange(size, dtype="i4") // 2 * 2, np.arange(-2, max(size, 100_000), dtype="i4")
    for side in ("left", "right"):
        found = pa.searchsorted(*on_device((keys, queries)), side=side)
        assert_same(pa.to_host(found), np.searchsorted(keys, queries, side))


@pytest.mark.parametrize("dtype", ["i4", "f8", "u2"])
@pytest.mark.parametrize("skipped", [0, 1])
def test_searching_a_large_table_at_any_address(pool, dtype, skipped):
    """There are enough queries to pay for every level that shared memory holds."""
    rng = np.random.default_rng(1)
    keys, queries = np.sort(rng.integers(0, 2**24, 700_003).astype(dtype)), np.arange(-5, 2**24 + 5, 3).astype(dtype)
    found = pa.searchsorted(pa.asarray(keys)[skipped:], pa.asarray(queries))
    assert_same(pa.to_host(found), np.searchsorted(keys[skipped:], queries))


def test_searching_tuples(pool):
    rng = np.random.default_rng(0)
    keys = data.few(rng, 4000, "i2", 3), data.few(rng, 4000, "f4")
    table, queries = in_order(each(lambda x: x[:1000], keys)), each(lambda x: x[1000:], keys)
    found = pa.searchsorted(*on_device((table, queries)), side="right")
    assert_same(pa.to_host(found), searched(table, queries, bisect.bisect_right))


def test_queries_of_any_shape_and_another_dtype(pool):
    keys = np.array([-3, 1, 2, 2, 100], "i1")
    for queries in (np.array([[1.5, 2], [np.nan, -7]]), np.array([356, -200], "i4"), np.array(2, "i4")):
        assert_same(pa.to_host(pa.searchsorted(*on_device((keys, queries)))), np.searchsorted(keys, queries))
    assert pa.to_host(pa.searchsorted(pa.arange(9), pa.arange(3), out=pa.empty(3, "i4"))).tolist() == [0, 1, 2]


def test_refusals(pool):
    x, i = pa.zeros(300, "f4"), pa.arange(300)
    for error, message, call in [
        (pa.ArgumentTypeError, "a has dtype float32 and b int64", lambda: pa.merge(x, i)),
        (pa.ArgumentError, "a has 2 columns", lambda: pa.merge((x, x), x)),
        (pa.ArgumentError, "at most 8", lambda: pa.merge((x,) * 9, (x,) * 9)),
        (pa.ArgumentError, "must be 1-D", lambda: pa.merge(x.reshape(2, -1), x)),
        (pa.ArgumentError, "equally long", lambda: pa.merge_by_key(x, i, x, i[1:])),
        (pa.ArgumentError, "rows must be alike", lambda: pa.merge_by_key(x, i, x[:150], i.reshape(150, 2))),
        (pa.ArgumentTypeError, "merge: descending is 'no'", lambda: pa.merge(x, x, descending="no")),
        (pa.ArgumentTypeError, "True or False", lambda: pa.merge_by_key(x, i, x, i, descending=i)),
        (pa.ArgumentError, "side='up'", lambda: pa.searchsorted(x, x, side="up")),
        (pa.ArgumentTypeError, "complex64", lambda: pa.searchsorted(x, pa.zeros(3, "c8"))),
        (pa.ArgumentError, "could reach 300", lambda: pa.searchsorted(x, x, out=pa.empty(300, "u1"))),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_past_32_bits(pool):
    n = 2**32 + 5
    a = pa.full(n, 2, "u1")
    pa.scatter(4, pa.arange(n - 3, n), out=a)
    b = pa.asarray(np.array([1, 3, 5], "u1"))
    assert pa.to_host(pa.searchsorted(a, b)).tolist() == [0, n - 3, n]
    result = pa.merge(a, b)
    assert pa.to_host(result[:2]).tolist() == [1, 2]
    assert pa.to_host(result[-6:]).tolist() == [2, 3, 4, 4, 4, 5]
    counts = pa.scatter(1, result, out=pa.zeros(6, "i8"), op="sum")
    assert pa.to_host(counts).tolist() == [0, 1, n - 3, 1, 3, 1]


def test_a_number_as_the_query(pool):
    keys = np.array([0.1, 0.1, 3, 2**60], "f4")
    for query in (0.1, np.float32(0.1), 3, True, -np.inf, np.nan, 2**63):
        for side in ("left", "right"):
            assert_same(pa.to_host(pa.searchsorted(pa.asarray(keys), query, side=side)), keys.searchsorted(query, side))
    assert pa.to_host(pa.searchsorted(pa.asarray(2**60 + np.arange(50, dtype="u8")), 2**60 + 17)) == 17
    assert pa.to_host(pa.searchsorted((pa.zeros(5), pa.arange(5)), (0, 3))) == 3
    with pytest.raises(pa.ArgumentError, match="over 64 bits"):
        pa.searchsorted(pa.asarray(keys), 2**64)


@pytest.mark.parametrize(("side", "expected"), [("left", [0, 1, 2, 4, 5]), ("right", [1, 1, 4, 4, 5])])
def test_descending_keys_begin_with_nan(pool, side, expected):
    keys, queries = on_device((np.array([np.nan, 5, 0.0, -0.0, -2]), np.array([np.nan, 9, 0, -1, -3])))
    assert pa.to_host(pa.searchsorted(keys, queries, side=side, descending=True)).tolist() == expected
    traced = pa.transform(lambda x: pa.searchsorted(keys, x, side=side, descending=True), queries)
    assert pa.to_host(traced).tolist() == expected


def test_each_row_of_keys_needs_its_own_queries(pool):
    keys = pa.arange(24).reshape(2, 3, 4)
    assert pa.to_host(pa.searchsorted(keys, pa.full((2, 3), 14))).tolist() == [[4, 4, 4], [2, 0, 0]]
    for queries in (5, pa.zeros((2, 2, 4)), pa.zeros((3, 3, 4))):
        with pytest.raises(pa.ArgumentError, match=r"its own queries|equally long"):
            pa.searchsorted(keys, queries)
