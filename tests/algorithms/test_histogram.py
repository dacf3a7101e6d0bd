import ml_dtypes
import numpy as np
import pytest

import poolalgo as pa
from poolalgo.algorithms.histogram import BLOCK_ITEMS, SHARED_BYTES, STATIC_SHARED
from poolalgo.backends import devices
from tests.algorithms import data
from tests.algorithms.shared import Case, Guarded, shared_checks
from tests.support import assert_same, on_device, vector_of

# The most counts that a block can hold, beside its spare slot.
PRIVATE = min(SHARED_BYTES, devices.backend_for(None).shared_bytes - STATIC_SHARED) // 4 - 1
MANY = PRIVATE + 1002


def indices(rng, n, dtype, length=100):
    """Half of them in one bin."""
    return np.where(rng.random(n) < 0.5, 1, rng.integers(0, 2 if dtype == "?" else length, n)).astype(dtype)


def weighted(x, weights, length):
    floats = data.is_float(weights.dtype)
    sums = [0] * length
    for index, weight in zip(x.tolist(), weights.astype("f8" if floats else weights.dtype).tolist(), strict=True):
        sums[index] += weight
    if floats:
        return np.array(sums).astype(weights.dtype)
    return np.array([each % 2**64 for each in sums], "u8").view("u8" if weights.dtype.kind == "u" else "i8")


def samples(rng, n, dtype):
    """Awkward values, and many in and around 0..100."""
    return np.where(rng.random(n) < 0.2, data.anything(rng, n, dtype), (rng.random(n) * 110).astype(dtype))


def counts(x, *arguments):
    """NumPy has no bfloat16, and warns about bool."""
    return np.histogram(x.astype({"bfloat16": "f4", "bool": "u1"}.get(x.dtype.name, x.dtype)), *arguments)[0]


def samples_and_weights(rng, n, dtype):
    return samples(rng, 2 * n, "f4").reshape(n, 2), rng.integers(-9, 9, (n, 2)).astype(dtype)


EDGES = np.array([0, 1, 1, 50.5, 100], "f4")

