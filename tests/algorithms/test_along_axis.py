import numpy as np
import pytest

import poolalgo as pa
from tests.algorithms import data
from tests.algorithms.shared import Case, shared_checks
from tests.support import assert_same, on_device, vector_of


def put(x, indices, values, axis=-1):
    x = x.copy()
    np.put_along_axis(x, indices, values, axis)
    return x


def into_a_copy(x, *arguments, out=None, stream=None):
    return pa.put_along_axis(x, *arguments, out=pa.copy(x, stream=stream) if out is None else out, stream=stream)


def rows_and_indices(rng, n, dtype):
    return data.anything(rng, 5 * n, dtype).reshape(n, 5), rng.random((n, 5)).argsort()[:, :3] - rng.choice(
        [0, 5], (n, 3)
    )


CASES = [
    Case(
        "take_along_axis",
        pa.take_along_axis,
        rows_and_indices,
        lambda x, indices: np.take_along_axis(x, indices, -1),
        dtypes=("f4", "u1", "c16"),
        rows=(0, 1),
    ),
    Case(
        "put_along_axis",
        into_a_copy,
        lambda rng, n, dtype: (*rows_and_indices(rng, n, dtype), data.anything(rng, n, dtype).reshape(n, 1)),
        put,
        dtypes=("f4", "u1", "c16"),
        rows=(0, 1, 2),
        in_place=lambda x, indices, values: x,
    ),
]
TestShared = shared_checks(CASES)


@pytest.mark.parametrize(
    ("shape", "given", "axis"),
    [
        ((9,), (4,), 0),
        ((6, 5), (3, 5), 0),
        ((6, 5), (3, 1), 0),
        ((6, 5), (1, 2), 1),
        ((6, 5), (7,), None),
        ((4, 6, 3), (4, 2, 3), 1),
        ((4, 6, 3), (1, 6, 1), -2),
        ((4, 6, 3), (4, 0, 3), 1),
        ((0, 6), (0, 2), 1),
    ],
    ids=str,
)
def test_axes_and_broadcast_indices(pool, shape, given, axis):
    rng = np.random.default_rng(0)
    x = rng.random(shape)
    at, length = axis or 0, x.size if axis is None else shape[axis]
    indices = rng.random((*given[:at], length, *given[at:][1:])).argsort(at).take(range(given[at]), at).astype("i1")
    taken = np.take_along_axis(x, indices, axis)
    for make in (pa.asarray, lambda x: vector_of(x, len(x) + 2)):
        assert_same(pa.to_host(pa.take_along_axis(make(x), pa.asarray(indices), axis)), taken)
        for values in (7, -taken, rng.random(taken.shape[1:])):
            target = make(x.copy())
            assert pa.put_along_axis(target, pa.asarray(indices), on_device(values), axis) is target
            assert_same(pa.to_host(target), put(x, indices, values, axis))


def test_one_line_serves_all_rows_of_indices(pool):
    x, indices = np.arange(5.0)[None], np.array([[4, 0], [1, 1], [-2, 3]])
    for given in (pa.asarray(indices), vector_of(indices, 7)):
        assert_same(pa.to_host(pa.take_along_axis(pa.asarray(x), given)), np.take_along_axis(x, indices, 1))


def test_rows_past_the_count_of_the_indices_stay(pool):
    x, out = np.arange(8).reshape(4, 2), pa.zeros((4, 2), "i8")
    pa.put_along_axis(pa.asarray(x), vector_of(np.array([[1], [0]]), 4), -1, out=out)
    assert pa.to_host(out).tolist() == [[0, -1], [-1, 3], [4, 5], [6, 7]]


def test_tuples_and_strided_targets(pool):
    x, order = on_device((np.arange(6).reshape(2, 3), np.array([[2, 0, 1], [1, 2, 0]])))
    taken = pa.take_along_axis((x, pa.mapped(lambda x: x * 0.5, x)), order)
    assert_same(pa.to_host(taken), (np.array([[2, 0, 1], [4, 5, 3]]), np.array([[1, 0, 0.5], [2, 2.5, 1.5]])))
    back = pa.put_along_axis((pa.zeros((3, 2), "i8").T, pa.zeros((2, 3))), order, taken)
    assert_same(pa.to_host(back), (np.arange(6).reshape(2, 3), np.arange(6).reshape(2, 3) / 2))


@pytest.mark.parametrize("bad", [3, -4, 2**40])
def test_an_index_stays_in_its_line(pool, bad):
    x, indices = on_device((np.arange(1, 7).reshape(2, 3), np.array([[bad, 0], [1, -1]])))
    for result, expected in [
        (lambda: pa.take_along_axis(x, indices), [[0, 1], [5, 6]]),
        (lambda: pa.put_along_axis(x, indices, 0), [[0, 2, 3], [4, 0, 0]]),
    ]:
        found = result()
        with pytest.raises(pa.DeviceFault, match=f"index {bad} .* length 3"):
            pa.to_host(found)
        assert pa.to_host(found).tolist() == expected


def test_a_vectors_count_bounds_its_first_axis(pool):
    x = vector_of(np.arange(6).reshape(3, 2), 9)
    assert pa.to_host(pa.take_along_axis(x, pa.full((1, 2), -1), 0)).tolist() == [[4, 5]]
    with pytest.raises(pa.DeviceFault, match="length 3"):
        pa.to_host(pa.take_along_axis(x, pa.full((1, 2), 3), 0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, i: pa.take_along_axis(x, i[0]), pa.ArgumentError, "must be 2-D"),
        (lambda x, i: pa.take_along_axis(x, i, None), pa.ArgumentError, "must be 1-D"),
        (lambda x, i: pa.take_along_axis(x, x), pa.ArgumentTypeError, "indices has dtype float64"),
        (lambda x, i: pa.take_along_axis(x, i, 0), pa.ArgumentError, "other axes must broadcast"),
        (lambda x, i: pa.take_along_axis(x, i[:2]), pa.ArgumentError, "equally long"),
        (lambda x, i: pa.put_along_axis(x, i, x), pa.ArgumentError, "broadcast"),
        (lambda x, i: pa.put_along_axis(x, i[:, :1], i), pa.ArgumentError, "must broadcast to that of the indices"),
        (lambda x, i: pa.put_along_axis(x[:1], i[:1], i), pa.ArgumentError, "equally long"),
        (lambda x, i: pa.put_along_axis(i, i, x[:, :2]), pa.ArgumentTypeError, "would turn float64 into int64"),
    ],
)
def test_bad_arguments(pool, call, error, message):
    with pytest.raises(error, match=message):
        call(pa.zeros((4, 3)), pa.zeros((4, 2), "i8"))
