import numpy as np
import pytest

import poolalgo as pa
from tests.algorithms.shared import Case, shared_checks
from tests.support import assert_same


def expanded(counts):
    pairs = [(owner, rank) for owner, count in enumerate(counts.tolist()) for rank in range(count)]
    return tuple(np.array(pairs, "i8").reshape(-1, 2).T)


CASES = [
    Case(
        "expand",
        lambda counts, **options: pa.expand(counts, 60_000, **options),
        lambda rng, n, dtype: ((rng.random(n) ** 12 * 60).astype(dtype),),
        expanded,
        dtypes=("i8", "u1", "?"),
        thresholds=(2048,),
    )
]
TestShared = shared_checks(CASES)


@pytest.mark.parametrize(
    "counts",
    [[50_000], [0] * 9000 + [3] + [0] * 9000 + [5000, 1, 0], [0] * 100, [1] * 4096, [2047, 1, 2049]],
    ids=["one", "gaps", "zeros", "ones", "tile-ends"],
)
def test_lopsided_counts_that_just_fit(pool, counts):
    counts = np.array(counts)
    assert_same(pa.to_host(pa.expand(pa.asarray(counts), counts.sum())), expanded(counts))


def test_overflow_keeps_the_first_items(pool):
    owner, rank = pa.expand(pa.asarray(np.array([2, 2**40, 1])), 5)
    with pytest.raises(pa.CapacityError, match="expand"):
        pa.to_host(owner)
    assert [x.tolist() for x in pa.to_host((owner, rank, owner.dropped))] == [
        [0, 0, 1, 1, 1],
        [0, 1, 0, 1, 2],
        2**40 - 2,
    ]


def test_a_negative_count_is_a_fault(pool):
    owner, _ = pa.expand(pa.asarray(np.array([2, -3, 1])), 5)
    with pytest.raises(pa.DeviceFault, match="a count is -3"):
        pa.to_host(owner)
    assert pa.to_host(owner).tolist() == [0, 0, 2]


def test_one_vector_of_narrow_columns_as_out(pool):
    out = pa.expand(pa.arange(4), 10, out=pa.Vector(10, ("i4", "i4")))
    assert [x.tolist() for x in pa.to_host(out)] == [[1, 2, 2, 3, 3, 3], [0, 0, 1, 0, 1, 2]]


def test_refusals(pool):
    with pytest.raises(pa.ArgumentTypeError, match="counts has dtype float32"):
        pa.expand(pa.zeros(3, "f4"), 5)
    with pytest.raises(pa.ArgumentError, match="capacity is -1"):
        pa.expand(pa.arange(3), -1)
    with pytest.raises(pa.ArgumentTypeError, match="must be a Vector"):
        pa.expand(pa.arange(3), 5, out=(pa.empty(5, "i8"), pa.empty(5, "i8")))


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_past_31_bits(pool):
    n = 2**31 + 5
    counts = pa.zeros(n, "u1")  # Its offsets alone take 16 GiB.
    pa.scatter(2, pa.asarray(np.array([1, n - 1])), out=counts)
    assert pa.to_host(pa.expand(counts, 4)[0]).tolist() == [1, 1, n - 1, n - 1]
