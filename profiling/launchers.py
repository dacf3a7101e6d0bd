"""Turn several calls of a contender into one thing to launch: a graph of its own library's kind, or a Python loop."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import cupy

import poolalgo as pa
from profiling.apart import apart
from profiling.model import OURS, Call, family
from profiling.peers import pytorch

# Queues the calls, and returns the last one's outputs.
Launch: TypeAlias = Callable[[], Any]


def loop(call: Call, calls: int) -> Launch:
    run = call.run

    def launch() -> Any:
        for _ in range(calls - 1):
            run()
        return run()

    return launch


def graph(contender: str, call: Call, calls: int) -> AbstractContextManager[Launch]:
    library = "torch" if call.on_tensors else family(contender)
    return {OURS: _poolalgo_graph, "torch": _torch_graph}.get(library, _stream_graph)(call, calls)


def _replayer(replay: Callable[[], object], outputs: Any) -> Launch:
    def launch() -> Any:
        replay()
        return outputs

    return launch


@contextmanager
def _poolalgo_graph(call: Call, calls: int) -> Iterator[Launch]:
    # A loop is replayed as its users would; anything else gets the same straight graph as its peers.
    body, times = (call.run, calls) if call.reset else (loop(replace(call, run=lambda: apart(call.run())), calls), 1)
    with closing(pa.capture(body)) as recorded:
        yield _replayer(lambda: recorded.replay(times=times), recorded.result)


@contextmanager
def _torch_graph(call: Call, calls: int) -> Iterator[Launch]:
    torch = pytorch.load()
    recorded = torch.cuda.CUDAGraph()
    # A failed capture would otherwise leave PyTorch on its capture stream, where our events would not see it.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(recorded, capture_error_mode="relaxed"):
        outputs = loop(call, calls)()
    yield _replayer(recorded.replay, outputs)


@contextmanager
def _stream_graph(call: Call, calls: int) -> Iterator[Launch]:
    # The graph goes on using temporaries that CuPy has freed, so they come from a pool that nothing else draws on.
    memory = cupy.cuda.MemoryPool()
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream, cupy.cuda.using_allocator(memory.malloc):
        stream.begin_capture()
        try:
            outputs = loop(call, calls)()
        finally:
            recorded = stream.end_capture()
    yield _replayer(recorded.launch, outputs)
