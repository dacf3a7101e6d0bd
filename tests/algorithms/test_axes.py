import itertools

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.algorithms import leading_axis, row_segments
from tests.algorithms import data
from tests.algorithms.oracles import by_column, compose, composed, running_sum, stable_order
from tests.algorithms.shared import Case, each, shared_checks
from tests.support import assert_same, on_device, vector_of

CHUNK = 1 << leading_axis.LOG_CHUNK
SHAPES = [(5,), (3, 4), (70, 3), (2, 131, 5), (4, 3, 2, 5), (1, 1, 1), (3, 1, 4), (0, 3, 2), (3, 0, 2), (3, 2, 0)]
LARGER_SHAPES = [(130, 67), (3, 70, 33), (2, 2100), (2100, 2), (40, 9, 8)]


def order_of(x, axis, descending=False):
    if axis is None:
        return stable_order(x.ravel(), descending)
    return np.apply_along_axis(stable_order, axis, x, descending) if x.size else np.zeros(x.shape, "i8")


def sorted_along(x, axis, descending=False):
    return np.take_along_axis(x, order_of(x, axis, descending), axis)


def best_along(x, k, axis, largest=True):
    order = order_of(x, axis, largest)
    order = order.take(range(min(k, order.shape[axis or 0])), axis or 0)
    return np.take_along_axis(x, order, axis), order


def position_along(find, x, axis):
    length = x.size if axis is None else x.shape[axis]
    return find(x, axis) if length else np.full(x.sum(axis).shape, -1)


def of_rows(make, *row):
    return lambda rng, n, dtype: (make(rng, n * int(np.prod(row)), dtype).reshape(n, *row),)


def along(function, axis, *arguments, **fixed):
    return lambda *tables, **options: function(*tables, *arguments, axis=axis, **fixed, **options)


def segment_sums(rows, bounds):
    return by_column(lambda x: np.array([x[a:b].sum() for a, b in itertools.pairwise(bounds)], "i8"), rows)


CASES = [
    Case(
        "sort-axis-0",
        along(pa.sort, 0),
        of_rows(data.few, 2),
        lambda x: sorted_along(x, 0),
        dtypes=("f4", "i8", "u1", "f2", "?"),
        thresholds=(1024,),
        in_place=lambda x: x,
    ),
    Case("argsort-axis-1", along(pa.argsort, 1), of_rows(data.few, 3, 2), lambda x: x.argsort(1, kind="stable")),
    Case(
        "sort_by_key-flat",
        along(pa.sort_by_key, None),
        lambda rng, n, dtype: (*of_rows(data.few, 2)(rng, n, dtype), rng.random((n, 2, 3))),
        lambda keys, values: (np.sort(keys, None), values.reshape(-1, 3)[keys.argsort(None, kind="stable")]),
        rows=(0, 1),
    ),
    Case(
        "top_k-axis-0", along(pa.top_k, 0, 9), of_rows(data.few, 3), lambda x: best_along(x, 9, 0), dtypes=("f4", "i2")
    ),
    Case(
        "reduce-axis-0",
        along(pa.reduce, 0),
        of_rows(data.modest, 5),
        lambda x: running_sum(np.vstack([np.zeros_like(x, shape=(1, 5)), x]).T)[:, -1],
        dtypes=("f4", "i1", "f8", "f2"),
        thresholds=(CHUNK, CHUNK**2),
        compare="close",
    ),
    Case(
        "reduce-axes-0-2", along(pa.reduce, (0, 2), init=3), of_rows(data.anything, 2, 3), lambda x: x.sum((0, 2)) + 3
    ),
    Case(
        "reduce-axis-1",
        along(pa.reduce, 1, "max"),
        of_rows(data.anything, 3, 2),
        lambda x: x.max(1),
        dtypes=("i2", "u8"),
    ),
    Case(
        "reduce-segments-of-rows",
        lambda x, bounds, **options: pa.reduce(x, segments=bounds, **options),
        lambda rng, n, dtype: (*of_rows(data.anything, 12)(rng, n, dtype), data.offsets(rng, n)),
        segment_sums,
        dtypes=("i4", "i1", "i8"),
        thresholds=(CHUNK, CHUNK**2),
    ),
    Case(
        "argmin-axis-0",
        along(pa.argmin, 0),
        of_rows(data.few, 5),
        lambda x: position_along(np.argmin, x, 0),
        dtypes=("f4", "i8", "u1", "f2"),
        thresholds=(CHUNK**2,),
    ),
    Case(
        "scan-axis-0",
        along(pa.scan, 0),
        of_rows(data.modest, 3),
        lambda x: running_sum(x.T).T,
        dtypes=("f4", "i1", "f8"),
        thresholds=(CHUNK, CHUNK**2),
        in_place=lambda x: x,
        compare="close",
    ),
    Case("scan-last-axis-of-3", pa.scan, of_rows(data.anything, 2, 3), running_sum),
]
TestShared = shared_checks(CASES)


