"""Catching other libraries' work by stream capture, and keeping what it needs."""

import bisect
import contextlib
import ctypes
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import cupy
from cuda.bindings import driver as cu

from poolalgo.backends.cuda import graphs, unofficial, versions
from poolalgo.backends.cuda.driver import check
from poolalgo.backends.cuda.streams import CudaStreams
from poolalgo.backends.loops import Catcher
from poolalgo.backends.streams import StreamState
from poolalgo.errors import CudaError, StateError

_NODE = cu.CUgraphNodeType
_capturing_threads: set[int] = set()


class _Subgraph:
    """What other libraries queued between two of our operations. Calling it adds it to the stream's capture."""

    graph: Any = None
    may_fault, is_opaque = False, True

    def __init__(self, nodes: list[Any], dead: graphs.Dead) -> None:
        self.nodes, self.launches = nodes, len(nodes)
        self._dead = dead
        self._words = sorted({word for node in nodes for word in _words_of(node)})

    def touches(self, span: range) -> bool:
        """Whether any word of its arguments points there."""
        return bisect.bisect_left(self._words, span.start) < bisect.bisect_left(self._words, span.stop)

    def bound_to(self, loop: int, turn: int) -> Any:
        return self

    def __call__(self, stream: StreamState) -> None:
        graph, last = graphs.place_of(stream)
        versions.go_on_after(stream.driver, check(cu.cuGraphAddChildGraphNode(graph, last, len(last), self.graph)))

    def __del__(self) -> None:
        if self.graph is not None:
            self._dead.append((cu.cuGraphDestroy, self.graph))


def _nodes_of(graph: Any) -> list[Any]:
    count = cu.cuGraphGetNodes(graph, 0)[2]
    return check(cu.cuGraphGetNodes(graph, count)) if count else []


