import numpy as np
import pytest
from scipy import stats

import poolalgo as pa
from tests.algorithms import data
from tests.algorithms.shared import Case, shared_checks
from tests.support import assert_same, vector_of


def one_weight_a_row(rng, n, dtype):
    return (np.eye(5)[rng.integers(0, 5, n)] * rng.integers(1, 99, (n, 1))).astype(dtype), pa.Random(0)


CASES = [
    Case(
        "sample",
        lambda weights, random, **options: pa.sample(weights, random, 2, **options),
        one_weight_a_row,
        lambda weights, random: np.stack([weights.astype("f8").argmax(1)] * 2, 1),
        dtypes=(*data.FLOATS, "i8", "?"),
    )
]
TestShared = shared_checks(CASES)


@pytest.mark.parametrize("scale", [1, 1e-320, 1e300])
def test_draws_follow_the_weights(pool, scale):
    weights = np.array([[1, 0, 2, 3, 0, 10], [0, 0, 1, 1, 1, 1]])
    for row, drawn in zip(
        weights, pa.to_host(pa.sample(pa.asarray(weights * scale), pa.Random(1), 20_000)), strict=True
    ):
        counts = np.bincount(drawn, minlength=6)
        assert not counts[row == 0].any()
        assert stats.chisquare(counts[row > 0], 20_000 * row[row > 0] / row.sum()).pvalue > 1e-3


def test_a_draw_is_the_generators_next_64_bits(pool):
    """So both back ends, and every round of a graph, give the numbers that eager calls do."""
    weights, random, twin = np.random.default_rng(0).integers(0, 9, 5000), pa.Random(7), pa.Random(7)
    given, sums = vector_of(weights, 9000), weights.cumsum()
    graph = pa.capture(lambda: pa.sample(given, random, 300))
    for _ in range(3):
        graph.replay()
        points = pa.to_host(twin.integers(2**64, size=300, dtype="u8")).astype(object) * int(sums[-1]) >> 64
        assert_same(pa.to_host(graph.result), sums.searchsorted(points.astype("i8"), "right"))


def test_a_weight_of_zero_is_never_drawn(pool):
    rng = np.random.default_rng(0)
    weights = rng.random(10**6, "f4") * (rng.random(10**6) < 0.5)
    assert weights[pa.to_host(pa.sample(pa.asarray(weights), pa.Random(1), 10**6))].all()


def test_shapes(pool):
    for shape, expected in (((5,), (1,)), ((4, 5), (4, 1)), ((2, 3, 5), (2, 3, 1)), ((0, 5), (0, 1))):
        assert pa.sample(pa.full(shape, 1.0), pa.Random(1)).shape == expected
    assert pa.sample(pa.full(5, 1.0), pa.Random(1), 0, dtype="u1").dtype == "u1"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([1, -1e-9], "negative"),
        ([1, np.nan], "NaN"),
        ([np.inf, 1], "infinite"),
        ([1e308] * 2, "overflows"),
        ([0, -0.0], "no weight"),
    ],
)
def test_bad_rows_are_faults(pool, row, message):
    drawn = pa.sample(pa.asarray(np.array([[0, 1], row])), pa.Random(1))
    with pytest.raises(pa.DeviceFault, match=f"row 1 has .*{message}"):
        pa.to_host(drawn)
    assert pa.to_host(drawn).tolist() == [[1], [0]]


def test_an_empty_vector_is_a_fault(pool):
    with pytest.raises(pa.DeviceFault, match="no weight"):
        pa.to_host(pa.sample(pa.Vector(9, "f4"), pa.Random(1)))


def test_bad_arguments(pool):
    with pytest.raises(pa.ArgumentTypeError, match=r"give a poolalgo\.Random"):
        pa.sample(pa.zeros(3), np.random.default_rng())
    with pytest.raises(pa.ArgumentError, match="n is -1"):
        pa.sample(pa.zeros(3), pa.Random(1), -1)
