"""Seeded random walks over everything that the allocator takes part in."""

import contextlib
import functools
import gc
import itertools
import random
from typing import Any, NamedTuple

import pytest

import poolalgo as pa
from poolalgo.backends import devices, observers
from poolalgo.graphs.region import Region
from poolalgo.memory import cache
from poolalgo.memory.holdings import Holdings
from poolalgo.memory.pool import PoolCore
from tests.memory.stream_model import ModelBackend, ModelUpstream, Race

POOL_BYTES = 256 << 10
LENGTHS = (60, 1000, 1010, 5000, 16_000)  # Few, so that blocks are reused; a handful of the longest fill the pool.


class Filled(NamedTuple):
    array: Any
    value: int
    ready: pa.Event


class Recorded(NamedTuple):
    graph: pa.Graph
    value: int
    reads: list  # Events after the copies of its result, which the next replay must not overtake.


class Walk:
    """Acts as a correct program does: it waits for an array's contents, and leaves their lifetime to poolalgo."""

    WEIGHTS = {"fill": 8, "derive": 10, "read": 8, "free": 16, "disturb": 4, "replace_stream": 1, "wait": 1}
    WEIGHTS |= {"synchronize": 0.5, "capture": 2, "replay": 5, "drop_graph": 2, "trim": 1, "reopen": 0.1}

    def __init__(self, seed, disturb, **options):
        self.random = random.Random(seed)
        self.disturb = lambda: disturb(self.stream())
        self.open = functools.partial(pa.configure, POOL_BYTES, staging="1MiB", **options)
        self.pool = self.open()
        self.streams = [pa.current_stream(), *(pa.Stream() for _ in range(3))]
        self.arrays, self.graphs, self.futures = [], [], []
        self.values = itertools.count(1, 10)

    def run(self, steps):
        gc.freeze()  # Running out collects garbage, and the test runner's objects would make that slow.
        try:
            self.take(steps)
        finally:
            gc.unfreeze()

    def take(self, steps):
        for name in self.random.choices(list(self.WEIGHTS), list(self.WEIGHTS.values()), k=steps):
            with contextlib.suppress(pa.OutOfMemory):
                getattr(self, name)()
            self.check_blocks()
        self.arrays, self.graphs = [], []
        self.pool._core.backend.synchronize()
        assert self.futures
        for future, value in self.futures:
            assert (future.result() == value).all()
        if self.pool.stats().in_use:
            gc.collect()
        assert self.pool.stats().in_use == 0
        if not self.pool._core.settings.bins:
            assert pa.empty(POOL_BYTES, "u1").size == POOL_BYTES

    def check_blocks(self):
        spans = sorted((pa.pointer(x.array), x.array.nbytes) for x in self.arrays)
        assert all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))
        if self.random.random() < 0.1:  # Not always, since asking tidies the cache.
            stats = self.pool.stats()
            assert stats.in_use == sum(stats.by_tag.values()) == sum(stats.by_stream.values()) <= stats.peak
            assert stats.cached >= 0 and stats.in_use + stats.cached <= POOL_BYTES
            assert stats.cache_hits <= stats.allocations

    def stream(self):
        return self.random.choice(self.streams)

    def operand(self, stream):
        if not self.arrays:
            self.fill()
        x = self.random.choice(self.arrays)
        stream.wait(x.ready)
        return x

    def fill(self):
        stream, value = self.stream(), next(self.values)
        array = pa.full(self.random.choice(LENGTHS), value, "i4", stream=stream)
        self.arrays.append(Filled(array, value, stream.record()))

    def derive(self):
        x = self.operand(stream := self.stream())
        self.arrays.append(Filled(plus_one(x.array, stream=stream), x.value + 1, stream.record()))

    def read(self):
        x = self.operand(stream := self.stream())
        self.futures.append((pa.fetch(x.array, stream=stream), x.value))

    def free(self):
        if self.arrays:
            del self.arrays[self.random.randrange(len(self.arrays))]

    def replace_stream(self):
        self.streams[self.random.randrange(1, 4)] = pa.Stream()

    def wait(self):
        self.stream().wait(self.stream())

    def synchronize(self):
        self.stream().synchronize()

    def capture(self):
        x = self.operand(stream := self.stream())
        graph = pa.capture(lambda: plus_one(plus_one(x.array)), stream=stream)
        self.graphs.append(Recorded(graph, x.value + 2, []))

    def replay(self):
        if self.graphs:
            (graph, value, reads), stream = self.random.choice(self.graphs), self.stream()
            while reads:
                stream.wait(reads.pop())
            graph.replay(self.random.choice([1, 2]), stream=stream)
            if self.random.random() < 0.5:
                self.futures.append((pa.fetch(graph.result, stream=stream), value))
                reads.append(stream.record())

    def drop_graph(self):
        if self.graphs:
            graph = self.graphs.pop(self.random.randrange(len(self.graphs))).graph
            if self.random.random() < 0.2:
                graph.close()

    def trim(self):
        self.pool.trim()

    def reopen(self):
        self.pool.close()
        self.pool, self.graphs = self.open(), []


def plus_one(x, **options):
    return pa.transform(lambda x: x + 1, x[::-1], **options)  # Reversed, so that it needs scratch.


@pytest.fixture
def walk_in_model(monkeypatch):
    monkeypatch.setattr(PoolCore, "_make_upstream", lambda core: ModelUpstream(core.backend, core.settings))

    add = Region.add

    def walk(seed):
        monkeypatch.setitem(devices._backends, "cpu", model := ModelBackend())
        monkeypatch.setattr(Region, "add", lambda region, entry: add(region, model.recorded(entry)))
        with observers.listening(model):
            try:
                Walk(seed, lambda stream: model.finish(model.record_event(stream._state).clock), device="cpu").run(500)
            finally:
                pa.current_pool().close()

    return walk


@pytest.mark.parametrize("seed", range(16))
def test_no_block_is_reused_before_its_last_user(walk_in_model, monkeypatch, seed):
    if seed % 2:  # Bounds that a short walk reaches.
        for name, value in {"MAX_STREAMS": 2, "MAX_PENDING": 1, "MAX_USERS": 1, "MAX_CACHED_BLOCKS": 3}.items():
            monkeypatch.setattr(cache, name, value)
    walk_in_model(seed)


BREAKAGES = {
    "other streams' uses are not noted": (cache.Cache, "_add_user", lambda self, block, state: None),
    "they are not waited for": (cache.Cache, "_settle", lambda self, block, events: self._put_away(block)),
    "a dropped graph lets go while it runs": (Holdings, "_has_ended", lambda self: True),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_the_model_objects_to_broken_ordering(walk_in_model, monkeypatch, breakage):
    monkeypatch.setattr(*BREAKAGES[breakage])
    with pytest.raises(Race):
        for seed in range(16):
            walk_in_model(seed)


_DELAY = """
extern "C" __global__ void delay() {
  for (const long long start = clock64(); clock64() - start < 6000000;) __nanosleep(1000);
}
"""


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"kind": "binned", "bins": [256]}, {"kind": "async"}], ids=str)
@pytest.mark.parametrize("seed", range(2))
def test_patterns_survive_delayed_kernels(options, seed):
    import cupy

    kernel = cupy.RawKernel(_DELAY, "delay")
    Walk(seed, lambda stream: kernel((1,), (1,), (), stream=cupy.cuda.Stream.from_external(stream)), **options).run(600)
