"""A follower's way through its store's spans: how far it can go, and where that puts it."""

import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from actfeed._core.epochs import OpenEpoch
from actfeed._core.reader import elsewhere_error
from actfeed._core.state import FollowState
from actfeed._remote.feed import RemoteFeed
from actfeed._remote.link import Link
from actfeed._remote.place import Place
from actfeed._remote.receiver import Tally
from actfeed._remote.replicas import Stop
from actfeed_proto.errors import DroppedRowsError, InvalidArgumentError, NotYetKnownError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.order.rows import Position
from actfeed_storage.order.spans import ENDLESS, Chain, Mark

T = TypeVar("T")

_NOW, _COMMITTED, _HELD = pb.SpanRequest.Wait.values()


class _End(NamedTuple):
    """An epoch's selected rows, and the pin of the finished store."""

    rows: int
    store_rows: int
    identity: str


class Follower(OpenEpoch):
    """Safe to share by threads. Its batches are numbered as `Epoch.index` does."""

    def __init__(self, remote: RemoteFeed, place: Place, tally: Tally) -> None:
        spec = remote.spec
        super().__init__(None, spec.batch_size, "items" if spec.by_item else "rows")
        self.place = place
        self._remote, self._tally = remote, tally
        self._chains = [Chain[pb.Span](Mark(), self.batch_size)]
        self._rows_before = {Mark(): 0}
        """For the first epoch's spans."""
        self._end: _End | None = None
        self._pin = spec.store_rows, spec.identity
        self._lead_rows = 0
        self._lock = threading.Lock()
        self._stops: set[Stop] = set()
        self._closed, self._pid = False, os.getpid()

    @property
    def rows(self) -> int:
        """The selected rows of an epoch."""
        _ = self.count
        assert self._end
        return self._end.rows

    def begin(self) -> pb.Span:
        """Hold the first span, unless it is dropped: a saved state may be about to move on."""
        span = self._run(lambda link: self._count_next(link, self._chains[0], _NOW))
        if not span.held_from:
            self.place.hold_start()
        return span

    def restored(self, remote: RemoteFeed, saved: FollowState, position: Position) -> "Follower":
        follower = Follower(remote, self.place, self._tally)
        mark = Mark(position.epoch, saved.slot, saved.entry)
        follower._pin = saved.store_rows, saved.identity
        follower._rows_before[mark] = saved.rows_before
        if position.epoch:
            follower._count = saved.epoch_count
            follower._end = _End(saved.epoch_rows, *follower._pin)
        chain = Chain[pb.Span](mark, self.batch_size)
        follower._chains.append(chain)
        span = follower._run(lambda link: follower._count_next(link, chain, _NOW))
        if not 0 <= follower.index(position) * self.batch_size - mark.entry <= span.count:
            raise InvalidArgumentError(
                "the state's batch does not lie in its span; pass what state_dict() returned"
            )
        follower._move_to(mark, span)
        return follower

    def state(self, position: Position) -> FollowState:
        """It names the span of the last entry taken, so it never waits for a later one."""
        spec, entry = self._remote.spec, self.index(position) * self.batch_size
        mark, pin = Mark(position.epoch, 0, entry), (spec.store_rows, spec.identity)
        if position.batch:
            chain = self._chain_for(entry - 1)
            self._walk(chain, lambda: chain.next.entry >= entry, None)
            found = chain.at(entry - 1)
            assert found
            mark, pin = found[0], (found[1].store_rows, found[1].identity)
        counts = self._rows_before.get(mark, 0), 0, 0
        if position.epoch:
            assert self._end
            pin, counts = self._end[1:], (0, self.count, self._end.rows)
        follow = spec.follow
        settings = follow.span_rows, follow.after_rows, dict(sorted(follow.medians.items()))
        return FollowState(*settings, mark.slot, mark.entry, *pin, *counts)

    def learn(self, batch: int, *, wait: bool = True, stop: Stop | None = None) -> None:
        if self._count is not None:
            return
        chain = self._chain_for((batch + 1) * self.batch_size - 1)
        if chain.has_batch(batch):
            return
        if batch == ENDLESS and not wait:  # Counting the spans so far would be in vain.
            first = self._run(lambda link: self._ask(link, Mark(), _NOW), stop)
            if not first.ended:
                raise NotYetKnownError(
                    f"store {self._remote.spec.store!r} is still being written, so the size of an "
                    "epoch is not known yet; count steps, as with iter_steps(until=N)"
                )

        def known() -> bool:
            return self._count is not None or chain.has_batch(batch)

        self._walk(chain, known, batch if wait else None, stop)

    def next_unknown(self, batch: int) -> int:
        """On the way to `batch`, the first for which another span has to be counted."""
        chain = self._chain_for((batch + 1) * self.batch_size - 1)
        return min(batch, chain.next.entry // self.batch_size)

    def spans_of(self, batch: int, stop: Stop | None = None) -> list[tuple[Mark, pb.Span]]:
        chain = self._chain_for(batch * self.batch_size)
        self._walk(chain, functools.partial(chain.has_batch, batch), batch, stop)
        return chain.of_batch(batch)

    def arrive(self, batch: int, stop: Stop) -> int:
        """Move the place to that batch. Returns the first batch that needs it moved again."""
        mark, span = self.spans_of(batch, stop)[0]
        self._move_to(mark, span)
        return -(-(mark.entry + span.count) // self.batch_size)

    def mark_for(self, batch: int) -> pb.Mark:
        """The nearest that is known without asking."""
        chain = self._chain_for(entry := batch * self.batch_size)
        return self._message(found[0] if (found := chain.at(entry)) else chain.origin)

    def digest(self, mark: Mark, columns: Sequence[str], stop: Stop) -> pb.Span:
        return self._run(lambda link: self._ask(link, mark, _COMMITTED, columns), stop)

    def await_held(self, marks: Sequence[Mark], what: str, stop: Stop | None = None) -> None:
        """Wait for a harvest to compute these spans again, or say which steps are left."""
        try:
            for mark in marks:
                self._run(functools.partial(self._ask, mark=mark, wait=_HELD), stop)
        except DroppedRowsError:
            if marks[0].epoch:
                raise
            raise DroppedRowsError(
                f"the rows for {what} have been dropped from {self._remote.spec.store!r}, and only "
                "a harvest can compute them again. The earliest step that is still there is "
                f"{self._first_held_step(marks[0]):,}; load a state from then on, or seek to it "
                "and give any normalize= the factors of an earlier feed"
            ) from None

    def close(self) -> None:
        self._closed = True
        for stop in self._stops.copy():
            stop.set()
        self.place.close()

    def _first_held_step(self, mark: Mark) -> int:
        held_from = self._run(lambda link: self._ask(link, mark, _NOW)).held_from
        chain = Chain[pb.Span](mark, self.batch_size)

        def count(link: Link) -> int:
            while not (at := chain.next).epoch:
                try:
                    span = self._ask(link, at, _NOW)
                except NotYetKnownError:
                    break
                if span.start_row >= held_from:
                    break
                chain.add(at, span)
            return -(-at.entry // self.batch_size)

        return self._run(count)

    def _move_to(self, mark: Mark, span: pb.Span) -> None:
        if not (mark.epoch and span.held_from):  # A later epoch needs all of the store.
            self.place.move(0 if mark.epoch else span.start_row)

    def _chain_for(self, entry: int) -> Chain[pb.Span]:
        with self._lock:
            before = (chain for chain in reversed(self._chains) if chain.origin.entry <= entry)
            chain = max(before, key=lambda chain: chain.origin)
            size = self._count and self.batches * self.batch_size
            if size and entry // size > chain.next.epoch:
                chain = Chain(Mark(entry // size, 0, entry - entry % size), self.batch_size)
                self._chains.append(chain)
            return chain

    def _walk(
        self,
        chain: Chain[pb.Span],
        done: Callable[[], bool],
        waiting_for: int | None,
        stop: Stop | None = None,
    ) -> None:
        """Count spans until `done`. It waits for the writer only on behalf of a batch."""

        def count(link: Link) -> None:
            while not done():
                try:
                    self._count_next(link, chain, _NOW)
                except NotYetKnownError as error:
                    if waiting_for is None:
                        raise NotYetKnownError(f"{error}; ask again once it has more") from None
                    self._wait_for_next(link, chain, waiting_for)
                if waiting_for is not None and self._count is None:
                    self.place.move(_first_needed(chain, waiting_for))

        if not done():
            self._run(count, stop)

    def _wait_for_next(self, link: Link, chain: Chain[pb.Span], batch: int) -> None:
        span_rows, row = self._remote.spec.follow.span_rows, _first_needed(chain, batch)
        if self._lead_rows and (reach := (chain.next.slot + 1) * span_rows - row) > self._lead_rows:
            raise InvalidArgumentError(
                f"step {batch:,} needs {reach:,} stored rows at once, and under its disk limit the "
                f"writer runs only {self._lead_rows:,} ahead; lower batch_size or span_rows, widen "
                "the filter, or raise keep"
            )
        began = time.monotonic()
        self.place.move(row, waiting=True)
        try:
            self._count_next(link, chain, _COMMITTED)
        finally:
            self.place.move(row)
            self._tally.wait_seconds += time.monotonic() - began

    def _count_next(self, link: Link, chain: Chain[pb.Span], wait: int) -> pb.Span:
        span = self._ask(link, mark := chain.next, wait)
        with self._lock:
            self._pin = max(self._pin, (span.store_rows, span.identity))
            self._lead_rows = 0 if span.ended else span.lead_rows
            if not mark.epoch:
                count, rows = mark.entry + span.count, self._rows_before[mark] + span.rows
                self._rows_before[Mark(0, mark.slot + 1, count)] = rows
                if span.last and not count:
                    raise InvalidArgumentError(
                        f"the selection is empty: it holds none of the store's {span.store_rows:,} "
                        "rows; widen the filter"
                    )
                if span.last:
                    self._end, self._count = _End(rows, span.store_rows, span.identity), count
            chain.add(mark, span)
        return span

    def _ask(self, link: Link, mark: Mark, wait: int, columns: Sequence[str] = ()) -> pb.Span:
        request = pb.SpanRequest(feed=self._remote.spec, mark=self._message(mark), columns=columns)
        request.wait = wait  # type: ignore[assignment]
        return link.reply("GetSpan", request).span

    def _message(self, mark: Mark) -> pb.Mark:
        rows, identity = self._pin
        return pb.Mark(**mark._asdict(), store_rows=rows, identity=identity)

    def _run(self, work: Callable[[Link], T], stop: Stop | None = None) -> T:
        if self._pid != os.getpid():
            raise elsewhere_error("look for a follower's spans")
        self._stops.add(stop := stop or Stop())
        try:
            if self._closed:
                raise InvalidArgumentError("the feed is closed; open a new one")
            return self._remote.run(work, stop=stop)
        finally:
            self._stops.discard(stop)


def _first_needed(chain: Chain[pb.Span], batch: int) -> int:
    """No row before this one is in that batch."""
    needed, counted = chain.of_batch(batch), chain.at(ENDLESS)
    assert counted
    return needed[0][1].start_row if needed else counted[1].stop_row
