"""Finding an item in a strided array from its flat position: `strided_places` in kernels/places.cuh."""

import math
from typing import Any

from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.interface import Shape

MAX_NARROW_SIZE = 2**32 - 1


def steps_within(own: Shape, shape: Shape) -> Shape:
    """In items, for each axis of `shape`: those of a contiguous array of the shape `own` that is broadcast to it."""
    own = (1,) * (len(shape) - len(own)) + own
    return tuple(0 if n != shape[axis] and n == 1 else math.prod(own[axis + 1 :]) for axis, n in enumerate(own))


def places(shape: Shape, steps: Shape) -> Argument:
    """Neighbouring axes are joined where they can be, since each costs a division."""
    axes = [(1, steps[0])]  # The first extent is not needed.
    for extent, step in zip(shape[1:], steps[1:], strict=True):
        if extent > 1:
            axes += [(axes.pop()[0] * extent, step)] if axes[-1][1] == extent * step else [(extent, step)]
    bits = 32 if math.prod(shape) <= MAX_NARROW_SIZE else 64
    extents, joined = zip(*axes, strict=True)
    members: dict[str, Any] = {"extents": [*extents], "reciprocals": [(2**bits - 1) // n for n in extents]}
    return struct(f"strided_places<u{bits}, {len(axes)}>", **members, steps=[*joined])
