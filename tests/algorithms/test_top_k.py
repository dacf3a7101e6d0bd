import numpy as np
import pytest

import poolalgo as pa
from poolalgo.algorithms import top_k
from tests.algorithms import data
from tests.algorithms.oracles import stable_order
from tests.algorithms.shared import Case, each, leaves, shared_checks
from tests.support import assert_same, on_device, vector_of


def best(keys, k, largest=True):
    shape = leaves(keys)[0].shape
    if len(shape) == 1:
        order = stable_order(keys, largest)[:k]
    else:
        rows = [stable_order(each(lambda x, row=row: x[row], keys), largest)[:k] for row in range(shape[0])]
        order = np.array(rows, "i8").reshape(shape[0], min(k, shape[1]))
    return each(lambda column: np.take_along_axis(column, order, -1), keys), order


def check(keys, k, largest=True):
    assert_same(pa.to_host(pa.top_k(on_device(keys), k, largest=largest)), best(keys, k, largest))


def case(name, k, make, largest=True, **options):
    return Case(
        name,
        lambda keys, **options: pa.top_k(keys, k, largest=largest, **options),
        make,
        lambda keys: best(keys, k, largest),
        **options,
    )


CASES = [
    case(
        "top_k",
        100,
        lambda rng, n, dtype: (data.few(rng, n, dtype, 300),),
        dtypes=("f4", *data.INTEGERS, *data.FLOATS[1:], "?"),
        thresholds=tuple(top_k.BLOCK_SHAPES),
    ),
    case("top_k-rows", 3, lambda rng, n, dtype: (data.few(rng, n * 5, dtype).reshape(n, 5),), False, dtypes=("f4",)),
    case("top_k-by-sorting", 1100, lambda rng, n, dtype: (data.few(rng, n, dtype, 300),), dtypes=("u4",)),
]
TestShared = shared_checks(CASES)


@pytest.fixture
def trees(pool, monkeypatch):
    """Small inputs take the path of large ones."""
    monkeypatch.setattr(top_k, "MAX_ITEMS_FOR_ONE_LAUNCH", 0)


def patterns(n):
    rng, ramp = np.random.default_rng(n), np.arange(n, dtype="f4")
    yield from (rng.random(n, "f4"), ramp, -ramp, ramp % 33, 1 + rng.integers(0, 4, n).astype("f4") * 2**-23)
    yield from (np.full(n, value, "f4") for value in (0.5, np.nan, -np.inf))


@pytest.mark.usefixtures("trees")
@pytest.mark.parametrize(
    ("n", "k"),
    [(300_001, 1), (40_003, 8), (140_001, 100), (16_385, 512), (20_001, 513), (20_001, 1024), (70_001, 1025)],
)
def test_keys_of_any_spread(n, k):
    for keys in patterns(n):
        for largest in (True, False):
            order = np.argsort(-keys if largest else keys, kind="stable")[:k]
            assert_same(pa.to_host(pa.top_k(pa.asarray(keys), k, largest=largest)), (keys[order], order))


@pytest.mark.usefixtures("trees")
@pytest.mark.parametrize(
    ("shape", "k"),
    [
        *(((9, 64), 64), ((300, 123), 5), ((7, 4096), 8), ((5, 9001), 3), ((3, 2000), 1500), ((2, 66_001), 1025)),
        *(((3, 200), 32), ((3, 200), 33), ((3, 1100), 128), ((3, 1100), 129), ((150, 1100), 70)),
    ],
)
def test_rows(shape, k):
    keys = data.few(np.random.default_rng(0), shape[0] * shape[1], "f4", 500).reshape(shape)
    expected = best(keys, k)
    assert_same(pa.to_host(pa.top_k(pa.asarray(keys), k)), expected)
    assert_same(pa.to_host(pa.top_k(vector_of(keys, shape[0] + 2), k)), expected)


@pytest.mark.parametrize("k", [100, 1025])
@pytest.mark.parametrize("count", [0, 7, 1500, 20_001])
def test_a_large_vector_that_holds_few_keys(pool, k, count):
    keys = data.few(np.random.default_rng(0), count, "f4", 3)
    assert_same(pa.to_host(pa.top_k(vector_of(keys, 600_000), k)), best(keys, k))


