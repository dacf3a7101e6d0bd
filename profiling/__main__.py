"""Time poolalgo beside CUB, Thrust, CuPy, PyTorch and cuda.compute on the same data, and check every result."""

import argparse
import itertools
import json
import os
import re
import shlex
import sys
from pathlib import Path

from profiling import supervisor, table
from profiling.model import OURS, PEERS, Record
from profiling.rows import ROWS
from profiling.verdicts import depends_on_the_host, problems

ROWS_PER_JOB = 6


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m profiling", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="run the rows whose names match")
    parser.add_argument("--peers", default=",".join(PEERS), help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the full results here, after every row")
    parser.add_argument("--list", action="store_true", help="print the rows' names and stop")
    parser.add_argument("--jobs", type=int, help="processes that compile kernels ahead of the timing; 0 for none")
    parser.add_argument("--timeout", type=float, default=45, help="seconds a contender may take (default: 45)")
    parser.add_argument(
        "--processes", type=int, default=3, help="that each time the rows that depend on the host (default: 3)"
    )
    options = parser.parse_args()
    options.peers = [peer for peer in options.peers.split(",") if peer]
    if unknown := set(options.peers) - set(PEERS):
        parser.error(f"no peer named {', '.join(sorted(unknown))}; choose from {', '.join(PEERS)}")
    try:
        options.names = [name for name in ROWS if re.search(options.only, name)]
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    if not options.names:
        parser.error(f"no row matches {options.only!r}; --list shows them")
    if options.jobs is None:
        options.jobs = min(6, (os.cpu_count() or 1) // 2, len(options.names) // ROWS_PER_JOB)
    return options


def save(results: Record, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.tmp")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(path)


def main() -> int:
    """Fails if poolalgo was wrong or raised. A missed target is only reported."""
    options = parse()
    if options.list:
        print("\n".join(options.names))
        return 0
    records = supervisor.run(options.names, options.peers, jobs=options.jobs, timeout=options.timeout)
    machine = next(records)
    for error in machine["build_errors"]:
        print(error, file=sys.stderr)
    print(f"{machine['card']}, driver {machine['driver']}, copy {machine['copy_gb_per_s']:.0f} GB/s")
    print(table.LEGEND, table.HEADER, sep="\n", flush=True)
    results: Record = {"command": shlex.join(["python", "-m", "profiling", *sys.argv[1:]]), **machine, "rows": []}

    def show(row: Record) -> None:
        print("\n".join(table.lines(row)), flush=True)
        if options.json:
            save(results, options.json)

    for row in records:
        results["rows"].append(row)
        show(row)
    repeated = {row["name"]: row for row in results["rows"] if depends_on_the_host(row)}
    for processes in range(2, options.processes + 1) if repeated else ():
        print(f"The median of {processes} processes:")
        records = supervisor.run(list(repeated), options.peers, jobs=0, timeout=options.timeout)
        for again in itertools.islice(records, 1, None):
            repeated[again["name"]].setdefault("repeats", []).append(again)
            show(repeated[again["name"]])
    return int(any(OURS in problems(row) for row in results["rows"]))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except supervisor.WorkerLost as lost:
        sys.exit(f"could not start on the GPU: {lost}")
