import numpy as np
import pytest

import poolalgo as pa
from tests.support import assert_same


def top_k(n, **options):
    return pa.top_k(pa.arange(n + 1), 2, **options)[1]


# For each algorithm: a call whose indices or counts reach n, and what they are.
CALLS = {
    "argsort": (lambda n, **options: pa.argsort(pa.arange(n, -1, -1), **options), lambda n: range(n, -1, -1)),
    "top_k": (top_k, lambda n: [n, n - 1]),
    "searchsorted": (
        lambda n, **options: pa.searchsorted(pa.arange(n), pa.arange(n + 1), **options),
        lambda n: range(n + 1),
    ),
    "owners": (lambda n, **options: pa.expand(pa.full(n + 1, 1), n + 1, **options)[0], lambda n: range(n + 1)),
    "ranks": (lambda n, **options: pa.expand(pa.full(1, n + 1), n + 1, **options)[1], lambda n: range(n + 1)),
    "unique": (lambda n, **options: pa.unique(pa.zeros(n, "i8"), return_counts=True, **options)[1], lambda n: [n]),
    "run_length_encode": (lambda n, **options: pa.run_length_encode(pa.zeros(n, "i8"), **options)[1], lambda n: [n]),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [None, "u1", np.int32])
def test_dtype_is_that_of_the_indices_or_counts(pool, name, dtype):
    call, expected = CALLS[name]
    assert_same(pa.to_host(call(255, dtype=dtype)), np.array(expected(255), dtype or "i8"))


@pytest.mark.parametrize("name", CALLS)
def test_a_dtype_that_could_lose_a_value_is_refused(pool, name):
    call, _ = CALLS[name]
    with pytest.raises(pa.ArgumentError, match=r"dtype is uint8.*could reach 256"):
        call(256, dtype="u1")
    with pytest.raises(pa.ArgumentTypeError, match="use an integer type"):
        call(5, dtype="f8")


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2"])
@pytest.mark.parametrize("n", [300, 70_000])
def test_bins_and_offsets_take_any_integer_type_and_wrap(pool, dtype, n):
    """They seldom come near the most that the input's size allows, so that is no reason to refuse a type."""
    values, counts = np.minimum(np.arange(n), 2), np.array([1, 1, n - 2])
    x, edges = pa.asarray(values), pa.arange(4)
    for result, expected in [
        (pa.bincount(x, 3, dtype=dtype), counts),
        (pa.bincount(x, 30_000, dtype=dtype)[:3], counts),
        (pa.bincount(x, 3, weights=x, dtype=dtype), counts * [0, 1, 2]),
        (pa.histogram(x, 3, (0, 3), dtype=dtype), counts),
        (pa.histogram(x, edges, out=pa.empty(3, dtype)), counts),
        (pa.offsets(x, dtype=dtype), np.append(0, values.cumsum())),
    ]:
        assert_same(pa.to_host(result), expected.astype(dtype))


def test_dtype_and_out_must_agree(pool):
    with pytest.raises(pa.ArgumentTypeError, match="int64"):
        pa.argsort(pa.arange(3), dtype="i4", out=pa.empty(3, "i8"))


def test_unique_takes_a_dtype_only_for_counts(pool):
    with pytest.raises(pa.ArgumentError, match="return_counts=True"):
        pa.unique(pa.arange(3), dtype="i4")
