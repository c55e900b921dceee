"""The figures of a run: saved, printed, and set against the targets."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.harness import Samples
from benchmarks.report import Result, at_least

OURS, IN_RAM = "actfeed", "index_select in RAM"

_NOTES = """\
Mixing is the number of distinct stretches of 1,024 stored rows in a batch. Every copy is in the
same order: a copy that is shuffled beforehand mixes better, for another pass over the data.
Memory is the peak PSS of the process tree. It counts file pages that are mapped, which the kernel
can take back, and not those that are only cached. Warm data is in the page cache."""


@dataclass(frozen=True)
class Figure:
    peer: str
    setup: str
    width: int
    cold: bool
    options: dict[str, Any]
    speed: Samples
    mixing: Samples
    memory: Samples

    @property
    def name(self) -> str:
        return f"{self.peer}, {self.setup}" if self.setup else self.peer


@dataclass(frozen=True)
class Run:
    settings: dict[str, Any]
    figures: list[Figure]
    skipped: dict[str, str]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        for figure in saved["figures"]:
            figure.update({key: Samples(**figure[key]) for key in ("speed", "mixing", "memory")})
        return cls(saved["settings"], [Figure(**f) for f in saved["figures"]], saved["skipped"])

    def cases(self) -> dict[str, list[Figure]]:
        """The figures that compare with each other, fastest first, under their title."""
        cases: dict[str, list[Figure]] = {}
        for figure in sorted(self.figures, key=lambda f: (f.cold, f.width, -f.speed.median)):
            title = f"{'cold' if figure.cold else 'warm'}, d={figure.width}"
            cases.setdefault(title, []).append(figure)
        return cases


def show_figures(run: Run) -> None:
    console = Console()
    console.width = console.width if console.is_terminal else 200
    for title, figures in run.cases().items():
        table = Table(title, "GB/s", "Mixing", "Peak GB", "Options", box=None)
        for figure in figures:
            counts = figure.mixing.values
            mixing = f"{figure.mixing.median:,.0f} ({min(counts):,.0f} to {max(counts):,.0f})"
            options = " ".join(
                f"{key}={value}" for key, value in figure.options.items() if value is not None
            )
            cells = (figure.name, str(figure.speed), mixing, str(figure.memory), options)
            table.add_row(*map(Text, cells))
        console.print(table, "")
    print(_NOTES, *(f"Skipped {name}: {why}" for name, why in run.skipped.items()), "", sep="\n")


def ratios(run: Run) -> list[Result]:
    """actfeed against the fastest peer on disk; cold, of those that mix at least half as well."""
    results = []
    for title, figures in run.cases().items():
        ours = next((figure for figure in figures if figure.peer == OURS), None)
        if ours is None:
            continue
        least, target, which = (
            (ours.mixing.median / 2, 4, "with half the mixing")
            if ours.cold
            else (0, 1.5 if ours.width < 4096 else 1.2, "on disk")
        )
        peers = [f for f in figures if f.peer not in (OURS, IN_RAM) and f.mixing.median >= least]
        if peers:
            ratio = ours.speed.median / peers[0].speed.median
            detail = f"{ours.speed} / {peers[0].speed} GB/s: {peers[0].name}"
            results.append(at_least(f"{title}: / the fastest peer {which}", ratio, target, detail))
    return results
