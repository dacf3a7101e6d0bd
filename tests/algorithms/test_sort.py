import functools
import itertools

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.algorithms.sort import tuning
from tests.algorithms import data
from tests.algorithms.shared import Case, each, leaves, shared_checks
from tests.support import assert_same, held, on_device, vector_of

ALONE = tuning.COOPERATIVE_ALONE
LENGTH_CLASSES = [0, 1, 2, 4, 5, 8, 9, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 513, 6144, 6145]
LENGTH_CLASSES += [3584, 3585, 5632, 5633]  # What a block of a T4 holds.


def most_resident():
    return pa.current_pool()._core.backend.multiprocessors * tuning.TILE_THREADS * tuning.COOPERATIVE_ITEMS


def order_of(keys, descending=False, starts=None):
    """NumPy's stable order, by way of each key's rank among the distinct values."""
    ranks = []
    for column in leaves(keys):
        with np.errstate(invalid="ignore"):
            values = column.ravel().astype("f8") if data.is_float(column.dtype) else column.ravel()
        rank = np.unique(values, return_inverse=True, equal_nan=True)[1]
        ranks.insert(0, -rank if descending else rank)
    return np.lexsort(ranks if starts is None else [*ranks, starts])


def starts_of(keys, offsets):
    first = leaves(keys)[0]
    if first.ndim == 2:
        offsets = np.arange(len(first) + 1) * first.shape[1]
    if offsets is None:
        return np.zeros(first.size, int)
    starts = np.arange(first.size)
    for begin, end in itertools.pairwise(offsets.tolist()):
        starts[begin:end] = begin
    return starts


def pairs_sorted(keys, values, offsets=None, descending=False):
    order, axes = order_of(keys, descending, starts_of(keys, offsets)), leaves(keys)[0].ndim
    return each(lambda x: x.reshape(len(order), *x.shape[axes:])[order].reshape(x.shape), (keys, values))


def keys_sorted(keys, offsets=None, descending=False):
    return pairs_sorted(keys, keys, offsets, descending)[0]


def indices_sorted(keys, offsets=None, descending=False):
    starts = starts_of(keys, offsets)
    return (order_of(keys, descending, starts) - starts).reshape(leaves(keys)[0].shape)


def with_segments(algorithm, **fixed):
    return lambda *arguments, **options: algorithm(*arguments[:-1], segments=arguments[-1], **fixed, **options)


def pairs(rng, n, dtype):
    keys = np.where(rng.random(n) < 0.5, data.anything(rng, n, dtype), data.few(rng, n, dtype))
    return keys, data.anything(rng, n, "f4")


