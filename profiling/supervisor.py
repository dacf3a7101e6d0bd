"""Run rows in a worker process, and replace it when a kernel hangs or breaks its CUDA context."""

import multiprocessing
import time
from collections.abc import Collection, Iterator, Sequence

from profiling import worker
from profiling.model import OURS, Record

SPAWN = multiprocessing.get_context("spawn")
START_SECONDS = 900  # may include compiling the C++ peers
WARM_SECONDS = 90


class WorkerLost(Exception):
    def __init__(self, failure: Record, contender: str | None) -> None:
        super().__init__(failure.get("traceback", failure["error"]))
        self.failure = failure
        self.contender = contender


class Worker:
    def __init__(self, names: Sequence[str], peers: Collection[str]) -> None:
        self._pipe, theirs = SPAWN.Pipe()
        self._process = SPAWN.Process(target=worker.serve, args=(theirs, names, peers), daemon=True)
        self._process.start()
        theirs.close()

    def start(self) -> Record:
        """Wait until it is ready. Returns its description of the machine."""
        builds = self._reply(START_SECONDS)
        return self.ask(None, START_SECONDS) | builds

    def ask(self, request: object, timeout: float) -> Record:
        self._pipe.send(request)
        return self._reply(timeout)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _reply(self, timeout: float) -> Record:
        contender = None
        while self._pipe.poll(timeout):
            try:
                kind, content = self._pipe.recv()
            except (EOFError, ConnectionError):
                self._process.join()
                raise WorkerLost({"error": f"process died with code {self._process.exitcode}"}, contender) from None
            if kind == "done":
                return dict(content)
            if kind == "lost":
                raise WorkerLost(content, contender)
            contender = content
        raise WorkerLost({"error": f"no result in {timeout:g} s"}, contender)


def _warm_caches(names: Sequence[str], peers: Collection[str], jobs: int) -> None:
    processes = [SPAWN.Process(target=worker.warm, args=(names[job::jobs], peers), daemon=True) for job in range(jobs)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + WARM_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def run(names: Sequence[str], peers: Collection[str], *, jobs: int, timeout: float) -> Iterator[Record]:
    """Gives the description of the machine, then each row's record."""
    current: Worker | None = Worker(names, peers)
    try:
        assert current
        _warm_caches(names, peers, jobs)
        yield current.start()
        for position, name in enumerate(names):
            start = time.monotonic()
            broken: Record = {}
            record = None
            while record is None:
                if current is None:
                    current = Worker(names[position:], peers)
                    current.start()
                try:
                    record = current.ask((name, broken), timeout)
                except WorkerLost as lost:
                    current.stop()
                    current = None
                    if lost.contender in (None, OURS):
                        record = lost.failure
                    else:  # run the row again without that peer
                        broken[str(lost.contender)] = lost.failure
            yield {"name": name, **record, "seconds": round(time.monotonic() - start, 2)}
    finally:
        if current:
            current.stop()
