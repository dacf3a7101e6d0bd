"""Print the seconds that a new process's first sort takes, from the call until its result is ready."""

import sys
import time

import numpy as np

import poolalgo as pa

ITEMS = 2**22


def main() -> None:
    pa.configure()
    host = np.random.default_rng(0).integers(0, 2**32, ITEMS, "u4")
    with pa.Stream() as stream:
        keys, values = pa.asarray(host), pa.asarray(~host)
        stream.synchronize()
        start = time.perf_counter()
        result = pa.sort_by_key(keys, values)
        stream.synchronize()
        seconds = time.perf_counter() - start
        keys, values = pa.to_host(result)
    if not (np.array_equal(keys, np.sort(host)) and np.array_equal(values, ~keys)):
        sys.exit("the first sort gave a wrong result")
    print(seconds)


if __name__ == "__main__":
    main()
