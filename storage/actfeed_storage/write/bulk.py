"""Writes a job from one rank or many, and resumes it under any number of them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from actfeed_proto.errors import StoreExistsError, StoreLockedError
from actfeed_proto.spelling import option
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.format.places import read_places
from actfeed_storage.io.locations import Location
from actfeed_storage.write.background import BackgroundWriter
from actfeed_storage.write.centring import CENTRE_ROWS, centred_on_job
from actfeed_storage.write.committer import Committer
from actfeed_storage.write.destination import open_sink
from actfeed_storage.write.job import AnyJob, Job, JobReader, OpenJob, agreed, describe, differences
from actfeed_storage.write.keeping import owes_rows
from actfeed_storage.write.metadata import existing_manifest
from actfeed_storage.write.rounds import Rounds
from actfeed_storage.write.rows import WriteOptions, checked_rows, with_keep, with_layout
from actfeed_storage.write.schedule import CommitSchedule
from actfeed_storage.write.team import ALONE, Team, on_rank_0, together
from actfeed_storage.write.unused import warn_unused

__all__ = ["ALONE", "Job", "Team", "has_rows_to_write", "refuse_store", "write_job"]


def write_job(
    path: Location,
    job: AnyJob,
    options: WriteOptions,
    *,
    overwrite: bool = False,
    team: Team = ALONE,
    progress: Callable[[int, int], None] | None = None,
) -> int:
    """Write `job` to the store at `path`, or the rest of it. Returns the store's rows.

    Every rank of `team` makes the same call. `progress` gets the rows done over all ranks, which
    is an estimate within a round, and the total as far as that is known.
    """
    sink = open_sink(path)
    where, described = sink.files.location, agreed(team, lambda: describe(job, options))
    vet = partial(_refuse_another, where, job, described)
    schedule: CommitSchedule | None = None
    committer: Committer | None = None
    if options.quantize and isinstance(job, OpenJob) and not job.after.rows:
        together(team, lambda: job.advance(0, CENTRE_ROWS))

    def report(done: int) -> None:
        if committer:
            committer.warn_of_losses()
        if progress:
            progress(done, job.total(done))

    def prepare() -> tuple[Manifest, str | None]:
        """A store with nothing to write is not claimed, since it may be read-only."""
        nonlocal schedule, committer
        existing = None if overwrite else existing_manifest(sink)
        if existing and _is_finished(existing, job, described):
            places = read_places(where, existing.id)[0] if existing.dropped else []
            if not owes_rows(existing, places):
                warn_unused(where, options, existing)
                return existing, None
        committer = Committer(sink, "w" if overwrite else "a", vet, options.provenance)
        stack.callback(committer.close)
        report(committer.rows)
        _lay_out(where, committer, job, reader, options)
        for key, data in job.attachments.items() if isinstance(job, OpenJob) else ():
            sink.put(key, data)
        committer.manifest = centred_on_job(sink, committer.manifest, job, reader, options)
        committer.change(finished=_is_finished(committer.manifest, job, described))
        if committer.rows:
            committer.commit()  # So that a follower that opens now sees a growing store as one.
        committer.change(job=described)
        schedule = stack.enter_context(closing(CommitSchedule(sink, committer, job)))
        return committer.manifest, committer.token

    def writer_of(manifest: Manifest) -> BackgroundWriter:
        return stack.enter_context(closing(BackgroundWriter(sink, manifest, options)))

    with ExitStack() as stack:
        reader = stack.enter_context(closing(JobReader(job)))
        manifest, token = on_rank_0(team, prepare)
        rows = manifest.head.rows
        if token:
            together(team, lambda: sink.join(token))
            writer, rewriter = writer_of(manifest), None
            if manifest.keep:
                droppable = {name: a for name, a in manifest.arrays.items() if a.is_activation}
                rewriter = writer_of(replace(manifest, arrays=droppable))
            rows = Rounds(job, manifest, team, reader, writer, schedule, report, rewriter).run(rows)
    report(rows)
    return rows


def has_rows_to_write(path: Location, job: Job, options: WriteOptions) -> bool:
    """False if `write_job`, without `overwrite`, would find the store finished or refuse it."""
    existing, described = existing_manifest(open_sink(path)), describe(job, options)
    if existing is None or not existing.commits:
        return True
    return existing.job == described and not _is_finished(existing, job, described)


def refuse_store(where: str, existing: Manifest, difference: str) -> NoReturn:
    raise StoreExistsError(
        f"{where} already holds {existing.head.rows:,} rows written "
        + (f"with other settings ({difference})" if difference else "in another way")
        + f"; choose another path, or replace it with {option('overwrite=True')}"
    )


def _is_finished(manifest: Manifest, job: AnyJob, described: Mapping[str, Any]) -> bool:
    # The rows are compared too, because a Writer can mark a store finished part way through a job.
    if isinstance(job, OpenJob):
        return manifest.finished and manifest.head == job.after and job.known == job.after.rows
    return manifest.finished and manifest.job == described and manifest.head.rows == job.rows


def _refuse_another(
    where: str, job: AnyJob, described: Mapping[str, Any], existing: Manifest
) -> None:
    if isinstance(job, OpenJob):
        if existing.head != job.after:
            raise StoreLockedError(f"another writer has just changed {where}; run this again")
    elif existing.job != described:
        refuse_store(where, existing, differences(existing.job, described) if existing.job else "")


def _lay_out(
    where: str, committer: Committer, job: AnyJob, reader: JobReader, options: WriteOptions
) -> None:
    manifest = committer.manifest
    if isinstance(job, OpenJob) and job.after.rows != manifest.head.rows:
        raise StoreLockedError(f"{where} has just been removed; run this again")
    if is_new := job.known and not manifest.arrays:
        # The first batch fixes the layout, and is then written like any other.
        reader.seek(0, job.known)
        first = checked_rows(reader.peek(), manifest, options, 0)
        manifest = with_layout(manifest, first, options, job.expected_rows)
    elif manifest.arrays:
        manifest = with_keep(manifest, options)
    warn_unused(where, options, manifest)
    if is_new:
        committer.lay_out(manifest)
    committer.change(keep=manifest.keep, span_rows=manifest.span_rows)
