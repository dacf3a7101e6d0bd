"""<poolalgo/vector.cuh> and <poolalgo/sort.cuh>, from a user's kernels. Small enough for compute-sanitizer."""

import functools
import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.backends.compiler import Source, compile_all
from tests.support import assert_same, vector_of

SOURCES = Path(__file__).parent / "kernels"
ROW = ("i4", "f8", "u1")
FORMS = ["thread", "thread_on_pointers", "warp", "block", "block_in_shared"]
SORTS = {
    "f8": "sort_rows<double>",
    "f2": "sort_rows<__half>",
    "i4": "sort_rows<int, greater>",  # Descending.
}
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@functools.cache
def kernel(file, name):
    return pa.Kernel((SOURCES / f"{file}.cu").read_text(), name)


def push(vector, wanted, blocks, block, by_block):
    """The ids of the rows for which the push returned true, as a function that waits for them."""
    fitted = pa.zeros(wanted.size, bool)
    rounds = wanted.size // (blocks * int(np.prod(block)))
    kernel("vectors", "push")(blocks, block, (vector, pa.asarray(wanted), fitted, rounds, by_block))
    return lambda: np.flatnonzero(pa.to_host(fitted))


def rows_of(ids):
    ids = np.asarray(ids)
    return ids.astype("i4"), ids / 2, (ids % 251).astype("u1")


@pytest.mark.gpu
@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("block", [(1,), (20,), (128,), (7, 5, 3), (1024,)])
def test_pushed_rows_stay_together_and_follow_those_already_there(block, by_block):
    threads = 2 * int(np.prod(block))
    chances = np.repeat([0.5, 0, 1, 0.05], threads)  # One for each round.
    wanted = np.random.default_rng(1).random(chances.size) < chances
    vector = vector_of(rows_of([-1, -2]), 2 + wanted.sum())
    fitted = push(vector, wanted, 2, block, by_block)
    rows = pa.to_host(vector)
    assert_same(rows, rows_of(rows[0]))
    assert list(rows[0][:2]) == [-1, -2]
    assert sorted(rows[0][2:]) == list(np.flatnonzero(wanted)) == list(fitted())
    assert pa.to_host(vector.dropped) == 0


@pytest.mark.gpu
def test_one_block_pushes_in_thread_order():
    wanted = np.random.default_rng(2).random(3 * 200) < 0.4
    vector = pa.Vector(600, ROW)
    push(vector, wanted, 1, (200,), True)
    assert_same(pa.to_host(vector), rows_of(np.flatnonzero(wanted)))