def _words_of(node: Any) -> list[int]:
    kind = check(cu.cuGraphNodeGetType(node))
    if kind == _NODE.CU_GRAPH_NODE_TYPE_KERNEL:
        pieces = _arguments_of(check(cu.cuGraphKernelNodeGetParams(node)))
        return [word for address, size in pieces for word in (ctypes.c_uint64 * (size // 8)).from_address(address)]
    if kind == _NODE.CU_GRAPH_NODE_TYPE_MEMCPY:
        copy = check(cu.cuGraphMemcpyNodeGetParams(node))
        return [int(copy.srcDevice) + copy.srcXInBytes, int(copy.dstDevice) + copy.dstXInBytes]
    if kind == _NODE.CU_GRAPH_NODE_TYPE_MEMSET:
        return [int(check(cu.cuGraphMemsetNodeGetParams(node)).dst)]
    if kind == _NODE.CU_GRAPH_NODE_TYPE_GRAPH:
        return [word for inner in _nodes_of(check(cu.cuGraphChildGraphNodeGetGraph(node))) for word in _words_of(inner)]
    return []


def _arguments_of(launch: Any) -> Iterator[tuple[int, int]]:
    """The host address and the size of each."""

    def word(table: int, index: int = 0) -> int:
        return ctypes.c_uint64.from_address(table + 8 * index).value

    if table := int(launch.kernelParams or 0):
        ask, kernel = (
            (cu.cuFuncGetParamInfo, launch.func) if int(launch.func) else (cu.cuKernelGetParamInfo, launch.kern)
        )
        for index in itertools.count():
            failed, _, size = ask(kernel, index)
            if failed:  # It has no more.
                break
            yield word(table, index), size
    elif table := int(launch.extra or 0):  # Pairs of a key and a value, up to a key of 0.
        places = itertools.takewhile(lambda index: word(table, index), itertools.count(0, 2))
        options = {word(table, index): word(table, index + 1) for index in places}
        buffer, size = cu.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, cu.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT
        yield options[buffer], word(options[size])


class _Bookmark:
    """Stands in CuPy's cache of FFT plans, where those that are used from then on move ahead of it."""

    gpus = work_area = None


class _TorchPool:
    """While this lives, PyTorch gives the memory of a capture's tensors to nobody else."""


class _CudaCatcher(Catcher):
    def __init__(self, stream: StreamState, graph: Any, dead: graphs.Dead) -> None:
        super().__init__()
        self.parts: list[_Subgraph] = []
        self._stream, self._graph, self._dead = stream, graph, dead
        self._seen: set[int] = set()
        self._fft_cache = cupy.fft.config.get_plan_cache()

    def take(self) -> _Subgraph | None:
        if cu.cuStreamIsCapturing(self._stream.driver)[1] != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            return None  # It was broken, and ending it will say so.
        if cu.cuGraphGetNodes(self._graph, 0)[2] == len(self._seen):
            return None
        nodes = [node for node in _nodes_of(self._graph) if int(node) not in self._seen]
        self._seen.update(map(int, nodes))
        self.parts.append(_Subgraph(nodes, self._dead))
        return self.parts[-1]

    def workspaces(self) -> set[int]:
        return {plan.work_area.ptr for plan in self._fft_plans() if plan.work_area is not None}

    def _fft_plans(self) -> list[Any]:
        plans = (node.plan for _, node in self._fft_cache)
        return list(itertools.takewhile(lambda plan: plan is not _Bookmark, plans))

    @contextlib.contextmanager
    def keeping_fft_plans(self) -> Iterator[None]:
        cache = self._fft_cache
        with contextlib.ExitStack() as undo:
            undo.callback(cache.set_size, cache.get_size())
            undo.callback(cache.set_memsize, cache.get_memsize())
            cache.set_size(-1)
            cache.set_memsize(-1)
            cache[_Bookmark,] = _Bookmark
            undo.callback(lambda: cache.get((_Bookmark,)) and cache.__delitem__((_Bookmark,)))  # It may be cleared.
            yield
            self.objects += self._fft_plans()

    @contextlib.contextmanager
    def keeping_tensors(self, device: int, torch: Any) -> Iterator[None]:
        """PyTorch keeps a workspace for each stream, so the graph keeps the stream as well."""
        pool = torch.cuda.graph_pool_handle()
        with unofficial.private_torch_pool(torch, device, pool) as release:
            weakref.finalize(holder := _TorchPool(), release).atexit = False
            yield
        if self.parts:
            self.objects += holder, self._stream.tenancy and self._stream.tenancy()
            if torch.cuda.get_allocator_backend() == "native":
                segments = torch.cuda.memory_snapshot(pool)
                self.memory += [range(each["address"], each["address"] + each["total_size"]) for each in segments]


def _refuse_unrecorded_launch(handle: int) -> None:
    if threading.get_ident() in _capturing_threads and not cu.cuStreamIsCapturing(cu.CUstream(handle))[1]:
        raise StateError(
            "this Numba launch is not on the stream that is being captured, so it would run once, now, and never in "
            "a replay: launch it through poolalgo.Kernel.from_numba(kernel)"
        )


@contextlib.contextmanager
def _watching_numba() -> Iterator[None]:
    """Numba has no current stream that a capture could switch."""
    unofficial.before_numba_launches(_refuse_unrecorded_launch)
    try:
        _capturing_threads.add(threading.get_ident())
        yield
    finally:
        _capturing_threads.discard(threading.get_ident())


@contextlib.contextmanager
def catching(backend: CudaStreams, stream: StreamState, dead: graphs.Dead) -> Iterator[Catcher]:
    """One capture stays open throughout, since a library may fork to another stream and join it after our calls."""
    with contextlib.ExitStack() as stack:
        graph = stack.enter_context(graphs.capturing(stream))
        catcher = _CudaCatcher(stream, graph, dead)
        stack.enter_context(backend.making_current(stream))
        stack.enter_context(catcher.keeping_fft_plans())
        stack.enter_context(_watching_numba())
        backend.with_torch(stack, lambda torch: catcher.keeping_tensors(backend.device, torch))
        yield catcher
    if not catcher.parts:
        check(cu.cuGraphDestroy(graph))
        return
    try:
        _split(graph, catcher.parts)
    except CudaError as error:
        raise graphs.unrecordable(error) from error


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
