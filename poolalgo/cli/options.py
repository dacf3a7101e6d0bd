"""Options that several commands have."""

import argparse
import os
from pathlib import Path

from poolalgo.errors import ArgumentError


def add_device(parser: argparse.ArgumentParser) -> None:
    def device(text: str) -> int | str:
        return int(text) if text.isdecimal() else text.lower()

    parser.add_argument("--device", type=device, metavar="D", help="a GPU's ordinal, or cpu (default: a GPU if any)")


def check_output(path: Path, *inputs: Path) -> None:
    """Refuse before the work, not after it."""
    if any(os.path.realpath(path) == os.path.realpath(other) for other in inputs):
        raise ArgumentError(f"writing {path} would replace another file of this command: choose another name")
    if path.is_dir():
        raise ArgumentError(f"cannot write {path}: it is a folder, so give a file's name")
    if not path.parent.is_dir():
        raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ArgumentError(f"cannot write {path}: permission denied")
