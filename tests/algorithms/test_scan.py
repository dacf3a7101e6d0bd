import itertools

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.algorithms import tiles
from tests.algorithms import data
from tests.algorithms.oracles import compose, composed, in_segments, running_sum, sums_before
from tests.algorithms.shared import Case, shared_checks
from tests.support import assert_same, on_device, vector_of

CASES = [
    Case(
        "scan",
        pa.scan,
        lambda rng, n, dtype: (data.modest(rng, n, dtype),),
        running_sum,
        dtypes=("i8", *data.NUMBERS[:2], *data.NUMBERS[3:]),
        thresholds=(768, 6144, 32 * 6144),
        in_place=lambda x: x,
        compare="close",
    ),
    Case(
        "scan_max",
        lambda x, **options: pa.scan(x, "max", **options),
        lambda rng, n, dtype: (
            np.where(rng.random(n) < np.arange(n) / 3e4, data.anything(rng, n, dtype), dtype.type(1)),
        ),
        np.maximum.accumulate,
        dtypes=("f4", "i1", "u2", "f2", "?"),
        thresholds=(12288,),
        in_place=lambda x: x,
        compare="values",
    ),
    Case(
        "scan_by_function",
        lambda rows, **options: pa.scan(rows, compose, init=(3, 5), **options),
        lambda rng, n, dtype: (data.maps(rng, n, dtype),),
        lambda rows: composed(*rows, (3, 5)),
        dtypes=("u4",),
        thresholds=(6144,),
        in_place=lambda rows: rows,
    ),
    Case(
        "scan_segments",
        lambda x, bounds, **options: pa.scan(x, segments=bounds, **options),
        lambda rng, n, dtype: (data.modest(rng, n, dtype), data.offsets(rng, n)),
        lambda x, bounds: in_segments(running_sum, x, bounds),
        dtypes=("f4", "i4", "f8", "f2", "?"),
        thresholds=(8192,),
        in_place=lambda x, bounds: x,
        compare="close",
    ),
    Case(
        "scan_segments_exclusive",
        lambda x, bounds, **options: pa.scan(x, exclusive=True, init=7, segments=bounds, dtype=x.dtype, **options),
        lambda rng, n, dtype: (data.anything(rng, n, dtype), data.offsets(rng, n, "i4")),
        lambda x, bounds: in_segments(sums_before, x, bounds),
        dtypes=("i4", "u1"),
    ),
    Case(
        "scan_rows",
        pa.scan,
        lambda rng, n, dtype: (data.modest(rng, 5 * n, dtype).reshape(n, 5),),
        running_sum,
        dtypes=("i8", "f4"),
        in_place=lambda x: x,
        compare="close",
    ),
    Case(
        "offsets",
        pa.offsets,
        lambda rng, n, dtype: (rng.integers(0, 100, n).astype(dtype),),
        lambda counts: np.array(list(itertools.accumulate(counts.tolist(), initial=0)), "i8"),
        dtypes=("i8", "i4", "u1", "?"),
        thresholds=(6144,),
        in_place=lambda counts: counts,
    ),
]
TestShared = shared_checks(CASES)


def scanned(x, *arguments, **options):
    options = {name: on_device(value) for name, value in options.items()}
    return pa.to_host(pa.scan(on_device(x), *arguments, **options))


def test_narrow_items_have_wide_sums(pool):
    assert scanned(np.array([90, 90, 90, 1], "i1"), exclusive=True).tolist() == [0, 90, 180, 270]


def test_reversed_and_broadcast_views(pool):
    assert scanned(pa.arange(1, 5)[::-1]).tolist() == [4, 7, 9, 10]
    assert scanned(pool.xp.broadcast_to(pa.full(1, 5), 1000))[-1] == 5000


@pytest.mark.parametrize(
    ("op", "ufunc", "identity"),
    [
        ("prod", np.multiply, 1),
        ("min", np.minimum, 2**63 - 1),
        ("and", np.bitwise_and, -1),
        ("or", np.bitwise_or, 0),
        ("xor", np.bitwise_xor, 0),
    ],
)
def test_an_exclusive_scan_starts_from_the_identity_or_init(pool, op, ufunc, identity):
    x = data.anything(np.random.default_rng(0), 5000, "i8") | 1
    for init, first in ((None, identity), (-6, -6), (pa.full((), 9), 9)):
        assert_same(scanned(x, op, exclusive=True, init=init), ufunc.accumulate(np.concatenate([[first], x[:-1]])))


def test_zeros_keep_their_sign(pool):
    x = np.array([-0.0, -0.0, 0.0])
    assert_same(scanned(x), x)
    assert_same(scanned(x, exclusive=True), np.array([0.0, -0.0, -0.0]))


@pytest.mark.parametrize("width", [0, 1, 2, 31, 128, 4097, 20_000])
def test_rows_of_any_width(pool, width):
    x = data.anything(np.random.default_rng(0), 3 * width, "i8").reshape(3, width)
    assert_same(scanned(x), running_sum(x))


