"""Kernel arguments as C++ types and 64-bit words, and the source text that passes them to a kernel.

A parameter or a struct's member is declared once, in its header, and Python gives its value by that name. The
compiler checks the offset and type of each member, so a mismatch is a compile error and not a wrong address.
"""

import functools
import re
from collections.abc import Sequence
from struct import pack
from typing import Any, NamedTuple, Protocol

from poolalgo.backends.compiler import INCLUDE, Source

Word = Any  # An int, or a planner's stand-in for one that is known only at call time.


class Argument(NamedTuple):
    """A value of a C++ type made of 8-byte members. One with no words is passed as `type{}`."""

    type: str
    words: tuple[Word, ...] = ()
    definitions: tuple[str, ...] = ()  # Traced functions that `type` names.
    checks: tuple[str, ...] = ()  # Static assertions that the words are where C++ expects them.


class HasArgument(Protocol):
    @property
    def argument(self) -> Argument: ...


Passable = Argument | HasArgument | int | float | None  # None is a null pointer.


def pointer(address: Word) -> Argument:
    """For a member that points to any type."""
    return Argument("any_pointer", (address,))


def as_argument(value: Passable) -> Argument:
    if isinstance(value, Argument):
        return value
    if isinstance(value, int):
        return Argument("i64", (value % 2**64,))
    if isinstance(value, float):
        return Argument("f64", (int.from_bytes(pack("<d", value), "little"),))
    return pointer(0) if value is None else value.argument


def row(*items: Passable) -> Argument:
    """`row` in detail/types.cuh."""
    parts = [as_argument(item) for item in items]
    return _joined(f"row<{', '.join(part.type for part in parts)}>", parts)


def struct(type: str, /, **members: Passable | list[Any]) -> Argument:
    """A struct with all its members, in order; a list is an array. `{name}` in `type` is that member's type."""
    parts: dict[str, Argument] = {}
    for name, member in members.items():
        items = {f"{name}[{i}]": item for i, item in enumerate(member)} if isinstance(member, list) else {name: member}
        parts |= {name: as_argument(item) for name, item in items.items()}
    type = type.format_map({name: part.type for name, part in parts.items()})
    offset, checks = 0, []
    for name, part in parts.items():
        checks.append(f"POOLALGO_MEMBER({name}, {offset}, {part.type});")
        offset += 8 * len(part.words)
    check = f"{{ using owner = {type}; {' '.join(checks)} static_assert(sizeof(owner) == {offset}); }}"
    return _joined(type, list(parts.values()), check)


def _joined(type: str, parts: Sequence[Argument], *checks: str) -> Argument:
    words = tuple(word for part in parts for word in part.words)
    definitions = tuple(text for part in parts for text in part.definitions)
    return Argument(type, words, definitions, (*(check for part in parts for check in part.checks), *checks))


@functools.cache
def _parameters(header: str, function: str) -> list[str]:
    (declared,) = re.findall(rf"\bvoid {function}\(([^)]*)\)", (INCLUDE / "poolalgo/kernels" / header).read_text())
    return re.findall(r"(\w+)(?:,|$)", re.sub("<[^>]*>", "", declared))


class Invocation(NamedTuple):
    """A call of `function<tuning...>` of kernels/`header`."""

    header: str
    function: str
    arguments: dict[str, Argument]
    tuning: Sequence[int | str] = ()
    is_single: bool = False  # Whether only the grid's first thread makes it.
    follows_barrier: bool = False

    @classmethod
    def of(
        cls,
        header: str,
        function: str,
        arguments: dict[str, Passable],
        tuning: Sequence[int | str] = (),
        is_single: bool = False,
    ) -> "Invocation":
        names = _parameters(header, function)
        assert set(names) == set(arguments), f"{function} takes {names}, and got {list(arguments)}"
        return cls(header, function, {name: as_argument(arguments[name]) for name in names}, tuning, is_single)

    def statement(self, index: int) -> str:
        """Its arguments are the members of `in` that end in `index`."""
        values = ", ".join(f"in.{name}_{index}" if a.words else f"{a.type}{{}}" for name, a in self.arguments.items())
        constants = ", ".join(str(value).lower() if isinstance(value, bool) else str(value) for value in self.tuning)
        before = "__syncthreads(); " * self.follows_barrier + "if ((blockIdx.x | threadIdx.x) == 0) " * self.is_single
        return f"  {before}poolalgo::detail::{self.function}{f'<{constants}>' if constants else ''}({values});"


def entry_point(
    invocations: Sequence[Invocation], bounds: tuple[int, int] = (1, 1), can_skip: bool = False
) -> tuple[Source, list[Word]]:
    """A kernel that makes these calls in turn, and the words of its one parameter.

    `bounds` are its threads, and the blocks that must fit on a multiprocessor. With `can_skip` the first call is a
    count update, whose `fault_log` says whether the loop around the kernel has ended.
    """
    passed = {f"{name}_{index}": a for index, each in enumerate(invocations) for name, a in each.arguments.items()}
    whole = _joined("arguments", list(passed.values()))
    members = " ".join(f"{a.type} {name};" for name, a in passed.items() if a.words)
    name = "poolalgo_" + ([each for each in invocations if not each.is_single] or invocations)[-1].function
    headers = [each.header for each in invocations] + ["traced.cuh"] * bool(whole.definitions)
    lines = [
        *(f"#include <poolalgo/kernels/{header}>" for header in dict.fromkeys(headers)),
        "namespace poolalgo::detail {",
        *dict.fromkeys(whole.definitions),
        f"struct arguments {{ {members} }};",
        f"static_assert(sizeof(arguments) == {8 * len(whole.words)});",
        "}",
        "using namespace poolalgo::detail;",
        f'extern "C" __global__ void __launch_bounds__{bounds} {name}(const __grid_constant__ arguments in) {{',
        *dict.fromkeys(whole.checks),
        "  follow_previous_launch();",
        "  if (in.update_0.to.faults.is_skipped()) return;" * can_skip,
        *(each.statement(index) for index, each in enumerate(invocations)),
        "}",
    ]
    return Source("\n".join(lines), name), list(whole.words)
