"""Kernel arguments as C++ types and 64-bit words, and the source text that passes them to a kernel."""

import struct
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from poolalgo.backends.cuda.compiler import Source


class Ref(NamedTuple):
    """A word that is known only at call time: the value in `slot`, plus `offset`."""

    slot: int
    offset: int = 0

    def plus(self, offset: int) -> "Ref":
        return Ref(self.slot, self.offset + offset)


Word = int | Ref


class Argument(NamedTuple):
    """A value of a C++ type made of 8-byte members. One with no words is passed as `type{}`."""

    type: str
    words: tuple[Word, ...] = ()
    definitions: tuple[str, ...] = ()  # Traced functions that `type` names.


class HasArgument(Protocol):
    @property
    def argument(self) -> Argument: ...


Passable = Argument | HasArgument | int | float


def as_argument(value: Passable) -> Argument:
    if isinstance(value, Argument):
        return value
    if isinstance(value, int):
        return Argument("i64", (value % 2**64,))
    if isinstance(value, float):
        return Argument("f64", struct.unpack("Q", struct.pack("d", value)))
    return value.argument


def aggregate(type: str, *members: Passable) -> Argument:
    """A struct of the members, in order. Each `{}` in `type` stands for the next member's type."""
    parts = [as_argument(member) for member in members]
    return Argument(
        type.format(*(part.type for part in parts)),
        tuple(word for part in parts for word in part.words),
        tuple(text for part in parts for text in part.definitions),
    )


def entry_point(
    header: str, function: str, tuning: Sequence[int | str], arguments: Sequence[Argument], threads: int, blocks: int
) -> Source:
    """A kernel that does its count update (the first argument) and calls a device function with the other arguments."""
    definitions = dict.fromkeys(text for argument in arguments for text in argument.definitions)
    members = " ".join(f"{a.type} a{index};" for index, a in enumerate(arguments) if a.words)
    values = ", ".join(f"in.a{index}" if a.words else f"{a.type}{{}}" for index, a in enumerate(arguments) if index)
    constants = ", ".join(str(value).lower() if isinstance(value, bool) else str(value) for value in tuning)
    lines = [
        f"#include <poolalgo/kernels/{header}>",
        "#include <poolalgo/kernels/ufuncs.cuh>" if definitions else "",
        "namespace poolalgo::detail {",
        *definitions,
        f"struct arguments {{ {members} }};",
        f"static_assert(sizeof(arguments) == {8 * sum(len(a.words) for a in arguments)});",
        "}",
        "using namespace poolalgo::detail;",
        f'extern "C" __global__ void __launch_bounds__({threads}, {blocks})',
        f"poolalgo_{function}(const __grid_constant__ arguments in) {{",
        "  follow_previous_launch();",
        "  in.a0.run();",
        f"  poolalgo::detail::{function}{f'<{constants}>' if constants else ''}({values});",
        "}",
    ]
    return Source("\n".join(lines), f"poolalgo_{function}")
