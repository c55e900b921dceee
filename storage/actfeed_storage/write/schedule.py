"""What rank 0 does with a job's parts, and when it commits them."""

import time
from abc import ABC, abstractmethod
from contextlib import closing

import numpy as np

from actfeed_storage.base.dtypes import Ids
from actfeed_storage.format.manifest import ITEM_ENDS
from actfeed_storage.format.spans import default_span_rows
from actfeed_storage.write.committer import Committer
from actfeed_storage.write.items import check_written_coords
from actfeed_storage.write.job import AnyJob, Note
from actfeed_storage.write.keeping import Keeper
from actfeed_storage.write.names import with_found
from actfeed_storage.write.shards import Part, ShardWriter
from actfeed_storage.write.sink import Sink
from actfeed_storage.write.threads import TaskQueue

_LEAST_SECONDS = 2.0
_MOST_SECONDS = 60.0
_STEPS = 256  # A commit before `_MOST_SECONDS` must add this fraction of the job, to keep them few.


class Schedule(ABC):
    """Takes parts in any order, on a thread of its own so that rank 0 keeps writing."""

    def __init__(self) -> None:
        self._tasks = TaskQueue("commit")

    def expect(self, rows: range) -> None:  # noqa: B027 - Most schedules need no notice.
        """A part of these new rows will come."""

    def add(self, parts: list[Part]) -> None:
        if parts:
            self._tasks.submit(self._add, parts)

    def turn(self, wanted: range) -> range:
        """The rows to write next, under a disk limit."""
        return wanted

    def is_needed(self) -> bool:
        """Whether any follower has yet to pass a dropped span."""
        return False

    def check(self) -> None:
        """Raise the error of a commit that has failed."""
        self._tasks.check()

    def end(self, *, finished: bool) -> None:
        """Commit what has been added, and wait for that."""
        self._tasks.submit(self._end, finished).result()

    def close(self) -> None:
        self._tasks.shutdown()

    @abstractmethod
    def _add(self, parts: list[Part]) -> None: ...

    @abstractmethod
    def _end(self, finished: bool) -> None: ...


class CommitSchedule(Schedule):
    """Adds rows to a store."""

    def __init__(self, sink: Sink, committer: Committer, job: AnyJob) -> None:
        super().__init__()
        self._sink = sink
        self._committer = committer
        self._job = job
        self._keeper = Keeper(sink, committer, recomputes=True) if committer.manifest.keep else None
        self._notes: dict[int, Note] = {}
        self._waiting: dict[int, Part] = {}
        self._new_ends: list[Ids] = []
        self._items = committer.manifest.head.items
        self._recomputed = 0
        self._committed_at = time.monotonic()

    def expect(self, rows: range) -> None:
        self._notes[rows.start] = self._job.note(rows)

    def turn(self, wanted: range) -> range:
        keeper, shard_rows = self._keeper, self._committer.manifest.shard_rows
        assert keeper
        rows = self._tasks.submit(keeper.turn, wanted, min(len(wanted), shard_rows)).result()
        if not rows or rows.stop == wanted.stop:
            return rows
        return range(rows.start, rows.stop - rows.stop % shard_rows)

    def is_needed(self) -> bool:
        return bool(self._keeper and self._tasks.submit(self._keeper.is_needed).result())

    def _add(self, parts: list[Part]) -> None:
        committer = self._committer
        span_rows = default_span_rows(committer.manifest)
        for part in parts:
            if part.start >= committer.rows:
                self._waiting[part.start] = part
                continue
            self._recomputed += part.stop - part.start
            if self._recomputed == span_rows:
                start, self._recomputed = part.start - part.start % span_rows, 0
                committer.restore(range(start, start + span_rows))
        while committer.rows in self._waiting:
            part = self._waiting.pop(committer.rows)
            # The hash is chained shard by shard, so it does not depend on where commits fall.
            committer.add([part])
            self._count(self._notes.pop(part.start))
            if part.stop % span_rows == 0:
                self._end(finished=False)
        rows, committed = committer.rows, committer.committed.head.rows
        # A quick job commits each time its rows double: more often would slow it.
        sizeable = (rows - committed) * _STEPS >= (self._job.expected_rows or rows)
        waited = time.monotonic() - self._committed_at
        if rows >= 2 * committed or waited >= (_LEAST_SECONDS if sizeable else _MOST_SECONDS):
            self._end(finished=False)

    def _count(self, note: Note) -> None:
        if note.names:
            self._committer.manifest = with_found(self._committer.manifest, note.names)
        self._new_ends.append(note.item_ends)
        self._items += len(note.item_ends)
        self._committer.hash_parts(self._items)
        self._committer.change(bookmark=note.bookmark)

    def _end(self, finished: bool) -> None:
        committer = self._committer
        if finished:
            assert not self._notes
            # A job may have items but no rows.
            self._count(self._job.note(range(committer.rows, committer.rows)))
            committer.change(finished=True)
        elif committer.rows in (committer.committed.head.rows, self._job.rows):
            return  # The last rows wait until every rank's source has ended without an error.
        self._committed_at = time.monotonic()
        if (first := committer.committed.head.items) < self._items:
            if not first:
                committer.create(ITEM_ENDS)
            with closing(ShardWriter(self._sink, committer.manifest, [ITEM_ENDS])) as writer:
                writer.write(first, {ITEM_ENDS.name: np.concatenate(self._new_ends)})
                writer.seal().result()
            check_written_coords(self._sink.files, committer.manifest, first)
        self._new_ends.clear()
        committer.commit()
