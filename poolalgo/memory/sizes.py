"""Sizes in bytes: reading them, printing them, and rounding them to the cache's classes."""

import functools
import numbers
import re
from fractions import Fraction
from typing import Any

from poolalgo.errors import ArgumentError, ArgumentTypeError

ALIGNMENT = 256
TEXTURE_ALIGNMENT = 512  # CuPy's own pool gives this, and textures need it.
_LARGEST = 1 << 60
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"\s*(-?)(\d+\.?\d*|\.\d+)\s*([a-z%]*)\s*", re.ASCII)
_FORMS = "give bytes, or text such as '1.5GiB', '2 gb' or '50%'"


def parse_size(name: str, size: Any, total: int) -> int:
    """Bytes from a number or from text; a percentage is of `total`."""
    shown = f"{name}={size[:24] + '...' if len(size) > 27 else size!r}" if isinstance(size, str) else name
    if isinstance(size, str):
        if not size.strip():
            raise ArgumentError(f"{name} is empty: {_FORMS}")
        match = _SIZE.fullmatch(size.lower())
        if match is None:
            raise ArgumentError(f"{shown} is not a size: {_FORMS}")
        sign, digits, unit = match.groups()
        if unit != "%" and unit not in _UNITS:
            raise ArgumentError(f"{shown} has the unknown unit {unit!r}: {_FORMS}")
        if len(digits) > 40:
            raise ArgumentError(f"{shown} is too large, or has too many digits")
        amount = Fraction(sign + digits)
        if unit == "%" and amount > 100:
            raise ArgumentError(f"{shown} is more than all of the memory")
        value = int(amount * (Fraction(total, 100) if unit == "%" else _UNITS[unit]))
    elif isinstance(size, bool) or not isinstance(size, numbers.Real):
        raise ArgumentTypeError(f"{name}={size!r} is not a size: {_FORMS}")
    elif isinstance(size, numbers.Integral) or float(size).is_integer():
        value = int(size)  # type: ignore[call-overload]
    else:
        raise ArgumentError(f"{name}={size} is not a whole number of bytes: {_FORMS}")
    if value < 0:
        raise ArgumentError(f"{shown} is negative")
    if value > _LARGEST:
        raise ArgumentError(f"{shown} is too large: no memory has more than {format_size(_LARGEST)}")
    return value


def format_size(size: int) -> str:
    for power, unit in reversed(list(enumerate(("KiB", "MiB", "GiB", "TiB", "PiB", "EiB"), 1))):
        if size >= 1024**power:
            return f"{size / 1024**power:.4g} {unit}"
    return f"{size} B"


def aligned(size: int, to: int = ALIGNMENT) -> int:
    return -(-size // to) * to


@functools.lru_cache(1024)  # Quicker than the arithmetic, on the path of every allocation.
def size_class(size: int) -> int:
    """Eight classes to each power of two, so rounding up wastes at most 12.5%; and 32 from 16 MiB on."""
    if size <= 8 * ALIGNMENT:
        return aligned(size)
    return aligned(size, 1 << size.bit_length() - (4 if size < 16 << 20 else 6))
