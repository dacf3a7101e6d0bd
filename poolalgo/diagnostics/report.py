"""A trace as one self-contained page, with no script."""

import os
import string
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from poolalgo.diagnostics import charts
from poolalgo.memory.advice import advice
from poolalgo.memory.sizes import format_size
from poolalgo.memory.trace import Trace

_ROWS_SHOWN = 8
_NUMBERS = frozenset({"Size", "Share", "Time", "Count", "Time lost"})


def write(trace: Trace, title: str, path: str | os.PathLike[str]) -> None:
    Path(path).write_text(page(trace, title), encoding="utf-8", errors="backslashreplace")


def page(trace: Trace, title: str) -> str:
    tags = charts.largest_tags(trace)
    named = tags[: len(charts.COLORS) - 1]
    legend = named if named == tags else [*named, f"{len(tags) - len(named):,} more"]
    where = "the host back end (NumPy)" if trace.device == "cpu" else f"GPU {trace.device}"
    template = string.Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    return template.substitute(
        title=escape(title),
        where=escape(f"{trace.seconds:,.3f} s of a pool on {where}"),
        figures="".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in _figures(trace).items()),
        advice=escape(advice(trace)),
        memory=_legend(legend) + charts.memory_over_time(trace, named),
        sizes=_legend(["cache hits", "misses"]) + charts.sizes(trace),
        **_tables(trace),
    )


def _figures(trace: Trace) -> dict[str, str]:
    count, hits = sum(entry.count for entry in trace.sizes), sum(entry.hits for entry in trace.sizes)
    return {
        "Peak in use": format_size(trace.peak),
        **({"Straight from RMM": format_size(trace.direct)} if trace.direct else {}),
        "Reserved": format_size(max((sample.reserved for sample in trace.timeline), default=0)),
        "Allocations": f"{count:,}",
        "Cache hits": _share(hits, count),
        "Times grown": f"{trace.growths:,}",
        "Waits": f"{sum(wait.count for wait in trace.waits):,}",
    }


def _tables(trace: Trace) -> dict[str, str]:
    holders = [(h.tag, h.stream, h.line, format_size(h.size), _share(h.size, trace.peak)) for h in trace.holders]
    growth = [(g.line, f"{g.time:,.4f} s", format_size(g.size)) for g in trace.growth]
    waits = [(w.call, w.line, f"{w.count:,}", f"{w.seconds * 1e3:,.3f} ms") for w in trace.waits]
    allocations = [
        (a.tag, a.stream, a.line, "hit" if a.hit else "miss", f"{a.time:,.4f} s", format_size(a.size))
        for a in reversed(trace.allocations)
    ]
    return {
        "holders": _table(("Tag", "Stream", "Line", "Size", "Share"), holders, "Nothing was in use."),
        "growth": _table(("Line", "Time", "Size"), growth, "The pool did not grow."),
        "waits": _table(("Call", "Line", "Count", "Time lost"), waits, "No wait was recorded."),
        "allocations": _table(("Tag", "Stream", "Line", "Cache", "Time", "Size"), allocations, "There were none."),
    }


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "none"


def _legend(names: Iterable[str]) -> str:
    pairs = zip(charts.COLORS, names, strict=False)
    return "<ul>" + "".join(f'<li><i style="background: {color}"></i>{escape(n)}</li>' for color, n in pairs) + "</ul>"


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]], when_empty: str) -> str:
    """The first rows, and the others folded away. An empty column is left out."""
    if not rows:
        return f"<p>{when_empty}</p>"
    filled = [index for index in range(len(heads)) if any(row[index] for row in rows)]
    classes = [' class="number"' if head in _NUMBERS else "" for head in heads]

    def line(cell: str, row: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{cell}{classes[i]}>{escape(row[i])}</{cell}>" for i in filled) + "</tr>\n"

    def table(rows: Sequence[Sequence[str]]) -> str:
        return f"<table>{line('th', heads)}{''.join(line('td', row) for row in rows)}</table>"

    rest = rows[_ROWS_SHOWN:]
    folded = f"<details><summary>{len(rest):,} more</summary>{table(rest)}</details>" if rest else ""
    return table(rows[:_ROWS_SHOWN]) + folded
