"""What one feed would cost a daemon, worked out without reading its arrays.

The daemon's own planner chooses the first segment. The chunks under it, and under the rest of the
epoch, are then counted by their chance of being drawn, so the work does not grow with the store.
"""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NoReturn, cast

import numpy as np

from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.cache.budget import Budget, Lease, Tenant
from actfeed_server.cache.chunks import Want
from actfeed_server.cache.pool import chunk_cost
from actfeed_server.feeds import Feed
from actfeed_server.fetch.planner import ROW_PLAN_BYTES, Planner
from actfeed_server.fetch.segment import Builder
from actfeed_server.sizing import Sizing
from actfeed_storage.order.mixing import sample_rows
from actfeed_storage.order.rows import WHOLE, Batches, Position, RowOrder, Share
from actfeed_storage.order.shuffle import Window, resolved_fields
from actfeed_storage.store import ChunkReader

_START = pb.Start(parcel_batches=64, ring_slots=8)  # The most that a default feed asks for.
_LISTED_ROWS = 1 << 20
_BLOCKS_IN_CHUNK = 64  # Of a chunk that holds more, this many stand for the rest.
_MARGIN = 1.07  # The planner's headroom, and the spread of windows around the expected one.


@dataclass(frozen=True)
class Estimate:
    """Budgets are in bytes, for a daemon that serves this feed alone."""

    least_memory: int
    """Below this the daemon refuses the feed."""
    window_memory: int
    """Holds a window, so that none is read in several passes."""
    full_memory: int
    """Also holds the next window, which is read while this one is served."""
    read_bytes: int
    """In the first epoch, under the given budget. A compressed chunk counts at its full size."""
    served_bytes: int


class DryBudget(Budget):
    """Grants the leases that fit and takes no memory for them. `peak` is the most ever reserved."""

    peak = 0

    def reserve(self, nbytes: int, what: str) -> Callable[[], None]:
        release = super().reserve(nbytes, what)
        self.peak = max(self.peak, self.usage().reserved)
        return release

    def lease(
        self, tenant: Tenant, wants: Sequence[Want], private_bytes: int, *, ahead: bool
    ) -> Lease | None:
        size = private_bytes + sum(want.nbytes for want in wants)
        return Lease(tenant, [], private_bytes, ahead) if size <= self.fair_share() else None


def estimate(feed: Feed, budget: DryBudget) -> Estimate:
    """`feed` was opened within `budget`. Raises `LimitError` where the daemon would."""
    order, count = feed.order, feed.order.count
    held, opening = budget.usage().reserved, budget.peak
    window_rows = count / order.window_count if feed.shuffle else order.batch_rows()
    arrays = [_Chunks(feed, reader) for reader in feed.view.readers.values()]

    def cached(rows: float, among: float) -> float:
        """The memory that holds the chunks under `rows` rows of a stretch of `among`."""
        return sum(array.under(rows, among) * array.cost for array in arrays)

    def memory_for(segments: float) -> int:
        """A stream's buffers grow with the budget, so raise it until it covers both."""
        limit = opening
        while True:
            buffers = Sizing.of(feed, _START, WHOLE, Budget(max(0, limit - held))).nbytes
            if (needed := held + buffers + int(segments * _MARGIN)) <= limit:
                return limit
            limit = needed + needed // 256

    with ExitStack() as stream:
        tenant = stream.enter_context(budget.tenant(feed.order_key))
        sizing = Sizing.of(feed, _START, WHOLE, budget)
        stream.callback(budget.reserve(sizing.nbytes, "a stream's batch and decoded chunk"))
        room = budget.fair_share()
        rows, is_cached = _first_segment(feed, budget, tenant)
    among = max(rows, window_rows)
    window, everything = cached(among, among), cached(count, count)
    read = 0.0
    for array in arrays:
        by_segment = array.under(rows, among) * count / rows
        if is_cached:
            # A chunk that is wanted again, in its window or in another, may still be in the cache.
            by_window = array.under(among, among) * count / among
            once = array.under(count, count)
            again = (by_window - once) * _miss_rate(room, everything) * bool(feed.shuffle)
            by_segment = once + again + (by_segment - by_window) * _miss_rate(room, window)
        read += by_segment * array.read_bytes

    staged = window_rows * (feed.view.read_bytes + ROW_PLAN_BYTES)
    listed = min(window_rows, _LISTED_ROWS) * ROW_PLAN_BYTES
    whole = cached(window_rows, window_rows) + listed
    # Chunks that are mostly unwanted rows are not kept; a global shuffle has no next window.
    one = staged if 3 * staged < 2 * whole else max(whole, staged)
    two = max(one, min(2 * one, everything + 2 * listed))
    return Estimate(
        least_memory=memory_for(0),
        window_memory=memory_for(one),
        full_memory=memory_for(two),
        read_bytes=round(read),
        served_bytes=count * feed.view.read_bytes,
    )


