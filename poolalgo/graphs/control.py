"""`cond`, `repeat` and `require`: decisions that the device takes in a capture, and Python outside one."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import numpy as np

from poolalgo.arrays.checks import device_array, whole_number
from poolalgo.arrays.creation import asarray, full
from poolalgo.arrays.transfers import fetch
from poolalgo.backends import faults
from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.interface import Array
from poolalgo.backends.loops import LOOP_STATE_WORDS, MAX_TIMES, Branch, Entry, InnerLoop
from poolalgo.backends.streams import StreamState
from poolalgo.context import DIRECT, Capture, captures, stream_for
from poolalgo.dispatch.lazy import Mapped
from poolalgo.dispatch.pool_call import PoolCall
from poolalgo.errors import ArgumentTypeError, StateError
from poolalgo.graphs.flags import flag_array, flag_of, mask_of, renew
from poolalgo.graphs.fusion import fuse
from poolalgo.graphs.variables import Variables, roots_of
from poolalgo.memory.blocks import Block
from poolalgo.memory.pool import current_core
from poolalgo.planning.operands import Scalar, Table
from poolalgo.planning.plan import HostVersion, Note, Plan
from poolalgo.streams import stream_over

_INT64 = np.dtype(np.int64)


def cond(flag: Any, then: Callable[[], Any], otherwise: Callable[[], Any] | None = None, *, stream: Any = None) -> None:
    """Run `then()` if the flag is true, else `otherwise()`. They write in place, and what they return is ignored.

    In a capture both are recorded, and the device chooses in each round. Outside one it waits for the flag.
    """
    sides = [_function("cond: then", then), *([] if otherwise is None else [_function("cond: otherwise", otherwise)])]
    core = current_core()
    state, array = stream_for(core.backend, stream), flag_array("cond: flag", flag, stream)
    if capture := captures.get(state):
        core.keep([array], state)
        recorded = [_record_apart(capture, "a branch of cond", side) for side in sides]
        capture.region.add(Branch(flag_of(array), recorded[0], recorded[1] if otherwise else []))
    elif side := then if _read("cond", array, stream) else otherwise:
        with _current(state, stream):
            side()


def repeat(body: Callable[[], Any], times: Any, *, while_nonzero: Any = None, stream: Any = None) -> Array:
    """Run `body()`, which writes in place, `times` times or until the flag is false. Returns the rounds, as 0-d int64.

    `times` may be a 0-d array. In a capture the loop runs on the device. Outside one it waits for those two.
    """
    _function("repeat: body", body)
    core = current_core()
    backend, state = core.backend, stream_for(core.backend, stream)
    array = None if while_nonzero is None else flag_array("repeat: while_nonzero", while_nonzero, stream)
    given = _times_array(times, stream)
    times = whole_number("repeat: times", times, most=MAX_TIMES) if given is None else 0
    if capture := captures.get(state):
        given = None if given is None else asarray(given, _INT64)
        loop_state = core.empty((LOOP_STATE_WORDS,), _INT64, state)
        core.keep([array, given], state)
        entries = _record_apart(capture, "the body of repeat", body)
        entries += capture.region.record(lambda: renew(while_nonzero, array))[0]
        address = 0 if given is None else backend.address_of(given)
        capture.region.add(InnerLoop(backend.address_of(loop_state), times, address, flag_of(array), entries))
        return backend.unread(loop_state[:1].reshape(()))
    times, rounds = times if given is None else _read("repeat", given, stream), 0
    with _current(state, stream):
        while rounds < times and (array is None or _read("repeat", array, stream)):
            body()
            renew(while_nonzero, array)
            rounds += 1
    return full((), rounds, _INT64, stream=stream)


def require(flag: Any, message: str, *, stream: Any = None) -> None:
    """Note a fault with this text unless the flag is true. Like any other, it ends a loop, and a wait raises it."""
    if not isinstance(message, str):
        raise ArgumentTypeError(f"require: message is a {type(message).__name__}, and must be a str")
    call, text = PoolCall("require", stream), faults.text(message)
    call.table("flag", flag_array("require: flag", flag, stream))
    call.scalar("message", text.number)
    call.run(_require, None, parts=0)
    if capture := captures.get(call.state):
        capture.objects.append(text)


def _require(plan: Plan, flag: Table, text: Scalar) -> HostVersion:
    (column,) = flag
    mask = Argument("u64", (mask_of(column.dtype),))
    condition = struct("flag", address=column.raw, size=column.dtype.itemsize, mask=mask, is_made_by_loop=0)
    plan.kernel("loop.cuh", "require", 1, 1)(condition=condition, text=text.cast(_INT64), faults=plan.faults())

    def on_host(note: Note, flag: Any, text: Any) -> Any:
        if not flag[0].any():
            note(faults.Fault.REQUIRED, text)
        return []

    return on_host


def _function(name: str, fn: Any) -> Callable[[], Any]:
    if not callable(fn):
        raise ArgumentTypeError(f"{name} is a {type(fn).__name__}: pass a function of no arguments, and do not call it")
    return fn


def _times_array(times: Any, stream: Any) -> Array:
    """None for a number that the host knows."""
    times = asarray(times, stream=stream) if isinstance(times, Mapped) else times
    if isinstance(times, np.generic) or not hasattr(times, "shape"):
        return None
    array = device_array("repeat: times", times, stream, written=False)
    if array.size != 1 or array.dtype.kind not in "iu":
        raise ArgumentTypeError(f"repeat: times has shape {array.shape} and dtype {array.dtype}: give one integer")
    return array


def _read(what: str, array: Array, stream: Any) -> Any:
    return fetch(array, stream=stream)._result(what).item()


def _current(state: StreamState, stream: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if stream is None else stream_over(current_core().backend, state).unordered()


def _record_apart(capture: Capture, what: str, fn: Callable[[], Any]) -> list[Entry]:
    """Work that may run any number of times, or none. So nothing that it makes or assigns may outlast it."""
    backend, cache, region = capture.pool.backend, capture.pool.cache, capture.region
    before, earlier = Variables(backend, roots_of(fn, ())), set[Block]()

    def left_behind() -> bool:
        kept = region.catcher.workspaces()
        return any(x not in earlier and x.address not in kept and x.tag != DIRECT for x in cache.made_in(capture))

    cache.hold(cache.made_in(capture), earlier)  # Its next round still reads what it frees of those.
    try:
        entries: list[Entry] = region.record(fn)[0]
        assigned = Variables(backend, roots_of(fn, ())).assigned_since(before)
        if left_behind():
            gc.collect()
        if assigned or left_behind():
            raise StateError(
                f"{what} {f'assigns to {assigned[0]}' if assigned else 'leaves a new array behind'}, and the device "
                "may not run it: make the array beforehand, and write into it with out= or copy"
            )
        return fuse(capture, entries)
    finally:
        cache.release(earlier)
