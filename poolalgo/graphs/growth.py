"""`Graph.run(grow=)`: doubling Vectors between rounds."""

from collections.abc import Callable, Sequence
from typing import Any

from poolalgo.arrays.vector import Vector
from poolalgo.backends.loops import touches
from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError
from poolalgo.graphs.recording import Recorded
from poolalgo.memory.pool import current_core

_STALE_VIEW = (
    "the step uses a view of a Vector that has to grow, and that view stays on the old memory: "
    "take `data` inside the step, or use the Vector itself"
)


def check_growing(grow: Any, recorded: Recorded) -> list[Vector]:
    """One Vector for each set of rows."""
    vectors = grow if isinstance(grow, tuple | list) else (grow,)
    for vector in vectors:
        if not isinstance(vector, Vector):
            raise ArgumentTypeError(f"grow has a {type(vector).__name__}: give a Vector, or a tuple of them")
        if recorded.makes(vector._rows.backend.address_of(vector._rows.header)):
            raise ArgumentError("grow has a Vector that the step makes anew in each round: name one made beforehand")
        vector._check_movable(recorded.holdings)
    return list({id(vector._rows): vector for vector in vectors}.values())


def doubled(vectors: Sequence[Vector], old: Recorded, record: Callable[[], Recorded], stream: Any) -> Recorded:
    """The step, recorded again for Vectors of twice the capacity. After a failure they are where `old` needs them."""
    places = [(vector._rows, vector._rows.columns) for vector in vectors]
    try:
        for vector in vectors:
            vector._check_movable(old.holdings)
            vector._move(2 * vector.capacity, stream)
        new = record()
        spans = [rows.backend.span_of(x) for rows, columns in places for x in columns]
        if new.rebound or any(touches(new.holdings.entries, span) for span in spans):
            current_core().backend.wait(new.holdings.last_use, "Graph.run")
            new.holdings.release()
            raise StateError(new.assignments if new.rebound else _STALE_VIEW)
    except BaseException:
        for rows, columns in places:
            rows.move_to(columns)
        raise
    return new
