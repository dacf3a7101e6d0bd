"""Noticing that a traced function draws from one of the host's generators, which gives all rows one number."""

import contextlib
import pickle
import random
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np

from poolalgo.backends.faults import PACKAGE

MAX_OBJECTS = 200


@contextlib.contextmanager
def watching(fn: Any, name: str) -> Iterator[None]:
    generators = _generators_near(fn)
    before = _states(generators)
    yield
    if _states(generators) != before:
        warnings.warn_explicit(
            f"{name}: the function draws a random number on the host, so all rows get that one number, and a graph "
            "keeps it. For a draw in each row, call the methods of a poolalgo.Random",
            RuntimeWarning,
            fn.__code__.co_filename,
            fn.__code__.co_firstlineno,
        )


def _states(generators: list[Any]) -> bytes:
    return pickle.dumps([np.random.get_state(legacy=False), random.getstate(), generators])


def _generators_near(fn: Any) -> list[Any]:
    """Those that it names, or that the functions and the objects that it names do."""
    found, names = [fn], set[str]()
    for x in found:  # It grows meanwhile.
        if len(found) > MAX_OBJECTS:
            break
        reached: list[Any] = []
        if hasattr(type(x), "__func__"):
            reached = [x.__func__, x.__self__]
        elif type(x) is FunctionType and not x.__code__.co_filename.startswith(PACKAGE):
            names.update(x.__code__.co_names)
            reached = [*map(x.__globals__.get, x.__code__.co_names), *(x.__defaults__ or ())]
            with contextlib.suppress(ValueError):  # A variable that has no value yet.
                reached += (cell.cell_contents for cell in x.__closure__ or ())
        elif type(x).__dictoffset__ and not isinstance(x, type | type(np)):
            reached = list(map(vars(x).get, names))
        found += (item for item in reached if not any(item is other for other in found))
    return [x for x in found if type(x) in (np.random.Generator, np.random.RandomState, random.Random)]
