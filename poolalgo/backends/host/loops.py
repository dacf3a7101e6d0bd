"""The loops and branches of kernels/loop.cuh, over Python callables."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import cast

from poolalgo.backends.faults import LoopProgress
from poolalgo.backends.loops import Branch, Entry, Flag, InnerLoop, Mailbox, Replay, Runnable
from poolalgo.backends.streams import StreamState

Step = Callable[[StreamState], None]


class HostLoop:
    is_embedded = False

    def __init__(self, entries: Sequence[Entry], state: int) -> None:
        self._progress = LoopProgress.from_address(state)
        self._steps = _steps(entries, state)

    def launch(self, stream: StreamState, replay: Replay, is_alone: Callable[[], bool]) -> None:
        progress, mailbox = self._progress, Mailbox.from_address(replay.mailbox)
        progress.stop = progress.stop if progress.run == replay.run else 0
        progress.rounds, progress.run, progress.record = replay.start, replay.run, replay.record
        if progress.stop:
            progress.first.publish(progress.record)
        limits = [
            (_word(at), _word(at + 8)) for at in range(replay.limits, replay.limits + 16 * replay.limit_count, 16)
        ]

        def goes_on() -> bool:
            mailbox.rounds = progress.rounds
            is_cancelled = mailbox.cancels > replay.cancels and not 0 < replay.start == progress.rounds
            return not (progress.stop or is_cancelled or any(_word(count) > most for count, most in limits))

        _repeat(self._steps, stream, progress, replay.times, replay.flag, goes_on)

    def close(self) -> None:
        self._steps = []


def _steps(entries: Sequence[Entry], outermost: int) -> list[Step]:
    def step(entry: Entry) -> Step:
        if isinstance(entry, Branch):
            sides = _steps(entry.otherwise, outermost), _steps(entry.then, outermost)
            return lambda stream: _run(sides[_holds(entry.flag)], stream)
        if isinstance(entry, InnerLoop):
            return functools.partial(_inner, entry, _steps(entry.body, outermost), LoopProgress.from_address(outermost))
        return cast(Runnable, entry).bound_to(outermost, 0)

    return [step(entry) for entry in entries]


def _run(steps: list[Step], stream: StreamState) -> None:
    for step in steps:
        step(stream)


def _inner(loop: InnerLoop, steps: list[Step], outermost: LoopProgress, stream: StreamState) -> None:
    progress, times = LoopProgress.from_address(loop.state), _word(loop.given_times) if loop.given_times else loop.times
    progress.rounds = 0
    _repeat(steps, stream, progress, times, loop.flag, lambda: not outermost.stop)


def _repeat(
    steps: list[Step], stream: StreamState, progress: LoopProgress, times: int, flag: Flag, goes_on: Callable[[], bool]
) -> None:
    while goes_on() and progress.rounds < times and (_holds(flag) or (flag.is_made_by_loop and not progress.has_run)):
        progress.has_run = 1
        _run(steps, stream)
        progress.rounds += 1


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _holds(flag: Flag) -> bool:
    return not flag.address or bool(int.from_bytes(ctypes.string_at(flag.address, flag.size), "little") & flag.mask)