@pytest.mark.parametrize("shape", SHAPES + LARGER_SHAPES, ids=str)
def test_every_axis_of_arrays_and_vectors(pool, shape):
    x = np.random.default_rng(0).integers(-20, 20, shape, "i4")
    for axis, given in itertools.product([None, *range(-1, x.ndim)], [pa.asarray(x), vector_of(x, len(x) + 3)]):
        order = np.argsort(-x, axis, kind="stable")
        for result, expected in [
            (pa.sort(given, axis=axis), np.sort(x, axis)),
            (pa.argsort(given, axis=axis, descending=True), order),
            (pa.reduce(given, axis=axis), x.sum(axis)),
            (pa.argmax(given, axis=axis), position_along(np.argmax, x, axis)),
            (pa.scan(given, axis=axis), x.cumsum(axis)),
            (
                pa.scan(given, axis=axis, exclusive=True, init=5),
                x.cumsum(axis) + 5 - (x.ravel() if axis is None else x),
            ),
        ]:
            assert_same(pa.to_host(result), expected)
        best = order.take(range(min(3, order.shape[axis or 0])), axis or 0)
        assert_same(pa.to_host(pa.top_k(given, 3, axis=axis)), (np.take_along_axis(x, best, axis), best))


@pytest.mark.parametrize("shape", [(3, 4, 2, 5), (3, 2, 4, 0), (0, 2, 3, 2), (70, 2, 70, 2)], ids=str)
def test_any_tuple_of_axes(pool, shape):
    x = np.random.default_rng(0).integers(-20, 20, shape, "i4")
    for axes in (axes for count in range(5) for axes in itertools.combinations([3, -4, 1, 2], count)):
        for given in (pa.asarray(x), vector_of(x, len(x) + 3)):
            assert_same(pa.to_host(pa.reduce(given, axis=axes, init=100)), x.sum(axes) + 100)


def test_no_axes(pool):
    x = pa.full((), 7)
    assert pa.to_host((pa.reduce(x, axis=None), pa.argmax(x, axis=None))) == (7, 0)
    assert pa.to_host(pa.sort(x, axis=None)).tolist() == [7]


@pytest.mark.parametrize("whole_lines", [False, True])
def test_a_function_meets_the_items_in_order(pool, monkeypatch, whole_lines):
    monkeypatch.setattr(leading_axis, "MIN_WHOLE_LINES", 0 if whole_lines else 2**30)
    a, b = (x.reshape(2500, 2, 2) for x in data.maps(np.random.default_rng(0), 10_000))
    maps = on_device((a, b))
    scans = pa.to_host(pa.scan(maps, compose, axis=0, init=(3, 1)))
    totals = pa.to_host(pa.reduce(maps, compose, axis=(0, 2), init=(3, 1)))
    for i in range(2):
        assert_same(each(lambda x, i=i: x[:, i, 1], scans), composed(a[:, i, 1], b[:, i, 1], (3, 1)))
        expected = composed(a[:, i].ravel(), b[:, i].ravel(), (3, 1))
        assert (totals[0][i], totals[1][i]) == (expected[0][-1], expected[1][-1])


@pytest.mark.parametrize("shape", [(50, 7), (4, 30, 9), (60, 3, 2)], ids=str)
@pytest.mark.parametrize("descending", [False, True])
def test_tuples_wide_values_and_bits_with_padded_lines(pool, shape, descending):
    rng = np.random.default_rng(0)
    first, second = rng.integers(0, 4, (2, *shape), "i2")
    values = rng.random((*shape, 3), "f4"), rng.random(shape) + 1j
    axis = len(shape) - 2
    order = np.argsort((first * 4 + second) * (-1 if descending else 1), axis, kind="stable")
    keys, moved = pa.to_host(
        pa.sort_by_key(
            *(vector_of(x, shape[0] + 9) for x in ((first, second), values)), axis=axis, descending=descending, bits=2
        )
    )
    assert_same(keys, each(lambda x: np.take_along_axis(x, order, axis), (first, second)))
    assert_same(
        moved, (np.take_along_axis(values[0], order[..., None], axis), np.take_along_axis(values[1], order, axis))
    )


