"""The trace file. Every later release must open it: add fields with defaults, and never change or drop one."""

import dataclasses
import json
import os
import typing
from pathlib import Path
from typing import Any

from poolalgo.errors import ArgumentError
from poolalgo.memory.sizes import format_size

FORMAT = "poolalgo-trace"
VERSION = 1
_LARGEST_FILE = 64 << 20
_LARGEST_NUMBER = 1 << 62
_HOW = "make one with Pool.record() or `poolalgo run --trace`"

# Sizes are in bytes, and times in seconds from the start. A `line` is "file:number", or "" if it was not asked for.


@dataclasses.dataclass(frozen=True)
class Sample:
    time: float
    reserved: int
    by_tag: dict[str, int]


@dataclasses.dataclass(frozen=True)
class Holder:
    tag: str
    stream: str
    line: str
    size: int


@dataclasses.dataclass
class SizeClass:
    size: int
    count: int
    hits: int
    most_held: int  # Blocks at once, in use or cached.


@dataclasses.dataclass(frozen=True)
class Growth:
    time: float
    size: int
    line: str


@dataclasses.dataclass
class Wait:
    call: str
    line: str
    count: int
    seconds: float


@dataclasses.dataclass(frozen=True)
class Allocation:
    time: float
    size: int
    stream: str
    tag: str
    line: str
    hit: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trace:
    device: str
    seconds: float
    peak: int
    peak_time: float
    span: int  # The one slab that would have held every block, the cached ones and the gaps included.
    direct: int  # The most that other libraries held straight from RMM.
    staging: int
    growths: int
    holders: list[Holder]
    sizes: list[SizeClass]
    timeline: list[Sample]
    growth: list[Growth]
    waits: list[Wait]
    allocations: list[Allocation]


def save(trace: Trace, path: str | os.PathLike[str]) -> None:
    document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(trace)}
    Path(path).write_text(json.dumps(document, separators=(",", ":")) + "\n", encoding="ascii")


def load(path: str | os.PathLike[str]) -> Trace:
    document = _read(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ArgumentError(f"{path} is JSON, but not a poolalgo trace: {_HOW}")
    try:
        version = _checked(int, document.get("version"), "version")
        if version <= VERSION:
            trace: Trace = _checked(Trace, document, "trace")
            return trace
    except ValueError as error:
        raise ArgumentError(f"{path} is a damaged trace: {error}; record it again") from None
    raise ArgumentError(f"{path} has format version {version}, newer than this poolalgo's {VERSION}: upgrade poolalgo")


def _read(path: str | os.PathLike[str]) -> Any:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _LARGEST_FILE:
        raise ArgumentError(f"{path} is not a poolalgo trace, since it is over {format_size(_LARGEST_FILE)}: {_HOW}")
    if not data.strip():
        raise ArgumentError(f"{path} is empty: {_HOW}")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        if FORMAT.encode() in data or f'{{"format":"{FORMAT}'.encode().startswith(data):
            raise ArgumentError(f"{path} is cut short or damaged ({error}): copy or record it again") from None
        raise ArgumentError(f"{path} is not JSON, so it is not a poolalgo trace: {_HOW}") from None


def _checked(kind: Any, value: Any, where: str) -> Any:
    """A JSON value as the annotation `kind`. Fields that this release does not know are passed over."""
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = [f for f in dataclasses.fields(kind) if f.name in value or f.default is dataclasses.MISSING]
        return kind(**{f.name: _checked(f.type, value.get(f.name), f"{where}.{f.name}") for f in fields})  # type: ignore[operator]
    if origin is list and isinstance(value, list):
        return [_checked(parameters[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _checked(parameters[1], item, f"{where}[{key[:40]!r}]") for key, item in value.items()}
    if kind in (str, bool) and type(value) is kind:
        return value
    if kind in (int, float) and type(value) in (int, kind) and 0 <= value <= _LARGEST_NUMBER:
        return value
    raise ValueError(f"{where} is missing" if value is None else f"{where} cannot be {json.dumps(value)[:40]}")
