"""What kernels write about a fault, and the error that it becomes. The layouts are those of detail/faults.cuh."""

import ctypes
import dataclasses
import enum
import functools
import itertools
import os
import sys
import threading
import weakref
from typing import Any

from poolalgo.errors import CapacityError, DeviceFault

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
library_paths: tuple[str, ...] = (PACKAGE,)  # Where the user's own line is not looked for.
_MAX_SITES = _MAX_TEXTS = 1 << 16
IN_FOREIGN_GRAPH = 2**64 - 1  # A `fault_log`'s turn of -1.
_UNWRITTEN = -0x5A5A_5A5A_5A5A_5A5B


class Fault(enum.IntEnum):
    OVERFLOW = 1
    INDEX = 2
    OFFSETS = 3
    UNEQUAL_COUNTS = 4
    NEGATIVE_COUNT = 5
    EDGES = 6
    BITS = 7
    REQUIRED = 8
    RANGE = 9
    WEIGHTS = 10
    NO_WEIGHT = 11
    SHARE = 12


_MESSAGES = {
    Fault.OVERFLOW: "a Vector of capacity {bound} overflowed with {value} items; it holds the first ones. Give it "
    "more capacity, or use a poolalgo.Vector with on_overflow='drop', whose `dropped` counts the rest",
    Fault.INDEX: "index {value} is negative or too large for length {bound}",
    Fault.OFFSETS: "segment {value} has bad offsets; offsets must not decrease, and must lie in 0..{bound}",
    Fault.UNEQUAL_COUNTS: "one argument has {value} rows and another, matched with it row by row, has {bound}; "
    "Vectors need equal counts, and a plain array at least that many items",
    Fault.NEGATIVE_COUNT: "a count is {value}; counts must not be negative",
    Fault.EDGES: "bin edge {value} is NaN or below the one before it; edges must not decrease",
    Fault.BITS: "a key needs {value} bits, and does not fit in bits={bound}; raise `bits` or leave it out",
    Fault.REQUIRED: "{text}",
    Fault.RANGE: "low is {value} and high is {bound}; the range must not be empty, and must fit the dtype",
    Fault.WEIGHTS: "row {value} has a weight that is negative, NaN or infinite, or their sum overflows",
    Fault.NO_WEIGHT: "row {value} has no weight above 0 to draw from",
    Fault.SHARE: "p of row {value} is NaN, or lies outside 0..1",
}

_sites: dict[tuple[str, str, int], int] = {}
_places: list[tuple[str, str, int]] = [("", "", 0)]  # By number. In a kernel, 0 means that nobody listens.
_lock = threading.RLock()


@dataclasses.dataclass(eq=False)
class Text:
    """The user's message. Kernels know only its number."""

    message: str
    number: int = dataclasses.field(default_factory=itertools.count(1).__next__)


_texts: weakref.WeakValueDictionary[int, Text] = weakref.WeakValueDictionary()


@functools.lru_cache(_MAX_TEXTS)
def text(message: str) -> Text:
    """A graph has to keep it."""
    made = Text(message)
    _texts[made.number] = made
    return made


def site(name: str) -> int:
    """The number by which a fault names the call that is being made, and the user's line that makes it."""
    frame: Any = sys._getframe(3)  # Anything nearer is ours.
    while frame.f_back is not None and frame.f_code.co_filename.startswith(library_paths):
        frame = frame.f_back
    place = name, frame.f_code.co_filename, frame.f_lineno
    return _sites.get(place) or _new_site(place if len(_places) < _MAX_SITES else (name, "", 0))


def place_of(site: int) -> tuple[str, str, int]:
    """The call's name, the file and the line."""
    return _places[site]


def _new_site(place: tuple[str, str, int]) -> int:
    with _lock:
        if place not in _sites:
            _places.append(place)
            _sites[place] = len(_places) - 1
        return _sites[place]


class Record(ctypes.Structure):
    """`fault_record`."""

    _fields_ = [(name, ctypes.c_int64) for name in ("kind_and_site", "value", "bound", "round", "run")]

    def clear(self) -> None:
        self.value = self.bound = self.round = self.run = _UNWRITTEN
        self.kind_and_site = 0

    def is_whole(self) -> bool:
        """While the kernel that writes it runs, its words arrive in any order."""
        return _UNWRITTEN not in (self.value, self.bound, self.round, self.run)

    def publish(self, address: int) -> None:
        if address and not (to := Record.from_address(address)).kind_and_site:
            to.value, to.bound, to.round, to.run = self.value, self.bound, self.round, self.run
            to.kind_and_site = self.kind_and_site

    def error(self) -> DeviceFault:
        kind, (name, file, line) = Fault(self.kind_and_site & 255), _places[self.kind_and_site >> 8]
        where = [f'"{file}", line {line}'] * bool(file) + [f"round {self.round}"] * bool(self.round)
        message = getattr(_texts.get(self.value), "message", "the flag is false")
        text = f"{name}: {_MESSAGES[kind].format(value=self.value, bound=self.bound, text=message)}"
        text += f" ({', '.join(where)})" * bool(where)
        return CapacityError(text) if kind is Fault.OVERFLOW else DeviceFault(text)


class LoopProgress(ctypes.Structure):
    """`loop_progress`."""

    _WORDS = "rounds", "times", "turns", "has_run", "outermost", "run", "record", "stop"
    _fields_ = [*((name, ctypes.c_int64) for name in _WORDS), ("first", Record)]


def note(record: int, loop: int, site: int, turn: int, kind: Fault, value: int, bound: int = 0) -> None:
    """What `fault_log::note` does on the GPU, for the host back end. There `loop` is the outermost one."""
    assert site, "a planner whose kernels can fault must say so"
    noted = Record(kind | site << 8, min(int(value), 2**63 - 1), bound)
    if loop:
        progress = LoopProgress.from_address(loop)
        if progress.stop:
            return
        noted.round, noted.run = progress.rounds + 1, progress.run
        progress.stop, progress.first, record = 1, noted, progress.record
    noted.publish(record)