def _miss_rate(room: int, wanted: float) -> float:
    return max(0.0, 1 - room / wanted)


class _Chunks:
    """One array's chunks that hold selected rows, known through a sample of them."""

    def __init__(self, feed: Feed, reader: ChunkReader) -> None:
        self.cost = chunk_cost(reader.info)
        self.read_bytes = reader.read_bytes
        self._count, self._shuffled = feed.order.count, bool(feed.shuffle)
        selection, size = feed.selection, reader.info.chunk_rows
        block = resolved_fields(feed.shuffle)[1] if isinstance(feed.shuffle, Window) else size
        starts = sample_rows(selection)[:, None] // size * size
        spanned = (starts + size - 1) // block - starts // block + 1
        cuts = (starts // block + np.arange(min(spanned.max(), _BLOCKS_IN_CHUNK) + 1)) * block
        if spanned.max() > _BLOCKS_IN_CHUNK:
            cuts = starts + np.arange(_BLOCKS_IN_CHUNK + 1) * size // _BLOCKS_IN_CHUNK
        ranks = selection.rank(cuts.clip(starts, starts + size).ravel()).reshape(cuts.shape)
        self._repeats = np.maximum(1, spanned / _BLOCKS_IN_CHUNK)
        self._block_rows = np.diff(ranks) / self._repeats
        self._rows = ranks[:, -1] - ranks[:, 0]

    def under(self, rows: float, among: float) -> float:
        """How many are expected to hold `rows` rows of a stretch of `among` rows of the epoch."""
        if not self._shuffled:
            total = self._count * float(np.mean(1 / self._rows))
            return min(total, rows, total * (rows - 1) / self._count + 1)
        # The stretch is a random choice of blocks, and the rows are a random choice of its rows.
        drawn = min(1, among / self._count) * (1 - max(0, 1 - rows / among) ** self._block_rows)
        missed = np.prod((1 - drawn) ** self._repeats, axis=1)
        return self._count * float(np.mean((1 - missed) / self._rows))


def _first_segment(feed: Feed, budget: DryBudget, tenant: Tenant) -> tuple[int, bool]:
    """The rows that the planner loads at once, and whether it caches their chunks."""
    spec = feed.info.spec
    order = _DryOrder(feed.selection, feed.view.rows, spec.seed, feed.shuffle, spec.batch_size)
    builder = _DryBuilder()
    dry = dataclasses.replace(feed, order=order)
    planner = Planner(dry, WHOLE, tenant, budget, cast(Builder, builder), lambda _: None)
    with suppress(_Chosen):
        planner.needed(Position(0, 0))
    return min(order.count, order.planned * order.batch_size), builder.is_cached


class _DryOrder(RowOrder):
    """Notes how many batches were last asked for, and lists only a bounded number of their rows."""

    planned = 0

    def batches(
        self, epoch: int, first: int, stop: int, share: Share = WHOLE, max_rows: int | None = None
    ) -> Batches:
        rows = self.count if max_rows is None else max_rows
        self.planned = min(stop - first, max(1, rows // self.batch_rows(share)))
        return super().batches(epoch, first, stop, share, min(rows, _LISTED_ROWS))


class _Chosen(Exception):
    """The planner has made its choice."""


class _DryBuilder:
    """Stands in for `Builder`, and stops the planner where reads would start."""

    is_cached = False

    def cached(self, *_: object) -> NoReturn:
        self.is_cached = True
        raise _Chosen

    def staged(self, *_: object) -> NoReturn:
        raise _Chosen
