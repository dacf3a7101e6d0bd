"""The part of a plan that lists scratch memory and launches."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from poolalgo.backends import faults
from poolalgo.backends.declarations import Argument, Passable, Word, entry_point, pointer, struct
from poolalgo.backends.interface import Backend, Launch, Shape
from poolalgo.memory.sizes import aligned
from poolalgo.planning.operands import Column, Form, Length, Table
from poolalgo.planning.values import Ref

MAX_BLOCKS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Counter:
    """Where a Vector's new count goes. `counter` in C++."""

    count: Ref | None
    dropped: Ref | None
    capacity: int
    raises: bool = False
    keeps_dropped: bool = False
    must_match: bool = False

    @property
    def argument(self) -> Argument:
        flags = self.raises | self.keeps_dropped << 1 | self.must_match << 2
        return struct("counter", count=self.count, dropped=self.dropped, capacity=self.capacity, flags=flags)


class Allocation(NamedTuple):
    slot: int
    size: int
    zeros: bool


class _Step(NamedTuple):
    launch: Launch
    words: list[Word]
    has_count_update: bool = False


class _Arena:
    """Pieces of one block."""

    def __init__(self, zeros: bool) -> None:
        self.zeros = zeros
        self.slot = -1
        self.used = self.most = 0


class Launches:
    def __init__(self, name: str, backend: Backend, slots: int, separate_scratch: bool) -> None:
        self.name = name
        self.multiprocessors = backend.multiprocessors
        self.shared_bytes = backend.shared_bytes
        self.site = faults.site(name)
        self.stop = Ref(slots)
        self.faults = struct("fault_log", record=pointer(backend.faults.address), stop=self.stop, site=self.site)
        self.slots = slots + 1
        self._separate = separate_scratch  # So that a memory checker sees an overrun.
        self._pieces: list[Allocation] = []
        self._arenas = _Arena(False), _Arena(True)
        self._steps: list[_Step] = []

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    # Scratch

    def scratch(self, dtype: Any, shape: int | Shape) -> Column:
        """Memory that lasts for the call, and starts with any contents."""
        return self._take(self._arenas[0], dtype, shape)

    def zeroed(self, dtype: Any, shape: int | Shape) -> Column:
        """Scratch that starts as zeros. The launches must leave it as zeros, which is what saves a memset."""
        return self._take(self._arenas[1], dtype, shape)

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
        before = [arena.used for arena in self._arenas]
        yield
        for arena, used in zip(self._arenas, before, strict=True):
            arena.used = used

    def _take(self, arena: _Arena, dtype: Any, shape: int | Shape) -> Column:
        dtype, shape = np.dtype(dtype), (shape,) if isinstance(shape, int) else shape
        size = max(math.prod(shape) * dtype.itemsize, 1)
        if self._separate:
            self._pieces.append(Allocation(self.new_slot(), size, arena.zeros))
            return Column(dtype, shape, Ref(self._pieces[-1].slot))
        if arena.slot < 0:
            arena.slot = self.new_slot()
        column = Column(dtype, shape, Ref(arena.slot, arena.used))
        arena.used += aligned(size)
        arena.most = max(arena.most, arena.used)
        return column

    def allocations(self) -> list[Allocation]:
        return self._pieces + [Allocation(arena.slot, arena.most, arena.zeros) for arena in self._arenas if arena.most]

    # Launches

    def grid(self, items: int, per_block: int, max_blocks_per_sm: int | None = None) -> int:
        """Blocks to cover `items`: at least one, and no more than the given number for each multiprocessor."""
        most = MAX_BLOCKS if max_blocks_per_sm is None else max_blocks_per_sm * self.multiprocessors
        return max(1, min(-(-items // per_block), most))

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
            source, words = entry_point(header, function, arguments, tuning, bounds, _NO_COUNT_UPDATE)
            self._steps.append(_Step(Launch(source, grid, threads, shared, cooperative), words))

        return launch

    def sink(self, capacity: int, counters: Sequence[Counter] = ()) -> Argument:
        return _sink(capacity, counters, self.faults)

    def add_count_update(self, rows: Length, counters: Sequence[Counter] = (), on: int | None = None) -> None:
        """Check that the counts of `rows` agree, and commit their number to at most two counters.

        That runs at the start of launch `on` (0 or -1) if it has no count update yet. Otherwise it gets a launch of its
        own: before all others for 0, else after those listed so far.
        """
        if on is None or not self._steps or self._steps[on].has_count_update:
            self.kernel("common.cuh", "nothing", 1, 32)()
            if on == 0:
                self._steps.insert(0, self._steps.pop())
        index = 0 if on == 0 else -1
        update = struct("count_update", rows=rows, to=self.sink(0, counters))
        self._steps[index].words[: len(update.words)] = update.words
        self._steps[index] = self._steps[index]._replace(has_count_update=True)

    def flatten(self) -> tuple[list[Launch], list[Word]]:
        launches: list[Launch] = []
        words: list[Word] = []
        for step in self._steps:
            launches.append(step.launch._replace(first_word=len(words)))
            words += step.words
        return launches, words


def _sink(capacity: int, counters: Sequence[Counter], faults: Argument) -> Argument:
    first, second, *_ = *counters, _NO_COUNTER, _NO_COUNTER
    return struct("sink", capacity=capacity, first=first, second=second, faults=faults)


_NO_COUNTER = Counter(None, None, 0)
_NO_FAULTS = struct("fault_log", record=None, stop=None, site=0)
_NO_COUNT_UPDATE = struct("count_update", rows=Length(0), to=_sink(0, (), _NO_FAULTS))
