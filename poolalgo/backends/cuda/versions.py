"""What differs among the releases of CUDA, from 12.4 on."""

import functools
from typing import Any

from cuda.bindings import driver as cu

from poolalgo.backends import install
from poolalgo.backends.cuda.driver import check

# CUDA 13 gave two functions a parameter for data about the edges, of which we have none.
_NO_EDGE_DATA = () if cu.CUDA_VERSION < 13000 else (None,)
_REPLACE = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES


def add_node(graph: Any, after: list[Any], parameters: Any) -> Any:
    return check(cu.cuGraphAddNode(graph, after, *_NO_EDGE_DATA, len(after), parameters))


def go_on_after(stream: Any, node: Any) -> None:
    """The next node of the stream's capture will follow just this one."""
    check(cu.cuStreamUpdateCaptureDependencies(stream, [node], *_NO_EDGE_DATA, 1, _REPLACE))


@functools.cache
def _driver_serves(*cuda: int) -> bool:
    return (install.driver_version() or ()) >= cuda


def has_else() -> bool:
    """Whether an IF node can have a second body."""
    return _driver_serves(12, 8)


def record_whole_context(context: int, event: Any) -> None:
    """Have the event follow the work so far of all streams. Before CUDA 12.5 that takes a wait on the host."""
    check(cu.cuCtxRecordEvent(context, event) if _driver_serves(12, 5) else cu.cuCtxSynchronize())