@pytest.mark.gpu
@pytest.mark.parametrize("lacking", [0, 17])
@pytest.mark.parametrize("block", [(20,), (7, 5, 3), (1024,)])
def test_a_thread_pushes_several_rows_at_once(block, lacking):
    threads = 3 * int(np.prod(block))
    wanted = np.random.default_rng(3).random(3 * threads) < 0.6
    vector, fitted = pa.Vector(wanted.sum() - lacking, ROW, on_overflow="drop"), pa.zeros(threads, "i4")
    kernel("vectors", "push_three")(3, block, (vector, pa.asarray(wanted), fitted))
    rows = pa.to_host(vector)
    assert_same(rows, rows_of(rows[0]))
    assert len(set(rows[0])) == vector.capacity and wanted[rows[0]].all()
    assert list(pa.to_host(fitted)) == list(np.bincount(rows[0] // 3, minlength=threads))
    assert pa.to_host(vector.dropped) == lacking


@pytest.mark.gpu
def test_lanes_of_one_warp_push_to_different_vectors():
    a, b = pa.Vector(600, "i4"), pa.Vector(600, "i4")
    kernel("vectors", "push_diverged")(2, 100, (a, b))
    pushes = [(t, i) for t in range(200) if t % 7 for i in range(t % 4)]
    to_a = {(t, i) for t, i in pushes if t % 5 and (t + i) % 3 == 0}
    assert sorted(pa.to_host(a)) == sorted(4 * t + i for t, i in to_a)
    assert sorted(pa.to_host(b)) == sorted((4 * t + i) * (1 if t % 5 else -1) for t, i in set(pushes) - to_a)


@pytest.mark.gpu
@pytest.mark.parametrize("by_block", [False, True])
def test_append_overflow(pool, by_block):
    guarded = [pa.full(200, 90, dtype) for dtype in ROW]
    vector = pa.Vector.wrap(tuple(column[:100] for column in guarded), pa.zeros(1, "i8"))
    fitted = push(vector, np.ones(256, bool), 2, (128,), by_block)
    ids = pa.sort(vector[0])
    with pytest.raises(pa.CapacityError, match="push: a Vector of capacity 100 overflowed"):
        pa.current_stream().synchronize()
    assert len(fitted()) == 100
    assert list(pa.to_host(ids)) == list(fitted())
    assert pa.to_host((vector.count, vector.dropped)) == (100, 156)
    assert all((pa.to_host(column)[100:] == 90).all() for column in guarded)


@pytest.mark.gpu
@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("capacity", [0, 45])
def test_a_vector_that_drops_only_counts_what_is_lost(capacity, by_block):
    vector = pa.Vector(capacity, ROW, on_overflow="drop")
    for _ in range(2):
        push(vector, np.ones(512, bool), 4, (64,), by_block)
    rows = pa.to_host(vector)
    assert_same(rows, rows_of(rows[0]))
    assert pa.to_host((vector.count, vector.dropped)) == (capacity, 1024 - capacity)


@pytest.mark.gpu
def test_a_negative_count_is_a_fault_and_writes_nothing_before_the_vector():
    guarded = [pa.full(200, 90, dtype) for dtype in ROW]
    vector = pa.Vector.wrap(tuple(column[100:] for column in guarded), pa.full(1, -50, "i8"))
    push(vector, np.ones(32, bool), 1, (32,), False)
    with pytest.raises(pa.DeviceFault, match="must not be negative"):
        pa.current_stream().synchronize()
    assert all((pa.to_host(column) == 90).all() for column in guarded)


@pytest.mark.gpu
def test_size_capacity_and_items():
    ids, halves, small = rows_of(range(5, 45))
    vector, sizes = vector_of((ids, halves, small), 70), pa.zeros(2, "i8")
    kernel("vectors", "read_and_write")(1, 96, (vector, vector[0], sizes))
    assert list(pa.to_host(sizes)) == [40, 70]
    assert_same(pa.to_host(vector), (ids, halves + 2 * ids + small, small))


def check_sort(dtype, form, lengths, block=(48, 2), with_values=True):
    rng = np.random.default_rng(3)
    offsets = np.cumsum([0, *lengths], dtype="i4")
    keys = rng.integers(-20, 20, offsets[-1]).astype(dtype)
    if dtype != "i4":
        special = rng.random(keys.size) < 0.3
        keys[special] = rng.choice(np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf], dtype), special.sum())
    ranks = -keys if dtype == "i4" else keys.astype("f8")
    order = np.concatenate([a + np.argsort(ranks[a:b], kind="stable") for a, b in itertools.pairwise(offsets)])

    sorted_keys, values = pa.asarray(keys.copy()), pa.arange(keys.size, dtype="i4") if with_values else None
    args = FORMS.index(form), sorted_keys, values, pa.asarray(offsets), len(lengths)
    kernel("sorts", SORTS[dtype])(len(lengths), block, args)
    assert_same(pa.to_host(sorted_keys), keys[order])
    if with_values:
        assert_same(pa.to_host(values), order.astype("i4"))


def lengths_for(form):
    longer = [224, 225, 449, 599, 600] if "block" in form else []
    return [0, 1, 2, 5, 6, 10, 11, 15, 16, 17, 33, 80, 81, 122, 123, *longer]


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", SORTS)
def test_sorts_are_stable_with_nan_last_or_in_the_comparators_order(dtype, form):
    check_sort(dtype, form, lengths_for(form))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["thread_on_pointers", "warp", "block"])
def test_sorts_of_keys_alone(form):
    check_sort("f8", form, lengths_for(form), with_values=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "block", "lengths"),
    [
        ("warp", (96,), [160, 161]),
        ("warp", (40,), [123, 40, 123, 41]),
        ("block", (96,), [672, 673]),
        ("block", (40,), [280, 281]),
        ("block", (160,), [600]),
    ],
)
def test_sorts_are_right_with_more_items_or_other_threads_than_promised(form, block, lengths):
    check_sort("i4", form, lengths, block)


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_the_kernels_compile(architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    instances = "".join(f"__device__ auto* keep_{dtype} = &{name};" for dtype, name in SORTS.items())
    sources = [
        Source((SOURCES / "vectors.cu").read_text(), "push", users=True),
        Source(f"{(SOURCES / 'sorts.cu').read_text()}\n{instances}", SORTS["f8"], users=True),
    ]
    vectors, sorts = compile_all(sources, architecture)
    assert b"push_diverged" in vectors.image and b"6__half" in sorts.image and b"7greater" in sorts.image


def build_with_nvcc(target, *options):
    command = ["nvcc", "-Werror=all-warnings", "-I", pa.get_include(), *options, SOURCES / "plain.cu", "-o", target]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@needs_nvcc
def test_the_headers_compile_under_plain_nvcc(tmp_path):
    build_with_nvcc(tmp_path / "plain.o", "-c")
    assert b"push_and_sort" in (tmp_path / "plain.o").read_bytes()


@needs_nvcc
@pytest.mark.gpu
def test_a_cpp_program_uses_them_on_its_own_memory(tmp_path):
    build_with_nvcc(tmp_path / "plain", "-arch=native")
    printed = subprocess.run([tmp_path / "plain"], capture_output=True, text=True, timeout=60, check=True).stdout
    count, dropped, *values = map(int, printed.split())
    assert (count, dropped) == (8, 7)
    assert values == [24, 23, 2, 22, 1, 21, 0, 20]