def rows_of(width):
    return lambda rng, n, dtype: each(lambda x: x.reshape(-1, width), pairs(rng, -(-n // width) * width, dtype))


def two_keys(rng, n, dtype):
    return data.few(rng, n, dtype), data.few(rng, n, "f8")


CASES = [
    Case(
        "sort", pa.sort, lambda *a: pairs(*a)[:1], keys_sorted, data.NUMBERS, (512, ALONE), in_place=lambda keys: keys
    ),
    Case(
        "sort_by_key descending",
        functools.partial(pa.sort_by_key, descending=True),
        pairs,
        functools.partial(pairs_sorted, descending=True),
        (*data.FLOATS, *data.INTEGERS, "?"),
        (ALONE,),
        rows=(0, 1),
        in_place=lambda *both: both,
    ),
    Case("argsort", pa.argsort, lambda *a: pairs(*a)[:1], indices_sorted, ("u8", *data.NUMBERS[:3], "f2"), (ALONE,)),
    Case(
        "sort_by_key of columns",
        pa.sort_by_key,
        lambda rng, n, dtype: (data.few(rng, n, dtype), tuple(data.anything(rng, n, d) for d in ("u1", "f8", "i2"))),
        pairs_sorted,
        thresholds=(ALONE,),
        rows=(0, 1),
        in_place=lambda *both: both,
    ),
    Case(
        "sort_by_key of wide rows by two keys",
        pa.sort_by_key,
        lambda rng, n, dtype: (two_keys(rng, n, dtype), (rng.random((n, 3), "f4"), data.anything(rng, n, "c16"))),
        pairs_sorted,
        ("i2", "f4"),
        rows=(0, 1),
        in_place=lambda *both: both,
    ),
    Case(
        "sort_by_key by two keys",
        pa.sort_by_key,
        lambda rng, n, dtype: (two_keys(rng, n, dtype), data.anything(rng, n, "u2")),
        pairs_sorted,
        thresholds=(ALONE,),
        rows=(0, 1),
        in_place=lambda *both: both,
    ),
    Case(
        "argsort in segments by three keys",
        with_segments(pa.argsort),
        lambda rng, n, dtype: ((*two_keys(rng, n, dtype), data.few(rng, n, "i8")), data.offsets(rng, n)),
        indices_sorted,
    ),
    Case("argsort by two keys", pa.argsort, lambda *a: (two_keys(*a),), indices_sorted),
    Case(
        "sort with bits",
        functools.partial(pa.sort, bits=5),
        lambda rng, n, dtype: (rng.integers(0, 32, n).astype(dtype),),
        keys_sorted,
        ("u4", "u1", "u8"),
        (ALONE,),
    ),
    Case(
        "sort_by_key in segments",
        with_segments(pa.sort_by_key),
        lambda rng, n, dtype: (*pairs(rng, n, dtype), data.offsets(rng, n)),
        pairs_sorted,
        ("i4", "f8", "u1", "f2"),
        (128, 512, 19_000),
        rows=(0, 1),
        in_place=lambda keys, values, offsets: (keys, values),
    ),
    Case(
        "argsort in segments descending",
        with_segments(pa.argsort, descending=True),
        lambda rng, n, dtype: (pairs(rng, n, dtype)[0], data.offsets(rng, n, "u4")),
        functools.partial(indices_sorted, descending=True),
        ("f4", "i8"),
        (19_000,),
    ),
    Case(
        "argsort in segments by two keys",
        with_segments(pa.argsort),
        lambda rng, n, dtype: (two_keys(rng, n, dtype), data.offsets(rng, n)),
        indices_sorted,
    ),
    Case("sort_by_key of rows", pa.sort_by_key, rows_of(123), pairs_sorted, ("f8", "i4", "?"), rows=(0, 1)),
    Case("argsort of rows", pa.argsort, lambda *a: rows_of(700)(*a)[:1], indices_sorted, ("f4",), rows=()),
]
TestShared = shared_checks(CASES)


def resident_blocks(backend):
    return min(backend.multiprocessors, backend.current_stream().context.resident_blocks)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", ["i4", "f4", "u8", "f8", "u1", "f2"])
def test_both_sides_of_what_one_launch_holds(pool, dtype, descending):
    backend, threads = pool._core.backend, tuning.TILE_THREADS
    room = (backend.shared_bytes - tuning.TILE_STATIC_SHARED) // (threads * (12 if dtype[1] == "8" else 8))
    most = resident_blocks(backend) * threads * min(room, tuning.COOPERATIVE_ITEMS)
    keys, values = pairs(np.random.default_rng(0), most + 1, dtype)
    for n in (most, most + 1):
        expected = pairs_sorted(keys[:n], values[:n], descending=descending)
        plain = on_device((keys[:n], values[:n]))
        assert_same(pa.to_host(pa.sort_by_key(*plain, descending=descending)), expected)
        vectors = tuple(vector_of((keys[:n], values[:n]), most + 5000))
        assert_same(pa.to_host(pa.sort_by_key(*vectors, descending=descending, out=vectors)), expected)


@pytest.mark.parametrize("dtype", ["i4", "f8"])
def test_both_sides_of_what_the_smaller_kernel_holds(pool, dtype):
    tile = tuning.TILE_THREADS * tuning.COOPERATIVE_FEW_ITEMS
    most = tile * resident_blocks(pool._core.backend)
    keys, values = pairs(np.random.default_rng(1), most + 1, dtype)
    for n in (tile, tile + 1, most, most + 1):
        expected = pairs_sorted(keys[:n], values[:n])
        assert_same(pa.to_host(pa.sort_by_key(*on_device((keys[:n], values[:n])))), expected)
        vectors = tuple(vector_of((keys[:n], values[:n]), max(n, most)))
        assert_same(pa.to_host(pa.sort_by_key(*vectors, out=vectors)), expected)


def test_what_a_sort_leaves_in_its_scratch_misleads_no_later_one(pool):
    """Blocks tell new words from old by a tag, whose last value depends on the number of digits."""
    rng, vector = np.random.default_rng(2), pa.Vector(3 * ALONE, "u8")
    graph = pa.capture(pa.argsort, vector)
    for digits in rng.permutation([*range(1, 9)] * 3):
        keys = rng.integers(0, 256 ** int(digits), rng.integers(ALONE, 3 * ALONE), "u8")
        vector.assign(keys)
        graph.replay()
        assert_same(pa.to_host(graph.result), np.argsort(keys, kind="stable"))


def test_two_keys_past_what_one_launch_holds(pool):
    keys = two_keys(np.random.default_rng(2), most_resident() + 9, "i2")
    assert_same(pa.to_host(pa.sort(on_device(keys))), keys_sorted(keys))
    assert_same(pa.to_host(pa.argsort(on_device(keys))), indices_sorted(keys))


@pytest.mark.parametrize("mask", [0, 0xFF, 0xFF00FF00, 0x00FFFFFF, 0x80000001])
def test_any_set_of_digits_may_be_constant(pool, mask):
    for n in (300, ALONE + 700, most_resident() + 700):
        keys = np.random.default_rng(n).integers(0, 2**32, n, "u4") & np.uint32(mask) | np.uint32(0x12345678 & ~mask)
        order = np.argsort(keys, kind="stable")
        assert_same(pa.to_host(pa.argsort(pa.asarray(keys))), order)
        for in_place in itertools.product([False, True], repeat=2):
            both = on_device((keys, np.arange(n, dtype="u4")))
            out = tuple(x if reuse else None for x, reuse in zip(both, in_place, strict=True))
            assert_same(pa.to_host(pa.sort_by_key(*both, out=out)), (keys[order], order.astype("u4")))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "items"), [*(("f4", n) for n in (23, 31, 39, 47, 62)), ("f8", 35), ("i4", 51)])
def test_passes_whose_tiles_just_fill_their_waves(pool, dtype, items):
    full = items * tuning.SWEEP_THREADS * tuning.SWEEP_BLOCKS_PER_SM * pool._core.backend.multiprocessors
    for n in (full, full + 1):
        keys = np.random.default_rng(n).normal(0, 1e8, n).astype(dtype)
        assert_same(pa.to_host(pa.argsort(pa.asarray(keys))), order := order_of(keys))
        assert_same(pa.to_host(pa.sort(pa.asarray(keys))), keys[order])


@pytest.mark.parametrize("low_values", [3, 5000], ids=["crowded", "spread"])
@pytest.mark.parametrize("dtype", ["u8", "f8", "i4", "f4", "u4"])
def test_keys_that_tie_on_their_top_digits(pool, monkeypatch, dtype, low_values):
    """Runs of every length class, among enough distinct keys that the low digits are left for later."""
    if dtype == "u4":  # With the kernel of far larger sorts.
        monkeypatch.setattr(tuning, "ROWS_FOR_LONG_TIES", 0)
    rng, word = np.random.default_rng(3), np.dtype(f"u{dtype[1]}")
    n, low_bits = 2_500_000, 8 * word.itemsize - 16
    lengths = [*LENGTH_CLASSES, 4096, 4097, 8000, 13_000, 6200, 6200]
    chosen = [*rng.choice(np.arange(2, 2**16 - 1), len(lengths) - 3, replace=False), 2**16 - 1, 0, 1]
    prefixes = rng.choice(np.setdiff1d(np.arange(2**16), chosen), n).astype(word)
    prefixes[: sum(lengths)] = np.repeat(chosen, lengths)
    low = rng.choice([0, 2**low_bits - 1, *rng.integers(0, 2**low_bits, low_values)], n).astype(word)
    keys = rng.permutation(prefixes << low_bits | low).view(dtype)
    order = order_of(keys)
    both = pa.asarray(keys), pa.arange(n, dtype="u4")
    assert_same(pa.to_host(pa.argsort(both[0], descending=True)), order_of(keys, True))
    assert_same(pa.to_host(pa.sort(both[0])), keys[order])
    for out in (None, both):
        assert_same(pa.to_host(pa.sort_by_key(*both, out=out)), (keys[order], order.astype("u4")))


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.integers(0, 2**32, n, "u4"),
        lambda rng, n: np.sort(rng.integers(-(2**63), 2**63, n))[::-1].copy(),
        lambda rng, n: rng.choice(rng.integers(0, 2**32, n // 20, "u4"), n),
        lambda rng, n: rng.choice(rng.integers(0, 2**64, n // 200, "u8"), n),
        lambda rng, n: rng.integers(0, 2**20, n) << 32 | rng.integers(0, 2**20, n),
        lambda rng, n: np.where(rng.random(n) < 0.01, -1, rng.integers(0, 2**31, n, "i4")),
        lambda rng, n: rng.standard_normal(n),
    ],
    ids=["uniform", "reversed", "repeated", "much repeated", "two fields", "a sentinel", "normal"],
)
def test_large_sorts_of_usual_keys(pool, draw):
    rng, n = np.random.default_rng(6), most_resident() + 200_001
    keys, values = draw(rng, n), (data.anything(rng, n, "u1"), data.anything(rng, n, "f8"))
    vectors = vector_of((keys, *values), n + 77)
    for given in (on_device((keys, *values)), tuple(vectors)):
        assert_same(pa.to_host(pa.sort_by_key(given[0], given[1:])), pairs_sorted(keys, values))


@pytest.mark.parametrize("descending", [False, True])
def test_a_promise_of_many_bits(pool, descending):
    keys = np.random.default_rng(7).integers(0, 2**40, most_resident() + 1000)
    assert_same(
        pa.to_host(pa.sort(pa.asarray(keys), bits=40, descending=descending)), keys_sorted(keys, None, descending)
    )
    keys[::1000] += 2**50
    with pytest.raises(pa.DeviceFault, match="bits=40"):
        pa.to_host(pa.sort(pa.asarray(keys), bits=40, descending=descending))


@pytest.mark.parametrize("prefixes", [100, 300, 30_000])
@pytest.mark.parametrize("dtype", ["u4", "u8"])
def test_keys_that_share_prefixes(pool, dtype, prefixes):
    rng, n, half = np.random.default_rng(5), most_resident() + 1000, 4 * int(dtype[1])
    keys = rng.choice(rng.integers(0, 2**half, prefixes, dtype), n) << half | rng.integers(0, 2**half, n, dtype)
    assert_same(pa.to_host(pa.sort(pa.asarray(keys))), np.sort(keys))


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_segments_of_every_length_class_together(pool, dtype):
    rng = np.random.default_rng(4)
    offsets = 3 + np.cumsum(
        [0, *rng.permutation(LENGTH_CLASSES * 2 + [3] * 3000 + [7936, 7937, 12_032, 12_033, 30_000])]
    )
    keys, values = pairs(rng, offsets[-1] + 5, dtype)
    keys[offsets[-400] :] = keys[0]  # Long segments then need different numbers of passes.
    both, segments = on_device((keys, values)), pa.asarray(offsets)
    assert_same(pa.to_host(pa.argsort(both[0], segments=segments)), indices_sorted(keys, offsets))
    for out in (None, both):
        assert_same(pa.to_host(pa.sort_by_key(*both, segments=segments, out=out)), pairs_sorted(keys, values, offsets))


def test_rows_of_every_length_class(pool):
    for width in LENGTH_CLASSES:
        keys = data.anything(np.random.default_rng(width), 3 * width, "f4").reshape(3, width)
        assert_same(pa.to_host(pa.sort(pa.asarray(keys))), keys_sorted(keys))


@pytest.mark.parametrize(("dtype", "items"), [*(("i4", n) for n in (27, 31, 35, 39, 51, 70)), ("f4", 47), ("f8", 27)])
def test_rows_about_as_wide_as_their_tiles(pool, dtype, items):
    for width in (items * tuning.SWEEP_THREADS + more for more in (-1, 0, 1)):
        keys, values = (x.reshape(3, width) for x in pairs(np.random.default_rng(width), 3 * width, dtype))
        assert_same(pa.to_host(pa.sort(pa.asarray(keys))), keys_sorted(keys))
        assert_same(pa.to_host(pa.sort_by_key(*on_device((keys, values)))), pairs_sorted(keys, values))


@pytest.mark.parametrize("offsets", [[0, 5, 3, 20_000], [-1, 4], [0, 20_001], [0, 20_000, 0, 20_000, 0, 20_000]])
def test_bad_offsets_are_a_fault(pool, offsets):
    keys = pa.arange(20_000, 0, -1, "i4")
    for values in (keys, pa.zeros((20_000, 3))):
        pa.sort_by_key(keys, values, segments=pa.asarray(offsets))
        with pytest.raises(pa.DeviceFault, match="bad offsets"):
            pa.current_stream().synchronize()


def test_a_broken_promise_of_bits_is_a_fault(pool):
    for n, segmented in itertools.product((10, ALONE + 1, most_resident() + 1), (False, True)):
        keys = np.arange(n, dtype="u4") % 1024
        options = {"bits": 10, "segments": pa.asarray([0, 3, n]) if segmented else None}
        assert pa.to_host(pa.sort(pa.asarray(keys), **options))[-1] == keys[3:].max()
        keys[-2] = 1024
        with pytest.raises(pa.DeviceFault, match="bits=10"):
            pa.to_host(pa.sort(pa.asarray(keys), **options))


@pytest.mark.parametrize("n", [8, 200, 100_000])
def test_a_negative_nan_is_last(pool, n):
    keys = np.arange(n, dtype="f4")
    keys[3] = -np.nan
    assert_same(pa.to_host(pa.sort(pa.asarray(keys))), np.concatenate([keys[:3], keys[4:], keys[3:4]]))


def test_zeros_are_equal_and_keep_their_signs(pool):
    keys = np.array([0.0, -0.0, 0.0, -0.0, -1.0])
    assert pa.to_host(pa.argsort(pa.asarray(keys))).tolist() == [4, 0, 1, 2, 3]
    assert_same(pa.to_host(pa.sort(pa.asarray(keys))), keys[[4, 0, 1, 2, 3]])


def test_descending_ties_keep_their_order(pool):
    assert pa.to_host(pa.argsort(pa.asarray([7, 3, 7, 3, 7]), descending=True)).tolist() == [0, 2, 4, 1, 3]


def test_empty_segments(pool):
    result = pa.sort(pa.asarray([8, 6, 5, 4, 9]), segments=pa.asarray([0, 0, 2, 2, 5, 5]))
    assert pa.to_host(result).tolist() == [6, 8, 4, 5, 9]


@pytest.mark.parametrize("count", [400, 600])
def test_many_segments_behind_a_busy_stream(pool, count):
    with pa.Stream():
        keys, offsets = pa.asarray([3, 1, 2] * count), pa.arange(0, 3 * count + 1, 3)
        graph = pa.capture(lambda: pa.sort(keys, segments=offsets))
        with held():
            eager = pa.sort(keys, segments=offsets)
            graph.replay()
        assert pa.to_host(eager).tolist() == pa.to_host(graph.result).tolist() == [1, 2, 3] * count


@pytest.mark.parametrize("n", [10, 3_000_000])
def test_in_place_and_overlap(pool, n):
    keys = pa.arange(n - 1, -1, -1, "i4")
    assert_same(pa.to_host(pa.sort(keys, out=keys)), np.arange(n, dtype="i4"))
    with pytest.raises(pa.ArgumentError, match="overlap"):
        pa.sort(keys[:-1], out=keys[1:])


def test_out_may_swap_keys_and_values(pool):
    keys, values = pa.asarray([3, 1, 2]), pa.asarray([30, 10, 20])
    pa.sort_by_key(keys, values, out=(values, keys))
    assert [x.tolist() for x in pa.to_host((keys, values))] == [[10, 20, 30], [1, 2, 3]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pa.sort(pa.zeros(4, "c8")), "keys has dtype complex64"),
        (lambda: pa.sort(pa.zeros(())), "no axis -1"),
        (lambda: pa.sort([3, 1, 2]), "asarray"),
        (lambda: pa.sort(pa.zeros(4, "f4"), bits=3), "integer"),
        (lambda: pa.sort(pa.zeros(4, "u1"), bits=9), "between 0 and 8"),
        (lambda: pa.sort(pa.zeros(4), descending="yes"), "descending"),
        (lambda: pa.sort_by_key(pa.zeros(4), pa.zeros(5)), "4 rows and values has 5"),
        (lambda: pa.sort_by_key(pa.zeros((4, 2)), pa.zeros((4, 3))), "make them match"),
        (lambda: pa.argsort(pa.zeros(200), out=pa.zeros(200, "i1")), "could reach 199"),
        (lambda: pa.sort(pa.current_pool().xp.broadcast_to(pa.zeros(1, "u1"), (2**31,))), "at most 2147483647"),
    ],
)
def test_refusals(pool, call, message):
    with pytest.raises(pa.PoolalgoError, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("n", [2**30 + 5, 2**31 - 1])
def test_the_largest_sorts_are_stable(n):
    pa.configure(kind="async")
    values = pa.arange(n, dtype="u4")

    def key_of(i):
        return (i * np.uint32(2654435761) >> 24).astype("u1")

    keys, order = pa.sort_by_key(pa.transform(key_of, values), values)
    del values
    assert bool((keys == pa.transform(key_of, order)).all()) and int(order.max()) == n - 1
    assert bool(((keys[:-1] < keys[1:]) | (keys[:-1] == keys[1:]) & (order[:-1] < order[1:])).all())
