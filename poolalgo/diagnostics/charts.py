"""A trace's charts, as SVG. No name from the trace goes in them: the page shows those, as text."""

import collections
import contextlib
import io
from collections.abc import Iterator
from typing import Any

from poolalgo.extras import require
from poolalgo.memory.sizes import format_size
from poolalgo.memory.trace import Trace

COLORS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee7733", "#bbbbbb")
INK = "#222222"
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "poolalgo"}


@contextlib.contextmanager
def _own_style() -> Iterator[None]:
    """Whatever the user's matplotlibrc, or the script under `poolalgo run`, has set."""
    with require("matplotlib.style", "report").context(["default", _STYLE]):
        yield


def largest_tags(trace: Trace) -> list[str]:
    highest: collections.Counter[str] = collections.Counter()
    for sample in trace.timeline:
        highest |= collections.Counter(sample.by_tag)
    return [tag for tag, _ in highest.most_common()]


@_own_style()
def memory_over_time(trace: Trace, tags: list[str]) -> str:
    """Each of `tags` in its colour, and all others in the next."""
    axes = _axes(3.0)
    times = [sample.time for sample in trace.timeline]
    scale, unit = _unit(trace.peak)
    layers = [[sample.by_tag.get(tag, 0) / scale for sample in trace.timeline] for tag in tags]
    layers.append([sum(n for tag, n in s.by_tag.items() if tag not in tags) / scale for s in trace.timeline])
    axes.stackplot(times, layers, colors=COLORS, step="post", linewidth=0)
    reserved = [sample.reserved / scale for sample in trace.timeline]
    axes.step(times, reserved, where="post", color=INK, linestyle="--", linewidth=1)
    axes.plot([trace.peak_time], [trace.peak / scale], "o", color=INK, markersize=4, clip_on=False)
    # A large pool that is nearly empty must not flatten what is in use.
    top = max(trace.peak / scale, min(max(reserved, default=0), 2 * trace.peak / scale)) or 1
    axes.set(xlabel="seconds", ylabel=unit, xlim=(0, trace.seconds or 1), ylim=(0, 1.08 * top))
    return _svg(axes)


@_own_style()
def sizes(trace: Trace) -> str:
    """Cache hits and misses for each power of two."""
    hits: collections.Counter[int] = collections.Counter()
    counts: collections.Counter[int] = collections.Counter()
    for entry in trace.sizes:
        power = max(entry.size - 1, 0).bit_length()
        hits[power] += entry.hits
        counts[power] += entry.count
    powers = range(min(counts, default=8), max(counts, default=8) + 1)
    axes = _axes(2.2)
    axes.bar(powers, [hits[p] for p in powers], color=COLORS[0])
    axes.bar(powers, [counts[p] - hits[p] for p in powers], bottom=[hits[p] for p in powers], color=COLORS[1])
    ticks = powers[:: len(powers) // 12 + 1]
    axes.set_xticks(ticks, [format_size(1 << power) for power in ticks])
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="size, up to", ylabel="allocations", ylim=(0, 1.08 * max([1, *counts.values()])))
    return _svg(axes)


def _unit(size: int) -> tuple[int, str]:
    scale = 1 << max(size.bit_length() - 1, 0) // 10 * 10
    return scale, format_size(scale).split()[1]


def _axes(height: float) -> Any:
    axes = require("matplotlib.figure", "report").Figure(figsize=(10, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Any) -> str:
    text = io.StringIO()
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "<svg" + text.getvalue().partition("<svg")[2]
