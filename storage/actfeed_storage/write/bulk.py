"""Writes a job of known size from one rank or many, and resumes it under any number of them.

The work goes in rounds. In each, every rank writes a run of whole shards, and then tells the
others which of its shards are durable. Rank 0 commits the rows that have no gap before them.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from actfeed_proto.errors import MismatchError
from actfeed_storage.io.durable import local_root
from actfeed_storage.manifest import Manifest
from actfeed_storage.write.folder import shared_fence
from actfeed_storage.write.job import Job, Source, describe, differences
from actfeed_storage.write.ledger import Ledger
from actfeed_storage.write.parts import Part, PartWriter
from actfeed_storage.write.rows import SHARD_BLOCKS, WriteOptions
from actfeed_storage.write.team import ALONE, Team, together

__all__ = ["ALONE", "Job", "Team", "write_job"]

_ROUNDS = 4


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
    root = local_root(path)
    described, *others = together(team, lambda: describe(job, options))
    for rank, other in enumerate(others, 1):
        if found := differences(other, described):
            raise MismatchError(
                f"rank {rank} has another job than rank 0 ({found}); give all the same arguments"
            )
    report = progress or (lambda done, total: None)
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(contextlib.closing(Source(job)))
        ledger = None
        if team.rank == 0:
            ledger = stack.enter_context(contextlib.closing(Ledger(root, job, described, options)))

        def prepare() -> tuple[Manifest, str] | None:
            if not ledger:
                return None
            ledger.open(overwrite=overwrite)
            report(ledger.manifest.head.rows, job.rows)
            if not ledger.manifest.finished:
                # The first piece fixes the layout, and is then written like any other.
                if unknown := job.rows and not ledger.manifest.arrays:
                    source.seek(0, job.rows)
                ledger.lay_out(source.peek() if unknown else None)
            return ledger.manifest, ledger.token

        prepared = together(team, prepare)[0]
        assert prepared
        manifest, token = prepared
        if not manifest.finished:
            fence = together(team, lambda: shared_fence(root, token))[team.rank]
            writer = stack.enter_context(contextlib.closing(PartWriter(fence, manifest, options)))
            _Rounds(job, manifest, team, source, writer, ledger, report).run()
            together(team, lambda: ledger.finish() if ledger else None)
    report(job.rows, job.rows)
    return job.rows


class _Rounds:
    def __init__(
        self,
        job: Job,
        manifest: Manifest,
        team: Team,
        source: Source,
        writer: PartWriter,
        ledger: Ledger | None,
        report: Callable[[int, int], None],
    ) -> None:
        self._rows = job.rows
        self._manifest = manifest
        self._team = team
        self._source = source
        self._writer = writer
        self._ledger = ledger
        self._report = report
        self._uncounted: list[Part] = []

    def run(self) -> None:
        first, shard_rows = self._manifest.head.rows, self._manifest.shard_rows
        size = self._team.size
        if first == self._rows:
            return
        # Each jump to another run may cost the source a batch, so small shards go several at once.
        shards = -(-(self._rows - first) // shard_rows)
        most = SHARD_BLOCKS * self._manifest.block_rows // shard_rows if size > 1 else 1
        run = shard_rows * max(1, min(most, shards // (_ROUNDS * size)))
        for base in range(first, self._rows, run * size):
            self._round(partial(self._write_run, base, run))
        self._round(partial(self._writer.durable, self._rows))
        together(self._team, self._check_done)

    def _round(self, work: Callable[[], list[Part]]) -> None:
        """Do `work` on every rank. If it fails on one, keep what is durable, and raise on all."""
        failure: BaseException | None = None
        parts: list[Part] = []
        try:
            if self._ledger:
                self._ledger.count(self._uncounted)
            parts = work()
        except BaseException as error:
            failure = error
        shared = self._team.share((parts, failure is not None))
        self._uncounted = [part for parts, _ in shared for part in parts]
        if any(failed for _, failed in shared):
            together(self._team, partial(self._salvage, failure))

    def _write_run(self, base: int, run: int) -> list[Part]:
        team, shard_rows = self._team, self._manifest.shard_rows
        start = row = base + team.rank * run
        stop = min(self._rows, start + run)
        if start < stop:
            self._source.seek(start, stop if team.size > 1 else self._rows)
        while row < stop:
            end = min(stop, row - row % shard_rows + shard_rows)
            piece, count = self._source.take(end - row)
            self._writer.write(row, piece, last=row + count == end)
            row += count
            self._report(min(self._rows, base + (row - start) * team.size), self._rows)
            if self._ledger and team.size == 1:
                self._ledger.count(self._writer.durable(0))
        # Only the last round's shards are waited for, so syncing overlaps the next round.
        return self._writer.durable(base)

    def _salvage(self, failure: BaseException | None) -> None:
        parts: list[Part] = []
        with contextlib.suppress(Exception):  # The first failure is the one to report.
            parts = self._writer.durable(self._rows)
        self._writer.close()  # Rank 0 may remove the store next, so nothing may still be writing.
        shared = self._team.share(parts)
        if self._ledger:
            with contextlib.suppress(Exception):
                rest = [part for parts in shared for part in parts]
                self._ledger.count([*self._uncounted, *rest], force=True)
                self._ledger.wait()
        if failure:
            raise failure

    def _check_done(self) -> None:
        self._writer.check()
        if self._ledger:
            self._ledger.count(self._uncounted)
