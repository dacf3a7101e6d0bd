"""What `print(graph)` shows."""

import os
from collections.abc import Iterator, Sequence

from poolalgo.backends.faults import place_of
from poolalgo.backends.loops import Branch, Entry, InnerLoop
from poolalgo.graphs.joining import Batch
from poolalgo.planning.op import Op


def listing(entries: Sequence[Entry]) -> str:
    """A line for each launch of a round: its kernel, and the calls whose work it does."""
    return "\n".join(["a round launches", *_lines(entries, "  ")] if entries else ["a round launches nothing"])


def _lines(entries: Sequence[Entry], indent: str) -> Iterator[str]:
    for entry in entries:
        if isinstance(entry, Batch):
            for kernel, launch in zip(entry.kernels, entry.recipe.launches, strict=True):
                calls = " + ".join(name for op, is_update in kernel.ops for name in _names(op, is_update))
                yield f"{indent}{launch.source.name.removeprefix('poolalgo_')}: {calls}"
        elif isinstance(entry, Branch):
            yield from (f"{indent}if", *_lines(entry.then, indent + "  "))
            yield from (f"{indent}else", *_lines(entry.otherwise, indent + "  ")) if entry.otherwise else ()
        elif isinstance(entry, InnerLoop):
            yield from (f"{indent}repeat", *_lines(entry.body, indent + "  "))
        else:
            yield f"{indent}other libraries' work"


def _names(op: Op, is_update: bool) -> list[str]:
    return [f"counts of {_call(op.sites[-1])}"] if is_update else list(map(_call, op.sites))


def _call(site: int) -> str:
    name, file, line = place_of(site)
    return f"{name} ({os.path.basename(file)}:{line})" if file else name
