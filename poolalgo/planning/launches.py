"""The part of a plan that lists scratch memory and launches."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from poolalgo.backends.declarations import Argument, Passable, Word, entry_point, pointer, struct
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

    @property
    def argument(self) -> Argument:
        flags = self.raises | self.keeps_dropped << 1 | self.must_match << 2
        return struct("counter", count=self.count, dropped=self.dropped, capacity=self.capacity, flags=flags)


@dataclasses.dataclass
class Allocation:
    """A block that each call takes from the pool."""

    address: Ref
    kind: int
    size: int
    used: int = 0  # Pieces of scratch share a block.


class Launches:
    """A call's values are its arguments', the four of a `fault_log`, the address of each allocation, and the sizes."""

    def __init__(self, name: str, backend: Backend, arguments: int, sizes: Sizes, separate_scratch: bool) -> None:
        self.name = name
        self.sizes = sizes
        self.multiprocessors = backend.multiprocessors
        self.shared_bytes = backend.shared_bytes
        self.fault_slots = slice(arguments, arguments + 4)
        self.may_fault = False  # Only then does a call say where its faults go.
        record, loop, site, turn = map(Ref, range(arguments, arguments + 4))
        self._faults = fault_log(record, loop, site, turn)
        self._no_count_update = struct("count_update", rows=Length(0), to=_sink(0, (), fault_log(0, loop, 0, turn)))
        self.allocations: list[Allocation] = []
        self._separate = separate_scratch  # So that a memory checker sees an overrun.
        self._arenas: dict[int, Allocation] = {}
        self._steps: list[Launch] = []
        self._updating: list[Launch] = []  # Those that carry a count update.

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
    ) -> Callable[..., None]:
        """What launches `function<tuning...>` of kernels/`header` in every thread, given its arguments by name.

        Its registers leave room for `min_blocks_per_sm`. `shared` is dynamic shared memory, in bytes.
        """

        def launch(**arguments: Passable) -> None:
            bounds = threads, min_blocks_per_sm
            source, words = entry_point(header, function, arguments, tuning, bounds, self._no_count_update)
            self.add(Launch(source, (grid, 1, 1, threads, 1, 1, shared), [words], cooperative))

        return launch

    def add(self, launch: Launch) -> None:
        """A launch of any kernel, with stand-ins among its numbers."""
        self._steps.append(launch)

    def sink(self, capacity: int, counters: Sequence[Counter] = ()) -> Argument:
        return _sink(capacity, counters, self._faults)

    def add_count_update(self, rows: Length, counters: Sequence[Counter] = (), on: int | None = None) -> None:
        """Check that the counts of `rows` agree, and commit their number to at most two counters.

        That runs at the start of launch `on` (0 or -1) if it has no count update yet. Otherwise it gets a launch of its
        own: before all others for 0, else after those listed so far.
        """
        self.may_fault = True
        if on is None or not self._steps or any(step is self._steps[on] for step in self._updating):
            self.kernel("common.cuh", "nothing", 1, 32)()
            if on == 0:
                self._steps.insert(0, self._steps.pop())
        self._updating.append(step := self._steps[0 if on == 0 else -1])
        update = struct("count_update", rows=rows, to=self.sink(0, counters))
        step.parameters[0][: len(update.words)] = update.words

    @property
    def launch_count(self) -> int:
        return len(self._steps)

    def launches(self) -> list[Launch]:
        return [
            Launch(source, [*map(spelled, shape)], [[*map(spelled, words)] for words in parameters], cooperative)
            for source, shape, parameters, cooperative in self._steps
        ]


def fault_log(record: Word, loop: Word, site: Word, turn: Word) -> Argument:
    numbers = {"site": Argument("u64", (site,)), "turn": Argument("i64", (turn,))}
    return struct("fault_log", record=pointer(record), loop=pointer(loop), **numbers)


def _sink(capacity: int, counters: Sequence[Counter], faults: Argument) -> Argument:
    first, second, *_ = *counters, _NO_COUNTER, _NO_COUNTER
    return struct("sink", capacity=capacity, first=first, second=second, faults=faults)


_NO_COUNTER = Counter(None, None, 0)
