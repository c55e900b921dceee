"""What one job would cost a daemon, worked out without reading its arrays.

The buffers are sized, and the first segment is chosen, by the functions that the daemon uses. They
get expected sizes in place of real ones, so the work does not grow with the store.
"""

from dataclasses import dataclass

from actfeed_server.engine.choice import (
    ROW_PLAN_BYTES,
    Holding,
    Room,
    Sizes,
    choose,
    is_sparse,
    listed_batches,
    listed_rows,
    staged_bytes,
    stretch_end,
)
from actfeed_server.engine.coverage import Coverage
from actfeed_server.engine.feeds import FixedFeed
from actfeed_server.engine.sizing import JobBuffers, StreamBuffers
from actfeed_server.engine.spec import StreamSpec
from actfeed_server.memory.budget import Budget
from actfeed_storage.order.rows import Position, Share

_PARCEL_BATCHES, _RING_SLOTS = 64, 8  # The most that a default feed asks for.
_LISTED_ROWS = 1 << 20
_MARGIN = 1.07  # The headroom of staging, and the spread of windows around the expected one.


@dataclass(frozen=True)
class Estimate:
    """Budgets are in bytes, for a daemon that serves this job alone."""

    least_memory: int
    """Below this the daemon refuses the feed."""
    window_memory: int
    """Holds a window, so that none is read in several passes."""
    full_memory: int
    """Also holds the next window, which is read while this one is served."""
    buffer_bytes: int
    """The rings and scratch space of all the ranks, under the given budget."""
    read_bytes: int
    """In the first epoch, under the given budget. A compressed chunk counts at its full size."""
    served_bytes: int


def estimate(feed: FixedFeed, budget: Budget, ranks: int) -> Estimate:
    """`feed` was resolved within `budget`. Raises `LimitError` where the daemon would."""
    order, count, row_bytes = feed.order, feed.order.count, feed.pinned.read_bytes
    held, opening = budget.usage().reserved + order.nbytes, budget.peak_reserved
    coverage = Coverage(feed)
    window_rows = count / order.windows.number if feed.spec.shuffle else order.batch_rows()

    def buffer_bytes(limit: int) -> int:
        fair = max(0, limit - held)
        stream = StreamSpec(Position(0, 0), Share(0, 1, ranks), _PARCEL_BATCHES, _RING_SLOTS)
        each = StreamBuffers.of(feed, stream, fair, limit, copies=1)
        return JobBuffers.of(feed, fair).nbytes + ranks * each.nbytes

    def memory_for(segments: float) -> int:
        """The buffers grow with the budget, so raise it until it covers both."""
        limit = opening
        while (needed := held + buffer_bytes(limit) + int(segments * _MARGIN)) > limit:
            limit = needed + needed // 256
        return limit

    buffers = buffer_bytes(budget.limit)
    budget.reserve(buffers + order.nbytes, "the streams' batches and decoded chunks").release()
    room = budget.limit - held - buffers
    plan_rows = JobBuffers.of(feed, budget.limit - held).plan_rows
    staged = window_rows * (row_bytes + ROW_PLAN_BYTES)
    listed = min(window_rows, _LISTED_ROWS) * ROW_PLAN_BYTES
    whole = coverage.cached_bytes(window_rows, window_rows) + listed
    # Chunks that are mostly unwanted rows are not kept; a global shuffle has no next window.
    one = staged if is_sparse(staged, whole) else max(whole, staged)
    two = max(one, min(2 * one, coverage.cached_bytes(count, count) + 2 * listed))
    return Estimate(
        least_memory=memory_for(0),
        window_memory=memory_for(one),
        full_memory=memory_for(two),
        buffer_bytes=buffers,
        read_bytes=round(_read_bytes(feed, coverage, window_rows, room, plan_rows)),
        served_bytes=count * row_bytes,
    )


def _read_bytes(
    feed: FixedFeed, coverage: Coverage, window_rows: float, room: int, plan_rows: int
) -> float:
    """An epoch of segments like the first."""
    order, count, row_bytes = feed.order, feed.order.count, feed.pinned.read_bytes
    batches = stretch_end(order, 0, row_bytes, room)
    listed = listed_batches(batches, order.batch_rows(), listed_rows(plan_rows, room))
    whole = min(count, batches * order.batch_size)
    rows = min(count, listed * order.batch_size)
    sizes = Sizes(
        batches=batches,
        batch_bytes=staged_bytes(order.batch_rows(), 1, row_bytes),
        all_chunk_bytes=round(coverage.cached_bytes(whole, max(whole, window_rows))),
        listed=listed,
        staged_bytes=staged_bytes(rows, listed, row_bytes),
        chunk_bytes=round(coverage.cached_bytes(rows, max(rows, window_rows))) + 12 * rows,
        selection_bytes=coverage.selection_bytes(rows),
        store_bytes=feed.pinned.rows * row_bytes,
        has_twin=False,
    )
    choice = choose(sizes, Room(room, room, room))
    rows = min(count, choice.batches * order.batch_size)
    among = max(rows, window_rows)
    by_segment = coverage.read_bytes(rows, among) * count / rows
    if choice.holding is not Holding.CHUNKS:
        return by_segment

    def miss_rate(rows: float) -> float:
        return max(0.0, 1 - room / max(1, coverage.cached_bytes(rows, rows)))

    # A chunk that is wanted again, in its window or in another, may still be in the cache.
    by_window = coverage.read_bytes(among, among) * count / among
    once = coverage.read_bytes(count, count)
    again = (by_window - once) * miss_rate(count) * bool(feed.spec.shuffle)
    return once + again + (by_segment - by_window) * miss_rate(among)
