"""Stable radix sorts. `api` checks a call, `tables` brings it down to one key and a few columns, `stages` launches."""

from poolalgo.algorithms.sort.api import argsort, sort, sort_by_key
from poolalgo.algorithms.sort.tables import plan_sort

__all__ = ["argsort", "plan_sort", "sort", "sort_by_key"]
