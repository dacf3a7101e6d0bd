"""Draw each row's speed against its peer's, on each card."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter


def draw(labels: Sequence[str], speeds: Mapping[str, Sequence[float]], path: Path) -> None:
    figure = Figure(figsize=(9, 1.2 + 0.16 * len(labels)), layout="constrained")
    axes, positions = figure.subplots(), range(len(labels))
    for (card, ratios), marker in zip(speeds.items(), cycle("ox+"), strict=False):
        axes.plot(ratios, positions, marker, markersize=5, label=card)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(positions, labels, fontsize=8)
    axes.set_ylim(len(labels), -1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
    axes.tick_params(labeltop=True)
    axes.set_xlabel("poolalgo's speed as a multiple of the peer's")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(speeds), frameon=False)
    figure.savefig(path, dpi=100)
