import itertools
from fractions import Fraction

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.algorithms import radix_select
from tests.algorithms import data
from tests.algorithms.oracles import in_order
from tests.algorithms.shared import Case, each, shared_checks
from tests.support import assert_same, on_device, on_gpu, vector_of


def kth_of_rows(keys, k):
    return np.array([in_order(row)[k] for row in keys], keys.dtype)


def largest_share(weights, p):
    """In exact arithmetic, but for the product with `p`."""
    exact = [Fraction(weight) for weight in weights.astype("f8").tolist()]
    order, mask = sorted(range(len(exact)), key=exact.__getitem__, reverse=True), np.zeros(len(exact), bool)
    wanted = sum(exact) if p == 1 else Fraction(float(sum(exact)) * float(p))
    for at, before in zip(order, itertools.accumulate(map(exact.__getitem__, order), initial=0), strict=False):
        mask[at] = before < wanted or (before == 0 < exact[at] and p > 0)
    return mask


def shares_of_rows(weights, p):
    return np.array(list(map(largest_share, weights, np.broadcast_to(p, len(weights)))), bool).reshape(weights.shape)


def weights_of(rng, shape, dtype):
    """With ties and zeros."""
    return (rng.integers(0, 40, shape) * (rng.choice([1, 1 / 64], shape) if data.is_float(dtype) else 1)).astype(dtype)


