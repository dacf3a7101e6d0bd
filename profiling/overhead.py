"""What the hooks for diagnostics cost a small algorithm call: switched off, and switched on."""

import argparse
import ast
import inspect
import json
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np

import poolalgo as pa
from poolalgo.backends import observers
from poolalgo.diagnostics import ranges
from poolalgo.dispatch.call import Call
from poolalgo.memory.cache import Cache

ITEMS = 1000
CALLS = 50  # Too few to fill the driver's queue, so that only the host's time counts.
TARGET = 0.03
BYPASSED, OFF = "bypassed", "off"


class _WithoutHooks(ast.NodeTransformer):
    def visit_If(self, node: ast.If) -> ast.AST:
        return ast.Pass() if ast.unparse(node.test).startswith("observers.active") else self.generic_visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        node.values = [value for value in node.values if ast.unparse(value) != "not observers.active"]
        return self.generic_visit(node)


def without_hooks(method: Callable[..., Any]) -> Callable[..., Any]:
    """The same method, compiled again with no test of `observers.active`."""
    tree = _WithoutHooks().visit(ast.parse(textwrap.dedent(inspect.getsource(method))))
    if "observers" in ast.unparse(tree):
        raise RuntimeError(f"{method.__qualname__} has a hook of another form: update this benchmark")
    made: dict[str, Any] = {}
    exec(compile(ast.fix_missing_locations(tree), "<without hooks>", "exec"), method.__globals__, made)
    return made[method.__name__]


def bypassing() -> Callable[[], AbstractContextManager[Any]]:
    """Takes out every hook that a warm call passes."""
    cache_methods = {name: without_hooks(getattr(Cache, name)) for name in ("allocate", "collect")}
    run = without_hooks(Call.run)

    @contextmanager
    def bypassed() -> Iterator[None]:
        with mock.patch.multiple(Cache, **cache_methods), mock.patch.object(Call, "run", run):
            yield

    return bypassed


def measure(call: Callable[[], object], modes: dict[str, Callable[[], Any]], rounds: int) -> dict[str, Any]:
    """The modes take turns, and each is compared with the bypassed call of the same round, so that drift cancels."""
    stream, random = pa.current_stream(), np.random.default_rng(0)
    times: dict[str, list[float]] = {name: [] for name in modes}
    for _ in range(rounds):
        for name in random.permutation(list(modes)):
            with modes[name]():
                for _ in range(CALLS // 2):  # Python has to specialize the swapped methods again.
                    call()
                stream.synchronize()
                start = time.perf_counter()
                for _ in range(CALLS):
                    call()
                times[name].append((time.perf_counter() - start) / CALLS * 1e6)
    costs = {name: median(np.divide(times[name], times[BYPASSED])) - 1 for name in modes if name != BYPASSED}
    return {"microseconds": median(times[BYPASSED]), "cost": costs}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m profiling.overhead", description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    options = parser.parse_args()
    if observers.active:
        parser.error("something is listening already: run without a profiler and without POOLALGO_NVTX")

    pool = pa.configure("64MiB")
    x = pa.asarray(np.random.default_rng(0).random(ITEMS, np.float32))
    calls = {
        "transform": lambda: pa.transform(lambda x: x + 1, x),
        "select": lambda: pa.select(x, lambda x: x < 0.5),
        "sort": lambda: pa.sort(x),
    }
    always = {BYPASSED: bypassing(), OFF: nullcontext}
    listening = {
        "nvtx": lambda: observers.listening(ranges.Ranges()),
        "record": pool.record,
        "record lines": lambda: pool.record(lines=True),
        "audit": pa.audit,
    }
    # "Off" is measured first and alone: CUPTI may leave the driver slower once it has been loaded.
    results = {name: measure(call, always, options.rounds) for name, call in calls.items()}
    for name, call in calls.items():
        on = measure(call, {BYPASSED: always[BYPASSED], **listening}, max(options.rounds // 10, 1))
        results[name]["cost"] |= on["cost"]

    print(f"Host time of a call on {ITEMS:,} items, device {pool.device}: with the hooks taken out, and what they add")
    print(f"{'':<10}{BYPASSED:>13}" + "".join(f"{name:>14}" for name in (OFF, *listening)))
    for name, result in results.items():
        print(
            f"{name:<10}{result['microseconds']:>10.1f} us" + "".join(f"{c:>+14.1%}" for c in result["cost"].values())
        )
    worst = max(result["cost"][OFF] for result in results.values())
    print(f"Switched off they add at most {worst:+.1%}; the target is under {TARGET:.0%}.")
    if options.json:
        options.json.write_text(json.dumps({"device": pool.device, "items": ITEMS, "calls": results}, indent=1) + "\n")
    return int(worst >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
