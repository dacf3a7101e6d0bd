"""Reading the demo's points from a .npy file."""

import tokenize
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from poolalgo.errors import ArgumentError

MAX_POINTS = 50_000_000
_WANTED = "give numbers of shape (n, 2) or (n, 3), saved with numpy.save"


def load(path: Path) -> NDArray[np.float64]:
    """Finite points, one a row. Nothing is ever unpickled."""
    stored = _mapped(path)
    if stored.dtype.kind not in "iuf":
        raise ArgumentError(f"{path} holds items of type {stored.dtype}: {_WANTED}")
    if stored.ndim != 2 or stored.shape[1] not in (2, 3):
        raise ArgumentError(f"{path} has shape {stored.shape}: {_WANTED}")
    if not 0 < len(stored) <= MAX_POINTS:
        raise ArgumentError(f"{path} has {len(stored):,} points: the demo takes 1 to {MAX_POINTS:,}")
    with np.errstate(over="ignore"):
        points = np.array(stored, np.float64)
    if not (finite := np.isfinite(points).all(axis=1)).all():
        raise ArgumentError(f"{path} has NaN or infinity, first in row {finite.argmin()}: remove such rows")
    return points


def _mapped(path: Path) -> np.ndarray:
    """Mapped, so that a header which claims terabytes costs nothing."""
    magic = np.lib.format.MAGIC_PREFIX
    try:
        with path.open("rb") as file:
            start = file.read(len(magic))
        if magic.startswith(start):
            return np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call,unused-ignore]
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, OverflowError, SyntaxError, TypeError, tokenize.TokenError) as error:
        if "Python objects" in str(error):
            raise ArgumentError(f"{path} holds pickled objects, which are never loaded: {_WANTED}") from None
        cut = "EOF: reading" in str(error) or "file size" in str(error)
        raise ArgumentError(
            f"{path} {'is truncated' if cut else 'has a damaged header'}: copy or save it again"
        ) from None
    if start.startswith(b"\x80"):
        raise ArgumentError(f"{path} is a pickle, which is never loaded: {_WANTED}")
    raise ArgumentError(f"{path} is {'a .npz archive, ' if start.startswith(b'PK') else ''}not a .npy file: {_WANTED}")
