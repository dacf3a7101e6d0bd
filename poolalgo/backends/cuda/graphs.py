"""Stream capture, and the end of graphs."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from poolalgo.backends.cuda.driver import check
from poolalgo.backends.streams import StreamState
from poolalgo.errors import StateError

# Graphs that nothing uses, each after what destroys it. That waits for the device, so it is left to a call that may.
Dead = list[tuple[Any, Any]]

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # So that the pool can grow, and kernels load.
_KERNEL = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL

# Once CUPTI has been attached to the process, two threads that instantiate loops at once deadlock in the driver.
_executables_lock = threading.RLock()


def unrecordable(cause: object) -> StateError:
    return StateError(
        "the function given to capture did something that a graph cannot hold, such as reading a device value in "
        "Python (`if flag:`, .get(), .item(), x[mask]): use poolalgo.cond, repeat and the algorithms there, or move it "
        f"out. Or else another thread waited for the whole device meanwhile ({cause})"
    )


@contextlib.contextmanager
def capturing(stream: StreamState, into: Any = None) -> Iterator[Any]:
    """Yields the graph. A new one is the caller's to destroy, unless this raises."""
    if into is None:
        check(cu.cuStreamBeginCapture(stream.driver, _RELAXED))
    else:
        check(cu.cuStreamBeginCaptureToGraph(stream.driver, into, None, None, 0, _RELAXED))
    try:
        yield cu.CUgraph(int(cu.cuStreamGetCaptureInfo(stream.driver)[3]))
    except BaseException as error:
        failed, graph = cu.cuStreamEndCapture(stream.driver)
        if not failed and into is None:
            cu.cuGraphDestroy(graph)
        is_a_librarys_refusal = type(error) is RuntimeError and "captur" in str(error)
        if is_a_librarys_refusal or (failed and isinstance(error, Exception)):
            raise unrecordable(error) from error
        raise
    if failed := cu.cuStreamEndCapture(stream.driver)[0]:
        raise unrecordable(failed.name)


def place_of(stream: StreamState) -> tuple[Any, list[Any]]:
    """The graph that the stream is being captured into, and the nodes that its next one will follow."""
    check(info := cu.cuStreamGetCaptureInfo(stream.driver))
    return cu.CUgraph(int(info[3])), [cu.CUgraphNode(int(node)) for node in info[4]]


def follows_a_kernel(stream: StreamState) -> bool:
    return [check(cu.cuGraphNodeGetType(node)) for node in place_of(stream)[1]] == [_KERNEL]


def instantiate(graph: Any) -> Any:
    with _executables_lock:
        return check(cu.cuGraphInstantiate(graph, 0))


def destroy(dead: Dead) -> None:
    with _executables_lock:
        while dead:
            function, graph = dead.pop()
            check(function(graph))
