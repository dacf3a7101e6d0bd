"""Seeing what the pool and the driver do: audits, reports, advice and metrics."""

from poolalgo.diagnostics import ranges

ranges.start_if_wanted()
