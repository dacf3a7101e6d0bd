"""The arguments of `configure`, checked before anything is touched."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

from poolalgo.backends.interface import Array, Backend
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.memory.sizes import ALIGNMENT, aligned, format_size, parse_size

KINDS = ("pool", "binned", "async")
LIBRARIES = ("cupy", "torch", "numba")
BLOCKS_PER_BIN = 128  # RMM takes this many for each bin, and never gives them back.
DEFAULT_BINS = (256, 512, 1024, 2048, 4096)
_MIN_STAGING = 4096


@dataclasses.dataclass(frozen=True)
class Settings:
    size: int
    limit: int | None
    kind: str
    bins: tuple[int, ...]
    resource: Any  # The user's RMM resource.
    slab: Array  # The user's buffer,
    slab_address: int  # and the first aligned address in it.
    staging: int
    share: frozenset[str]
    debug: bool


def check_settings(
    backend: Backend, size: Any, max_size: Any, kind: str, bins: Any, upstream: Any, staging: Any, share: Any
) -> Settings:
    def parse(name: str, value: Any) -> int:
        return parse_size(name, value, backend.total_memory)

    if kind not in KINDS:
        raise ArgumentError(f"kind={kind!r} is not one of {', '.join(KINDS)}")
    if bins is not None and kind != "binned":
        raise ArgumentError("bins needs kind='binned'")
    if upstream is not None and kind == "async":
        raise ArgumentError("kind='async' is the driver's own pool, so it takes no upstream: use kind='pool'")
    libraries = frozenset(_several("share", share or ()))
    if unknown := libraries.difference(LIBRARIES):
        raise ArgumentError(f"share has {next(iter(unknown))!r}; it takes any of {', '.join(LIBRARIES)}")

    first = None if size is None else aligned(parse("size", size))
    limit = first if max_size is None else aligned(parse("max_size", max_size))
    is_resource = hasattr(upstream, "allocate") and hasattr(upstream, "deallocate")
    slab, address = None, 0
    if upstream is not None and not is_resource:
        slab, address, room = _slab(backend, upstream)
        if max_size is not None or (first or 0) > room:
            raise ArgumentError(f"upstream is one fixed slab of {format_size(room)}: leave out size and max_size")
        first = limit = first or room
    if limit == 0:
        raise ArgumentError("a pool of 0 bytes can hold nothing: leave out size and max_size for one that grows")
    if limit is not None and (first or 0) > limit:
        raise ArgumentError(f"size ({format_size(first or 0)}) is above max_size ({format_size(limit)})")

    sizes: tuple[int, ...] = ()
    if kind == "binned":
        sizes = (
            DEFAULT_BINS if bins is None else tuple(sorted({aligned(parse("bins", b)) for b in _several("bins", bins)}))
        )
        if not sizes or not sizes[0]:
            raise ArgumentError("bins needs one or more sizes above 0")
        if limit is not None and BLOCKS_PER_BIN * sum(sizes) >= limit:
            raise ArgumentError(
                f"bins take {BLOCKS_PER_BIN} blocks each, {format_size(BLOCKS_PER_BIN * sum(sizes))} in all, "
                f"and the pool has {format_size(limit)}: use fewer or smaller bins"
            )
    pinned = aligned(parse("staging", staging))
    if pinned < _MIN_STAGING:
        raise ArgumentError(f"staging={staging!r} is below the least, {format_size(_MIN_STAGING)}")
    debug = os.environ.get("POOLALGO_DEBUG", "0") not in ("", "0")
    resource = upstream if is_resource else None
    return Settings(first or 0, limit, kind, sizes, resource, slab, address, pinned, libraries, debug)


def _several(name: str, values: Any) -> Iterable[Any]:
    if isinstance(values, str):
        return (values,)
    if not isinstance(values, Iterable):
        raise ArgumentTypeError(f"{name}={values!r} is not a sequence")
    return values


def _slab(backend: Backend, buffer: Any) -> tuple[Array, int, int]:
    backend.activate()
    adopted = backend.adopt("upstream", buffer, stream := backend.current_stream(), True, stream)
    if adopted is None:
        raise ArgumentTypeError(f"upstream is a {type(buffer).__name__}: give an RMM resource or a device buffer")
    array = adopted[0]
    start = backend.address_of(array)
    room = (start + array.nbytes - aligned(start)) // ALIGNMENT * ALIGNMENT
    if not array.flags.c_contiguous or room <= 0:
        raise ArgumentError(f"upstream must be contiguous, with at least {ALIGNMENT} aligned bytes")
    return array, aligned(start), room
