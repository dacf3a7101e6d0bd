"""Compare poolalgo with its peers in the records of a run."""

from dataclasses import dataclass, replace

from profiling.model import OURS, Record, family


@dataclass(frozen=True)
class Verdict:
    """poolalgo against the fastest right peer that a target names."""

    peer: str
    ours: Record
    theirs: Record
    target: float | None
    spread: tuple[float, float] | None = None  # The least and the greatest ratio, if several processes ran the row.

    @property
    def ratio(self) -> float:
        return float(self.theirs["us"] / self.ours["us"])

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio < self.target


def _runs(row: Record) -> list[Record]:
    """The contenders' results in each process. A row that could not run counts against poolalgo."""
    return [run.get("contenders", {OURS: run}) for run in (row, *row.get("repeats", ()))]


def verdict(row: Record, libraries: str | None = None) -> Verdict | None:
    """Against the fastest of those, or of all, in the process with the median ratio. Only right results have times."""
    found = []
    for run in _runs(row):
        timed = {name: result for name, result in run.items() if "us" in result}
        ours = timed.pop(OURS, None)
        named = [name for name in timed if libraries is None or {name, family(name)} & set(libraries.split("|"))]
        if ours and named:
            peer = min(named, key=lambda name: timed[name]["us"])
            found.append(Verdict(peer, ours, timed[peer], row["targets"].get(libraries)))
    if len(found) < 2:
        return next(iter(found), None)
    found.sort(key=lambda each: each.ratio)
    return replace(found[(len(found) - 1) // 2], spread=(found[0].ratio, found[-1].ratio))


def verdicts(row: Record) -> dict[str, Verdict]:
    """For the libraries of each target. Where one peer decides several, the highest stands."""
    found: dict[str, Verdict] = {}
    for libraries, _ in sorted(row.get("targets", {}).items(), key=lambda item: -(item[1] or 0)):
        if (new := verdict(row, libraries)) and all(new.peer != old.peer for old in found.values()):
            found[libraries] = new
    return found


def depends_on_the_host(row: Record) -> bool:
    return any(not (each.ours["graph"] and each.theirs["graph"]) for each in verdicts(row).values())


def problems(row: Record) -> dict[str, str]:
    """One line for each contender that failed or was wrong."""
    found = {}
    for run in _runs(row):
        for name, result in run.items():
            if "wrong" in result:
                found[name] = f"WRONG: {result['wrong']}"
            elif "error" in result:
                found[name] = f"ERROR: {' '.join(result['error'].split())}"
    return found


def figure_missed(figure: Record) -> bool:
    return bool(figure["value"] > figure["at_most"])
