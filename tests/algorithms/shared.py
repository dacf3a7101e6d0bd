"""The checks that every algorithm gets. A family's test file lists its cases and ends with

TestShared = shared_checks(CASES)
"""

import dataclasses
import importlib
import pkgutil
import sys
from collections.abc import Callable

import numpy as np
import pytest

import poolalgo as pa
from tests.support import assert_same, fail_each_allocation, held, on_device, vector_of

GUARD = 0x5A
_TABLE = {}


def every_case():
    """The cases of all test modules by name, for the tests that compile or audit them all."""
    for module in pkgutil.iter_modules(sys.modules[__package__].__path__, f"{__package__}."):
        importlib.import_module(module.name)
    return _TABLE


@dataclasses.dataclass
class Case:
    name: str
    call: Callable  # (*arguments, **options), where the options are out= and stream=.
    make: Callable  # (rng, n, dtype) -> a tuple of arguments: NumPy arrays, tuples of them, or plain values.
    expect: Callable  # (*arguments) -> the result, worked out without poolalgo.
    dtypes: tuple = ("i4",)  # The first serves for all other checks.
    thresholds: tuple = ()  # Sizes at which a tile fills or the strategy changes.
    rows: tuple = (0,)  # The arguments that can be Vectors.
    matched: bool = True  # Whether those match row by row.
    in_place: Callable | None = None  # (*arguments) -> an `out` that is made of them.
    compare: str = "bits"

    @property
    def usual_size(self):
        """Several tiles, and still quick."""
        return max([3000, *(size + size // 2 for size in self.thresholds if size <= 20_000)])

    def arguments(self, n=None, dtype=None, seed=0):
        n = self.usual_size if n is None else n
        return self.make(np.random.default_rng([seed, n]), n, np.dtype(dtype or self.dtypes[0]))

    def check(self, result, arguments):
        with np.errstate(all="ignore"):
            expected = self.expect(*arguments)
        assert_same(pa.to_host(result), expected, self.compare)

    def as_vectors(self, arguments, extra=0, which=None):
        which = self.rows if which is None else which
        return tuple(
            vector_of(x, len(leaves(x)[0]) + extra) if index in which else on_device(x)
            for index, x in enumerate(arguments)
        )


def leaves(x):
    return [leaf for item in x for leaf in leaves(item)] if isinstance(x, tuple) else [x]


def each(function, x):
    return tuple(each(function, item) for item in x) if isinstance(x, tuple) else function(x)


def _has_numbers(x):
    return isinstance(x, np.ndarray) and (x.dtype.kind in "biuf" or x.dtype.name == "bfloat16")


def scrambled(x):
    """An array of numbers with every bit turned over."""
    return np.asarray(~(x if x.dtype == bool else x.view(f"u{x.itemsize}"))) if _has_numbers(x) else x


def unscrambled(apply, inputs, originals):
    """The inputs as they were before `scrambled`, by `mapped` or `transform`."""
    if isinstance(originals, tuple):
        return tuple(unscrambled(apply, *pair) for pair in zip(inputs, originals, strict=True))
    return apply(lambda x: (~x).view(originals.dtype), inputs) if _has_numbers(originals) else inputs


class Guarded:
    """Makes outputs with guard bytes on both sides."""

    def __init__(self):
        self.buffers = []

    def array(self, shape, dtype, shift):
        size, margin = int(np.prod(shape)) * dtype.itemsize, 256 + shift * dtype.itemsize
        buffer = pa.asarray(np.full(size + 2 * margin, GUARD, np.uint8))
        self.buffers.append((buffer, margin))
        return pa.from_pointer(pa.pointer(buffer) + margin, size // dtype.itemsize, dtype, owner=buffer).reshape(shape)

    def like(self, result, shift=0, capacity=None):
        def one(x):
            if not isinstance(x, pa.Vector):
                return self.array(x.shape, x.dtype, shift)
            rows = x.capacity if capacity is None else capacity
            data = each(lambda column: self.array((rows, *column.shape[1:]), column.dtype, shift), x.data)
            return pa.Vector.wrap(data, pa.asarray(np.int64(min(rows, 3))), on_overflow="drop")

        return each(one, result)

    def assert_intact(self):
        for buffer, margin in self.buffers:
            assert (np.concatenate(pa.to_host((buffer[:margin], buffer[-margin:]))) == GUARD).all()


def shared_checks(cases):
    _TABLE.update({case.name: case for case in cases})

    def over(chosen):
        return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)

    every, with_rows = over(cases), [case for case in cases if case.rows]
    typed = [pytest.param(c, d, id=f"{c.name}-{np.dtype(d).name}") for c in cases for d in c.dtypes]

    @pytest.mark.usefixtures("pool")
    class Shared:
        @every
        def test_sizes(self, case):
            random = np.random.default_rng(1).integers(3, 2 * case.usual_size, 3).tolist()
            for n in (0, 1, 2, 31, 33, *random, *(size + step for size in case.thresholds for step in (-1, 0, 1))):
                arguments = case.arguments(n)
                inputs = on_device(arguments)
                case.check(case.call(*inputs), arguments)
                for before, after in zip(leaves(arguments), leaves(inputs), strict=True):
                    if isinstance(before, np.ndarray):
                        assert_same(pa.to_host(after), before)

        @pytest.mark.parametrize(("case", "dtype"), typed)
        def test_dtypes(self, case, dtype):
            arguments = case.arguments(dtype=dtype)
            case.check(case.call(*on_device(arguments)), arguments)

        @every
        def test_out_is_replaced_and_nothing_else_is_written(self, case):
            for n, shift in ((case.usual_size, 0), (case.usual_size, 1), (0, 0)):
                arguments = case.arguments(n)
                inputs, guarded = on_device(arguments), Guarded()
                out = guarded.like(case.call(*inputs), shift)
                for _ in range(2):
                    assert case.call(*inputs, out=out) is out
                    case.check(out, arguments)
                guarded.assert_intact()

        @every
        def test_no_items_empty_a_vector_that_was_used_before(self, case):
            earlier = case.call(*case.as_vectors(case.arguments(), 5))
            out = earlier if all(isinstance(x, pa.Vector) for x in leaves(earlier)) else None
            arguments = case.arguments(0)
            case.check(case.call(*on_device(arguments), out=out), arguments)

        @every
        def test_scratch_is_not_overrun_and_zeros_are_restored(self, case, monkeypatch):
            pa.current_pool().close()
            monkeypatch.setenv("POOLALGO_DEBUG", "1")  # Each piece of scratch is then a block of its own.
            cache, taken = pa.configure(staging="4MiB")._core.cache, []
            allocate = cache.allocate

            def allocate_with_guard(size, stream, zeros=False):
                block = allocate(size + 256, stream, zeros)
                block.graphs += 1  # So that it is never given back.
                cache.backend.set_bytes(block.address + size, GUARD, 256, stream)
                taken.append((block.address, size, zeros))
                return block

            for n in (case.usual_size, *(size + 1 for size in case.thresholds[-1:])):
                arguments = case.arguments(n)
                inputs = on_device(arguments)
                cache.allocate = allocate_with_guard
                result = case.call(*inputs)
                cache.allocate = allocate
                case.check(result, arguments)
            for address, size, zeros in taken:
                assert (pa.to_host(pa.from_pointer(address + size, 256, "u1")) == GUARD).all()
                assert not zeros or not pa.to_host(pa.from_pointer(address, size, "u1")).any()

        @every
        def test_strided_reversed_and_shifted_views(self, case):
            arguments = case.arguments()
            views = [
                lambda x: pa.asarray(np.repeat(x, 2, axis=0))[::2],
                lambda x: pa.asarray(x[::-1].copy())[::-1],
                *(
                    lambda x, k=k: pa.asarray(np.concatenate([np.zeros_like(x, shape=(k, *x.shape[1:])), x]))[k:]
                    for k in (1, 6, 15)
                ),
            ]
            for view in views:
                inputs = each(lambda x, view=view: view(x) if np.ndim(x) else on_device(x), arguments)
                case.check(case.call(*inputs), arguments)

        @every
        def test_captured(self, case):
            arguments = case.arguments()
            inputs = on_device(arguments)
            with pa.capture(lambda: case.call(*inputs)) as graph:
                for times in (1, 3):
                    graph.replay(times)
                    case.check(graph.result, arguments)

        @every
        def test_mapped_inputs(self, case):
            for n in (0, 33, case.usual_size):
                arguments = case.arguments(n)
                vectors = case.as_vectors(each(scrambled, arguments), 5)
                case.check(case.call(*unscrambled(pa.mapped, vectors, arguments)), arguments)

        @every
        def test_inputs_from_captured_transforms(self, case):
            arguments = case.arguments()
            inputs = on_device(each(scrambled, arguments))
            with pa.capture(lambda: case.call(*unscrambled(pa.transform, inputs, arguments))) as graph:
                graph.replay(2)
                case.check(graph.result, arguments)

        @every
        def test_returns_before_a_busy_stream_and_allocates_nothing_new(self, case, pool):
            stream = pa.Stream()
            for n in (case.usual_size, *(size + 1 for size in case.thresholds[-1:])):
                arguments = case.arguments(n)
                with stream:
                    inputs = case.as_vectors(arguments, 5)
                    case.call(*inputs)
                before = pool.stats()
                with held(stream):
                    result = case.call(*inputs, stream=stream)
                    after = pool.stats()
                assert after.driver_allocations == before.driver_allocations
                assert after.cache_hits - before.cache_hits == after.allocations - before.allocations
                with stream:
                    case.check(result, arguments)

        @every
        def test_each_allocation_may_fail(self, case, pool):
            arguments = case.arguments()
            inputs = case.as_vectors(arguments, 5)
            case.check(fail_each_allocation(pool, lambda: case.call(*inputs)), arguments)

        if with_rows:

            @over(with_rows)
            def test_vectors(self, case):
                n, largest = case.usual_size, max((0, *case.thresholds))
                for count, extra in ((0, 0), (0, n), (1, n), (n, 0), (n, 777), (n, 2 * largest), (largest + 1, 9)):
                    arguments = case.arguments(count)
                    case.check(case.call(*case.as_vectors(arguments, extra)), arguments)

            @over(with_rows)
            def test_a_graph_follows_the_counts(self, case):
                n = case.usual_size
                inputs = case.as_vectors(case.arguments(n))
                graph = pa.capture(lambda: case.call(*inputs))
                for count in (n // 2, 0, n):
                    arguments = list(case.arguments(n))
                    for index in case.rows:
                        arguments[index] = each(lambda x, count=count: x[:count], arguments[index])
                        inputs[index].assign(on_device(arguments[index]))
                    try:
                        eager = pa.to_host(case.call(*on_device(tuple(arguments))))
                    except pa.DeviceFault:  # Offsets that were made for all n rows.
                        continue
                    graph.replay(2)
                    assert_same(pa.to_host(graph.result), eager, case.compare)

            @over(with_rows)
            def test_a_small_vector_as_out_keeps_the_first_items(self, case):
                arguments = case.arguments()
                inputs, guarded = case.as_vectors(arguments, 5), Guarded()
                whole = case.call(*inputs)
                out = case.call(*inputs, out=guarded.like(whole, capacity=7))
                for small, full in zip(leaves(out), leaves(whole), strict=True):
                    if isinstance(small, pa.Vector):
                        assert pa.to_host(small.dropped) == max(pa.to_host(full.count) - 7, 0)
                        full = each(lambda x: x[:7], full.trim())
                    assert_same(pa.to_host(small), pa.to_host(full), case.compare)
                guarded.assert_intact()

        if matched := [case for case in cases if case.matched and len(case.rows) > 1]:

            @over(matched)
            def test_plain_arrays_are_read_up_to_the_count(self, case):
                arguments = case.arguments()
                inputs = case.as_vectors(arguments, 9)
                inputs = [x.data if index in case.rows[1:] else x for index, x in enumerate(inputs)]
                case.check(case.call(*inputs), arguments)

            @over(matched)
            def test_unequal_counts_are_a_fault(self, case):
                arguments = case.arguments()
                inputs = list(case.as_vectors(arguments, 9))
                inputs[case.rows[1]] = vector_of(each(lambda x: x[:-1], arguments[case.rows[1]]), case.usual_size)
                with pytest.raises(pa.DeviceFault):
                    pa.to_host(case.call(*inputs))

        if in_place := [case for case in cases if case.in_place]:

            @over(in_place)
            def test_in_place(self, case):
                for n in (10, case.usual_size, *(size + 1 for size in case.thresholds[-1:])):
                    arguments = case.arguments(n)
                    inputs = case.as_vectors(arguments, 5)
                    case.check(case.call(*inputs, out=case.in_place(*inputs)), arguments)

    return Shared
