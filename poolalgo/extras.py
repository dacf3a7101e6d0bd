"""Packages that only some features need."""

import importlib
from typing import Any

from poolalgo.errors import PoolalgoError


class MissingExtra(PoolalgoError, ImportError):
    """A package of one of poolalgo's extras is not installed."""


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f'this needs {module} ({error}): run pip install ".[{extra}]" in a clone of poolalgo'
        ) from error