CASES = [
    Case(
        "histogram_weights",
        lambda x, weights, **options: pa.histogram(x, 7, (0, 100), weights=weights, **options),
        samples_and_weights,
        lambda x, weights: np.histogram(x, 7, (0, 100), weights=weights)[0],
        dtypes=("f4", "i8"),
        thresholds=(BLOCK_ITEMS // 2,),
        rows=(0, 1),
        compare="values",
    ),
    Case(
        "histogram_edges_weights",
        lambda x, weights, edges, **options: pa.histogram(x, edges, weights=weights, **options),
        lambda rng, n, dtype: (*samples_and_weights(rng, n, dtype), EDGES),
        lambda x, weights, edges: np.histogram(x, edges, weights=weights)[0],
        dtypes=("f8",),
        rows=(0, 1),
        compare="values",
    ),
    Case(
        "bincount",
        lambda x, **options: pa.bincount(x, 100, **options),
        lambda rng, n, dtype: (indices(rng, n, dtype),),
        lambda x: np.bincount(x.astype("i8"), minlength=100),
        dtypes=(*data.INTEGERS, "?"),
        thresholds=(BLOCK_ITEMS,),
    ),
    Case(
        "bincount_many",
        lambda x, **options: pa.bincount(x, MANY, **options),
        lambda rng, n, dtype: (indices(rng, n, dtype, MANY),),
        lambda x: np.bincount(x, minlength=MANY),
        thresholds=(BLOCK_ITEMS,),
    ),
    Case(
        "bincount_weights",
        lambda x, weights, **options: pa.bincount(x, 100, weights=weights, **options),
        lambda rng, n, dtype: (indices(rng, n, "i4"), data.modest(rng, n, dtype)),
        lambda x, weights: weighted(x, weights, 100),
        dtypes=(*data.FLOATS, "i1", "u8", "?"),
        thresholds=(BLOCK_ITEMS,),
        rows=(0, 1),
        compare="close",
    ),
    Case(
        "bincount_many_weights",
        lambda x, weights, **options: pa.bincount(x, MANY, weights=weights, **options),
        lambda rng, n, dtype: (indices(rng, n, "i4", MANY), data.modest(rng, n, dtype)),
        lambda x, weights: weighted(x, weights, MANY),
        dtypes=("f4", "i8"),
        rows=(0, 1),
        compare="close",
    ),
    Case(
        "histogram",
        lambda x, **options: pa.histogram(x, 30, (1, 100), **options),
        lambda rng, n, dtype: (samples(rng, n, dtype),),
        lambda x: counts(x, 30, (1, 100)),
        dtypes=("f4", *data.INTEGERS, *data.FLOATS[1:], "?"),
        thresholds=(BLOCK_ITEMS,),
    ),
    Case(
        "histogram_edges",
        pa.histogram,
        lambda rng, n, dtype: (samples(rng, n, dtype), np.sort(rng.random(70) * 100).astype(dtype)),
        lambda x, edges: counts(x, edges.astype("f4") if edges.dtype == ml_dtypes.bfloat16 else edges),
        dtypes=("f4", "f8", ml_dtypes.bfloat16, "i8", "u1"),
        thresholds=(BLOCK_ITEMS,),
        rows=(0, 1),
        matched=False,
    ),
]
TestShared = shared_checks(CASES)


def histogram(x, bins, *range):
    return pa.to_host(pa.histogram(on_device(x), on_device(bins), *range))


def test_integers_on_and_between_edges(pool):
    assert histogram(np.arange(10, dtype="i4"), 4, (0, 10)).tolist() == [3, 2, 3, 2]
    assert histogram(np.array([-7, -3, -2, 5], "i1"), 2, (-8, 8)).tolist() == [3, 1]


@pytest.mark.parametrize("ends", [(0, 2), (0, 200), (0, 256), (-300, 300), (1, 2), (2, 4)])
def test_bools_on_edges_count_as_0_and_1(pool, ends):
    x, bins = np.array([False, True, True]), ends[1] - ends[0]
    assert_same(histogram(x, bins, ends), counts(x, bins, ends))


def test_one_number_of_bins_after_another(pool):
    x = pa.arange(4096, dtype="i4")
    for bins in (4, 4096, 4):
        assert histogram(x, bins, (0, 4096)).tolist() == [4096 // bins] * bins


@pytest.mark.parametrize(
    ("dtype", "bins", "ends"),
    [
        ("f4", 1000, (0.1, 0.7)),
        ("f4", 7, (-3, 3)),
        ("f4", 100, (1e6, 1e6 + 7)),
        ("f4", MANY, (-1, 2.3)),
        ("f4", 50, (0, 1e-38)),
        ("f4", 333, (np.float32(0.1), np.float32(0.7))),
        ("f4", 333, (np.float64(0.1), np.float64(0.7))),
        ("f4", 3, (2, 2)),
        ("f2", 300, (-0.3, 0.9)),
        ("f8", 1000, (0.1, 0.7)),
        ("f8", 77, (-1e300, 1e299)),
        ("i8", 10, (2**60 + 1, 2**60 + 10_001)),
        ("i8", 9, (-(2**63), 2**63 - 1)),
        ("i8", 7, (-(2.0**60), 2.0**61)),
        ("u8", 13, (np.uint64(2**63 + 5), np.uint64(2**64 - 1))),
        ("i1", 11, (-1000.5, 100.5)),
        ("u1", 3, (0.2, 0.8)),
    ],
)
def test_values_around_every_edge_fall_as_in_numpy(pool, dtype, bins, ends):
    edges = [*np.histogram_bin_edges(np.zeros(0, dtype), bins, ends).tolist(), *ends]
    if data.is_float(dtype):
        x = np.array(edges, dtype)
        x = np.concatenate([x, np.nextafter(x, np.array(np.inf, dtype)), np.nextafter(x, np.array(-np.inf, dtype))])
    else:
        near = [int(edge) + step for edge in edges for step in (-513, -129, -128, -127, -1, 0, 1, 127, 128, 129, 513)]
        x = np.array([value for value in near if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max], dtype)
    assert_same(histogram(x, bins, ends), counts(x, bins, ends))


def test_edges_may_repeat_be_infinite_or_have_another_type(pool):
    x = np.array([-np.inf, -0.0, 0.0, 1, 1, 2, np.inf, np.nan], "f4")
    for edges in ([-np.inf, 0, 1, 1, np.inf], [0, 2, 2], [1, 1], [5], []):
        assert_same(histogram(x, np.array(edges, "f4")), counts(x, np.array(edges, "f4")))
    wide = 2**62 + np.arange(10)
    assert histogram(wide, wide[[1, 2, 8]]).tolist() == [1, 7]
    assert histogram(np.arange(5, dtype="i4"), np.array([0.5, 2.5, 4])).tolist() == [2, 2]


def test_many_edges(pool):
    rng = np.random.default_rng(0)
    x, edges = rng.normal(size=20_000).astype("f4"), np.sort(rng.normal(size=MANY).astype("f4"))
    assert_same(histogram(x, edges), counts(x, edges))
    assert_same(histogram(x, vector_of(edges[::9], MANY)), counts(x, edges[::9]))


def test_values_of_any_shape(pool):
    x = np.random.default_rng(0).random((5, 6, 7), "f4")
    assert_same(histogram(x, 4, (0, 1)), counts(x, 4, (0, 1)))


def test_the_most_bins_that_fit_in_shared_memory(pool):
    """Past them, 64-bit counts go straight to the result."""
    x = pa.zeros(9, "i4")
    assert pa.prepare(pa.bincount, x, PRIVATE) >= 8 * PRIVATE
    assert pa.prepare(pa.bincount, x, PRIVATE + 1) == 0


@pytest.mark.parametrize("length", [1, 4096, PRIVATE, PRIVATE + 1])
def test_sorted_equal_and_evenly_spaced_indices(pool, length):
    rng, n = np.random.default_rng(0), 3 * BLOCK_ITEMS + 5
    for x in (np.sort(rng.integers(0, length, n)), np.full(n, length - 1), np.arange(n) * 1024 % length):
        x, weights = x.astype("i4"), rng.integers(0, 9, n).astype("f4")
        assert_same(pa.to_host(pa.bincount(pa.asarray(x), length)), np.bincount(x, minlength=length))
        sums = pa.bincount(pa.asarray(x), length, weights=pa.asarray(weights))
        assert_same(pa.to_host(sums), np.bincount(x, weights, length).astype("f4"))


def test_dtype_or_out_sets_the_type_of_the_counts(pool):
    x = pa.asarray(np.array([2, 0, 2], "i4"))
    for length in (3, MANY):
        expected = np.bincount([2, 0, 2], minlength=length)
        assert_same(pa.to_host(pa.bincount(x, length, out=pa.empty(length, "i4"))), expected.astype("i4"))
    assert_same(pa.to_host(pa.bincount(x, 3, dtype="f4")), np.array([1, 0, 2], "f4"))
    assert pa.to_host(pa.bincount(x, 3, out=x)).tolist() == [1, 0, 2]
    assert pa.to_host(pa.bincount(x[:0], 0)).shape == (0,)


@pytest.mark.parametrize(
    ("index", "dtype", "length"),
    [(-1, "i4", 10), (10, "u4", 10), (-1, "i1", 300), (2**32, "i8", 10), (-5, "i8", 10), (MANY, "i4", MANY)],
)
def test_an_index_out_of_range_is_a_fault(pool, index, dtype, length):
    x, guarded = np.ones(2 * BLOCK_ITEMS, dtype), Guarded()
    x[BLOCK_ITEMS + 3] = index
    out = guarded.array((length,), np.dtype("i8"), 0)
    with pytest.raises(pa.DeviceFault, match=f"bincount: index {index} is"):
        pa.to_host(pa.bincount(pa.asarray(x), length, out=out))
    guarded.assert_intact()
    assert pa.to_host(pa.bincount(pa.asarray(np.ones_like(x)), length))[1] == len(x)


@pytest.mark.parametrize(("edges", "bad"), [([0, 2, 1, 3], 2), ([np.nan, 1], 0), ([0, np.nan, 2], 1)])
def test_bad_edges_are_a_fault(pool, edges, bad):
    with pytest.raises(pa.DeviceFault, match=f"histogram: bin edge {bad} is"):
        histogram(np.arange(4, dtype="f4"), np.array(edges, "f4"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pa.histogram(x, 4), ValueError, "needs range"),
        (lambda x: pa.histogram(x, 0, (0, 1)), ValueError, "bins is 0"),
        (lambda x: pa.histogram(x, 2**31, (0, 1)), ValueError, "must lie between"),
        (lambda x: pa.histogram(x, 2.5, (0, 1)), TypeError, "integer"),
        (lambda x: pa.histogram(x, "auto"), TypeError, "integer"),
        (lambda x: pa.histogram(x, 4, (1, 0)), ValueError, "low <= high"),
        (lambda x: pa.histogram(x, 4, (0, np.inf)), ValueError, "finite"),
        (lambda x: pa.histogram(x, 4, (0, 10**400)), ValueError, "64 bits"),
        (lambda x: pa.histogram(x, 4, (0, 1e39)), ValueError, "too wide"),
        (lambda x: pa.histogram(x, 4, (0, 1, 2)), TypeError, "two Python or NumPy numbers"),
        (lambda x: pa.histogram(x, 1000, (1e6, 1e6 + 1)), ValueError, "fewer bins"),
        (lambda x: pa.histogram(x, 2**30, (1, 2)), ValueError, "fewer bins"),
        (lambda x: pa.histogram(x, x, (0, 1)), ValueError, "leave out range"),
        (lambda x: pa.histogram((x, x), 4, (0, 1)), TypeError, "one array"),
        (lambda x: pa.bincount(x, 4), TypeError, "float32"),
        (lambda x: pa.bincount(x.view("i4"), -1), ValueError, "length is -1"),
        (lambda x: pa.bincount(x.view("i4"), 4, weights=x[1:]), ValueError, "equally long"),
        (lambda x: pa.bincount(x.view("i4"), 4, weights=x, dtype="i8"), TypeError, "float32 into int64"),
        (lambda x: pa.bincount(x.view("i4"), 4, out=pa.empty(5, "i8")), ValueError, "needs"),
    ],
)
def test_bad_arguments(pool, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(pa.zeros(8, "f4"))
    assert isinstance(caught.value, pa.PoolalgoError)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_past_four_billion_items(pool):
    n = 2**32 + 3
    x = pa.full(n, 1, "u1")
    x[n - 1 :] = 2
    assert pa.to_host(pa.bincount(x, 3)).tolist() == [0, n - 1, 1]
    assert histogram(x, 2, (0, 3)).tolist() == [n - 1, 1]


def test_weights_have_the_shape_of_the_values(pool):
    with pytest.raises(pa.ArgumentError, match="make them match"):
        pa.histogram(pa.zeros((4, 2)), 3, (0, 1), weights=pa.zeros(4))
