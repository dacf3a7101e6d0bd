"""Building the executable graphs that replay a record. kernels/loop.cuh has their control kernels."""

import contextlib
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from cuda.bindings import driver as cu

from poolalgo.backends.cuda import graphs, kernels, versions
from poolalgo.backends.cuda.driver import check
from poolalgo.backends.declarations import Argument, Invocation, Passable, entry_point, struct
from poolalgo.backends.interface import Launch
from poolalgo.backends.loops import Branch, Entry, InnerLoop, Replay, Runnable, works_of
from poolalgo.backends.streams import StreamState
from poolalgo.errors import CudaError

MAX_TURNS = 16
MAX_COUNTED_LAUNCHES = 64  # In one trip.
MAX_TESTED_LAUNCHES = 16  # Such a loop can end early in a trip, and then still launches the rest of it.
MIN_TRIPS = 2  # A replay of fewer is not worth the two further WHILE nodes.

_KIND = cu.CUgraphConditionalNodeType
_ANY, _SLOW, _QUICK = range(3)  # `pace`

Packer = Callable[[Sequence[int]], Any]


def _value(index: int, type: str = "u64") -> Argument:
    return Argument(type, (f"values[{index}]",))


def _pointer(index: int, type: str = "any_pointer") -> Argument:
    return _value(index, type)


def _flag(first: int) -> Argument:
    numbers = {name: _value(first + index) for index, name in enumerate(("size", "mask", "is_made_by_loop"), 1)}
    return struct("flag", address=_pointer(first), **numbers)


_STATE = _pointer(0, "loop_state*")
_SETTINGS = struct(
    "loop_settings",
    start=_value(1),
    times=_value(2),
    condition=_flag(3),
    limits=_pointer(7),
    limit_count=_value(8),
    host=_pointer(9),
    cancels=_value(10),
)
_CONTROLS: dict[str, dict[str, Passable]] = {
    "set_loop": {
        "state": _STATE,
        "settings": _SETTINGS,
        "run": _value(11),
        "record": _pointer(12, "fault_record*"),
        "is_bare": _value(13),
    },
    "next_trip": {"state": _STATE, "handle": _value(1), "turns": _value(2), "wanted": _value(3), "is_first": _value(4)},
    "next_turn": {"state": _STATE, "done": _value(1)},
    "only_turn": {"state": _STATE},
    "enter_loop": {
        "state": _STATE,
        "handle": _value(1),
        "turns": _value(2),
        "outermost": _pointer(3, "loop_progress*"),
        "times": _value(4),
        "given_times": _pointer(5, "i64*"),
        "condition": _flag(6),
    },
    "branch": {"handle": _value(0), "condition": _flag(1), "is_else": _value(5)},
}
_LAUNCHES = {
    name: Launch(source, (1, 1, 1, 1, 1, 1, 0), [words])
    for name, arguments in _CONTROLS.items()
    for source, words in [entry_point([Invocation.of("loop.cuh", name, arguments)])]
}
LOOP_SOURCES = [launch.source for launch in _LAUNCHES.values()]


def _control(table: kernels.KernelTable, name: str) -> Packer:
    """Each kernel is compiled only once a graph needs it."""
    return _packer(name, *table.load([_LAUNCHES[name].source], may_wait=False))


@functools.lru_cache(64)
def _packer(name: str, kernel: kernels.LoadedKernel) -> Packer:
    return kernels.packer([_LAUNCHES[name]], [kernel])


def _can_skip(entries: Sequence[Entry]) -> bool:
    return not any(isinstance(entry, Branch | InnerLoop) or entry.is_opaque for entry in entries)


def _may_end_early(entries: Sequence[Entry], is_tested: bool) -> bool:
    """Within a trip. If so, the kernels of its later turns have to skip them."""
    return is_tested or any(work.may_fault for work in works_of(entries))


def _launches(entry: Entry) -> int:
    if isinstance(entry, Branch):
        return 2 + sum(map(_launches, (*entry.then, *entry.otherwise)))
    return MAX_COUNTED_LAUNCHES if isinstance(entry, InnerLoop) else entry.launches


