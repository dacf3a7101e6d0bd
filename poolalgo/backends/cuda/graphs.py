"""Catching other libraries' work by stream capture, and building the graphs that replay a record."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuda.bindings import driver as cu

from poolalgo.backends.cuda import kernels
from poolalgo.backends.cuda.driver import check
from poolalgo.backends.declarations import Argument, Passable, entry_point, struct
from poolalgo.backends.interface import Launch, Replay
from poolalgo.backends.streams import StreamState
from poolalgo.errors import CudaError, StateError

# Graphs that nothing uses, each after what destroys it. That waits for the device, so it is left to a call that may.
Dead = list[tuple[Any, Any]]

_UNRECORDABLE = (
    "the function given to capture did something that a graph cannot hold, such as a wait or a transfer by another "
    "library (x[mask], .get(), .item()): use poolalgo's algorithms there, or move it out. Or else another thread "
    "waited for the whole device meanwhile"
)

# Once CUPTI has been attached to the process, two threads that instantiate loops at once deadlock in the driver.
_executables_lock = threading.RLock()


def _control(function: str, **arguments: Passable) -> Launch:
    """A kernel of one thread. The first of a launch's values is the address of the loop's state."""
    source, words = entry_point("loop.cuh", function, {"state": Argument("loop_state*", ("values[0]",)), **arguments})
    return Launch(source, (1, 1, 1, 1, 1, 1, 0), [words])


def _value(index: int, type: str = "u64") -> Argument:
    return Argument(type, (f"values[{index}]",))


# The values are the fields of a Replay. A single round may run with no loop around it, so its count is written here.
_SET_LOOP = _control(
    "set_loop",
    value=struct(
        "loop_state",
        progress=struct(
            "loop_progress",
            rounds=1,
            times=_value(1),
            run=_value(2),
            record=_value(3, "any_pointer"),
            stop=0,
            first=struct("fault_record", kind_and_site=0, value=0, bound=0, round=0, run=0),
        ),
        condition=struct("loop_condition", address=_value(4, "any_pointer"), size=_value(5), mask=_value(6)),
    ),
)
_NEXT_ROUND = _control("next_round", handle=_value(1), is_first=_value(2))
LOOP_SOURCES = [_SET_LOOP.source, _NEXT_ROUND.source]


@contextlib.contextmanager
def _capturing(stream: StreamState) -> Iterator[Any]:
    """Yields the graph, which is the caller's to destroy unless this raises."""
    # Relaxed mode lets the pool grow, and kernels load, while the capture is open.
    check(cu.cuStreamBeginCapture(stream.driver, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield cu.CUgraph(int(cu.cuStreamGetCaptureInfo(stream.driver)[3]))
    except BaseException as error:
        failed, graph = cu.cuStreamEndCapture(stream.driver)
        if not failed:
            cu.cuGraphDestroy(graph)
        elif isinstance(error, Exception):
            raise StateError(f"{_UNRECORDABLE} ({error})") from error
        raise
    if failed := cu.cuStreamEndCapture(stream.driver)[0]:
        raise StateError(f"{_UNRECORDABLE} ({failed.name})")


def _last_nodes(stream: StreamState) -> tuple[Any, list[Any]]:
    """The graph that the stream is being captured into, and the nodes that its next one will follow."""
    check(info := cu.cuStreamGetCaptureInfo(stream.driver))
    return info[3], [cu.CUgraphNode(int(node)) for node in info[4]]


class _Subgraph:
    """What other libraries queued between two of our operations. Calling it adds it to the stream's capture."""

    graph: Any = None

    def __init__(self, nodes: list[Any], dead: Dead) -> None:
        self.nodes = nodes
        self._dead = dead

    def __call__(self, stream: StreamState) -> None:
        graph, last = _last_nodes(stream)
        node = check(cu.cuGraphAddChildGraphNode(graph, last, len(last), self.graph))
        replace = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        check(cu.cuStreamUpdateCaptureDependencies(stream.driver, [node], None, 1, replace))

    def __del__(self) -> None:
        if self.graph is not None:
            self._dead.append((cu.cuGraphDestroy, self.graph))


@contextlib.contextmanager
def catching(stream: StreamState, dead: Dead) -> Iterator[Callable[[], Any]]:
    """One capture stays open throughout, since a library may fork to another stream and join it after our calls."""
    seen: set[int] = set()
    parts: list[_Subgraph] = []

    def take() -> _Subgraph | None:
        if cu.cuStreamIsCapturing(stream.driver)[1] != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            return None  # It was broken, and ending it will say so.
        if (count := cu.cuGraphGetNodes(graph, 0)[2]) == len(seen):
            return None
        nodes = [node for node in check(cu.cuGraphGetNodes(graph, count)) if int(node) not in seen]
        seen.update(map(int, nodes))
        parts.append(_Subgraph(nodes, dead))
        return parts[-1]

    with _capturing(stream) as graph:
        yield take
    if not parts:
        check(cu.cuGraphDestroy(graph))
        return
    try:
        _split(graph, parts)
    except CudaError as error:
        raise StateError(f"{_UNRECORDABLE} ({error})") from error


def _split(graph: Any, parts: list[_Subgraph]) -> None:
    """Give each part a graph of just its own nodes. The driver copies only whole graphs, so this goes by halves."""
    parts[0].graph = graph
    if half := len(parts) // 2:
        parts[half].graph = clone = check(cu.cuGraphClone(graph))
        for index, part in enumerate(parts):
            twins = [check(cu.cuGraphNodeFindInClone(node, clone)) for node in part.nodes]
            part.nodes, others = (part.nodes, twins) if index < half else (twins, part.nodes)
            for node in others:
                check(cu.cuGraphDestroyNode(node))
        _split(graph, parts[:half])
        _split(clone, parts[half:])


@functools.lru_cache(16)
def _packers(setter: kernels.LoadedKernel, tester: kernels.LoadedKernel) -> tuple[Any, Any]:
    return kernels.packer([_SET_LOOP], [setter]), kernels.packer([_NEXT_ROUND], [tester])


def _build_loop(loop: Any, handle: Any, first_test: Any, one_round: Any) -> None:
    node = cu.CUgraphNodeParams()
    node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    node.conditional.handle = handle
    node.conditional.type = cu.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
    node.conditional.size = 1
    node.conditional.ctx = check(cu.cuCtxGetCurrent())
    check(cu.cuGraphAddNode(loop, [check(cu.cuGraphAddChildGraphNode(loop, [], 0, first_test))], None, 1, node))
    check(cu.cuGraphAddChildGraphNode(node.conditional.phGraph_out[0], [], 0, one_round))


class CudaLoop:
    """Two executable graphs: the work alone for one round, and a WHILE node around it for any other replay."""

    def __init__(
        self, table: kernels.KernelTable, works: Sequence[Any], stream: StreamState, state: int, dead: Dead
    ) -> None:
        self._dead = dead
        self._state = state
        self._settings: Replay | None = None
        self._set_loop, self._next_round = _packers(*table.load(LOOP_SOURCES, may_wait=False))
        with contextlib.ExitStack() as graphs, contextlib.ExitStack() as executables:
            loop = check(cu.cuGraphCreate(0))
            graphs.callback(cu.cuGraphDestroy, loop)
            handle = check(cu.cuGraphConditionalHandleCreate(loop, check(cu.cuCtxGetCurrent()), 0, 0))

            def then_test(works: Sequence[Any], is_first: bool) -> tuple[Any, Any]:
                """A graph of the works and the loop's test, which can thus start early; and the test's node."""
                with _capturing(stream) as graph:
                    follows_a_kernel = False
                    for work in (*works, self._next_round((state, int(handle), is_first))):
                        work(stream) if callable(work) else kernels.launch_early(work, stream, follows_a_kernel)
                        follows_a_kernel = not callable(work) and bool(work[0] or follows_a_kernel)
                    _, (test,) = _last_nodes(stream)
                graphs.callback(cu.cuGraphDestroy, graph)
                return graph, test

            def instantiate(graph: Any) -> Any:
                with _executables_lock:
                    executable = check(cu.cuGraphInstantiate(graph, 0))
                executables.callback(dead.append, (cu.cuGraphExecDestroy, executable))
                check(cu.cuGraphUpload(executable, stream.driver))
                return executable

            try:
                (first_test, _), (one_round, test) = then_test((), True), then_test(works, False)
                _build_loop(loop, handle, first_test, one_round)
                check(cu.cuGraphDestroyNode(test))  # The loop has its own copy.
                self._once, self._loop = instantiate(one_round), instantiate(loop)
            except CudaError as error:
                raise StateError(f"{_UNRECORDABLE} ({error})") from error
            executables.pop_all()

    def launch(self, stream: StreamState, replay: Replay, may_be_stopped: bool) -> None:
        if replay != self._settings:
            self._settings = None
            values = self._state, replay.times, replay.run, replay.record, *replay.condition
            kernels.launch(self._set_loop(values), stream)
            self._settings = replay
        is_plain = replay.times == 1 and not replay.condition.address and not may_be_stopped
        check(cu.cuGraphLaunch(self._once if is_plain else self._loop, stream.driver))

    def close(self) -> None:
        self._dead += (cu.cuGraphExecDestroy, self._once), (cu.cuGraphExecDestroy, self._loop)


def destroy(dead: Dead) -> None:
    with _executables_lock:
        while dead:
            function, graph = dead.pop()
            check(function(graph))
