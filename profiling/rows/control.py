"""What a device loop's own control costs. The work is one-thread kernels, whose time is taken off."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from statistics import median
from typing import Any

import cupy

import poolalgo as pa
from profiling import timing
from profiling.apart import apart
from profiling.model import Figure, Gauge

ROUNDS = 2000
STRAIGHT = 200  # Kernels in a row, in one round.
BRANCH_KERNELS = 40
STOPS = 21


def counter() -> Callable[[], object]:
    x = pa.zeros((), "i8")
    return lambda: apart(pa.transform(lambda x: x + 1, x, out=x), is_read_again=True)


def microseconds(step: Callable[[], object], times: int, **options: Any) -> float:
    """For one round."""
    with closing(pa.capture(step)) as graph:
        return median(timing.samples(lambda: graph.replay(times, **options), held=True)) / times


def in_a_row(step: Callable[[], object], n: int = STRAIGHT) -> float:
    """For one of many steps in a round."""
    return microseconds(lambda: [step() for _ in range(n)], 10) / n


def rounds() -> list[Figure]:
    count, true = counter(), pa.full((), 1)

    def check() -> None:
        apart(pa.require(true, "never"))

    steps = {
        "counted": (count, microseconds(count, ROUNDS)),
        "counted/may-fault": (check, microseconds(check, ROUNDS)),
        "counted/inner": (count, microseconds(lambda: pa.repeat(count, ROUNDS), 1) / ROUNDS),
    }
    tested = microseconds(count, ROUNDS, while_nonzero=true) - in_a_row(count)
    return [
        Figure(f"loop/round/{name}", us - in_a_row(step), "us", 1.5, {"with_the_kernel": us, "while_nonzero": tested})
        for name, (step, us) in steps.items()
    ]


def skipped_branch() -> list[Figure]:
    count, false = counter(), pa.zeros((), "i8")

    def step() -> None:
        count()
        pa.cond(false, lambda: [count() for _ in range(BRANCH_KERNELS)])

    return [Figure("loop/skipped-branch", in_a_row(step, STRAIGHT // 10) - in_a_row(count), "us", 5)]


def stop_time(graph: pa.Graph, stop: Callable[[], object]) -> float:
    """Microseconds on the device's clock from `stop`, on a second thread, to the end of the replay."""
    busy, idle = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True)
    start, end = cupy.cuda.Event(), cupy.cuda.Event()

    def watch() -> None:
        time.sleep(0.01)
        end.record(busy)
        start.record(idle)
        while not start.done:
            pass
        stop()

    (thread := threading.Thread(target=watch)).start()
    with suppress(KeyboardInterrupt):
        graph.run(10**7)
    thread.join()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) * 1000


def stops() -> list[Figure]:
    main = threading.get_ident()
    with closing(pa.capture(counter())) as graph:
        ways = {"cancel": graph.cancel, "ctrl-c": lambda: signal.pthread_kill(main, signal.SIGINT)}
        times = {name: [stop_time(graph, stop) for _ in range(STOPS)] for name, stop in ways.items()}
    return [Figure(f"loop/stop/{name}", median(us), "us", 1000, {"most": max(us)}) for name, us in times.items()]


ROWS = [Gauge("loop/round", rounds), Gauge("loop/skipped-branch", skipped_branch), Gauge("loop/stop", stops)]
