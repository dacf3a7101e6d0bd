"""Check one contender, and time it in its best form if it is right."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from statistics import median

import poolalgo as pa
from profiling import checks, gpu, launchers, timing
from profiling.model import OURS, Case, Record, family

# A call this long gains nothing from sharing a sample with others.
LONG_CALL_SECONDS = 0.005
EAGER_BATCHES = 3


def memory_of(contender: str) -> AbstractContextManager[None]:
    return nullcontext() if family(contender) == OURS else gpu.own_memory()


def measure(case: Case, contender: str, *, calls: int, eager: bool = False) -> Record:
    """Has `us`, the median time of one operation, only if the result was right; otherwise `wrong` says how not."""
    with memory_of(contender), ExitStack() as stack:
        call = case.contenders[contender]()
        call.run()
        if timing.wall_seconds(call.run) > LONG_CALL_SECONDS and not (call.reset or eager):
            calls = 1
        record: Record = {"waits": timing.waits(call.run), "graph": False, "calls": calls}
        if call.scratch_bytes is not None:
            record["scratch_bytes"] = call.scratch_bytes

        launch = launchers.loop(call, calls)
        if not (eager or record["waits"]):
            try:
                launch = stack.enter_context(launchers.graph(contender, call, calls))
                record["graph"] = True
            except Exception as error:
                if family(contender) == OURS:
                    raise
                record["not_captured"] = str(error)
        # The speed of a shared host's cores changes from moment to moment, so Python's time is that of the best batch.
        batches = range(EAGER_BATCHES if eager else 1)
        times = min((timing.samples(launch, reset=call.reset, held=record["graph"]) for _ in batches), key=median)

        # Check the very thing that was timed, after it has run many times.
        if call.reset:
            call.reset()
        elif record["graph"]:
            checks.poison(launch())
        outputs = launch()
        gpu.synchronize()
        if family(contender) == OURS:
            pa.current_pool().check()
        with gpu.own_memory():
            if wrong := checks.mismatch(case, call, outputs):
                return record | {"wrong": wrong}

    times = [time / (calls * call.operations) for time in times]
    return record | {"us": median(times), "least_us": min(times), "most_us": max(times), "samples": len(times)}
