"""Turns a place in a job's order into a segment: lists its rows, chooses how to hold them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from actfeed_proto.errors import UnavailableError
from actfeed_server.engine.choice import (
    Choice,
    Holding,
    Room,
    Sizes,
    choose,
    listed_batches,
    listed_rows,
    staged_bytes,
    stretch_end,
)
from actfeed_server.engine.coverage import Coverage
from actfeed_server.engine.feeds import ResolvedFeed
from actfeed_server.engine.listing import Listing
from actfeed_server.engine.loader import Load, Loader
from actfeed_server.engine.pinned import PinnedStore
from actfeed_server.engine.segment import Filled, Filler, Segment
from actfeed_server.engine.shortage import Shortage
from actfeed_server.engine.sizing import lanes_read, window_rows
from actfeed_server.engine.spec import OnBehalf
from actfeed_server.memory.budget import Budget, Tenant
from actfeed_storage.order.rows import Batches, Listable, Position, Share


class Planner:
    """One for each job. Its convoys may call it at the same time."""

    def __init__(
        self,
        feed: ResolvedFeed,
        budget: Budget,
        loader: Loader,
        plan_rows: int,
    ) -> None:
        self._feed = feed
        self._budget = budget
        self._loader = loader
        self._plan_rows = plan_rows
        self._coverage = Coverage(feed)
        self._listing = threading.Lock()  # The job has reserved the memory for one listing.
        self._kept_orders: list[contextlib.ExitStack] = []
        self.shortage = Shortage(feed, self._coverage, loader)
        self.missed_writer = ""
        """Names the writer for which a plan is waiting, if that shows no sign of life."""

    def plan(
        self,
        start: Position,
        share: Share,
        tenant: Tenant,
        reach: int | None,
        wanted: Callable[[], bool],
        *,
        ahead: bool,
    ) -> Segment | int:
        """The segment from `start`, in whatever memory can fairly be had.

        Read-ahead takes only spare memory. Where there is too little, this returns what it needs.
        """
        with self._order(start, _Plan(self, self._loader, wanted)) as (order, pinned):
            listing, sizes = self._listed(order, pinned, start, share, tenant, reach)
            budget = self._budget
            allowances = budget.allowance(tenant), budget.allowance(tenant, listing.wants)
            room = Room(budget.fair_share(), *allowances)
            choice = choose(sizes, room)
            if ahead and not choice.reads_once:
                return min(sizes.all_chunk_bytes, sizes.batches * sizes.batch_bytes)
            filler = Filler(pinned, budget, self._loader, tenant, ahead)
            nbytes, filled = self._fill(filler, choice, listing, order, start, share)
            if ahead and not filled:
                return nbytes
            if not filled:  # Another tenant was quicker. A fair share can still be had.
                fair = budget.fair_share()
                choice = choose(sizes, room := Room(fair, fair, fair))
                _, filled = self._fill(filler, choice, listing, order, start, share)
            segment = self._segment(filled, order, pinned, start, share)
        self.shortage.note_segment(segment, choice, sizes, room)
        return segment

    def release(self) -> None:
        """Give up the orders that were kept for the next plan."""
        with contextlib.suppress(IndexError):
            while True:
                self._kept_orders.pop().close()

    @contextlib.contextmanager
    def _order(self, start: Position, plan: "_Plan") -> Iterator[tuple[Listable, PinnedStore]]:
        """It is kept until the next plan, so that no newcomer takes the memory which that needs."""
        self.release()
        kept = contextlib.ExitStack()
        try:
            yield self._feed.listable_at(start, OnBehalf(kept, plan))
        finally:
            self.missed_writer = ""
            self._kept_orders.append(kept)

    def _listed(
        self,
        order: Listable,
        pinned: PinnedStore,
        start: Position,
        share: Share,
        tenant: Tenant,
        reach: int | None,
    ) -> tuple[Listing, Sizes]:
        batch_rows = order.batch_rows(share)
        fair = self._budget.fair_share()
        batches = stretch_end(order, start.batch, pinned.read_bytes, fair, reach) - start.batch
        most = listed_rows(self._plan_rows, fair)
        stop = start.batch + listed_batches(batches, batch_rows, most)
        with self._listing:
            listing = Listing(pinned, order.batches(*start, stop, share, most))
        listed = listing.batches
        chunk_bytes = all_chunk_bytes = listing.nbytes + sum(want.nbytes for want in listing.wants)
        if len(listed) < batches and self._feed.spec.shuffle:
            rows, lanes = batches * batch_rows, lanes_read(share, self._feed)
            among = max(1, rows, lanes * window_rows(self._feed))
            all_chunk_bytes = round(self._coverage.cached_bytes(rows, among))
        return listing, Sizes(
            batches=batches,
            batch_bytes=staged_bytes(batch_rows, 1, pinned.read_bytes),
            all_chunk_bytes=all_chunk_bytes,
            listed=len(listed),
            staged_bytes=staged_bytes(len(listed.ids), len(listed), pinned.read_bytes),
            chunk_bytes=chunk_bytes,
            selection_bytes=self._coverage.selection_bytes(len(listed.ids)),
            store_bytes=pinned.rows * pinned.read_bytes,
            has_twin=self._budget.has_twin(tenant),
        )

    def _fill(
        self,
        filler: Filler,
        choice: Choice,
        listing: Listing,
        order: Listable,
        start: Position,
        share: Share,
    ) -> tuple[int, Filled | None]:
        """The bytes that `choice` takes and, if the budget grants them, what is being filled."""
        listed, row_bytes = listing.batches, self._feed.pinned.read_bytes
        match choice.holding:
            case Holding.SELECTION:
                nbytes = self._coverage.selection_bytes(len(listed.ids)) or 0
                return nbytes, filler.in_selection(listed, self._feed.selection)
            case Holding.CHUNKS:
                nbytes = listing.nbytes + sum(want.nbytes for want in listing.wants)
                return nbytes, filler.in_chunks(listing)
            case Holding.STAGED if choice.batches == len(listed):
                nbytes = staged_bytes(len(listed.ids), len(listed), row_bytes)
                if filled := filler.staged(nbytes, lambda: listed):
                    return nbytes, filled
            case Holding.NOTHING:
                return 0, None
        rows = choice.batches * order.batch_rows(share)
        nbytes = staged_bytes(rows, choice.batches, row_bytes)
        list_batches = functools.partial(_within, order, start, choice.batches, share, rows)
        return nbytes, filler.staged(nbytes, list_batches)

    def _segment(
        self,
        filled: Filled | None,
        order: Listable,
        pinned: PinnedStore,
        start: Position,
        share: Share,
    ) -> Segment:
        lease, load, count = filled or (None, Load(None), 1)
        unleased = None if filled else order.batches(*start, start.batch + 1, share)
        stop = start.advanced(count, self._feed.order.batch_count)
        return Segment(start, stop, share, lease, load, pinned.readers, unleased)


class _Plan(NamedTuple):
    """Waits for an order or a writer, until no stream wants its segment."""

    planner: Planner
    loader: Loader
    wanted: Callable[[], bool]

    def progress(self, *_: object) -> None:
        self.miss_writer("")
        self.loader.advance()

    def check_open(self) -> None:
        if not self.wanted():
            raise UnavailableError("the stream has ended")

    def miss_writer(self, who: str) -> None:
        self.check_open()
        self.planner.missed_writer = who


def _within(
    order: Listable, start: Position, count: int, share: Share, rows: int
) -> Batches | None:
    """Up to `count` batches of at most `rows` rows. None if the first has unusually long items."""
    batches = order.batches(*start, start.batch + count, share, rows)
    return batches if len(batches.ids) <= rows else None
