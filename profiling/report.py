"""Rewrite the results in docs/performance.md, and draw its chart, from the JSON of a run on each card."""

import argparse
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from profiling import chart
from profiling.model import OURS, Record
from profiling.table import microseconds
from profiling.verdicts import Verdict, problems, verdict, verdicts

START, END = "<!-- results -->", "<!-- /results -->"
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
LOSS = 0.95  # Closer than this, two runs of one contender may differ as much.

Line = tuple[str, list[Verdict | None]]  # A row's name, and its verdict on each card.


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def manner(result: Record) -> str:
    return " (waits)" if result["waits"] else "" if result["graph"] else " (eager)"


def label(line: Line) -> tuple[str, str]:
    """The row and its peer, or each card's."""
    found = [each for each in line[1] if each]
    peers = dict.fromkeys(each.peer + manner(each.theirs) for each in found)
    return f"`{line[0]}`{manner(found[0].ours)}", "; ".join(peers)


def speed(found: Verdict | None) -> str:
    if found is None:
        return ""
    return f"{found.ratio:.2f}" + (" ({:.2f} to {:.2f})".format(*found.spread) if found.spread else "")


class Report:
    def __init__(self, runs: Sequence[Record]) -> None:
        self.runs = runs
        self.cards = [run["card"].removeprefix("NVIDIA ").split()[0] for run in runs]
        named = [{row["name"]: row for row in run["rows"]} for run in runs]
        self.rows = {name: [rows.get(name, {}) for rows in named] for rows in named for name in rows}
        self.lines: list[Line] = [
            (name, [verdict(row, libraries) for row in rows])
            for name, rows in self.rows.items()
            for libraries in dict.fromkeys(libraries for row in rows for libraries in verdicts(row))
        ]

    def draw(self, path: Path) -> None:
        labels = [" vs ".join(label(line)).replace("`", "") for line in self.lines]
        columns = zip(*(found for _, found in self.lines), strict=True)
        ratios = ([each.ratio if each else math.nan for each in column] for column in columns)
        chart.draw(labels, dict(zip(self.cards, ratios, strict=True)), path)

    def render(self, picture: str) -> str:
        failures = [
            f"- `{name}`, {card}: {contender} gave no right result."
            for name, rows in self.rows.items()
            for card, row in zip(self.cards, rows, strict=True)
            for contender in problems(row)
        ]
        parts = [
            self._setting(),
            "### Where we lose",
            f"The rows in which poolalgo has less than {LOSS} times the speed of the fastest peer on some card.",
            self._losses(),
            "\n".join(failures),
            "### Every row",
            f"![poolalgo's speed as a multiple of each peer's]({picture})",
            self._every_row(),
            "### Costs of poolalgo's own",
            self._figures(),
        ]
        return "\n\n".join(filter(None, parts))

    def _setting(self) -> str:
        def describe(run: Record) -> dict[str, str]:
            return {
                "Card": f"{run['card']}, driver {run['driver']}",
                "Copy bandwidth": f"{run['copy_gb_per_s']:,.0f} GB/s, read plus written",
                "Measured": run["date"],
                "Versions": ", ".join(f"{name} {version}" for name, version in run["versions"].items()),
            }

        cards = [describe(run) for run in self.runs]
        return markdown_table(("", *self.cards), ([key, *(card[key] for card in cards)] for key in cards[0]))

    def _losses(self) -> str:
        lines = [(name, [verdict(row) for row in rows]) for name, rows in self.rows.items()]
        lost = [line for line in lines if any(each and each.ratio < LOSS for each in line[1])]
        return markdown_table(("Row", "Peer", *self.cards), ([*label(line), *map(speed, line[1])] for line in lost))

    def _every_row(self) -> str:
        def cells(run: Record, row: Record, found: Verdict | None) -> tuple[str, str]:
            if found is None:
                return "", ""
            time, moved = found.ours["us"], row["bytes_moved"]
            share = moved / time / 1000 / run["copy_gb_per_s"] if moved else 0
            return microseconds(time) + f" ({share:.0%})" * (share >= 0.1), speed(found)

        header = ["Row", "Peer", *(f"{card}: {what}" for card in self.cards for what in (f"{OURS}'s time", "speed"))]
        table = []
        for line in self.lines:
            cards = zip(self.runs, self.rows[line[0]], line[1], strict=True)
            table.append([*label(line), *(cell for card in cards for cell in cells(*card))])
        return markdown_table(header, table)

    def _figures(self) -> str:
        cards = [{each["name"]: each for row in run["rows"] for each in row.get("figures", ())} for run in self.runs]
        units = {name: each["unit"] for card in cards for name, each in card.items()}
        table = (
            [f"`{name}`", *(f"{card[name]['value']:.3g}" if name in card else "" for card in cards), unit]
            for name, unit in units.items()
        )
        return markdown_table(("Figure", *self.cards, "Unit"), table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m profiling.report", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="what `python -m profiling --json` wrote on each card")
    parser.add_argument("--page", type=Path, default=PAGE, help="default: docs/performance.md")
    options = parser.parse_args()
    try:
        runs, page = [json.loads(path.read_text()) for path in options.results], options.page.read_text()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    before, _, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not end:
        parser.error(f"{options.page} needs a line {START} and, after it, a line {END}")
    report, picture = Report(runs), options.page.with_suffix(".png")
    report.draw(picture)
    options.page.write_text(f"{before}{START}\n{report.render(picture.name)}\n{END}{after}")


if __name__ == "__main__":
    main()
