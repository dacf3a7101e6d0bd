"""The plain table that a run prints."""

from profiling.model import OURS, Record
from profiling.verdicts import figure_missed, problems, verdicts

NAME = 25
HEADER = f"{'row':<{NAME}} {'ours us':>7} {'peer':<12} {'peer us':>7} {'ratio':>6} {'goal':>4} waits"
LEGEND = "ratio: our speed over the peer's; waits: the peer does; !name: it failed or was wrong (see the JSON)"


def microseconds(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def lines(row: Record) -> list[str]:
    name = f"{row['name']:<{NAME}}"
    failed = problems(row)
    if OURS in failed:
        return [f"{name} {failed[OURS][:48]}"]
    if "figures" in row:
        return [
            f"{figure['name']:<{NAME}} {figure['value']:>7.3g} {figure['unit']}, at most {figure['at_most']:g}"
            + " MISS" * figure_missed(figure)
            for figure in row["figures"]
        ]
    result = [
        f"{name} {microseconds(each.ours['us']):>7} {each.peer:<12} {microseconds(each.theirs['us']):>7}"
        f" {each.ratio:>6.2f} {each.target or '-':>4} {'yes' if each.theirs['waits'] else 'no'}" + " MISS" * each.missed
        for each in verdicts(row).values()
    ] or [f"{name} {microseconds(row['contenders'][OURS]['us']):>7} (no peer)"]
    result[0] += " WE-WAIT" * row["contenders"][OURS]["waits"] + "".join(f" !{peer}" for peer in failed)
    return result
