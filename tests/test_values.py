"""Values and dtypes at the edges, which cross several calls. The oracles are Python's exact integers and NumPy."""

import bisect
import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import poolalgo as pa
from tests.support import assert_same, on_device, vector_of

pytestmark = pytest.mark.usefixtures("pool")

UNSIGNED = np.array([0, 5, *(2**60 + n for n in range(50)), 2**63, 2**64 - 1], "u8")
SIGNED = np.array([-(2**63), -1, 0, 6, 2**60 + 17, 2**60 + 18, 2**63 - 1], "i8")
MIXED = [(UNSIGNED, SIGNED), (SIGNED, UNSIGNED), (UNSIGNED, np.array([-128, -1, 0, 5, 127], "i1"))]


@pytest.mark.parametrize(("a", "b"), MIXED)
def test_uint64_and_signed_integers_are_compared_exactly(a, b):
    for side, search in (("left", bisect.bisect_left), ("right", bisect.bisect_right)):
        expected = [search(a.tolist(), query) for query in b.tolist()]
        assert pa.to_host(pa.searchsorted(vector_of(a, 99), pa.asarray(b), side=side)).tolist() == expected
        assert pa.to_host(pa.searchsorted(on_device((a, a)), on_device((b, b)), side=side)).tolist() == expected
    edges, counts = a.tolist(), [0] * (len(a) - 1)
    for value in b.tolist():
        if edges[0] <= value <= edges[-1]:
            counts[min(bisect.bisect_right(edges, value), len(counts)) - 1] += 1
    assert pa.to_host(pa.histogram(*on_device((b, a)))).tolist() == counts
    less = pa.transform(lambda x, y: x < y, *on_device((a.repeat(len(b)), np.tile(b, len(a)))))
    assert pa.to_host(less).tolist() == [x < y for x in a.tolist() for y in b.tolist()]


def test_masked_data_is_refused_and_big_endian_data_converted():
    v, masked, swapped = pa.Vector(9, "i4"), np.ma.array([1, 2], "i4", mask=[0, 1]), np.array([1, 2], ">i4")
    for call in (v.extend, v.assign, pa.copy, pa.asarray):
        with pytest.raises(pa.ArgumentError, match="masked"):
            call(masked)
    v.extend(swapped)
    assert_same(pa.to_host((v, pa.copy(swapped))), (np.array([1, 2], "i4"),) * 2)


@pytest.mark.parametrize("source", ["f2", ml_dtypes.bfloat16, "f4", "f8"])
@pytest.mark.parametrize("target", ["f2", ml_dtypes.bfloat16, "f4", "f8"])
def test_a_nan_keeps_its_sign_from_type_to_type(source, target):
    x = pa.asarray(np.array([-np.nan, np.nan, -0.0, 1], "f4").astype(source))
    three = np.dtype(target).type(3)
    signed = pa.transform(lambda x: (np.copysign(three, x.astype(target)), np.copysign(np.float32(3), x)), x)
    assert [column.tolist() for column in pa.to_host(signed)] == [[-3, 3, -3, 3]] * 2
    assert np.signbit(pa.to_host(pa.copy(x, out=pa.empty(4, target)))).tolist() == [True, False, True, False]


@pytest.mark.parametrize("arguments", [(-3, 3, 1, "u4"), (256, 300, 1, "u1"), (0, 999, 200, "i1"), (0, -9, -1, "u8")])
def test_arange_refuses_what_numpy_refuses(arguments):
    with pytest.raises(OverflowError):
        np.arange(*arguments[:3], dtype=arguments[3])
    with pytest.raises(pa.ArgumentError, match="no value of"):
        pa.arange(*arguments)
    assert_same(pa.to_host(pa.arange(9, 0, -2, "u1")), np.arange(9, 0, -2, "u1"))


def test_a_vector_of_rows_can_be_spelled_and_copied_by_its_dtype():
    rows = np.arange(6, dtype="f4").reshape(2, 3)
    for dtype, data in (("(3,)f4", rows), (("(3,)f4", "i8"), (rows, np.arange(2)))):
        first = pa.Vector(4, dtype)
        first.extend(data)
        second = pa.Vector(9, first.dtype)
        second.extend(first)
        assert_same(pa.to_host(second), data)
    assert first[0].dtype == np.float32 and pa.Vector(1, pa.empty(1, first[0].dtype).dtype).data.shape == (1,)


@pytest.mark.parametrize("data", [np.arange(3), (np.ones((3, 2), "f4"), np.ones(3, ml_dtypes.bfloat16))])
def test_a_vector_is_pickled_whole(data):
    v = vector_of(data, 4, on_overflow="drop")
    v.extend(data)
    for clone in (pickle.loads(pickle.dumps(v)), copy.deepcopy(v)):
        assert_same(pa.to_host((clone, clone.dropped)), pa.to_host((v, v.dropped)))
        clone.extend(data)
        assert (clone.capacity, *pa.to_host((clone.dropped, v.dropped))) == (4, 5, 2)
    copy.copy(v).clear()
    assert pa.to_host(v.count) == 0


@pytest.mark.parametrize("n", [300, 20_000, 1_200_000])
@pytest.mark.parametrize(("dtype", "bits"), [("i8", 20), ("i4", 31), ("i2", 9)])
def test_bits_may_be_promised_for_signed_keys(n, dtype, bits):
    keys = np.random.default_rng(n).integers(0, 2**bits, n).astype(dtype)
    assert_same(pa.to_host(pa.sort(pa.asarray(keys), bits=bits, descending=True)), np.sort(keys)[::-1])
    assert_same(pa.to_host(pa.argsort(pa.asarray(keys), bits=bits)), np.argsort(keys, kind="stable"))
    keys[n // 2] = -1
    with pytest.raises(pa.DeviceFault, match=f"needs {8 * keys.itemsize} bits, and does not fit in bits={bits}"):
        pa.to_host(pa.sort(pa.asarray(keys), bits=bits))


def test_where_keeps_bfloat16_beside_a_python_float():
    result = pa.transform(lambda a: np.where(a > 0, a, -np.inf), pa.asarray(np.array([1, -1], ml_dtypes.bfloat16)))
    assert_same(pa.to_host(result), np.array([1, -np.inf], ml_dtypes.bfloat16))
