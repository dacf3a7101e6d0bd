"""What a benchmark row is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Array: TypeAlias = Any
Record: TypeAlias = dict[str, Any]

OURS = "poolalgo"
PEERS = ("cub", "thrust", "cupy", "torch", "cuda.compute")
FASTEST = "cub|cupy|torch|cuda.compute"


def family(contender: str) -> str:
    """A contender's name is its library, then any words that tell its forms apart: "cub radix"."""
    return contender.split()[0]


def unchanged(*arrays: Array) -> tuple[Array, ...]:
    return arrays


@dataclass(frozen=True)
class Call:
    """A contender that is ready to run."""

    run: Callable[[], Any]
    read: Callable[..., Any] = unchanged  # untimed: from the arrays that `run` returned to the answer's form
    reset: Callable[[], object] | None = None  # untimed: for a loop, puts its state back to the start
    operations: int = 1  # how many one `run` does
    scratch_bytes: int | None = None
    on_tensors: bool = False  # for poolalgo: its graph is PyTorch's


# Setting up is put off until a contender's turn, so that it fails alone and holds memory only for that long.
Contender: TypeAlias = Callable[[], Call]


def plain(run: Callable[[], Any]) -> Contender:
    """A contender that needs no setting up."""
    return lambda: Call(run)


@dataclass(frozen=True)
class Case:
    """One piece of work on one set of data. The data is chosen so that every right answer is exactly `expected`."""

    expected: Any
    contenders: Mapping[str, Contender]
    bytes_moved: int | None = None  # each input read once and each output written once
    canonical: Callable[..., Any] = unchanged  # removes what the answer leaves open, such as the order of pushes


@dataclass(frozen=True)
class Race:
    """A row that times contenders against each other.

    `targets` maps libraries, joined by "|", to the speed to reach as a multiple of the fastest of them; None only
    reports the ratio.
    """

    name: str
    case: Callable[[], Case]
    targets: Mapping[str, float | None] = field(default_factory=lambda: {FASTEST: 0.8})
    calls: int = 4  # in each timed sample
    eager: bool = False  # call from Python, even where a graph would do
    targets_only: bool = False  # leave out the peers that no target names
    compute: str | None = None  # the cuda.compute build that it needs; that peer is left out without one


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    at_most: float
    details: Record = field(default_factory=dict)


@dataclass(frozen=True)
class Gauge:
    """A row that holds figures of poolalgo's own to limits."""

    name: str
    figures: Callable[[], list[Figure]]


Row: TypeAlias = Race | Gauge
