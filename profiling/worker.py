"""The processes that use the GPU: one measures rows, and others fill the kernel caches ahead of it."""

import gc
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import Connection

import cupy

import poolalgo as pa
from profiling import checks, gpu, machine, peers_build
from profiling.measure import measure, memory_of
from profiling.model import OURS, PEERS, Case, Gauge, Race, Record, family
from profiling.peers import compute, pytorch
from profiling.rows import ROWS

EAGER_TURNS = 2  # Contenders take turns, so that each meets the host at its fast and its slow moments.


def _start_cuda() -> None:
    pa.configure()
    # Entered for the life of the process: CuPy forgets a stream set by `use` when any other stream's block ends.
    cupy.cuda.Stream(non_blocking=True).__enter__()


def _release_memory() -> None:
    gc.collect(1)
    cupy.get_default_memory_pool().free_all_blocks()
    pytorch.release_memory()


def _entrants(row: Race, case: Case, peers: Collection[str]) -> list[str]:
    left_out = set(PEERS) - set(peers)
    if not row.compute:
        left_out.add("cuda.compute")
    if row.targets_only:
        left_out |= set(PEERS) - set("|".join(row.targets).split("|"))
    return [name for name in case.contenders if family(name) not in left_out]


def _failure(error: Exception) -> Record:
    return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}


def _attempt(work: Callable[..., Record], *args: object, **options: object) -> Record:
    """Record an error and go on, unless it broke the CUDA context, which only a new process can mend."""
    try:
        return work(*args, **options)
    except Exception as error:
        try:
            gpu.synchronize()
        except cupy.cuda.runtime.CUDARuntimeError:
            raise error from None
        return _failure(error)


def _race(row: Race, peers: Collection[str], broken: Record, pipe: Connection) -> Record:
    with gpu.own_memory():
        case = row.case()
    results = dict(broken)
    for name in _entrants(row, case, peers) * (EAGER_TURNS if row.eager else 1):
        if name not in results or "us" in results[name]:
            pipe.send(("running", name))
            result = _attempt(measure, case, name, calls=row.calls, eager=row.eager)
            results[name] = min(result, results.get(name, result), key=lambda record: record.get("us", 0))
    return {"targets": dict(row.targets), "bytes_moved": case.bytes_moved, "contenders": results}


def _gauge(row: Gauge) -> Record:
    return {"figures": [asdict(figure) for figure in row.figures()]}


def serve(pipe: Connection, names: Sequence[str], peers: Collection[str]) -> None:
    """Get ready for the rows `names`, then measure each that the pipe asks for."""
    try:
        _start_cuda()
        rows = [ROWS[name] for name in names]
        builds = {row.compute for row in rows if isinstance(row, Race) and row.compute and "cuda.compute" in peers}
        with compute.building(builds):
            errors = peers_build.build_all(machine.arch()) if {"cub", "thrust"} & set(peers) else []
            if builds and "torch" in peers:  # a slow import, which is free while the builds run
                with suppress(Exception):
                    pytorch.load()
        pipe.send(("done", {"build_errors": errors}))
        pipe.recv()  # the card is ours alone from here on
        pipe.send(("done", machine.describe()))
        while True:
            name, broken = pipe.recv()
            row = ROWS[name]
            record = _attempt(_race, row, peers, broken, pipe) if isinstance(row, Race) else _attempt(_gauge, row)
            _release_memory()
            pipe.send(("done", record))
    except Exception as error:
        pipe.send(("lost", _failure(error)))


def warm(names: Sequence[str], peers: Collection[str]) -> None:
    """Run poolalgo's and CuPy's side of rows once, for the kernels that this leaves on disk."""
    # Whatever fails here fails again in the measured run, which reports it.
    with suppress(Exception):
        _start_cuda()
        for name in names:
            if isinstance(row := ROWS[name], Race):
                _attempt(_warm_row, row, peers)
                _release_memory()


def _warm_row(row: Race, peers: Collection[str]) -> Record:
    with gpu.own_memory():
        case = row.case()
    for name in _entrants(row, case, peers):
        if family(name) in (OURS, "cupy"):
            with memory_of(name):
                call = case.contenders[name]()
                checks.mismatch(case, call, call.run())
    return {}
