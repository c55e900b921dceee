"""What an import and a conversion have in common: where they write, and how they report."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from actfeed_storage.base.arguments import listing
from actfeed_storage.io.locations import Location
from actfeed_storage.write.bulk import ALONE, Job, Team, write_job
from actfeed_storage.write.names import Names
from actfeed_storage.write.rows import WriteOptions

Progress = Callable[[int, int], None]
"""Takes the work done and the total."""


@contextmanager
def _unwatched(label: str) -> Iterator[Progress]:
    yield lambda done, total: None


@dataclass(frozen=True)
class Task:
    root: Location
    options: WriteOptions = field(default_factory=WriteOptions)
    overwrite: bool = False
    team: Team = ALONE
    stage: Callable[[str], AbstractContextManager[Progress]] = _unwatched
    """Entered with a label for each long stage."""
    note: Callable[[str], None] = lambda message: None
    """Told of whatever the new store lacks, or names differently."""

    def note_renamed(self, names: Mapping[str, str]) -> None:
        for theirs, ours in names.items():
            if theirs != ours:
                self.note(f"{theirs!r} is stored as {ours!r}")

    def write(self, job: Job, provenance: Mapping[str, Any], names: Names) -> None:
        """`names` are those of the values of the job's columns."""
        # Other tools put NaN and Infinity in attributes, but JSON has no such numbers.
        spelled = json.loads(json.dumps(dict(provenance)), parse_constant=str)
        if changed := [k for k, v in provenance.items() if json.dumps(v) != json.dumps(spelled[k])]:
            self.note(f"NaN and infinity become text in the provenance's {listing(changed)}")
        options = replace(
            self.options, provenance={**spelled, **self.options.provenance}, names=names
        )
        with self.stage("Writing") as progress:
            write_job(
                self.root, job, options, overwrite=self.overwrite, team=self.team, progress=progress
            )
