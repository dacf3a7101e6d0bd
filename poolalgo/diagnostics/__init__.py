"""Seeing what the pool and the driver do: audits, reports, advice and metrics."""