def _turns(entries: Sequence[Entry], is_tested: bool) -> int:
    """How many rounds make a trip."""
    if _may_end_early(entries, is_tested) and not _can_skip(entries):
        return 1
    launches = max(sum(map(_launches, entries)) + is_tested, 1)
    return max(1, min(MAX_TURNS, (MAX_TESTED_LAUNCHES if is_tested else MAX_COUNTED_LAUNCHES) // launches))


class _Builder:
    """Adds nodes by capturing a stream. A conditional node cannot be copied, so each body is filled in its place."""

    def __init__(self, table: kernels.KernelTable, stream: StreamState, outermost: int) -> None:
        self._table, self._stream, self._outermost = table, stream, outermost
        self._bodies: list[tuple[Any, Callable[[], None]]] = []
        self._follows_a_kernel = False

    def fill(self, graph: Any, add: Callable[[], None]) -> None:
        self._bodies = [(graph, add)]
        while self._bodies:
            body, add = self._bodies.pop()
            self._follows_a_kernel = False
            with graphs.capturing(self._stream, body):
                add()

    def entries(self, entries: Sequence[Entry], state: int, turn: int = 0) -> None:
        for entry in entries:
            if isinstance(entry, Branch):
                self._branch(entry, state)
            elif isinstance(entry, InnerLoop):
                self._inner_loop(entry)
            else:
                self._launch(cast(Runnable, entry).bound_to(state, turn))

    def single(self, entries: Sequence[Entry]) -> None:
        self._control("only_turn", self._outermost)
        self.entries(entries, self._outermost, turn=1)

    def loop(self, entries: Sequence[Entry], turns: int, is_tested: bool) -> None:
        stages = [(1, _SLOW), (turns, _QUICK), (1, _ANY)] if turns > 1 else [(1, _ANY)]
        for index, (turns, pace) in enumerate(stages):
            self._control("next_trip", self._outermost, handle := self._new_handle(), turns, pace, index == 0)
            self._while(entries, self._outermost, handle, turns, pace, is_tested)

    def _branch(self, branch: Branch, state: int) -> None:
        """With no ELSE there are two IF nodes. Both are decided first, since the first body may change the flag."""
        sides = [branch.then, branch.otherwise] if branch.otherwise else [branch.then]
        adders = [functools.partial(self.entries, side, state) for side in sides]
        nodes = [(self._new_handle(), bodies) for bodies in ([adders] if versions.has_else() else zip(adders))]
        for is_else, (handle, _) in enumerate(nodes):
            self._control("branch", handle, *branch.flag, is_else)
        for handle, bodies in nodes:
            self._conditional(_KIND.CU_GRAPH_COND_TYPE_IF, handle, bodies)

    def _inner_loop(self, loop: InnerLoop) -> None:
        is_tested, handle = bool(loop.flag.address), self._new_handle()
        turns = min(_turns(loop.body, is_tested), MAX_TURNS if loop.given_times else max(loop.times, 1))
        settings = self._outermost, loop.times, loop.given_times, *loop.flag
        self._control("enter_loop", loop.state, handle, turns, *settings)
        self._while(loop.body, loop.state, handle, turns, _ANY, is_tested)
        if turns > 1 and (loop.given_times or loop.times % turns):
            self._control("next_trip", loop.state, handle := self._new_handle(), 1, _ANY, False)
            self._while(loop.body, loop.state, handle, 1, _ANY, is_tested)

    def _while(self, entries: Sequence[Entry], state: int, handle: int, turns: int, pace: int, is_tested: bool) -> None:
        may_end_early = _may_end_early(entries, is_tested)

        def trip() -> None:
            for done in range(turns):
                if done and is_tested:
                    self._control("next_turn", state, done)
                self.entries(entries, state, done + 1 if done and may_end_early else 0)
            self._control("next_trip", state, handle, turns, pace, False)

        self._conditional(_KIND.CU_GRAPH_COND_TYPE_WHILE, handle, [trip])

    def _new_handle(self) -> int:
        graph, _ = graphs.place_of(self._stream)
        return int(check(cu.cuGraphConditionalHandleCreate(graph, self._stream.context.handle, 0, 0)))

    def _conditional(self, kind: Any, handle: int, adders: Sequence[Callable[[], None]]) -> None:
        node = cu.CUgraphNodeParams()
        node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.handle, node.conditional.type, node.conditional.size = handle, kind, len(adders)
        node.conditional.ctx = self._stream.context.handle
        graph, last = graphs.place_of(self._stream)
        versions.go_on_after(self._stream.driver, versions.add_node(graph, last, node))
        self._bodies += [(cu.CUgraph(int(node.conditional.phGraph_out[at])), add) for at, add in enumerate(adders)]
        self._follows_a_kernel = False

    def _control(self, name: str, *values: int) -> None:
        self._launch(_control(self._table, name)(values))

    def _launch(self, work: Any) -> None:
        work(self._stream) if callable(work) else kernels.launch_early(work, self._stream, self._follows_a_kernel)
        self._follows_a_kernel = not callable(work) and bool(work[0] or self._follows_a_kernel)


class _Form(enum.Enum):
    SINGLE = enum.auto()  # One round with no WHILE node.
    STEPWISE = enum.auto()  # A round a trip.
    COUNTED = enum.auto()  # Unrolled.
    TESTED = enum.auto()  # Unrolled, with the user's conditions tested between the turns.


class CudaLoop:
    """An executable graph for each form that the work can take. All are made at once, since making one can wait."""

    is_embedded = False

    def __init__(
        self, table: kernels.KernelTable, entries: Sequence[Entry], stream: StreamState, state: int, dead: graphs.Dead
    ) -> None:
        self._dead, self._state = dead, state
        self._settings: tuple[Replay, bool] | None = None
        self._can_skip = _can_skip(entries)
        self._turns = {_Form.COUNTED: _turns(entries, False), _Form.TESTED: _turns(entries, True)}
        self._executables: dict[_Form, Any] = {}
        self._set_loop, builder = _control(table, "set_loop"), _Builder(table, stream, state)
        forms: dict[_Form, Callable[[], None]] = {
            _Form.SINGLE: lambda: builder.single(entries) if self._can_skip else builder.entries(entries, state),
            _Form.STEPWISE: lambda: builder.loop(entries, 1, False),
        }
        for form, turns in self._turns.items():
            if turns > 1:
                forms[form] = functools.partial(builder.loop, entries, turns, form is _Form.TESTED)
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            for form, add in forms.items():
                graph = check(cu.cuGraphCreate(0))
                try:
                    builder.fill(graph, add)
                    self._executables[form] = graphs.instantiate(graph)
                except CudaError as error:
                    raise graphs.unrecordable(error) from error
                finally:
                    cu.cuGraphDestroy(graph)
                check(cu.cuGraphUpload(self._executables[form], stream.driver))
            undo.pop_all()

    def launch(self, stream: StreamState, replay: Replay, is_alone: Callable[[], bool]) -> None:
        is_tested, is_bare = bool(replay.flag.address or replay.limit_count), False
        if replay.times == 1 and (self._can_skip or (is_bare := not is_tested and is_alone())):
            form = _Form.SINGLE
        else:
            form = _Form.TESTED if is_tested else _Form.COUNTED
            if self._turns[form] == 1 or replay.times - replay.start < MIN_TRIPS * self._turns[form]:
                form = _Form.STEPWISE
        if (replay, is_bare) != self._settings or self.is_embedded:
            self._settings = None
            kernels.launch(self._set_loop((self._state, *replay[:2], *replay.flag, *replay[3:], is_bare)), stream)
            self._settings = replay, is_bare
        check(cu.cuGraphLaunch(self._executables[form], stream.driver))

    def close(self) -> None:
        while self._executables:
            self._dead.append((cu.cuGraphExecDestroy, self._executables.popitem()[1]))
