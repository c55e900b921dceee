"""How ranks share a job's shards, and when rank 0 commits them.

The work goes in rounds. In each, every rank writes a run of whole shards, and then tells the
others which of its parts are durable. Rank 0 commits the rows that have no gap before them.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from actfeed_storage.format.manifest import Manifest
from actfeed_storage.write.background import BackgroundWriter
from actfeed_storage.write.committer import Committer
from actfeed_storage.write.items import check_written_coords
from actfeed_storage.write.job import Job, JobReader
from actfeed_storage.write.rows import SHARD_BLOCKS
from actfeed_storage.write.shards import Part
from actfeed_storage.write.sink import Sink
from actfeed_storage.write.team import Team, together
from actfeed_storage.write.threads import TaskQueue

_LEAST_ROUNDS = 4
_LEAST_SECONDS = 2.0
_MOST_SECONDS = 60.0
_STEPS = 256  # A commit before `_MOST_SECONDS` must add this fraction of the job, to keep them few.


class CommitSchedule:
    """Puts a job's parts in order and commits them, on a thread so that rank 0 keeps writing."""

    def __init__(self, sink: Sink, committer: Committer, job: Job) -> None:
        self._sink = sink
        self._committer = committer
        self._job = job
        self._tasks = TaskQueue("commit")
        self._waiting: dict[int, Part] = {}
        self._committed_at = time.monotonic()

    def add(self, parts: list[Part]) -> None:
        if parts:
            self._tasks.submit(self._add, parts)

    def check(self) -> None:
        """Raise the error of a commit that has failed."""
        self._tasks.check()

    def end(self, *, finished: bool) -> None:
        """Commit what has been added, and wait for that."""
        self._tasks.submit(self._end, finished).result()

    def close(self) -> None:
        self._tasks.shutdown()

    def _add(self, parts: list[Part]) -> None:
        committer = self._committer
        self._waiting.update((part.start, part) for part in parts)
        while part := self._waiting.pop(committer.rows, None):
            # The hash is chained shard by shard, so it does not depend on where commits fall.
            committer.add([part])
            committer.hash_parts(self._items(part.stop))
        rows, committed = committer.rows, committer.committed.head.rows
        # A quick job commits each time its rows double: more often would slow it.
        sizeable = (rows - committed) * _STEPS >= self._job.rows
        waited = time.monotonic() - self._committed_at
        if rows >= 2 * committed or waited >= (_LEAST_SECONDS if sizeable else _MOST_SECONDS):
            self._end(finished=False)

    def _end(self, finished: bool) -> None:
        committer = self._committer
        if finished:
            assert committer.rows == self._job.rows
            committer.hash_parts(self._items(committer.rows))  # A job may have items but no rows.
            committer.change(finished=True)
        elif not committer.committed.head.rows < committer.rows < self._job.rows:
            return  # The last rows wait until every rank's source has ended without an error.
        self._committed_at = time.monotonic()
        if (ends := self._job.item_ends) is not None:
            checked = committer.committed.head.items
            check_written_coords(self._sink.files, committer.manifest, ends, checked)
        committer.commit()

    def _items(self, rows: int) -> int:
        ends = self._job.item_ends
        return 0 if ends is None else int(np.searchsorted(ends, rows, "right"))


@dataclass
class Rounds:
    """One rank's share of a job. Only rank 0 has a `schedule`."""

    job: Job
    manifest: Manifest
    team: Team
    reader: JobReader
    writer: BackgroundWriter
    schedule: CommitSchedule | None
    report: Callable[[int, int], None]
    _durable: list[Part] = field(default_factory=list)

    def run(self) -> None:
        first, rows, size = self.manifest.head.rows, self.job.rows, self.team.size
        if first < rows:
            # Each jump to another run may cost the source a batch, so small shards go together.
            shard_rows = self.manifest.shard_rows
            shards = -(-(rows - first) // shard_rows)
            most = SHARD_BLOCKS * self.manifest.block_rows // shard_rows if size > 1 else 1
            run = shard_rows * max(1, min(most, shards // (_LEAST_ROUNDS * size)))
            for base in range(first, rows, run * size):
                self._round(partial(self._write_run, base, run))
            self._round(partial(self._collect, rows))
        together(self.team, lambda: self.schedule.end(finished=True) if self.schedule else None)

    def _round(self, work: Callable[[], None]) -> None:
        """Do `work` on every rank. If it fails on one, keep what is durable, and raise on all."""
        failure: BaseException | None = None
        try:
            work()
            if self.schedule:
                self.schedule.check()
        except BaseException as error:
            failure = error
        if self._share(failed=failure is not None):
            together(self.team, partial(self._salvage, failure))

    def _write_run(self, base: int, run: int) -> None:
        team, rows, shard_rows = self.team, self.job.rows, self.manifest.shard_rows
        start = row = base + team.rank * run
        stop = min(rows, start + run)
        if start < stop:
            self.reader.seek(start, stop if team.size > 1 else rows)
        while row < stop:
            end = min(stop, row - row % shard_rows + shard_rows)
            batch, count = self.reader.take(end - row)
            self.writer.write(row, batch, last=row + count == end)
            row += count
            self.report(min(rows, base + (row - start) * team.size), rows)
            if team.size == 1:  # With no rank to wait for, a part can be committed at once.
                self._collect(0)
                self._share(failed=False)
        # Only the round before is waited for, so that syncing overlaps the next one.
        self._collect(base)

    def _collect(self, before: int) -> None:
        """If a shard has failed, this keeps the good parts before it and then raises."""
        self._durable.extend(self.writer.parts(before))

    def _share(self, *, failed: bool) -> bool:
        """Pass every rank's new parts to rank 0. Returns whether any rank has failed."""
        mine, self._durable = self._durable, []
        shared = self.team.share((mine, failed))
        if self.schedule:
            self.schedule.add([part for parts, _ in shared for part in parts])
        return any(failed for _, failed in shared)

    def _salvage(self, failure: BaseException | None) -> None:
        with contextlib.suppress(Exception):  # The first failure is the one to report.
            self._collect(self.job.rows)
        self.writer.close()  # Rank 0 may remove the store next, so nothing may still be writing.
        self._share(failed=True)
        if self.schedule:
            with contextlib.suppress(Exception):
                self.schedule.end(finished=False)
        if failure:
            raise failure
