import functools
import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import poolalgo as pa
from poolalgo.algorithms import reduce
from tests.algorithms import data
from tests.algorithms.oracles import compose
from tests.algorithms.shared import Case, Guarded, shared_checks
from tests.support import assert_same, on_device, vector_of

BLOCK = reduce.THREADS * reduce.THREAD_BYTES // 4  # Of 4-byte items.
TILE = 32 * reduce.THREAD_BYTES // 4 * reduce.MIN_TILE_ROUNDS


def total(x, axis=None):
    """NumPy's sum, but of floats in full precision."""
    return x.astype("f8").sum(axis).astype(x.dtype) if data.is_float(x.dtype) else x.sum(axis)


def greatest(x):
    if data.is_float(x.dtype):
        return x.astype("f8").max(initial=-np.inf).astype(x.dtype)
    return x.max(initial=False if x.dtype == bool else np.iinfo(x.dtype).min)


def position(find, x):
    x = x.astype("f8") if data.is_float(x.dtype) else x
    return find(x, axis=-1) if x.shape[-1] else np.full(x.shape[:-1], -1)


def totals(x, offsets):
    return np.array([total(x[a:b]) for a, b in itertools.pairwise(offsets)], total(x).dtype)


def composed(maps, offsets=None):
    def one(a, b):
        pairs = zip(maps[0][a:b].tolist(), maps[1][a:b].tolist(), strict=True)
        return functools.reduce(lambda f, g: tuple(x % 2**32 for x in compose(f, g)), pairs, (3, 5))

    if offsets is None:
        return tuple(map(np.uint32, one(0, None)))
    return tuple(np.array([one(a, b) for a, b in itertools.pairwise(offsets)], "u4").reshape(-1, 2).T)


def mostly_finite(rng, n, dtype):
    """Ties, zeros and infinities; NaNs for every other n, since one hides all else."""
    x = data.few(rng, n, dtype)
    return np.where(x != x, dtype.type(0), x) if n % 2 == 0 else x


