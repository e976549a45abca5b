"""The raw results: a file of JSON lines that only grows, so that a comparison can be made in slices.

Every line has "format". A line with "setup" describes the build, machine and settings of the runs that carry
its "id". A line with "run" is one measurement.
"""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .catalog import HIGHER_IS_BETTER, Row

FORMAT = 1


class ComparisonError(Exception):
    """Something that the user can put right."""


@dataclass(frozen=True)
class Run:
    row: str
    contender: str
    repeat: int
    count: int
    figures: dict[str, float] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class Spread:
    median: float
    least: float
    most: float
    runs: int


class Results:
    """The runs of one setup. Those of other setups stay in the file, and never mix with these."""

    def __init__(self, path: Path, wanted: tuple[str, dict[str, str]] | None = None) -> None:
        """Loads the runs of the wanted identity and setup, or else those of the setup that was used last."""
        self.path = path
        lines = _read(path)
        setups = {line["id"]: line["setup"] for line in lines if "setup" in line}
        if not wanted and not lines:
            raise ComparisonError(f"{path} holds no results yet")
        self.identity: str = wanted[0] if wanted else lines[-1]["id"]
        if wanted and self.identity not in setups:
            setups[self.identity] = wanted[1]
            self._append({"setup": wanted[1]})
        self.setup: dict[str, str] = setups[self.identity]
        self._runs: dict[tuple[str, str], dict[int, Run]] = {}
        for line in lines:
            if line["id"] == self.identity and "run" in line:
                self._keep(Run(**line["run"]))

    def add(self, run: Run) -> None:
        self._append({"run": asdict(run)})
        self._keep(run)

    def runs(self, row: str, contender: str) -> dict[int, Run]:
        """By their repeat."""
        return self._runs.get((row, contender), {})

    def failures(self) -> list[Run]:
        return [run for runs in self._runs.values() for run in runs.values() if run.error]

    def spread(self, row: str, contender: str, key: str) -> Spread | None:
        values = [run.figures[key] for run in self.runs(row, contender).values() if key in run.figures]
        return Spread(statistics.median(values), min(values), max(values), len(values)) if values else None

    def best_peer(self, row: Row, key: str) -> tuple[str, Spread] | None:
        measured = [(peer, spread) for peer in row.peers if (spread := self.spread(row.name, peer, key))]
        choose = max if key in HIGHER_IS_BETTER else min
        return choose(measured, key=lambda entry: entry[1].median) if measured else None

    def paired_ratio(self, row: str, contender: str, rival: str, key: str) -> float | None:
        """The median ratio between runs of one repeat, which a machine's drifting speed disturbs less."""
        theirs = self.runs(row, rival)
        ratios = [
            run.figures[key] / theirs[repeat].figures[key]
            for repeat, run in self.runs(row, contender).items()
            if key in run.figures and repeat in theirs and theirs[repeat].figures.get(key)
        ]
        return statistics.median(ratios) if ratios else None

    def _keep(self, run: Run) -> None:
        self._runs.setdefault((run.row, run.contender), {})[run.repeat] = run

    def _append(self, content: dict[str, object]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format": FORMAT, "id": self.identity, **content}) + "\n")


def _read(path: Path) -> list[dict[str, Any]]:
    lines = []
    for number, text in enumerate(path.read_text("utf-8-sig").splitlines() if path.exists() else [], 1):
        if not text.strip():
            continue
        try:
            line = json.loads(text)
            found = line["format"]
        except (ValueError, KeyError, TypeError):
            raise ComparisonError(f"{path}, line {number}: not a result; remove that line") from None
        if found != FORMAT:
            raise ComparisonError(f"{path}, line {number}: format {found!r}, and this program reads {FORMAT}")
        lines.append(line)
    return lines
