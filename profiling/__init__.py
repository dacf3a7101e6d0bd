"""Benchmarks of poolalgo beside its peers. Run `python -m profiling --help`."""
