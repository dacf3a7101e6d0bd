"""Arguments that are device memory: what may be given for a pointer, a tuple of pointers and a vector."""

import math

from poolalgo.backends.declarations import Argument, Word, struct
from poolalgo.backends.dtypes import is_number
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning.layouts import Counted, Layout
from poolalgo.planning.operands import contiguous_strides
from poolalgo.user_kernels.signature import OTHER, POINTER, TUPLE, VECTOR, Item, Parameter
from poolalgo.user_kernels.values import is_same_kind

_TYPES = {POINTER: "a pointer", TUPLE: "a tuple of pointers", VECTOR: "a poolalgo::vector"}
_WANTED = {
    POINTER: "one array (a Vector's is its `data`, and its length its `count`)",
    TUPLE: "a tuple of arrays (a Vector's is its `data`)",
    VECTOR: "one Vector; Vector.wrap makes one over your own arrays",
}


def words_of(parameter: Parameter, columns: list[Layout], is_tuple: bool, faults: Argument) -> list[Word]:
    """Check an argument's columns against the parameter, and return the words that the kernel gets."""
    name, form, first = columns[0].name, parameter.form, columns[0].counted
    counts = {column.counted and column.counted.dropped for column in columns}
    if form == VECTOR:
        fits = first is not None and len(counts) == 1
    else:
        fits = counts == {None} and is_tuple == (form == TUPLE)
    if not fits:
        given = "a Vector" if first and len(counts) == 1 else "a tuple" if is_tuple else "an array"
        raise ArgumentTypeError(f"{name} is {given}, and the kernel takes {_TYPES[form]} there: pass {_WANTED[form]}")
    if len(columns) != len(parameter.items):
        raise ArgumentTypeError(
            f"{name} has {len(columns)} columns, and the kernel takes {_TYPES[form]} with {len(parameter.items)} there"
        )
    for index, (column, item) in enumerate(zip(columns, parameter.items, strict=True)):
        _check_column(f"{name}[{index}]" if is_tuple else name, column, item)
    words: list[Word] = [column.address for column in columns]
    if first is None:
        return words
    is_whole = len({column.counted.index for column in columns if column.counted}) == first.width
    if not is_whole and not any(item.is_const for item in parameter.items):
        raise ArgumentError(
            f"{name} is part of a Vector of {first.width} columns, which grows by whole rows: pass all of it, or "
            "take a poolalgo::vector<const T>, which cannot be pushed to"
        )
    return [*words, *row_source(first, columns[0].shape[0], faults).words]


def row_source(vector: Counted, capacity: int, faults: Argument) -> Argument:
    """What follows the columns in a poolalgo::vector."""
    counts = {"count": vector.count, "dropped": vector.dropped}
    return struct("row_source", **counts, capacity=capacity, raises=vector.raises, faults=faults)


def _check_column(name: str, column: Layout, item: Item) -> None:
    dtype = column.dtype
    if column.counted:  # One item is one row, and the capacity protects memory only if they are equally wide.
        width = math.prod(column.shape[1:]) * dtype.itemsize
        fits = width == item.size and is_same_kind(dtype, item)
    else:  # Bytes may stand for anything, and a struct such as float4 may cover several items.
        width = dtype.itemsize
        is_bytes = dtype == "u1" or (item.size == 1 and item.kind != "b")
        is_opaque = is_bytes or item.kind == OTHER or not is_number(dtype)
        fits = is_opaque or (width == item.size and is_same_kind(dtype, item))
        fits = fits and (is_bytes or not _is_too_narrow(column, item))
    if not fits:
        raise ArgumentTypeError(
            f"{name} holds {dtype}, {width} bytes at a time, and the kernel takes {item} there: "
            "change either, or pass a view with the kernel's type"
        )
    if column.is_empty:
        return
    steps = zip(column.shape, column.strides, contiguous_strides(column.shape, dtype.itemsize), strict=True)
    if any(extent > 1 and step != plain for extent, step, plain in steps):
        raise ArgumentError(
            f"{name} is not contiguous (shape {column.shape}, strides {column.strides}), and the kernel gets only "
            "its address: pass poolalgo.copy of it"
        )
    if column.low_bits % min(item.alignment, 16):
        raise ArgumentError(f"{name} is not aligned to {item.alignment} bytes, as its {item} needs: pass a copy of it")


def _is_too_narrow(column: Layout, item: Item) -> bool:
    """Whether it is plainly meant to hold one struct a row, and its rows are smaller: float32 (n, 3) for double3."""
    width = column.dtype.itemsize
    if column.dtype.names:
        return width < item.size
    components = item.size // item.component if width < item.component else 0
    return components == 3 or (components > 1 and column.shape[1:][-1:] == (components,))
