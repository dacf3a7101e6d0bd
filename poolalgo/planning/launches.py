"""The part of a plan that lists scratch memory and launches."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from poolalgo.backends.declarations import Argument, Invocation, Passable, Word, entry_point, pointer, struct
from poolalgo.backends.interface import Backend, Launch, Shape
from poolalgo.planning.operands import Column, Form, Length, Table
from poolalgo.planning.values import Ref, Sizes, spelled

MAX_BLOCKS = 2**31 - 1
RESULT, SCRATCH, ZEROS = range(3)
_ALIGNMENT = 256


@dataclasses.dataclass(frozen=True)
class Counter:
    """Where a Vector's new count goes. `counter` in C++."""

    count: Ref | None
    dropped: Ref | None
    capacity: int = dataclasses.field(hash=False)
    raises: bool = False
    keeps_dropped: bool = False
    must_match: bool = False
    adds: bool = False

    @property
    def argument(self) -> Argument:
        flags = self.raises | self.keeps_dropped << 1 | self.must_match << 2 | self.adds << 3
        return struct("counter", count=self.count, dropped=self.dropped, capacity=self.capacity, flags=flags)


@dataclasses.dataclass
class Allocation:
    """A block that each call takes from the pool."""

    address: Ref
    kind: int
    size: int
    used: int = 0  # Pieces of scratch share a block.


@dataclasses.dataclass
class OwnLaunch:
    """A launch of one of our kernels."""

    calls: list[Invocation]
    grid: int = 1
    threads: int = 1
    min_blocks_per_sm: int = 1
    shared: int = 0
    cooperative: bool = False
    takes_any_grid: bool = False  # Whether it is right with any number of blocks, and writes no count.

    def launch(self, no_update: Invocation) -> Launch:
        """Each kernel begins with a count update, so that it is the same kernel with one and without."""
        calls = self.calls if self.calls[0].function == no_update.function else [no_update, *self.calls]
        source, words = entry_point(calls, (self.threads, self.min_blocks_per_sm), can_skip=True)
        return Launch(source, (self.grid, 1, 1, self.threads, 1, 1, self.shared), [words], self.cooperative)


