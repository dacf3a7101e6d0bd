"""Listing the host waits and the driver allocations of a block, by the user's line."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from typing import Any

from poolalgo import context
from poolalgo.backends import observers
from poolalgo.diagnostics import cuda_watch
from poolalgo.diagnostics.cuda_calls import ALLOCATION, WAIT
from poolalgo.diagnostics.hints import needs_gradients
from poolalgo.errors import ArgumentTypeError, StateError
from poolalgo.memory import callers

HOST_NOTE = "On the host back end, audit sees only poolalgo's own waits and pool growth."


@dataclasses.dataclass(frozen=True)
class Finding:
    """One line of the user's program made one kind of call `count` times, and lost `seconds` in them."""

    call: str
    file: str
    line: int
    count: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.call}, {self.count:,} x, {self.seconds * 1e3:,.3f} ms"


class Audit:
    """What an `audit` block has done so far. Each list has the costliest finding first."""

    sees_all_libraries: bool
    _with_gradients: set[tuple[str, int]]
    _totals: dict[tuple[str, str, str, int], list[Any]]

    def __init__(self) -> None:
        raise ArgumentTypeError("make an Audit with `with audit() as found:`")

    @property
    def waits(self) -> list[Finding]:
        """Synchronizations, blocking copies, kernel loads and poolalgo's own waits."""
        return self._findings(WAIT)

    @property
    def driver_allocations(self) -> list[Finding]:
        """Allocations and frees of device or pinned memory."""
        return self._findings(ALLOCATION)

    def _findings(self, kind: str) -> list[Finding]:
        found = [Finding(*key[1:], *total) for key, total in self._totals.copy().items() if key[0] == kind]
        return sorted(found, key=lambda finding: -finding.seconds)

    def __str__(self) -> str:
        lines = []
        for title, findings in (("host waits", self.waits), ("driver allocations and frees", self.driver_allocations)):
            lines.append(f"{title}: {sum(finding.count for finding in findings):,}")
            lines += (f"  {finding}" for finding in findings)
        return "\n".join(lines if self.sees_all_libraries else [*lines, HOST_NOTE])


class _ThreadState(threading.local):
    last_cuda_wait = 0.0


class _Collector(observers.Observer):
    """poolalgo's waits poll events, which CUPTI cannot tell from a glance at one; so they come through the hooks."""

    def __init__(self, package: str) -> None:
        self.totals: dict[tuple[str, str, str, int], list[Any]] = {}
        self.with_gradients: set[tuple[str, int]] = set()  # Lines that work on tensors which need those.
        self._package = package
        self._thread = _ThreadState()
        self._lock = threading.RLock()  # A garbage collection in `_add` may free memory, and come back here.

    def cuda_called(self, kind: str, call: str, seconds: float) -> None:
        if kind == WAIT:
            self._thread.last_cuda_wait = time.perf_counter()
        self._add(kind, call, seconds)

    def waited(self, what: str, seconds: float) -> None:
        if self._thread.last_cuda_wait < time.perf_counter() - seconds:  # Else CUPTI has counted this one.
            self._add(WAIT, what, seconds)

    def grew(self, pool: Any, size: int) -> None:
        if pool.backend.device == "cpu":  # On a GPU, CUPTI sees the allocation itself.
            self._add(ALLOCATION, "pool growth", 0.0)

    def _add(self, kind: str, call: str, seconds: float) -> None:
        with self._lock:
            frame = callers.users_frame(self._package)
            if (key := (kind, call, *callers.line_of(frame))) not in self.totals and frame and needs_gradients(frame):
                self.with_gradients.add(key[2:])
            total = self.totals.setdefault(key, [0, 0.0])
            total[0] += 1
            total[1] += seconds


@contextlib.contextmanager
def audit(*, strict: bool = False) -> Iterator[Audit]:
    """List each host wait and each driver allocation or free in the block, by any library on any thread.

    With `strict`, leaving the block raises a StateError if there were any. If a profiler holds CUPTI it raises in
    any case. On the host back end it sees only poolalgo's own waits and pool growth.
    """
    collector = _Collector(callers.calling_package())
    found = Audit.__new__(Audit)
    found._totals, found._with_gradients = collector.totals, collector.with_gradients
    found.sees_all_libraries = on_gpu = context.current_backend().device != "cpu"
    with (
        observers.listening(collector),
        cuda_watch.watching(collector.cuda_called) if on_gpu else contextlib.nullcontext(),
    ):
        yield found
    if strict and collector.totals:
        raise StateError(f"the audited block waited or allocated: warm it up first, or change these lines\n{found}")
