"""Writes a job of known size from one rank or many, and resumes it under any number of them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from actfeed_proto.errors import MismatchError, StoreExistsError
from actfeed_proto.spelling import option
from actfeed_storage.format.manifest import ITEM_ENDS, Manifest
from actfeed_storage.write.background import BackgroundWriter
from actfeed_storage.write.committer import Committer
from actfeed_storage.write.folder import FolderSink
from actfeed_storage.write.job import Job, JobReader, describe, differences
from actfeed_storage.write.metadata import existing_manifest
from actfeed_storage.write.rounds import CommitSchedule, Rounds
from actfeed_storage.write.rows import WriteOptions, checked_rows, with_layout
from actfeed_storage.write.shards import write_array
from actfeed_storage.write.sink import Sink
from actfeed_storage.write.team import ALONE, Team, together
from actfeed_storage.write.unused import warn_unused

__all__ = ["ALONE", "Job", "Team", "has_rows_to_write", "write_job"]


def write_job(
    path: str | Path,
    job: Job,
    options: WriteOptions,
    *,
    overwrite: bool = False,
    team: Team = ALONE,
    progress: Callable[[int, int], None] | None = None,
) -> int:
    """Write `job` to the store at `path`, or the rest of it. Returns the store's rows.

    Every rank of `team` makes the same call. `progress` gets the rows done over all ranks, which
    is an estimate within a round, and the total.
    """
    sink = FolderSink(path)
    described, *others = together(team, lambda: describe(job, options))
    for rank, other in enumerate(others, 1):
        if found := differences(other, described):
            raise MismatchError(
                f"rank {rank} has another job than rank 0 ({found}); give all the same arguments"
            )
    report = progress or (lambda done, total: None)
    schedule: CommitSchedule | None = None

    def prepare() -> tuple[Manifest, str] | None:
        """None if the job is finished. That store is not claimed, since it may be read-only."""
        nonlocal schedule
        existing = None if overwrite else existing_manifest(sink)
        if existing and _is_finished(existing, described):
            warn_unused(sink.files.location, options, existing)
            return None
        vet = partial(_refuse_another, sink, described)
        committer = Committer(sink, "w" if overwrite else "a", vet, options.provenance)
        stack.callback(committer.close)
        committer.change(job=described, finished=False)
        report(committer.rows, job.rows)
        _lay_out(sink, committer, job, reader, options)
        schedule = stack.enter_context(closing(CommitSchedule(sink, committer, job)))
        return committer.manifest, committer.token

    with ExitStack() as stack:
        reader = stack.enter_context(closing(JobReader(job)))
        if prepared := together(team, lambda: None if team.rank else prepare())[0]:
            manifest, token = prepared
            together(team, lambda: sink.join(token))
            writer = stack.enter_context(closing(BackgroundWriter(sink, manifest, options)))
            Rounds(job, manifest, team, reader, writer, schedule, report).run()
    report(job.rows, job.rows)
    return job.rows


def has_rows_to_write(path: str | Path, job: Job, options: WriteOptions) -> bool:
    """False if `write_job`, without `overwrite`, would find the store finished or refuse it."""
    existing, described = existing_manifest(FolderSink(path)), describe(job, options)
    if existing is None or not existing.commits:
        return True
    return existing.job == described and not _is_finished(existing, described)


def _is_finished(manifest: Manifest, described: Mapping[str, Any]) -> bool:
    # The rows are compared too, because a Writer can mark a store finished part way through a job.
    whole = manifest.head.rows == described["rows"]
    return bool(whole and manifest.finished and manifest.job == described)


def _refuse_another(sink: Sink, described: Mapping[str, Any], existing: Manifest) -> None:
    if existing.job != described:
        found = existing.job and differences(existing.job, described)
        raise StoreExistsError(
            f"{sink.files.location} already holds {existing.head.rows:,} rows written "
            + (f"with other settings ({found})" if found else "in another way")
            + f"; choose another path, or replace it with {option('overwrite=True')}"
        )


def _lay_out(
    sink: Sink, committer: Committer, job: Job, reader: JobReader, options: WriteOptions
) -> None:
    manifest = committer.manifest
    if is_new := job.rows and not manifest.arrays:
        # The first batch fixes the layout, and is then written like any other.
        reader.seek(0, job.rows)
        first = checked_rows(reader.peek(), manifest, options, 0)
        manifest = with_layout(manifest, first, options, job.rows)
    warn_unused(sink.files.location, options, manifest)
    if is_new:
        committer.lay_out(manifest)
    if job.item_ends is not None and len(job.item_ends):
        # All are written at once: each commit says how many of them count.
        if not manifest.head.items:
            committer.create(ITEM_ENDS)
        write_array(sink, manifest, ITEM_ENDS, [np.ascontiguousarray(job.item_ends, np.int64)])
