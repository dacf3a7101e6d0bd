"""The host back end: the same interface over NumPy, for machines with no GPU."""
