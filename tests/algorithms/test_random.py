"""`Random`. The seeds are fixed, so a statistical test that passes once always does."""

import pickle
import random as pythons

import numpy as np
import pytest
import scipy.stats

import poolalgo as pa
from poolalgo.expressions.philox import philox
from tests.support import assert_same, on_gpu, vector_of

pytestmark = pytest.mark.usefixtures("pool")

N = 200_000
LEAST_P = 1e-4

# Counter, key and output of Philox4x32-10, from the known answers published with Random123 (D. E. Shaw Research).
KNOWN = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]
KNOWN_ON_GPU = """
#include <poolalgo/kernels/random.cuh>
__global__ void known(unsigned* words, unsigned long long key) {
  const auto x = poolalgo::detail::ufunc::philox({words[0], words[1], words[2], words[3]}, key);
  words[0] = x.a, words[1] = x.b, words[2] = x.c, words[3] = x.d;
}
"""


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN)
def test_philox_gives_the_published_answers(counter, key, expected):
    key = key[0] | key[1] << 32
    assert np.concatenate(philox([np.array([word], np.uint64) for word in counter], key)).tolist() == expected
    if on_gpu():
        pa.Kernel(KNOWN_ON_GPU, "known")(1, 1, (words := pa.asarray(np.array(counter, "u4")), key))
        assert pa.to_host(words).tolist() == expected


def test_the_first_draw_of_seed_0_is_the_first_published_answer():
    words = KNOWN[0][2]
    assert pa.to_host(pa.Random(0).uniform(size=4, dtype="f4")).tolist() == [(word >> 8) / 2**24 for word in words]
    assert pa.to_host(pa.Random(0).integers(2**64, dtype="u8")) == words[2] | words[3] << 32


