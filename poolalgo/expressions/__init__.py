"""Turns a Python function of one row into a Program that both back ends run: see docs/algorithms/transform.md."""

from poolalgo.expressions.memos import trace
from poolalgo.expressions.program import Program

__all__ = ["Program", "trace"]
