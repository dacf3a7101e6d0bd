"""Stream capture, and the graph that repeats what was captured."""

import contextlib
import ctypes
import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from poolalgo.errors import CudaError, StateError
from poolalgo.runtime.backend import Condition, Lane, Launch
from poolalgo.runtime.compiler import Source
from poolalgo.runtime.gpu import kernels
from poolalgo.runtime.gpu.driver import check, parameter_table

LOOP_SOURCES = [Source("#include <poolalgo/kernels/loop.cuh>", name) for name in ("set_loop", "next_round")]
_UNRECORDABLE = (
    "the function given to capture did something that a graph cannot hold, such as a wait or a transfer by another "
    "library (x[mask], .get(), .item()): use poolalgo's algorithms there, or move it out"
)

# Once CUPTI has been attached to the process, two threads that instantiate loops at once deadlock in the driver.
_executables_lock = threading.RLock()


def _capture(lane: Lane, body: Callable[[], None]) -> Any:
    # Relaxed mode lets the pool grow, and kernels load, while the capture is open.
    check(cu.cuStreamBeginCapture(lane.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        body()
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
    return graph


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
            captured = _capture(lane, body)
            graphs.callback(cu.cuGraphDestroy, captured)
            loop = check(cu.cuGraphCreate(0))
            graphs.callback(cu.cuGraphDestroy, loop)

            def instantiate(graph: Any) -> Any:
                with _executables_lock:
                    executable = check(cu.cuGraphInstantiate(graph, 0))
                executables.callback(cu.cuGraphExecDestroy, executable)
                check(cu.cuGraphUpload(executable, lane.stream))
                return executable

            try:
                self._build_loop(loop, captured)
                self._once, self._loop = instantiate(captured), instantiate(loop)
            except CudaError as error:
                raise StateError(f"{_UNRECORDABLE} ({error})") from error
            executables.pop_all()

    def _build_loop(self, loop: Any, captured: Any) -> None:
        context = check(cu.cuCtxGetCurrent())
        handle = check(cu.cuGraphConditionalHandleCreate(loop, context, 0, 0))

        def add_test(graph: Any, after: list[Any], first: bool) -> Any:
            words = (ctypes.c_uint64 * 3)(self._state, int(handle), first)
            table = parameter_table(ctypes.addressof(words))
            node = cu.CUDA_KERNEL_NODE_PARAMS()
            node.func = self._next_round.function
            node.gridDimX = node.gridDimY = node.gridDimZ = node.blockDimX = node.blockDimY = node.blockDimZ = 1
            node.kernelParams = ctypes.addressof(table)
            return check(cu.cuGraphAddKernelNode(graph, after, len(after), node))

        node = cu.CUgraphNodeParams()
        node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.handle = handle
        node.conditional.type = cu.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        node.conditional.size = 1
        node.conditional.ctx = context
        check(cu.cuGraphAddNode(loop, [add_test(loop, [], True)], None, 1, node))
        inside = node.conditional.phGraph_out[0]
        add_test(inside, [check(cu.cuGraphAddChildGraphNode(inside, [], 0, captured))], False)

    def launch(self, lane: Lane, times: int, condition: Condition) -> None:
        if (times, condition) != self._settings:
            self._settings = None
            step = Launch(LOOP_SOURCES[0], grid=1, threads=1)
            kernels.launch(kernels.pack([step], [self._set_loop], [self._state, times, *condition]), lane)
            self._settings = times, condition
        check(cu.cuGraphLaunch(self._once if times == 1 and not condition.address else self._loop, lane.stream))

    def close(self) -> None:
        """Destroying a loop waits for the whole device, so it is left to a call that may wait."""
        self._dead += self._once, self._loop


def destroy(dead: list[Any]) -> None:
    with _executables_lock:
        while dead:
            check(cu.cuGraphExecDestroy(dead.pop()))
