"""What differs among the releases of CUDA, from 12.4 on."""

import functools
from typing import Any

from cuda.bindings import driver as cu

from poolalgo.backends.cuda.driver import check

# CUDA 13 gave these the signatures, with edge data, that CUDA 12 has under a suffix.
add_node = getattr(cu, "cuGraphAddNode_v2", cu.cuGraphAddNode)
update_dependencies = getattr(cu, "cuStreamUpdateCaptureDependencies_v2", cu.cuStreamUpdateCaptureDependencies)


@functools.cache
def driver() -> int:
    return int(check(cu.cuDriverGetVersion()))


def has_else() -> bool:
    """Whether an IF node can have a second body."""
    return driver() >= 12080


def record_whole_context(context: int, event: Any) -> None:
    """Have the event follow the work so far of all streams. Before CUDA 12.5 that takes a wait on the host."""
    check(cu.cuCtxRecordEvent(context, event) if driver() >= 12050 else cu.cuCtxSynchronize())
