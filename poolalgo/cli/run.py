"""Run an unchanged Python script in a pool, then print the lines that waited and the pool's stats."""

import argparse
import collections
import contextlib
import dataclasses
import linecache
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

import poolalgo as pa
from poolalgo.cli.options import add_device, check_output
from poolalgo.diagnostics import report
from poolalgo.diagnostics.audit import HOST_NOTE, Finding
from poolalgo.diagnostics.cuda_calls import FIRST_USE
from poolalgo.diagnostics.hints import hints
from poolalgo.errors import ArgumentError, PoolalgoError
from poolalgo.extras import require
from poolalgo.memory.advice import advice
from poolalgo.memory.pool import configure
from poolalgo.memory.trace import Wait, save

MAX_LINES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", metavar="S", help="a fixed pool, such as 2GiB or 50%%; default: one that grows")
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="also write the report")
    parser.add_argument("--trace", type=Path, metavar="FILE.json", help="also save the trace")
    add_device(parser)
    # One list, since argparse would swallow a "--" between a script and separate arguments.
    parser.add_argument("script", nargs=argparse.PARSER, metavar="script.py", help="the script, and its own arguments")


class _Watch:
    """Audits the run and records its pool. A script that calls `configure` itself gets its own pool instead."""

    def __init__(self, size: str | None, device: int | str | None, lines: bool) -> None:
        self.audits: list[pa.Audit] = []
        self.stack = contextlib.ExitStack()
        self._size, self._device, self._lines = size, device, lines
        self._open_ours()

    def _open_ours(self) -> None:
        self.ours = configure(self._size, device=self._device)
        self._start(self.ours)

    def _start(self, pool: pa.Pool) -> None:
        self.stack.close()
        self.audits.append(self.stack.enter_context(pa.audit()))
        self.pool, self.recording = pool, self.stack.enter_context(pool.record(lines=self._lines))

    def configure(self, *arguments: Any, **options: Any) -> pa.Pool:
        if self.pool is self.ours:
            self.stack.close()  # Closing our pool is no wait of the script's.
            self.ours.close()
        options.setdefault("device", self.ours.device)
        try:
            pool = configure(*arguments, **options)
        except Exception:
            if self.pool is self.ours:  # The script may go on, and must not do so unwatched.
                self._open_ours()
            raise
        self._start(pool)
        return pool


def main(options: argparse.Namespace) -> int:
    name, *arguments = options.script
    if name == "--" and arguments:  # The end of our own options, which older Pythons leave in.
        name, *arguments = arguments
    script = Path(name)
    if not script.is_file():
        raise ArgumentError(f"cannot run {script}: {'it is not a' if script.exists() else 'there is no such'} file")
    # Absolute, since the script may change the working directory.
    page, trace_file = (path and path.absolute() for path in (options.report, options.trace))
    outputs = [path for path in (page, trace_file) if path]
    for index, path in enumerate(outputs):
        check_output(path, script, *outputs[:index])
    if page:
        require("matplotlib", "report")

    watch = _Watch(options.size, options.device, lines=bool(outputs))
    pa.configure = watch.configure
    try:
        code, _remains = _execute(script, arguments)
    finally:
        pa.configure = configure
    try:
        watch.stack.close()
        _conclude(watch, script.name, page, trace_file)
    except (PoolalgoError, OSError) as error:
        print(f"poolalgo: {error}", file=sys.stderr)
        return code or 1
    return code


def _execute(script: Path, arguments: list[str]) -> tuple[int, object]:
    """Run it as `python script.py` would. Returns its exit code, and what keeps its arrays alive for the stats."""
    path = str(script.absolute())
    sys.argv = [path, *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        return 0, runpy.run_path(path, run_name="__main__")
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0, ending
        print(ending.code, file=sys.stderr)
        return 1, ending
    except BaseException as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1, error


def _conclude(watch: _Watch, title: str, page: Path | None, trace_file: Path | None) -> None:
    waits = [finding for audit in watch.audits for finding in audit.waits]
    loads = sum(finding.count for finding in waits if FIRST_USE in finding.call)
    waits = sorted((finding for finding in waits if FIRST_USE not in finding.call), key=lambda wait: -wait.seconds)
    allocations = [finding for audit in watch.audits for finding in audit.driver_allocations]
    trace = dataclasses.replace(
        watch.recording._trace(), waits=[Wait(w.call, f"{w.file}:{w.line}", w.count, w.seconds) for w in waits]
    )
    with_gradients = {line for audit in watch.audits for line in audit._with_gradients}
    lines = ["", *_by_line("Lines that waited", waits, with_gradients)]
    lines += _by_line("Lines that allocated or freed in the driver", allocations, None)
    if loads:
        lines.append(f"Kernels loaded, each once and with a possible wait: {loads:,}")
    if not watch.audits[-1].sees_all_libraries:
        lines.append(HOST_NOTE)
    if watch.pool is not watch.ours:
        lines.append("The script configured a pool of its own, and the figures below are that pool's.")
    if (stats := watch.pool.stats()).allocations:
        lines += ["", str(stats), "", f"to run with no growth: {advice(trace)}"]
    else:
        lines += ["", "Nothing was allocated from the pool."]
    print("\n".join(lines), file=sys.stderr)  # The script's own output stays as it was.
    if trace_file:
        save(trace, trace_file)
    if page:
        report.write(trace, title, page)
    for path in filter(None, (trace_file, page)):
        print(f"wrote {path}", file=sys.stderr)


def _by_line(title: str, findings: list[Finding], with_gradients: set[tuple[str, int]] | None) -> list[str]:
    """With hints, unless `with_gradients` is None."""
    places = collections.defaultdict(list)
    for finding in findings:
        places[finding.file, finding.line].append(finding)
    costliest = sorted(places, key=lambda place: -sum(finding.seconds for finding in places[place]))
    lines = [f"{title}: {len(places) or 'none'}"]
    for file, number in costliest[:MAX_LINES]:
        source, found = linecache.getline(file, number).strip(), places[file, number]
        lines.append(f"  {file}:{number}: {source}")
        lines += (f"      {finding.call}, {finding.count:,} x, {finding.seconds * 1e3:,.3f} ms" for finding in found)
        if with_gradients is not None:
            advised = hints(source, [finding.call for finding in found], (file, number) in with_gradients)
            lines += (f"      instead: {hint}" for hint in advised)
    if len(places) > MAX_LINES:
        lines.append(f"  and {len(places) - MAX_LINES:,} cheaper ones")
    return lines
