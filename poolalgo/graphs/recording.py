"""Running the user's function once, and turning what it queues into a loop."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from poolalgo.arrays.filling import clear
from poolalgo.backends.interrupts import Deferred
from poolalgo.backends.loops import Entry, touches, works_of
from poolalgo.backends.streams import StreamState
from poolalgo.context import Capture, captures
from poolalgo.graphs.carry import assign
from poolalgo.graphs.forwarding import forward_copies
from poolalgo.graphs.fusion import fuse
from poolalgo.graphs.joining import as_launches
from poolalgo.graphs.listing import listing
from poolalgo.graphs.region import Region
from poolalgo.graphs.variables import Binding, Name, Variables, roots_of
from poolalgo.memory.holdings import Holdings
from poolalgo.memory.pool import PoolCore
from poolalgo.planning.op import Op
from poolalgo.storage import HEADER_BYTES


class Step(NamedTuple):
    """The arguments of `capture`."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    carry: Any

    @property
    def carried(self) -> tuple[Any, ...]:
        return self.carry if isinstance(self.carry, tuple) else () if self.carry is None else (self.carry,)


class Recorded(NamedTuple):
    holdings: Holdings
    result: Any
    may_fault: bool
    rebound: list[str]  # Variables that the step assigns, where a second round would need the new value.
    made: list[range]  # The memory that it allocates, and that outlasts a round.
    outputs: dict[Name, Binding]  # The variables that name such memory, the result among them.
    tensors: list[Any]  # Those that it writes.
    graphs: list[Any]  # Those that it replays.
    listing: str

    @property
    def assignments(self) -> str:
        """What is wrong with `rebound`."""
        return (
            f"the captured function assigns another array to {', '.join(self.rebound[:5])}, and a graph does not "
            "repeat that: every round reads the same old one. Give the state to capture as carry=, or write it in "
            "place with out="
        )

    def makes(self, address: int) -> bool:
        return any(address in span for span in self.made)

    def output_at(self, address: int) -> tuple[Name, int] | None:
        """A variable and a part of it, which tell the same output in another recording of the step."""
        places = ((name, index) for name, x in self.outputs.items() for index in range(len(x.spans)))
        return next(((name, index) for name, index in places if self.outputs[name].spans[index].start == address), None)


def record(
    core: PoolCore, home: StreamState, step: Step, state: int, objects: list[Any], after: Sequence[Entry] = ()
) -> Recorded:
    """`state` is the address of the loop's state. `objects` are kept until the last replay has ended.

    Each round runs the step `after` those entries of another graph.
    """
    backend, cache = core.backend, core.cache
    tenancy = backend.new_stream(home.name, capturing_in=home.context)  # Private, so that nothing else joins it.
    capture = Capture(core, tenancy.stream, home)
    capture.objects = objects
    roots = roots_of(step.fn, [*step.carried, *step.args])
    before, loop = Variables(backend, roots), None
    entries: list[Entry] = []
    with Deferred() as interrupts:
        try:
            cache.begin_capture(capture)
            with backend.catching(capture.stream) as catcher, core.serving_cupy(), core.serving_torch():
                capture.region = region = Region(catcher)
                with interrupts.allowed():
                    entries, result = region.record(lambda: _one_round(core, step))
                    now, blocks = Variables(backend, roots | {"result": result}), cache.made_in(capture)
                    unfused = forward_copies(entries, {block.address for block in blocks})
                    entries = [*after, *fuse(capture, unfused)]
            with interrupts.allowed():
                launches = as_launches(backend, entries)
            capture.objects += [*catcher.objects, launches]
            loop = backend.build_loop(launches, capture.stream, state, len(captures) == 1)
        finally:
            is_opaque = loop is None or any(work.is_opaque for work in works_of(entries))
            cache.end_capture(capture, lambda block: is_opaque or touches(entries, block.addresses))
            cache.hold([block for block in capture.freed if touches(entries, block.addresses)], capture.blocks)
            cache.release(capture.freed)
            if loop is None:  # The traceback must not keep the memory.
                result = None
                capture.objects.clear()
                cache.release(capture.blocks)
        holdings = Holdings(cache, capture, entries, loop)
        made = [block.addresses for block in blocks] + catcher.memory
        outputs = {name: x for name, x in now.bindings.items() if any(x.spans[-1].start in span for span in made)}
        for header in {x.header for x in outputs.values() if any(x.header in span for span in made)}:
            clear(core, header, HEADER_BYTES, home)  # Until a round has written it, such a Vector is empty.
        if _may_use_tensors(core, capture, entries) and (theirs := backend.torch_stream()):
            core.run_after(home, theirs)
        backend.order(home, capture.stream)  # The graph's upload is on the private stream.
        holdings.used_until(backend.record_event(home))
        core.graphs.add(holdings)
    may_fault = any(work.may_fault for work in works_of(entries))
    rebound = now.rebound_since(before, unfused)
    graphs = list(region.graphs)
    return Recorded(holdings, result, may_fault, rebound, made, outputs, capture.tensors, graphs, listing(launches))


def _may_use_tensors(core: PoolCore, capture: Capture, entries: Sequence[Entry]) -> bool:
    arrays = (x for x in capture.objects if isinstance(x, core.backend.array_type))
    is_foreign = any(not isinstance(work, Op) for work in works_of(entries))
    return is_foreign or any(core.backend.tensor_behind(x) is not None for x in arrays)


def _one_round(core: PoolCore, step: Step) -> Any:
    backend = core.backend
    carried = [backend.unread(x) if isinstance(x, backend.array_type) else x for x in step.carried]
    result = step.fn(*carried, *step.args)
    if step.carry is None:
        return result
    assign(backend, step.carry, result)
    return step.carry