class Launches:
    """A call's values are its arguments', the four of a `fault_log`, the address of each allocation, and the sizes."""

    resident_blocks: int  # The most that a cooperative launch may have.

    def __init__(self, name: str, backend: Backend, arguments: int, sizes: Sizes, separate_scratch: bool) -> None:
        self.name = name
        self.sizes = sizes
        self.multiprocessors = backend.multiprocessors
        self.shared_bytes, self.cache_bytes = backend.shared_bytes, backend.cache_bytes
        self.fault_slots = slice(arguments, arguments + 4)
        self.may_fault = False  # Only then does a call say where its faults go.
        self._log = record, loop, site, turn = tuple(map(Ref, range(arguments, arguments + 4)))
        self._faults = fault_log(record, loop, site, turn)
        self.no_update = _update(Length(0), (), fault_log(0, loop, 0, turn))
        self.steps: list[OwnLaunch | Launch] = []  # A Launch is the user's kernel.
        self.allocations: list[Allocation] = []
        self._separate = separate_scratch  # So that a memory checker sees an overrun.
        self._arenas: dict[int, Allocation] = {}

    def faults(self, are_possible: bool = True) -> Argument:
        """The `fault_log` for a kernel. One that notes faults through its `sink` needs this call too."""
        self.may_fault |= are_possible
        return self._faults

    def allocate(self, size: int, kind: int = RESULT) -> Allocation:
        self.allocations.append(Allocation(Ref(self.fault_slots.stop + len(self.allocations)), kind, size))
        return self.allocations[-1]

    # Scratch

    def scratch(self, dtype: Any, shape: int | Shape) -> Column:
        """Memory that lasts for the call, and starts with any contents."""
        return self._take(SCRATCH, dtype, shape)

    def zeroed(self, dtype: Any, shape: int | Shape) -> Column:
        """Scratch that starts as zeros. The launches must leave it as zeros, which is what saves a memset."""
        return self._take(ZEROS, dtype, shape)

    def scratch_table(self, form: Form, rows: Length) -> Table:
        shapes = zip(form.dtypes, form.row_shapes, strict=True)
        return Table("scratch", tuple(self.scratch(d, (rows.capacity, *s)) for d, s in shapes), rows, form.is_tuple)

    def scratch_length(self, capacity: int) -> tuple[Length, Argument]:
        """A length that one launch finds and later ones use, and the sink to commit it to."""
        count = self.scratch(np.int64, 1).address
        return Length(capacity, (count,)), self.sink(capacity, [Counter(count, None, 2**63 - 1)])

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Scratch taken inside is free for launches after it. Declare results outside."""
        before = {kind: arena.used for kind, arena in self._arenas.items()}
        yield
        for kind, arena in self._arenas.items():
            arena.used = before.get(kind, 0)

    def _take(self, kind: int, dtype: Any, shape: int | Shape) -> Column:
        dtype, shape = np.dtype(dtype), shape if isinstance(shape, tuple) else (shape,)
        size = max(math.prod(shape) * dtype.itemsize, 1)
        if self._separate:
            return Column(dtype, shape, self.allocate(size, kind).address)
        arena = self._arenas[kind] = self._arenas.get(kind) or self.allocate(0, kind)
        column = Column(dtype, shape, arena.address.plus(arena.used))
        arena.used += size + (_ALIGNMENT - 1) & -_ALIGNMENT
        arena.size = max(arena.size, arena.used)
        return column

    # Launches

    def grid(self, items: int, per_block: int, max_blocks_per_sm: int | None = None) -> int:
        """Blocks to cover `items`: at least one, and no more than the given number for each multiprocessor."""
        most = MAX_BLOCKS if max_blocks_per_sm is None else max_blocks_per_sm * self.multiprocessors
        return max(1, min((items + (per_block - 1)) // per_block, most))

    def kernel(
        self,
        header: str,
        function: str,
        grid: int,
        threads: int,
        tuning: Sequence[int | str] = (),
        min_blocks_per_sm: int = 1,
        shared: int = 0,
        cooperative: bool = False,
        takes_any_grid: bool = False,
    ) -> Callable[..., None]:
        """What launches `function<tuning...>` of kernels/`header` in every thread, given its arguments by name.

        Its registers leave room for `min_blocks_per_sm`. `shared` is dynamic shared memory, in bytes.
        """

        def launch(**arguments: Passable) -> None:
            call = Invocation.of(header, function, arguments, tuning, is_single=threads == 1)
            self.steps.append(OwnLaunch([call], grid, threads, min_blocks_per_sm, shared, cooperative, takes_any_grid))

        return launch

    def add(self, launch: Launch) -> None:
        """A launch of any kernel, with stand-ins among its numbers."""
        self.steps.append(launch)

    def sink(self, capacity: int, counters: Sequence[Counter] = ()) -> Argument:
        return _sink(capacity, counters, self._faults)

    def add_count_update(
        self, rows: Length, counters: Sequence[Counter] = (), on: int | None = None, site: Ref | None = None
    ) -> None:
        """Check that the counts of `rows` agree, and commit their number to at most two counters.

        That runs at the start of launch `on` (0 or -1), or else after all so far. Its faults name `site`, or the call.
        """
        record, loop, own_site, turn = self._log
        self.may_fault |= not any(counter.adds for counter in counters)
        update = _update(rows, counters, fault_log(record, loop, site or own_site, turn))
        step = self.steps[0 if on == 0 else -1] if self.steps else None
        if not isinstance(step, OwnLaunch) or (on is None and step.threads > 1):
            self.steps.append(OwnLaunch([update]))
        else:
            step.calls.insert(0 if on == 0 else len(step.calls) - (step.threads > 1), update)

    def launches(self) -> list[Launch]:
        return [
            Launch(source, [*map(spelled, shape)], [[*map(spelled, words)] for words in parameters], cooperative)
            for step in self.steps
            for source, shape, parameters, cooperative in [
                step.launch(self.no_update) if isinstance(step, OwnLaunch) else step
            ]
        ]


def fault_log(record: Word, loop: Word, site: Word, turn: Word) -> Argument:
    numbers = {"site": Argument("u64", (site,)), "turn": Argument("i64", (turn,))}
    return struct("fault_log", record=pointer(record), loop=pointer(loop), **numbers)


def _update(rows: Length, counters: Sequence[Counter], faults: Argument) -> Invocation:
    update = struct("count_update", rows=rows, to=_sink(0, counters, faults))
    return Invocation.of("common.cuh", "update_counts", {"update": update}, is_single=True)


def _sink(capacity: int, counters: Sequence[Counter], faults: Argument) -> Argument:
    first, second, *_ = *counters, _NO_COUNTER, _NO_COUNTER
    return struct("sink", capacity=capacity, first=first, second=second, faults=faults)


_NO_COUNTER = Counter(None, None, 0)
