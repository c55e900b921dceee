"""How ranks share a job's shards.

The work goes in rounds. In each, every rank writes a run of whole shards, and then tells the
others which of its parts are durable. Rank 0 commits the rows that have no gap before them.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from actfeed_storage.format.manifest import Manifest
from actfeed_storage.write.background import BackgroundWriter
from actfeed_storage.write.job import AnyJob, JobReader
from actfeed_storage.write.keeping import POLL_SECONDS
from actfeed_storage.write.rows import SHARD_BLOCKS
from actfeed_storage.write.schedule import Schedule
from actfeed_storage.write.shards import Part
from actfeed_storage.write.team import Team, on_rank_0, together

_LEAST_ROUNDS = 4
_ALL = 1 << 62


@dataclass
class Rounds:
    """One rank's share of a job. Only rank 0 has a `schedule`."""

    job: AnyJob
    manifest: Manifest
    team: Team
    reader: JobReader
    writer: BackgroundWriter
    schedule: Schedule | None
    report: Callable[[int], None]
    """Takes the rows done."""
    rewriter: BackgroundWriter | None = None
    """For dropped spans, of which it writes only the activations."""
    _durable: list[Part] = field(default_factory=list)
    _known = 0

    def run(self, row: int) -> int:
        """Write the job from `row` on, and then any dropped spans that followers need."""
        shard_rows = self.manifest.shard_rows or 1
        most = shard_rows * self._round_shards(row, shard_rows)
        while True:
            stop = row - row % shard_rows + most
            self._round(partial(self._advance, row, stop))
            if self._known == row:
                break
            row = self._take_turn(range(row, min(stop, self._known)))
        self._round(partial(self._collect, _ALL))
        on_rank_0(self.team, lambda: self._own.end(finished=True))
        while self.manifest.keep and on_rank_0(self.team, lambda: self._own.is_needed()):
            self._take_turn(range(row, row))
        return row

    @property
    def _own(self) -> Schedule:
        assert self.schedule
        return self.schedule

    def _round_shards(self, first: int, shard_rows: int) -> int:
        """Each jump to another run may cost the source a batch, so small shards go together."""
        size = self.team.size
        most = SHARD_BLOCKS * self.manifest.block_rows // shard_rows if size > 1 else 1
        shards = -(-((self.job.expected_rows or _ALL) - first) // shard_rows)
        return size * max(1, min(most, shards // (_LEAST_ROUNDS * size)))

    def _advance(self, row: int, stop: int) -> None:
        self._known = self.job.advance(row, stop)

    def _take_turn(self, wanted: range) -> int:
        """Write what the disk limit allows of `wanted`. Returns the row after the last new one."""
        rows = wanted
        if self.manifest.keep:
            rows = on_rank_0(self.team, lambda: self._own.turn(wanted))
        if rows and rows.start == wanted.start:
            self._round(partial(self._write, rows, self._known, new=True))
            return rows.stop
        self._settle()
        if rows:
            self._round(partial(self._write, rows, rows.stop, new=False))
            self._settle()
        else:
            time.sleep(POLL_SECONDS)  # Outside any collective, since those time out.
        self.report(wanted.start)
        return wanted.start

    def _settle(self) -> None:
        self._round(partial(self._collect, _ALL))
        on_rank_0(self.team, lambda: self._own.end(finished=False))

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

    def _write(self, rows: range, known: int, *, new: bool) -> None:
        team, shard_rows = self.team, self.manifest.shard_rows
        base, writer = rows.start - rows.start % shard_rows, self.writer if new else self.rewriter
        assert writer
        if self.schedule and new:
            for at in range(base, rows.stop, shard_rows):
                self.schedule.expect(range(max(at, rows.start), min(at + shard_rows, rows.stop)))
        run = shard_rows * -(-(rows.stop - base) // (shard_rows * team.size))
        start = row = max(rows.start, base + team.rank * run)
        stop = min(rows.stop, base + (team.rank + 1) * run)
        if start < stop:
            self.reader.seek(start, stop if team.size > 1 else known)
        while row < stop:
            end = min(stop, row - row % shard_rows + shard_rows)
            batch, count = self.reader.take(end - row)
            batch = batch if new else {name: batch[name] for name in writer.arrays}
            writer.write(row, batch, last=row + count == end)
            row += count
            if new:
                self.report(min(rows.stop, rows.start + (row - start) * team.size))
            if team.size == 1:  # With no rank to wait for, a part can be committed at once.
                self._collect(0)
                self._share(failed=False)
        # Only earlier rounds are waited for, so that publishing overlaps the next ones.
        self._collect(rows.start - (writer.backlog - 1) * shard_rows * team.size)

    def _collect(self, before: int) -> None:
        """If a shard has failed, this keeps the good parts before it and then raises."""
        for writer in filter(None, (self.writer, self.rewriter)):
            self._durable.extend(writer.parts(before))

    def _share(self, *, failed: bool) -> bool:
        """Pass every rank's new parts to rank 0. Returns whether any rank has failed."""
        mine, self._durable = self._durable, []
        shared = self.team.share((mine, failed))
        if self.schedule:
            self.schedule.add([part for parts, _ in shared for part in parts])
        return any(failed for _, failed in shared)

    def _salvage(self, failure: BaseException | None) -> None:
        with contextlib.suppress(Exception):  # The first failure is the one to report.
            self._collect(_ALL)
        for writer in filter(None, (self.writer, self.rewriter)):
            writer.close()  # Rank 0 may remove the store next, so nothing may still be writing.
        self._share(failed=True)
        if self.schedule:
            with contextlib.suppress(Exception):
                self.schedule.end(finished=False)
        if failure:
            raise failure