DISTRIBUTIONS = {
    "uniform": ((-2, 3), scipy.stats.uniform(-2, 5)),
    "normal": ((1, 3), scipy.stats.norm(1, 3)),
    "exponential": ((2,), scipy.stats.expon(0, 2)),
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_floats_have_their_distribution_and_are_those_of_the_host(name, dtype):
    parameters, distribution = DISTRIBUTIONS[name]

    def draw():
        return pa.to_host(getattr(pa.Random(7), name)(*parameters, size=N + 1, dtype=dtype))

    x = draw()
    assert x.dtype == dtype and scipy.stats.kstest(x, distribution.cdf).pvalue > LEAST_P
    pa.current_pool().close()
    pa.configure(device="cpu")
    np.testing.assert_allclose(x, draw(), rtol=0, atol=0 if name == "uniform" else 100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("low", "high", "dtype"), [(0, 2, "?"), (-128, 128, "i1"), (5, 12, "u2"), (-3, 98, "i8")])
def test_integers_are_uniform(low, high, dtype):
    x = pa.to_host(pa.Random(1).integers(low, high, N, dtype))
    counts = np.bincount(x.astype("i8") - low)
    assert x.dtype == dtype and len(counts) == high - low and scipy.stats.chisquare(counts).pvalue > LEAST_P
    assert_same(pa.to_host(pa.Random(1).integers(low, high - 1, N, dtype, endpoint=True)), x)


def test_a_range_of_three_quarters_of_all_words_has_no_bias():
    x = pa.to_host(pa.Random(1).integers(3 << 62, size=N, dtype="u8"))
    for thirds in (x >> np.uint64(62), x % np.uint64(3)):
        assert scipy.stats.chisquare(np.bincount(thirds.astype("i8"))).pvalue > LEAST_P


def assert_independent(a, b):
    cells = [(scipy.stats.rankdata(x, "ordinal") - 1) * 16 // len(x) for x in (a, b)]
    assert scipy.stats.chi2_contingency(np.histogram2d(*cells, 16)[0]).pvalue > LEAST_P


@pytest.mark.parametrize(("name", "dtype"), [("uniform", "f4"), ("uniform", "f8"), ("normal", "f4")])
def test_rows_draws_turns_rounds_and_seeds_are_independent(name, dtype):
    def two_rounds(seed):
        draw, rows = getattr(pa.Random(seed), name), pa.empty(N, "u1")

        def row(_):
            turns = pa.for_range(0, 2, lambda j, pair: (pair[1], draw(dtype=dtype)), (0, 0))
            return draw(dtype=dtype), draw(dtype=dtype), *turns

        graph = pa.capture(lambda: pa.transform(row, rows))
        return [graph.replay() or pa.to_host(graph.result) for _ in range(2)]

    (first, second), (other_seed, _) = two_rounds(1), two_rounds(2)
    x = first[0]
    for step in (1, 2, 4, 32):
        assert_independent(*x.reshape(-1, 2, step).transpose(1, 0, 2).reshape(2, -1))
    assert_independent(*first[2:])
    for other in (*first[1:], *second, *other_seed):
        assert_independent(x, other)


def test_the_numbers_are_the_same_eager_mapped_and_captured():
    x = vector_of(np.zeros(5000), 6000)

    def step(random, apply):
        moved = apply(lambda x: x + random.normal(), x)
        return pa.select(moved, lambda x: x < random.uniform())

    eager, lazy, recorded = (pa.Random(3) for _ in range(3))
    graph = pa.capture(step, recorded, pa.transform)
    for _ in range(3):
        expected = pa.to_host(step(eager, pa.transform))
        graph.replay()
        assert_same(pa.to_host((graph.result, step(lazy, pa.mapped))), (expected, expected))
    assert pa.to_host(recorded.state).tolist() == [3, 6]


@pytest.mark.parametrize("save", [pa.copy, pa.to_host])
def test_a_saved_state_resumes_a_run(save):
    random, x = pa.Random(2**64 - 1), pa.zeros(999)
    graph = pa.capture(lambda: pa.transform(lambda x: x + random.normal(), x, out=x))
    graph.replay(5)
    state, start, pickled = save(random.state), pa.copy(x), pickle.dumps(random)
    graph.replay(40)
    expected = pa.to_host(x)
    random.state = state
    pa.copy(start, out=x)
    graph.replay(40)
    assert_same(pa.to_host(x), expected)
    random.state = state
    assert_same(*pa.to_host((pickle.loads(pickled).uniform(size=9), random.uniform(size=9))))
    with pytest.raises(pa.ArgumentError, match="save it with copy"):
        random.state = random.state


def test_shapes_come_from_size_out_or_the_parameters():
    flat = pa.to_host(pa.Random(1).normal(size=12, dtype="f4"))
    assert_same(pa.to_host(pa.Random(1).normal(size=(3, 4), dtype="f4")), flat.reshape(3, 4))
    assert_same(pa.to_host(pa.Random(1).normal(dtype="f4")), flat[0])
    assert_same(pa.to_host(pa.Random(1).normal(size=0, dtype="f4")), flat[:0])
    assert_same(pa.to_host(pa.Random(1).normal(out=pa.empty(24, "f4")[::2])), flat)
    assert_same(pa.to_host(pa.Random(1).normal(out=vector_of(flat[:5] * 0, 9))), flat[:5])
    means, two = np.arange(12, dtype="f4"), pa.asarray(np.float32(2))
    assert_same(pa.to_host(pa.Random(1).normal(pa.asarray(means), two, dtype="f4")), means + 2 * flat)


def test_a_rows_own_empty_range_is_a_fault():
    random = pa.Random(1)
    ends = pa.asarray(np.arange(1, 1000))
    assert (pa.to_host(pa.transform(random.integers, ends)) < pa.to_host(ends)).all()
    with pytest.raises(pa.DeviceFault, match="integers: low is 0 and high is 0"):
        pa.to_host(pa.transform(lambda n: random.integers(n - 1), ends))


def test_refusals_leave_the_state_alone():
    random, x = pa.Random(1), pa.zeros(3)
    refused = {
        "must lie between": lambda: pa.Random(-1),
        "Python or NumPy integer": lambda: pa.Random(1.5),
        "not negative": lambda: random.uniform(2, 1),
        "must not be negative": lambda: random.normal(0, -1),
        "float32 or float64": lambda: random.uniform(dtype="i4"),
        "must not be empty": lambda: random.integers(3, 3),
        "fit uint8": lambda: random.integers(300, dtype="u1"),
        "does not broadcast to size": lambda: random.normal(x, size=4),
        "leave out size": lambda: pa.transform(lambda x: random.normal(size=3), x),
        "cannot look up, draw or loop": lambda: pa.reduce(x, lambda a, b: a + random.normal(), init=0),
        "cannot be recorded": lambda: pa.capture(lambda: pa.Random(1)),
    }
    for message, call in refused.items():
        with pytest.raises(pa.PoolalgoError, match=message):
            call()
    pa.prepare(random.normal, size=3)
    assert pa.to_host(random.state).tolist() == [1, 0]


def test_a_draw_on_the_host_warns_and_names_random():
    x, generator = pa.zeros(3), np.random.default_rng(0)
    for fn in (lambda x: x + np.random.normal(), lambda x: x + generator.normal(), lambda x: x + pythons.random()):
        with pytest.warns(RuntimeWarning, match="poolalgo.Random"):
            pa.transform(fn, x)
