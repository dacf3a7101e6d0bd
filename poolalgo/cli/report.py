"""Turn a trace from Pool.record() into one self-contained page, and print the advice."""

import argparse
from pathlib import Path

from poolalgo.cli.options import check_output
from poolalgo.diagnostics import report
from poolalgo.memory.advice import advice
from poolalgo.memory.trace import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, metavar="TRACE.json")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.html", help="default: the trace's name, with .html")


def main(options: argparse.Namespace) -> int:
    trace = load(options.trace)
    output = options.output or options.trace.with_suffix(".html")
    check_output(output, options.trace)
    report.write(trace, options.trace.name, output)
    print(f"wrote {output}\nto run with no growth: {advice(trace)}")
    return 0
