"""The `poolalgo` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from poolalgo.cli import demo, doctor, report, run
from poolalgo.errors import PoolalgoError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="poolalgo", description="GPU algorithms from one pool, with no host wait.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in {"demo": demo, "run": run, "report": report, "doctor": doctor}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(main=module.main)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        return options.main(options)
    except BrokenPipeError:  # Whoever read the output has seen enough. Python's last flush must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (PoolalgoError, OSError, MemoryError) as error:
        print(f"poolalgo: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