CASES = [
    Case(
        "kth_value-rows",
        lambda keys, **options: pa.kth_value(keys, 2, **options),
        lambda rng, n, dtype: (data.few(rng, 5 * n, dtype).reshape(n, 5),),
        lambda keys: kth_of_rows(keys, 2),
        dtypes=("f4", "i2"),
        compare="values",
    ),
    Case(
        "kth_value",
        pa.kth_value,
        lambda rng, n, dtype: (data.anything(rng, n + 1, dtype), np.array(n // 3)),
        lambda keys, k: in_order(keys)[k],
        dtypes=data.NUMBERS,
        thresholds=(63, 127, 1023, 16383, 2 * radix_select.MIN_BLOCK_ITEMS),
        rows=(),
        compare="values",
    ),
    Case(
        "top_p",
        lambda weights, **options: pa.top_p(weights, 0.7, **options),
        lambda rng, n, dtype: (weights_of(rng, n, dtype),),
        lambda weights: largest_share(weights, 0.7),
        dtypes=(*data.FLOATS, "i8", "u1", "?"),
        thresholds=(64, 128, 1024, 16384),
    ),
    Case(
        "top_p-rows",
        pa.top_p,
        lambda rng, n, dtype: (weights_of(rng, (n, 3), dtype), rng.choice([0, 0.25, 0.5, 0.9, 1], n)),
        shares_of_rows,
        dtypes=("f4",),
        rows=(0, 1),
    ),
]
TestShared = shared_checks(CASES)


@pytest.fixture(params=[False, True], ids=["a-block-a-row", "shared-rows"])
def either_strategy(request, monkeypatch, pool):
    monkeypatch.setattr(radix_select, "MIN_BLOCK_ITEMS", 500 if request.param else 2**40)


@pytest.mark.usefixtures("either_strategy")
@pytest.mark.parametrize("dtype", ["f8", "i8", "f4", "u2"])
def test_keys_of_any_spread(dtype):
    rng, shape = np.random.default_rng(0), (3, 20_000)
    for keys in (rng.random(shape) * 999, np.ones(shape), rng.integers(0, 3, shape), np.arange(60_000).reshape(shape)):
        given, expected = vector_of(keys.astype(dtype), 4), np.sort(keys.astype(dtype))
        for k in (0, 7777, 19_999):
            assert_same(pa.to_host(pa.kth_value(given, k)), expected[:, k])


@pytest.mark.usefixtures("either_strategy")
@pytest.mark.parametrize("n", [50, 400, 9000])
def test_tuples_of_keys(n):
    rng = np.random.default_rng(0)
    keys = data.few(rng, n, "u1", 3), data.few(rng, n, "f8"), data.anything(rng, n, "i4")
    expected = in_order(keys)
    for k in (0, n // 7, n - 1):
        found = pa.to_host(pa.kth_value(vector_of(keys, 2 * n), k))
        assert_same(found, each(lambda column, k=k: column[k], expected), "values")


def test_rows_of_more_axes(pool):
    keys = np.random.default_rng(0).random((3, 4, 9))
    assert_same(pa.to_host(pa.kth_value(vector_of(keys, 5), 4)), np.median(keys, -1))
    p = np.linspace(0, 1, 12).reshape(3, 4)
    expected = shares_of_rows(keys.reshape(12, 9), p.ravel()).reshape(keys.shape)
    assert_same(pa.to_host(pa.top_p(vector_of(keys, 5), vector_of(p, 4))), expected)


@pytest.mark.usefixtures("either_strategy")
@pytest.mark.parametrize("capacity", [9, 9000])
def test_a_k_past_the_count_is_a_fault(capacity):
    keys = vector_of(np.arange(1, 6), capacity)
    for k, shown in ((5, 5), (pa.full((), -1), -1), (keys.count, 5)):
        found = pa.kth_value(keys, k)
        with pytest.raises(pa.DeviceFault, match=f"index {shown} .* length 5"):
            pa.to_host(found)
        assert pa.to_host(found) == 0
    assert pa.to_host(pa.kth_value(keys, pa.mapped(lambda count: count // 2, keys.count))) == 3


@pytest.mark.usefixtures("either_strategy")
@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("n", [90, 3000])
def test_weights_of_any_spread(dtype, n):
    rng = np.random.default_rng(0)
    tiny = float(np.ones(1, f"u{np.dtype(dtype).itemsize}").view(dtype)[0])
    rows = [
        np.exp(rng.normal(size=n) * 2),
        np.ones(n),
        rng.integers(0, 9, n) * tiny,
        np.zeros(n),
        2.0 ** -(np.arange(n) % 40),
    ]
    weights = np.array(rows).astype(dtype)
    for p in (0, 2.0**-70, 0.3, 0.9, 1):
        expected = shares_of_rows(weights, p)
        assert_same(pa.to_host(pa.top_p(pa.asarray(weights), p)), expected)


def test_equal_weights_are_kept_from_the_left(pool):
    for tenths in range(11):
        assert pa.to_host(pa.top_p(pa.full(10, 1.0), pa.full((), tenths / 10))).tolist() == [
            i < tenths for i in range(10)
        ]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("bad", [-1e-30, np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("repeats", [1, 100, 10_000])
def test_a_bad_weight_is_a_fault(pool, dtype, bad, repeats):
    mask = pa.top_p(pa.asarray(np.tile(np.array([[-0.0, 1, 2], [1, bad, 2]], dtype), repeats)), 1)
    with pytest.raises(pa.DeviceFault, match="row 1 has a weight that is negative"):
        pa.to_host(mask)
    assert pa.to_host(mask).tolist() == [[False, True, True] * repeats, [False] * 3 * repeats]


def test_a_bad_p_on_the_device_is_a_fault(pool):
    with pytest.raises(pa.DeviceFault, match="p of row 1"):
        pa.to_host(pa.top_p(*on_device((np.ones((2, 3)), np.array([0.5, 1.5])))))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pa.kth_value(x, 3), pa.ArgumentError, "there are 3 keys"),
        (lambda x: pa.kth_value(x, -1), pa.ArgumentError, "k is -1"),
        (lambda x: pa.kth_value(x, 0.5), pa.ArgumentTypeError, "k is a float"),
        (lambda x: pa.kth_value(x, pa.zeros(())), pa.ArgumentTypeError, "k has dtype float64"),
        (lambda x: pa.top_p(x, 1.5), pa.ArgumentError, "between 0 and 1"),
        (lambda x: pa.top_p(x, np.nan), pa.ArgumentError, "between 0 and 1"),
        (lambda x: pa.top_p(x, x), pa.ArgumentError, "one for each row"),
        (lambda x: pa.top_p(x, x[0]), pa.ArgumentError, "equally long"),
        (lambda x: pa.top_p((x, x), 0.5), pa.ArgumentTypeError, "2 columns"),
    ],
)
def test_bad_arguments(pool, call, error, message):
    with pytest.raises(error, match=message):
        call(pa.zeros((2, 3)))


def test_long_rows(pool):
    rng, n = np.random.default_rng(0), 1 << (22 if on_gpu() else 12)
    keys = rng.random(n)
    assert pa.to_host(pa.kth_value(pa.asarray(keys), n // 2)) == np.partition(keys, n // 2)[n // 2]
    for rows in (1, 8, 256):
        weights = rng.integers(0, 1000, (rows, n // rows))
        order, expected = np.argsort(-weights, kind="stable"), np.empty(weights.shape, bool)
        ordered = np.take_along_axis(weights, order, 1)
        np.put_along_axis(expected, order, ordered.cumsum(1) - ordered < 0.6 * weights.sum(1, keepdims=True), 1)
        assert_same(pa.to_host(pa.top_p(pa.asarray(weights.astype("f4")), 0.6)), expected)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_past_32_bits(pool):
    keys = pa.zeros(2**32 + 9, "u1")
    keys[:3] = 7
    assert pa.to_host((pa.kth_value(keys, 2**32 + 5), pa.kth_value(keys, 2**32 + 6))) == (0, 7)
