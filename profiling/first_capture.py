"""Print the seconds that a new process takes to set up and capture the Monte Carlo example."""

import time

import poolalgo as pa
from profiling.rows.transport import example


def main() -> None:
    pa.configure()
    start = time.perf_counter()
    example.Slab(1_000_000)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
