"""Draw each row's speed against its peer's."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from profiling.verdicts import Verdict

MET, MISSED, NO_TARGET = "#2a78b5", "#d9662b", "#9aa0a6"
LEGEND = {MET: "target met", MISSED: "target missed", NO_TARGET: "no target"}


def _colour(verdict: Verdict) -> str:
    return NO_TARGET if verdict.target is None else MISSED if verdict.missed else MET


def draw(verdicts: Sequence[Verdict], card: str, path: Path) -> None:
    figure = Figure(figsize=(9, 1.6 + 0.19 * len(verdicts)), layout="constrained")
    axes = figure.subplots()
    for colour, label in LEGEND.items():
        if bars := {y: verdict.ratio - 1 for y, verdict in enumerate(verdicts) if _colour(verdict) == colour}:
            axes.barh(list(bars), list(bars.values()), left=1, height=0.7, color=colour, label=label)
    targets = {y: verdict.target for y, verdict in enumerate(verdicts) if verdict.target}
    axes.plot(list(targets.values()), list(targets), "k|", label="target")
    axes.axvline(1, color="black", linewidth=0.8)

    positions = range(len(verdicts))
    axes.set_yticks(positions, [f"{verdict.row} vs {verdict.peer}" for verdict in verdicts], fontsize=8)
    axes.secondary_yaxis("right").set_yticks(positions, [f"{verdict.ratio:.2f}" for verdict in verdicts], fontsize=8)
    axes.set_ylim(len(verdicts), -1)
    axes.use_sticky_edges = False
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
    axes.set_xlabel(f"poolalgo's speed as a multiple of the peer's, {card}")
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