def test_rows_with_positions_of_64_bits(pool, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_NARROW_COUNT", 0)
    x = np.arange(9000).reshape(-1, 45)
    assert_same(scanned(x), running_sum(x))


def test_a_function_keeps_its_order_across_many_tiles_and_segments(pool):
    a, b = data.maps(np.random.default_rng(0), 280_000, "u4")
    assert_same(scanned((a, b), compose, init=(3, 5)), composed(a, b, (3, 5)))
    parts = [composed(a[part], b[part], (3, 5)) for part in (slice(0, 9), slice(9, 270_000), slice(270_000, None))]
    expected = tuple(map(np.concatenate, zip(*parts, strict=True)))
    assert_same(scanned((a, b), compose, init=(3, 5), segments=np.array([0, 9, 270_000, 280_000])), expected)


def test_a_float_sum_has_the_same_bits_on_every_run(pool):
    x = np.random.default_rng(0).standard_normal(600_000, "f4")
    first = scanned(x)
    for again in (x, x, vector_of(x, 6_000_000)):
        assert_same(scanned(again), first)


def test_offsets_from_a_vector_serve_as_segments(pool):
    for counts, expected in (([2, 0, 3], [1, 2, 1, 2, 3, 1]), ([], [1] * 6)):
        bounds = pa.offsets(vector_of(np.array(counts, "i8"), 50))
        assert scanned(np.ones(6, "i8"), segments=bounds).tolist() == expected


def test_items_outside_all_segments_keep_their_bits(pool):
    x = data.anything(np.random.default_rng(0), 20_000, "f2")
    for bounds in ([0], [20_000], [9000, 9000, 9000]):
        assert_same(scanned(x, segments=np.array(bounds)), x)


@pytest.mark.parametrize("bounds", [[0, 5, 3, 6], [-1, 6], [0, 7], [0, 2**40, 6]])
def test_bad_offsets_are_a_fault_and_the_next_call_is_right(pool, bounds):
    with pytest.raises(pa.DeviceFault, match="bad offsets"):
        scanned(np.arange(6), segments=np.array(bounds))
    assert scanned(np.arange(6), segments=np.array([0, 6])).tolist() == [0, 1, 3, 6, 10, 15]


def test_a_negative_count_is_a_fault_and_counts_as_zero(pool):
    result = pa.offsets(pa.asarray(np.array([2, -3, 1])))
    with pytest.raises(pa.DeviceFault, match="-3"):
        pa.to_host(result)
    assert pa.to_host(result).tolist() == [0, 2, 2, 3]


def test_offsets_take_their_dtype_from_out(pool):
    assert_same(pa.to_host(pa.offsets(pa.arange(4), out=pa.empty(5, "i4"))), np.array([0, 0, 1, 3, 6], "i4"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pa.scan(x, "mean"), pa.ArgumentError, "op is 'mean'"),
        (lambda x: pa.scan(x, np.add), pa.ArgumentError, "needs init"),
        (lambda x: pa.scan(x, exclusive="no"), pa.ArgumentTypeError, "exclusive is 'no'"),
        (lambda x: pa.scan(x, init=0.5), pa.ArgumentError, "init=0.5"),
        (lambda x: pa.scan(x.reshape(1, 2, 3), axis=-4), pa.ArgumentError, "no axis -4"),
        (lambda x: pa.scan(x.reshape(2, 3), segments=x), pa.ArgumentError, "split only a 1-D array"),
        (lambda x: pa.scan(x, segments=pa.zeros(2, "f4")), pa.ArgumentTypeError, "segments has dtype float32"),
        (lambda x: pa.scan(x[:-1], out=x[1:]), pa.ArgumentError, "overlap"),
        (lambda x: pa.offsets(pa.zeros(2, "f4")), pa.ArgumentTypeError, "counts has dtype float32"),
        (lambda x: pa.offsets(x, dtype="f8"), pa.ArgumentTypeError, "integer type"),
        (lambda x: pa.offsets(x, out=pa.empty(6, "i8")), pa.ArgumentError, r"needs \(7,\)"),
    ],
)
def test_bad_arguments(pool, call, error, message):
    with pytest.raises(error, match=message):
        call(pa.arange(6))


@pytest.mark.gpu
def test_a_float_sum_repeats_with_every_multiprocessor_busy(pool):
    x = pool.xp.sin(pa.arange(2**25 + 5, dtype="f4"))
    first = pa.scan(x)
    assert pool.xp.allclose(first, pool.xp.cumsum(x, dtype="f8"), atol=1, rtol=1e-4)
    for again in (x, x, pa.Vector.wrap(x, pa.full((), len(x), "i8"))):
        assert pool.xp.array_equal(pa.scan(again, out=pa.empty(len(x), "f4")), first)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_past_2_to_the_32(pool):
    n = 2**32 + 3
    x = pa.full(n, 1, "u1")
    assert pa.to_host(pa.scan(x, dtype="u1")[-5:]).tolist() == [255, 0, 1, 2, 3]
    pa.scan(x, segments=pa.asarray(np.array([0, 2**31 + 7, n - 2, n])), out=x)
    assert pa.to_host(x[-3:]).tolist() == [(n - 2 - 2**31 - 7) % 256, 1, 2]