CASES = [
    Case(
        "reduce",
        pa.reduce,
        lambda rng, n, dtype: (data.modest(rng, n, dtype),),
        total,
        dtypes=data.NUMBERS,
        thresholds=(BLOCK, 17 * BLOCK),
        compare="close",
    ),
    Case(
        "reduce_max",
        lambda x, **options: pa.reduce(x, "max", **options),
        lambda rng, n, dtype: (mostly_finite(rng, n, dtype),),
        greatest,
        dtypes=("f4", "f8", "f2", ml_dtypes.bfloat16, "i1", "u8", "?"),
        thresholds=(BLOCK,),
        compare="values",
    ),
    Case(
        "reduce_function",
        lambda x, **options: pa.reduce(x, compose, init=(3, 5), **options),
        lambda rng, n, dtype: (data.maps(rng, n),),
        composed,
        thresholds=(BLOCK // 2,),
    ),
    Case(
        "reduce_segments",
        lambda x, offsets, **options: pa.reduce(x, segments=offsets, **options),
        lambda rng, n, dtype: (data.modest(rng, n, dtype), data.offsets(rng, n)),
        totals,
        dtypes=("i4", "f4", "f8", "u1"),
        thresholds=(TILE, 8 * TILE),
        compare="close",
    ),
    Case(
        "reduce_segments_function",
        lambda x, offsets, **options: pa.reduce(x, compose, init=(3, 5), segments=offsets, **options),
        lambda rng, n, dtype: (data.maps(rng, n), data.offsets(rng, n, "i4")),
        composed,
        thresholds=(TILE // 2,),
    ),
    Case(
        "reduce_rows",
        pa.reduce,
        lambda rng, n, dtype: (data.modest(rng, 7 * n, dtype).reshape(n, 7),),
        lambda x: total(x, axis=1),
    ),
    Case(
        "argmin",
        pa.argmin,
        lambda rng, n, dtype: (mostly_finite(rng, n, dtype),),
        functools.partial(position, np.argmin),
        dtypes=("f4", *data.INTEGERS, *data.FLOATS[1:], "?"),
        thresholds=(BLOCK,),
    ),
    Case(
        "argmax",
        pa.argmax,
        lambda rng, n, dtype: (mostly_finite(rng, n, dtype),),
        functools.partial(position, np.argmax),
        dtypes=data.NUMBERS,
        thresholds=(BLOCK,),
    ),
    Case(
        "argmax_rows",
        pa.argmax,
        lambda rng, n, dtype: (data.few(rng, 5 * n, dtype).reshape(n, 5),),
        functools.partial(position, np.argmax),
        dtypes=("f4", "i2"),
    ),
]
TestShared = shared_checks(CASES)


def reduced(x, *arguments, **options):
    return pa.to_host(pa.reduce(on_device(x), *arguments, **{name: on_device(v) for name, v in options.items()}))


@pytest.mark.parametrize(
    ("op", "ufunc", "dtype", "identity"),
    [
        ("prod", np.multiply, "i2", 1),
        ("min", np.minimum, "i4", 2**31 - 1),
        ("min", np.minimum, "?", True),
        ("and", np.bitwise_and, "i4", -1),
        ("and", np.bitwise_and, "?", True),
        ("or", np.bitwise_or, "u4", 0),
        ("xor", np.bitwise_xor, "i8", 0),
    ],
)
def test_named_operators(pool, op, ufunc, dtype, identity):
    for n in (0, 3, 9001):
        x = data.anything(np.random.default_rng(n), n, dtype) | np.array(op == "prod", dtype)
        assert_same(reduced(x, op), ufunc.reduce(x, initial=identity))


def test_identities_and_nans(pool):
    assert_same(reduced(np.array([np.inf, np.inf], "f4"), "min"), np.float32(np.inf))
    assert_same(reduced(np.zeros(0, "f4"), "min"), np.float32(np.inf))
    assert_same(reduced(np.zeros(0, "f4")), np.float32(0))
    for place, nan in itertools.product((0, 4500, 9000), (np.nan, -np.nan)):
        x = np.arange(9001, dtype="f4")
        x[place] = x[-1] = nan
        assert np.isnan(reduced(x, "min")) and np.isnan(reduced(x, "max"))
        assert pa.to_host(pa.argmin(pa.asarray(x))) == pa.to_host(pa.argmax(pa.asarray(x))) == place


def test_ties_go_to_the_first_position(pool):
    for x in (np.array([-0.0, 0.0] * 5000, "f4"), np.full(10000, -np.inf, "f4"), np.zeros(10000, "u4")):
        assert pa.to_host(pa.argmin(pa.asarray(x))) == pa.to_host(pa.argmax(pa.asarray(x))) == 0


def test_init_is_applied_once_and_may_live_on_the_device(pool):
    x = np.ones(3 * BLOCK, "i4")
    assert reduced(x, init=-7) == len(x) - 7
    assert reduced(x, init=10, segments=np.array([0, 0, 2, len(x)])).tolist() == [10, 12, len(x) + 8]
    running = pa.full((), 5, "i8")
    for _ in range(2):
        pa.reduce(pa.asarray(x), init=running, out=running)
    assert pa.to_host(running) == 5 + 2 * len(x)


def test_dtype_or_out_sets_the_type_of_the_work(pool):
    x = np.full(1000, 100, "i1")
    assert_same(reduced(x, dtype="i2"), x.sum(dtype="i2"))
    assert_same(reduced(x, out=pa.empty((), "f8")), np.float64(100_000))
    assert_same(reduced(x, np.add, init=0), x.sum(dtype="i1"))
    assert_same(reduced(x, np.add, init=0, out=pa.empty((), "i4")), np.int32(100_000))
    assert_same(reduced(np.ones(10_000, "f2")), np.float16(10_000))
    assert_same(pa.to_host(pa.argmax(pa.arange(9, dtype="i4"), dtype="i1")), np.int8(8))


def test_a_named_operator_applies_to_each_column(pool):
    rng = np.random.default_rng(0)
    columns = tuple(data.modest(rng, 5000, dtype) for dtype in ("i1", "f8", "?", "f2"))
    assert_same(reduced(columns), tuple(map(total, columns)), "close")


def test_a_broadcast_view(pool):
    assert pa.to_host(pa.reduce(pool.xp.broadcast_to(pa.full(1, 5, "i4"), (1000,)))) == 5000


def test_a_float_sum_keeps_its_bits_across_runs_alignments_and_capacities(pool):
    x = np.random.default_rng(0).normal(size=100_001).astype("f4")
    forms = [pa.asarray(x), pa.asarray(np.append(x[:1], x))[1:], vector_of(x, 3 * len(x))]
    for offsets in (None, pa.asarray(np.array([0, 5, 700, 90_000, len(x)]))):
        assert len({pa.to_host(pa.reduce(form, segments=offsets)).tobytes() for form in forms * 2}) == 1
    assert reduced(x) == pytest.approx(math.fsum(x), abs=1e-2)


@pytest.mark.parametrize(
    "sizes",
    [
        [3] * 20_000,
        [0] * 20_000 + [5] + [0] * 3000,
        [200 * TILE, 1, 150 * TILE + 3],
        [1] * 3000 + [40 * TILE] + [2, 300, 0, 70] * 100,
        [size + step for size in (TILE // 2, TILE, 2 * TILE) for step in (-1, 0, 1)] * 3,
    ],
    ids=["tiny", "empty", "huge", "mixed", "about a tile"],
)
def test_any_mix_of_segments(pool, sizes):
    offsets = np.cumsum([3, *sizes])
    pair = data.maps(np.random.default_rng(0), offsets[-1] + 2)
    x = pair[1].view("i4")
    assert_same(reduced(x, segments=offsets), np.diff(np.append(0, x.cumsum())[offsets]))
    assert_same(reduced(pair, compose, init=(3, 5), segments=offsets), composed(pair, offsets))


def test_a_vector_of_offsets_gives_a_vector_that_follows_its_count(pool):
    rng = np.random.default_rng(0)
    x, offsets = data.anything(rng, 9000, "i4"), data.offsets(rng, 9000)
    values, bounds, guarded = pa.asarray(x), vector_of(offsets, len(offsets) + 500), Guarded()
    small = guarded.like(pa.Vector(1, "i8"), capacity=7)
    with pa.capture(lambda: [pa.reduce(values, segments=bounds, out=out) for out in (None, small)]) as graph:
        for count in (len(offsets), 0, 1, 2, 9):
            bounds.assign(offsets[:count])
            graph.replay()
            assert_same(pa.to_host(graph.result[0]), totals(x, offsets[:count]))
            assert_same(pa.to_host(small), totals(x, offsets[:count])[:7])
            assert pa.to_host(small.dropped) == max(count - 8, 0)
    guarded.assert_intact()


def test_tiles_grow_with_the_input(pool, monkeypatch):
    monkeypatch.setattr(reduce, "TILES_PER_SM", 1)
    rng = np.random.default_rng(0)
    x, offsets = data.anything(rng, 400_000, "i4"), data.offsets(rng, 400_000)
    assert_same(reduced(x, segments=offsets), np.diff(np.append(0, x.cumsum())[offsets]))


@pytest.mark.parametrize("width", [0, 1, 16, 17, 123, TILE, TILE + 1, 5 * TILE + 3])
def test_rows_of_any_width(pool, width):
    x = data.anything(np.random.default_rng(0), 9 * width, "i4").reshape(9, width)
    assert_same(reduced(x), x.sum(axis=1))
    x = mostly_finite(np.random.default_rng(1), x.size, np.dtype("f4")).reshape(x.shape)
    assert_same(pa.to_host(pa.argmin(pa.asarray(x))), position(np.argmin, x))


@pytest.mark.parametrize("dtype", data.INTEGERS)
def test_offsets_of_any_integer_type(pool, dtype):
    offsets = np.array([1, 1, 100, min(np.iinfo(dtype).max, 40_000)], dtype)
    assert reduced(np.ones(40_000, "i4"), segments=offsets).tolist() == np.diff(offsets).tolist()


@pytest.mark.parametrize(
    ("offsets", "segment"),
    [
        ([0, 9000, 20, 9000], 1),
        ([-1, 5], 0),
        ([0, 5, 9001], 1),
        ([0, 2**63 + 1], 0),
        ([*range(5000), 17, *range(5000, 9000)], 4999),
    ],
)
def test_bad_offsets_are_a_fault_and_leave_no_trace(pool, offsets, segment):
    x, guarded = pa.full(9000, 1, "i4"), Guarded()
    out = guarded.array((len(offsets) - 1,), np.dtype("i8"), 0)
    with pytest.raises(pa.DeviceFault, match=f"reduce: segment {segment} has bad offsets"):
        reduced(x, segments=np.array(offsets, "i8" if min(offsets) < 0 else "u8"), out=out)
    guarded.assert_intact()
    assert reduced(x, segments=np.array([0, 8000, 9000])).tolist() == [8000, 1000]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pa.reduce(x, "mean"), ValueError, "one of sum"),
        (lambda x: pa.reduce(x, 3), TypeError, "one of sum"),
        (lambda x: pa.reduce(x, np.add), ValueError, "needs init"),
        (lambda x: pa.reduce(x, lambda a, b: (a, b), init=0), ValueError, "returns 2 values"),
        (lambda x: pa.reduce(x, lambda a, b: a / b, init=0), TypeError, "float64 into int32"),
        (lambda x: pa.reduce(x, lambda a: a, init=0), TypeError, "2 arguments"),
        (lambda x: pa.reduce(x, init=0.5), ValueError, "init=0.5"),
        (lambda x: pa.reduce(x, init=x), TypeError, "0-d"),
        (lambda x: pa.reduce((x, x), init=(1, 2, 3)), ValueError, "each of the 2 columns"),
        (lambda x: pa.reduce(x.view("f4"), "xor"), TypeError, "float32"),
        (lambda x: pa.reduce(x, "or", dtype="f4"), TypeError, "cannot give floats"),
        (lambda x: pa.reduce(x.view("f4"), dtype="i8"), TypeError, "float32 into int64"),
        (lambda x: pa.reduce(x.view("c8")), TypeError, "complex64"),
        (lambda x: pa.reduce(x.reshape(2, 2, 2), axis=3), ValueError, "no axis 3"),
        (lambda x: pa.reduce((x, x.reshape(8, 1))), ValueError, "one shape"),
        (lambda x: pa.reduce(x.reshape(2, 4), axis=1, segments=x), ValueError, "split the first axis"),
        (lambda x: pa.reduce(x, segments=x[:0]), ValueError, "segments is empty"),
        (lambda x: pa.reduce(x, segments=x.view("f4")), TypeError, "segments has dtype float32"),
        (lambda x: pa.argmin((x, x)), TypeError, "one array"),
        (lambda x: pa.argmin(x, dtype="u4"), TypeError, "signed"),
        (lambda x: pa.argmax(pa.zeros(129), dtype="i1"), ValueError, "too narrow"),
    ],
)
def test_bad_arguments(pool, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(pa.zeros(8, "i4"))
    assert isinstance(caught.value, pa.PoolalgoError)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_past_four_billion_items(pool):
    n = 2**32 + 3
    x = pa.full(n, 1, "u1")
    assert reduced(x) == 4294967299
    assert reduced(x, segments=np.array([0, 1, n - 1, n])).tolist() == [1, n - 2, 1]
    assert reduced(x[: 2**32 + 2].reshape(2, -1)).tolist() == [2**31 + 1] * 2
    x[n - 2 :] = 2
    assert pa.to_host(pa.argmax(x)) == n - 2
