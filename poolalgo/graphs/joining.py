"""The last pass over the record: calls become launches, and neighbouring small ones share a kernel."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from poolalgo.backends.declarations import Invocation
from poolalgo.backends.interface import Backend, Launch, Recipe, Values
from poolalgo.backends.loops import Branch, Entry, InnerLoop, overlap, works_of
from poolalgo.dispatch.host_run import run_on_host
from poolalgo.planning.launches import OwnLaunch
from poolalgo.planning.op import Op
from poolalgo.planning.values import Ref, value_of

MAX_CALLS = 16  # In one kernel.
_SLOW_TO_COMPILE = "sort/"


class Access(NamedTuple):
    """What one call of a device function may touch."""

    reads: list[range]
    writes: list[range]
    is_single: bool

    def races_with(self, other: "Access") -> bool:
        pairs = itertools.product(self.writes, other.reads + other.writes), itertools.product(self.reads, other.writes)
        return not (self.is_single and other.is_single) and any(overlap(*pair) for pair in itertools.chain(*pairs))


@dataclasses.dataclass
class RoundLaunch:
    """One launch of a round. Its words are numbers, but for the loop and the turn, which are a Batch's values."""

    step: OwnLaunch | Launch
    ops: list[tuple[Op, bool]]  # Each with whether the kernel only updates its counts.
    accesses: list[Access]

    @property
    def launch(self) -> Launch:
        op, _ = self.ops[0]
        return self.step.launch(_bound(op.plan.no_update, op)) if isinstance(self.step, OwnLaunch) else self.step


class Batch:
    """Calls that follow each other, as the back ends run them."""

    pack: Callable[[Values], Any]

    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops = ops
        self.kernels: list[RoundLaunch] = []
        for kernel in (_kernel(op, step) for op in ops for step in op.plan.steps):
            joined = _joined(self.kernels[-1], kernel) if self.kernels else None
            self.kernels[len(self.kernels) - bool(joined) :] = [joined or kernel]
        self.recipe = Recipe([kernel.launch for kernel in self.kernels], functools.partial(_run_on_host, ops))
        self.may_fault, self.is_opaque = any(op.may_fault for op in ops), any(op.is_opaque for op in ops)
        self.launches = len(self.kernels)

    def touches(self, span: range) -> bool:
        return any(op.touches(span) for op in self.ops)

    def bound_to(self, loop: int, turn: int) -> Any:
        return self.pack((loop, turn))


def as_launches(backend: Backend, entries: Sequence[Entry]) -> list[Entry]:
    """The entries with their calls in Batches, whose kernels are compiled and loaded."""
    batched = list(_batched(entries))
    batches = [work for work in works_of(batched) if isinstance(work, Batch)]
    backend.load(Recipe([launch for batch in batches for launch in batch.recipe.launches]), False)  # Side by side.
    for batch in batches:
        batch.pack = backend.load(batch.recipe, False)
    return batched


def _batched(entries: Sequence[Entry]) -> Iterator[Entry]:
    for are_ops, run in itertools.groupby(entries, lambda entry: isinstance(entry, Op)):
        group = list(run)
        yield from [Batch(cast(list[Op], group))] if are_ops else map(_with_batches, group)


def _with_batches(entry: Entry) -> Entry:
    if isinstance(entry, Branch):
        return entry._replace(then=[*_batched(entry.then)], otherwise=[*_batched(entry.otherwise)])
    return entry._replace(body=[*_batched(entry.body)]) if isinstance(entry, InnerLoop) else entry


def _run_on_host(ops: Sequence[Op], values: Values) -> None:
    for op in ops:
        run_on_host(op.plan, op.values_in(*values))


def _words(words: Sequence[Any], op: Op) -> tuple[Any, ...]:
    values = op.values_in("values[0]", "values[1]")
    return tuple(
        values[x.slot] if type(x) is Ref and type(values[x.slot]) is str else value_of(x, values) for x in words
    )


def _bound(call: Invocation, op: Op) -> Invocation:
    return call._replace(arguments={name: a._replace(words=_words(a.words, op)) for name, a in call.arguments.items()})


def _kernel(op: Op, step: OwnLaunch | Launch) -> RoundLaunch:
    if isinstance(step, Launch):
        parameters = [list(_words(words, op)) for words in step.parameters]
        return RoundLaunch(step._replace(shape=_words(step.shape, op), parameters=parameters), [(op, False)], [])
    grid, threads, shared = _words((step.grid, step.threads, step.shared), op)
    calls = [_bound(call, op) for call in step.calls]
    bound = dataclasses.replace(step, calls=calls, grid=grid, threads=threads, shared=shared)
    return RoundLaunch(
        bound, [(op, calls[-1].function == op.plan.no_update.function)], [_access(op, step, call) for call in calls]
    )


def _access(op: Op, step: OwnLaunch, call: Invocation) -> Access:
    """All that its arguments point into."""
    words = {word for argument in call.arguments.values() for word in argument.words if type(word) is int}
    writes_counts = call.is_single or not step.takes_any_grid
    writes = op.writes if writes_counts else [layout.memory(op.values)[0] for layout in op.plan.outputs]
    named = (
        [x for x in spans if any(at in x for at in words)] for spans in (op.reads + op.writes, writes + op.scratch)
    )
    return Access(next(named), next(named), call.is_single)


def _joined(first: RoundLaunch, second: RoundLaunch) -> RoundLaunch | None:
    """One kernel that does the work of both, if there is a safe one.

    Steps for one thread go with any kernel, and those that take any grid go with each other. Where the second depends
    on the first they must be one block each, and a barrier goes between them.
    """
    a, b = first.step, second.step
    if not (isinstance(a, OwnLaunch) and isinstance(b, OwnLaunch)) or len(a.calls) + len(b.calls) > MAX_CALLS:
        return None
    main, other = (a, b) if a.threads > b.threads else (b, a)
    if (other.threads > 1 and not (a.takes_any_grid and b.takes_any_grid)) or _SLOW_TO_COMPILE in main.calls[-1].header:
        return None
    must_end = a.threads > 1 and not a.takes_any_grid  # Its threads may leave it at any point.
    races = any(x.races_with(y) for x in first.accesses for y in second.accesses)
    grid = max(a.grid, b.grid)
    if (races and must_end) or (grid > 1 and (races or any(call.follows_barrier for call in a.calls))):
        return None
    calls, at = [b.calls[0]._replace(follows_barrier=races), *b.calls[1:]], len(a.calls) - must_end
    step = dataclasses.replace(main, calls=[*a.calls[:at], *calls, *a.calls[at:]], grid=grid)
    return RoundLaunch(step, list(dict.fromkeys(first.ops + second.ops)), first.accesses + second.accesses)
