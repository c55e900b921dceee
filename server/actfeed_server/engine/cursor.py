"""A cursor: one stream's way through its job's segments, a parcel at a time."""

import threading
import time
from collections.abc import Callable

from actfeed_server.engine.cutting import at, cut
from actfeed_server.engine.job import Job, Place
from actfeed_server.engine.parcels import Parcel
from actfeed_server.engine.segment import Segment
from actfeed_server.engine.sizing import StreamBuffers
from actfeed_server.engine.spec import StreamCaller
from actfeed_server.memory.budget import IDLE_SECONDS, Budget
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.kernels.loops import Coding, Rows, gather, send
from actfeed_storage.order.rows import Batches, Position

_LEAST_PATIENCE_SECONDS = 1.0


class Cursor:
    """One thread calls `next_parcel`. `check_store` raises if the store was replaced."""

    def __init__(
        self,
        job: Job,
        place: Place,
        buffers: StreamBuffers,
        budget: Budget,
        caller: StreamCaller,
        check_store: Callable[[], None],
        on_hits: Callable[[int], None],
    ) -> None:
        self.job, self.buffers, self.budget, self.caller = job, buffers, budget, caller
        self.share = place.share
        self.check_store = check_store
        self.hits = 0
        """Chunks that the segments so far found in the cache."""
        self.unreleased: set[StreamParcel] = set()
        self._on_hits = on_hits
        self._place = place
        self._segment: Segment | None = None

    def next_parcel(self, max_batches: int) -> "StreamParcel":
        """The next batches that fit a slot, or one if it is larger. Waits for their rows."""
        segment = self._entered_segment()
        place, lease = self._place, segment.lease
        try:
            if segment is not self._segment:
                self._segment = segment
                self.hits += lease.contents.hits if lease else 0
            batches = lease.contents.batches if lease else segment.unleased
            assert batches is not None
            count = max(1, min(max_batches, self.buffers.parcel_batches))
            parcel = StreamParcel(self, segment, place.position, batches, count)
        except BaseException:
            if lease:
                self.budget.exit(lease)
            raise
        after = place.position.advanced(len(parcel.sizes), self.job.feed.order.batch_count)
        self.job.advance(place, segment, after)
        return parcel

    def close(self) -> None:
        for parcel in self.unreleased.copy():
            parcel.release()
        self.job.leave(self._place)

    def _entered_segment(self) -> Segment:
        """The loaded segment of the next batch, from inside its lease."""
        # Ranks in step ask at about the same pace, so a slower one is due within such a pause.
        pause = time.monotonic() - self._place.active_at
        patience = min(IDLE_SECONDS, _LEAST_PATIENCE_SECONDS + 2 * pause)
        while True:
            segment = self.job.segment_for(self._place, self.caller, patience)
            if not (lease := segment.lease):
                return segment
            self._wait_until_loaded(segment)
            if self.budget.enter(lease):
                if not segment.revoked:  # Revoking stops a load, so only now is it known whole.
                    return segment
                self.budget.exit(lease)

    def _wait_until_loaded(self, segment: Segment) -> None:
        def still_wanted() -> bool:
            self._place.touch()
            return not segment.revoked

        assert segment.lease is not None
        if segment.checked:
            return
        try:
            self.job.loader.wait(segment.load, self.caller, still_wanted)
        finally:
            if segment.load.failure:  # Whoever asks next reads it afresh, perhaps mended.
                self.budget.end(segment.lease)
        with segment.checking:
            if not (segment.checked or (contents := segment.lease.contents) is None):
                self.check_store()
                self._on_hits(contents.hits)
                segment.checked = True


class StreamParcel(Parcel):
    """A stream's share of some batches of a segment. It is inside the lease until `release`.

    Its rows can be taken without the lease too, more slowly, from storage.
    """

    def __init__(
        self, cursor: Cursor, segment: Segment, start: Position, batches: Batches, count: int
    ) -> None:
        order, first = cursor.job.feed.order, start.batch - segment.start.batch
        numbers = range(start.batch, start.batch + min(count, len(batches) - first))
        totals = list(map(order.size_of, numbers))
        own = cut(batches, segment.share, cursor.share, first, totals, cursor.buffers.slot_rows)
        ids = at(batches.ids, own.entries).copy()  # A view would keep all of them past the lease.
        super().__init__(cursor.buffers.outputs, ids, own.item_rows)
        self.start, self.sizes, self.item_counts = start, own.sizes, own.item_counts
        self.gather_seconds = 0.0
        self._counting = threading.Lock()  # Several threads may `send` at once.
        self._entries = own.entries
        self._cursor = cursor
        self._readers = segment.readers
        self._lease = segment.lease
        self._inside = True
        self._unreleased = [segment.lease] if segment.lease else []  # Only one `pop` can succeed.

    @property
    def reads_storage(self) -> bool:
        return self._lease is None

    def wait_outside(self) -> None:
        """Leave the lease but hold it, for a client that may take long to read this parcel."""
        if self._lease:
            self._cursor.budget.hold(self._lease)
            self._inside = False
            self._cursor.unreleased.add(self)
            self._cursor.budget.exit(self._lease)

    def release(self) -> None:
        budget = self._cursor.budget
        self._cursor.unreleased.discard(self)
        try:
            lease = self._unreleased.pop()
        except IndexError:
            return
        (budget.exit if self._inside else budget.let_go)(lease)

    def send(
        self, descriptor: int, start: int, stop: int, scratch: Bytes, seconds: float
    ) -> int | None:
        """From outside the lease, write the bytes from `start` towards `stop` for up to `seconds`.

        Returns how many the socket took, or None if the rows are not in memory, or no longer.
        """
        budget, lease = self._cursor.budget, self._lease
        if not (lease and budget.enter(lease)):
            return None
        try:
            first = self.row_start(start)
            sent, gathering = send(
                descriptor, self.parts(first, stop, self._locate), start - first, scratch, seconds
            )
        finally:
            budget.exit(lease)
        with self._counting:
            self.gather_seconds += gathering
        return sent

    def take(self, name: str, rows: slice, out: Bytes, coding: Coding | None) -> None:
        cursor, lease = self._cursor, self._lease
        if lease and (self._inside or cursor.budget.enter(lease)):
            began = time.perf_counter()
            try:
                # Only a ring's parcel is filled from inside, and the client's core reads that next.
                gather([self._locate(name, rows, coding)], out, None, self._inside)
            finally:
                if not self._inside:
                    cursor.budget.exit(lease)
            self.gather_seconds += time.perf_counter() - began
        else:
            reader = self._readers[name]
            cursor.job.loader.read_rows(reader, self.ids[rows], out, coding, cursor.caller)
            cursor.check_store()

    def _locate(self, name: str, rows: slice, coding: Coding | None) -> Rows:
        assert self._lease
        table, sources, _ = self._lease.contents.arrays[name](self._entries[rows])
        return Rows(table, sources, coding)
