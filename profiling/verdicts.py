"""Judge the records of a run against their targets."""

from dataclasses import dataclass

from profiling.model import OURS, Record, family


@dataclass(frozen=True)
class Verdict:
    """poolalgo against the fastest right peer that a target names."""

    row: str
    peer: str
    ours_us: float
    peer_us: float
    target: float | None

    @property
    def ratio(self) -> float:
        return self.peer_us / self.ours_us

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio < self.target


def times(row: Record) -> dict[str, float]:
    """Only contenders whose result was right have a time."""
    return {name: result["us"] for name, result in row.get("contenders", {}).items() if "us" in result}


def verdicts(row: Record) -> list[Verdict]:
    """One for each peer that decides a target. Where it decides several, the highest stands."""
    peers = times(row)
    if (ours := peers.pop(OURS, None)) is None:
        return []
    found: dict[str, Verdict] = {}
    for libraries, target in sorted(row["targets"].items(), key=lambda item: -(item[1] or 0)):
        named = [name for name in peers if {name, family(name)} & set(libraries.split("|"))]
        if named:
            peer = min(named, key=peers.__getitem__)
            found.setdefault(peer, Verdict(row["name"], peer, ours, peers[peer], target))
    return list(found.values())


def problems(row: Record) -> dict[str, str]:
    """One line for each contender that failed or was wrong. A row that could not run counts against poolalgo."""
    found = {}
    for name, result in row.get("contenders", {OURS: row}).items():
        if "wrong" in result:
            found[name] = f"WRONG: {result['wrong']}"
        elif "error" in result:
            found[name] = f"ERROR: {' '.join(result['error'].split())}"
    return found


def figure_missed(figure: Record) -> bool:
    return bool(figure["value"] > figure["at_most"])
