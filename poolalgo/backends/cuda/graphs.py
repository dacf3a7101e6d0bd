"""Stream capture, and the graph that repeats what was captured."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from poolalgo.backends.cuda import kernels
from poolalgo.backends.cuda.compiler import Source
from poolalgo.backends.cuda.driver import check
from poolalgo.backends.declarations import Argument, entry_point, pointer, struct
from poolalgo.backends.interface import Condition, Lane, Launch
from poolalgo.errors import CudaError, StateError

_UNRECORDABLE = (
    "the function given to capture did something that a graph cannot hold, such as a wait or a transfer by another "
    "library (x[mask], .get(), .item()): use poolalgo's algorithms there, or move it out"
)

# Once CUPTI has been attached to the process, two threads that instantiate loops at once deadlock in the driver.
_executables_lock = threading.RLock()


@functools.lru_cache(256)
def _set_loop(state: int, times: int, condition: Condition) -> tuple[Source, list[int]]:
    """A single round runs with no loop around it, so its count is written here."""
    test = struct("loop_condition", address=pointer(condition.address), size=condition.size, mask=condition.mask)
    value = struct("loop_state", rounds=1, stop=0, times=times, condition=test)
    return entry_point("loop.cuh", "set_loop", {"state": Argument("loop_state*", (state,)), "value": value})


def _next_round(state: int, handle: int, is_first: bool) -> tuple[Source, list[int]]:
    address = Argument("loop_state*", (state,))
    return entry_point("loop.cuh", "next_round", {"state": address, "handle": handle, "is_first": is_first})


LOOP_SOURCES = [_set_loop(0, 0, Condition())[0], _next_round(0, 0, True)[0]]


def _capture(lane: Lane, body: Callable[[], Any], graphs: contextlib.ExitStack) -> tuple[Any, Any]:
    """The graph, which `graphs` will destroy, and what `body` returned."""
    # Relaxed mode lets the pool grow, and kernels load, while the capture is open.
    check(cu.cuStreamBeginCapture(lane.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        returned = body()
    except BaseException as error:
        failed, graph = cu.cuStreamEndCapture(lane.stream)
        if not failed:
            cu.cuGraphDestroy(graph)
        elif isinstance(error, Exception):
            raise StateError(f"{_UNRECORDABLE} ({error})") from error
        raise
    failed, graph = cu.cuStreamEndCapture(lane.stream)
    if failed:
        raise StateError(f"{_UNRECORDABLE} ({failed.name})")
    graphs.callback(cu.cuGraphDestroy, graph)
    return graph, returned


def _launch_alone(source: Source, kernel: kernels.LoadedKernel, words: list[int], lane: Lane) -> None:
    kernels.launch(kernels.pack([Launch(source, grid=1, threads=1)], [kernel], words), lane)


def _build_loop(loop: Any, handle: Any, first_test: Any, one_round: Any) -> None:
    node = cu.CUgraphNodeParams()
    node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    node.conditional.handle = handle
    node.conditional.type = cu.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
    node.conditional.size = 1
    node.conditional.ctx = check(cu.cuCtxGetCurrent())
    check(cu.cuGraphAddNode(loop, [check(cu.cuGraphAddChildGraphNode(loop, [], 0, first_test))], None, 1, node))
    check(cu.cuGraphAddChildGraphNode(node.conditional.phGraph_out[0], [], 0, one_round))


class CudaRecording:
    """Two executable graphs: the body alone for one round, and a WHILE node around it for any other replay."""

    def __init__(
        self, table: kernels.KernelTable, lane: Lane, body: Callable[[], None], state: int, dead: list[Any]
    ) -> None:
        self._dead = dead
        self._set_loop, self._next_round = table.load(LOOP_SOURCES)
        self._state = state
        self._settings: tuple[int, Condition] | None = None
        with contextlib.ExitStack() as graphs, contextlib.ExitStack() as executables:
            loop = check(cu.cuGraphCreate(0))
            graphs.callback(cu.cuGraphDestroy, loop)
            handle = check(cu.cuGraphConditionalHandleCreate(loop, check(cu.cuCtxGetCurrent()), 0, 0))

            def test(is_first: bool) -> None:
                _launch_alone(LOOP_SOURCES[1], self._next_round, _next_round(state, int(handle), is_first)[1], lane)

            def body_and_test() -> Any:
                """Captured together, so that the test can start early. Returns its node."""
                body()
                test(False)
                return cu.CUgraphNode(int(cu.cuStreamGetCaptureInfo(lane.stream)[4][0]))

            def instantiate(graph: Any) -> Any:
                with _executables_lock:
                    executable = check(cu.cuGraphInstantiate(graph, 0))
                executables.callback(dead.append, executable)
                check(cu.cuGraphUpload(executable, lane.stream))
                return executable

            first_test, _ = _capture(lane, lambda: test(True), graphs)
            one_round, test_node = _capture(lane, body_and_test, graphs)
            try:
                _build_loop(loop, handle, first_test, one_round)
                check(cu.cuGraphDestroyNode(test_node))  # The loop has its own copy.
                self._once, self._loop = instantiate(one_round), instantiate(loop)
            except CudaError as error:
                raise StateError(f"{_UNRECORDABLE} ({error})") from error
            executables.pop_all()

    def launch(self, lane: Lane, times: int, condition: Condition) -> None:
        if (times, condition) != self._settings:
            self._settings = None
            _launch_alone(LOOP_SOURCES[0], self._set_loop, _set_loop(self._state, times, condition)[1], lane)
            self._settings = times, condition
        check(cu.cuGraphLaunch(self._once if times == 1 and not condition.address else self._loop, lane.stream))

    def close(self) -> None:
        """Destroying a loop waits for the whole device, so it is left to a call that may wait."""
        self._dead += self._once, self._loop


def destroy(dead: list[Any]) -> None:
    with _executables_lock:
        while dead:
            check(cu.cuGraphExecDestroy(dead.pop()))