@pytest.mark.parametrize("shape", [(0,), (5,), (2, 5), (0, 5), (2, 0)])
@pytest.mark.parametrize("k", [0, 1, 5, 6, 10**12])
def test_any_k(pool, shape, k):
    check(np.random.default_rng(0).random(shape, "f4"), k)


@pytest.mark.parametrize("dtype", ["f4", "i4", "f2", "u1", "?"])
def test_a_few_of_short_rows(pool, dtype):
    rng = np.random.default_rng(0)
    limits = {"i4": (-(2**31), 2**31 - 1), "u1": (0, 255), "?": (0, 1)}.get(dtype, (np.nan, -np.inf))
    for width, k in [(1, 8), (33, 16), (64, 1), (64, 17), (65, 8), (255, 3), (256, 8), (256, 9), (257, 8)]:
        keys = data.few(rng, 9 * width, dtype, 40).reshape(9, width)
        keys[0], keys[1] = limits  # These tie with what lies past the end, and with what has been taken.
        for largest in (True, False):
            check(keys, k, largest)
            found = pa.top_k(vector_of(keys[2, : width // 8], width), k, largest=largest)
            assert_same(pa.to_host(found), best(keys[2, : width // 8], k, largest))
    keys = rng.permutation(9000 * 40).astype("f4").reshape(9000, 40)  # More rows than the grid has warps.
    assert_same(pa.to_host(pa.top_k(pa.asarray(keys), 4)[1]), np.argsort(-keys)[:, :4])


def test_ties_zeros_and_nans(pool):
    assert pa.to_host(pa.top_k(pa.asarray(np.array([7, 3, 7, 3, 7], "f4")), 4)[1]).tolist() == [0, 2, 4, 1]
    keys = np.array([0.0, -0.0, 0.0, -np.nan, -1.0, np.inf, np.nan], "f4")
    for largest, order in ((True, [3, 6, 5, 0, 1]), (False, [4, 0, 1, 2, 5])):
        assert_same(pa.to_host(pa.top_k(pa.asarray(keys), 5, largest=largest)), (keys[order], np.array(order)))


def test_a_tuple_of_keys(pool):
    rng = np.random.default_rng(0)
    check((data.few(rng, 3000, "u4", 2), data.few(rng, 3000, "f4")), 700)


def test_a_vector_keeps_its_own_best(pool):
    keys = np.random.default_rng(0).random(3000, "f4")
    kept = vector_of(keys, 4000)
    result = pa.top_k(kept, 10, out=(kept, pa.Vector(10, "i4")))
    expected, order = best(keys, 10)
    assert_same(pa.to_host(result), (expected, order.astype("i4")))


def test_refusals(pool):
    x = pa.zeros(300, "f4")
    for error, message, call in [
        (pa.ArgumentError, "k is -1", lambda: pa.top_k(x, -1)),
        (pa.ArgumentTypeError, "k is a float", lambda: pa.top_k(x, 2.0)),
        (pa.ArgumentTypeError, "largest is 'no'", lambda: pa.top_k(x, 2, largest="no")),
        (pa.ArgumentError, "no axis 1", lambda: pa.top_k(x, 2, axis=1)),
        (pa.ArgumentTypeError, "complex64", lambda: pa.top_k(pa.zeros(3, "c8"), 2)),
        (pa.ArgumentError, "could reach 299", lambda: pa.top_k(x, 2, out=(None, pa.empty(2, "u1")))),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("k", [100, 1025])
def test_past_32_bits(pool, k):
    n = 2**32 + 5
    keys = pa.scatter(
        pa.asarray(np.array([9, 8, 9], "u1")), pa.asarray(np.array([n - 1, 1, 2**31])), out=pa.zeros(n, "u1")
    )
    found, indices = pa.to_host(pa.top_k(keys, k))
    assert found.tolist() == [9, 9, 8] + [0] * (k - 3)
    assert indices.tolist() == [2**31, n - 1, 1, 0, *range(2, k - 2)]