@pytest.mark.parametrize("dtype", ["f4", "i1", "u8", "?"])
@pytest.mark.parametrize("largest", [False, True])
def test_padding_never_beats_a_key(pool, dtype, largest):
    keys = data.few(np.random.default_rng(1), 4 * 1500, dtype, 200).reshape(1500, 4)
    for k in (1000, 1600):
        found = pa.top_k(vector_of(keys, 1700), k, axis=0, largest=largest)
        assert_same(pa.to_host(found), best_along(keys, k, 0, largest))


def test_a_float_total_does_not_depend_on_the_capacity(pool):
    x = np.random.default_rng(0).normal(size=(5000, 3)).astype("f4")
    first, *others = (pa.to_host(pa.reduce(vector_of(x, capacity), axis=0)) for capacity in (5000, 5001, 300_000))
    for other in others:
        assert_same(other, first)


def test_a_leading_axis_is_not_transposed(pool):
    x = pa.empty((4096, 256), "f4")
    assert max(pa.prepare(function, x, axis=0) for function in (pa.reduce, pa.argmax, pa.scan)) < x.nbytes / 8


@pytest.mark.parametrize("log_chunk", [1, 3, 7])
def test_segments_of_rows_of_any_length_keep_their_order(pool, monkeypatch, log_chunk):
    monkeypatch.setattr(row_segments, "LOG_CHUNK", log_chunk)
    n = 3 << min(5 * log_chunk, 14)
    a, b = (x.reshape(n, 2) for x in data.maps(np.random.default_rng(0), 2 * n))
    for bounds in ([0, n], [1, 5, 5, n // 3, n - 1], [n // 3 + 1, n]):
        totals = pa.to_host(pa.reduce(on_device((a, b)), compose, init=(3, 1), segments=pa.asarray(np.array(bounds))))
        for segment, rows in enumerate(itertools.starmap(slice, itertools.pairwise(bounds))):
            scans = composed(np.append(1, a[rows, 1]), np.append(0, b[rows, 1]), (3, 1))
            assert [x[segment, 1] for x in totals] == [x[-1] for x in scans]


def test_a_vector_of_offsets_between_rows(pool):
    rows, bounds = np.arange(500 * 32).reshape(500, 32), np.array([3, 3, 450, 450, 451, 499])
    given, small = (vector_of(rows, 700), vector_of(bounds, 50)), pa.Vector(3, "(32,)i8", on_overflow="drop")
    assert_same(pa.to_host(pa.reduce(given[0], segments=given[1])), segment_sums(rows, bounds))
    assert_same(pa.to_host(pa.reduce(given[0], segments=given[1], out=small)), segment_sums(rows, bounds)[:3])
    unaligned = pa.asarray(np.append(0, rows))[1:].reshape(rows.shape)
    assert_same(pa.to_host(pa.reduce(unaligned, segments=given[1])), segment_sums(rows, bounds))


def test_bad_offsets_between_rows_are_a_fault(pool):
    with pytest.raises(pa.DeviceFault, match="segment 1 has bad offsets"):
        pa.to_host(pa.reduce(pa.zeros((9, 2)), segments=pa.asarray(np.array([0, 5, 3, 9]))))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pa.sort(x, axis=(0, 1)), pa.ArgumentTypeError, "give an int, or None"),
        (lambda x: pa.reduce(x, axis=[0]), pa.ArgumentTypeError, "a tuple of them"),
        (lambda x: pa.scan(x, axis=1.0), pa.ArgumentTypeError, "axis is 1.0"),
        (lambda x: pa.argmin(x, axis=True), pa.ArgumentTypeError, "axis is True"),
        (lambda x: pa.reduce(x, axis=(0, -2)), pa.ArgumentError, "an axis twice"),
        (lambda x: pa.argsort(x, axis=np.int8(2)), pa.ArgumentError, "no axis 2"),
        (lambda x: pa.argsort(x, axis=0, dtype="i1"), pa.ArgumentError, "could reach 199"),
        (lambda x: pa.reduce(x, axis=0, out=pa.empty(200)), pa.ArgumentError, r"needs \(2,\)"),
    ],
)
def test_bad_arguments(pool, call, error, message):
    with pytest.raises(error, match=message):
        call(pa.zeros((200, 2)))


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_past_32_bits(pool):
    x = pa.zeros((2**31 + 3, 3), "u1")
    x[-1, 1], x[5] = 9, 1
    assert pa.to_host(pa.reduce(x, axis=0)).tolist() == [1, 10, 1]
    assert pa.to_host(pa.argmax(x, axis=0)).tolist() == [5, 2**31 + 2, 5]
    weighted = pa.mapped(np.multiply, x, pa.asarray(np.array([1, 2, 5], "u1")))
    assert pa.to_host(pa.reduce(weighted, axis=None)) == 26
