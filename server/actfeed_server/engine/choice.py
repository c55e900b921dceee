"""Chooses a segment from sizes alone: how many batches it has, and how their rows are held.

The daemon gives it the sizes of real batches, and `actfeed plan` those that it expects.
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from actfeed_storage.order.rows import Listable

ROW_PLAN_BYTES = 24
"""A listed row's id, and what sorting the ids takes."""
SEGMENT_BYTES = 128 << 20
"""Planning less than this at a time costs more than it saves."""
PLAN_SHARE = 256
"""A job lists one row at once for so many bytes of its fair share, which takes a tenth of it."""
UNRESERVED_ROWS = 1 << 15
"""Listing so few takes under a megabyte, for a few milliseconds."""
_BATCH_PLAN_BYTES = 96
_MAX_LISTED_BATCHES = 1 << 16
_HEADROOM = 32  # Staging leaves this fraction free, so that a small request revokes nothing.


class Holding(enum.Enum):
    """How a segment holds its rows, from the best way to the last resort."""

    SELECTION = enum.auto()
    """Every selected row has a place in the cache, for all epochs and feeds."""
    CHUNKS = enum.auto()
    """In whole chunks in the cache, which other feeds share."""
    STAGED = enum.auto()
    """Picked out of their chunks, for these batches only."""
    NOTHING = enum.auto()
    """They are read as they are sent."""


class Choice(NamedTuple):
    holding: Holding
    batches: int
    reads_once: bool
    """False if the chunks under these batches are read again for later ones, for want of room."""


@dataclass(frozen=True)
class Sizes:
    """Of the batches from a segment's start to `stretch_end`."""

    batches: int
    batch_bytes: int
    """One of them, staged."""
    all_chunk_bytes: int
    """The chunks under all of them."""
    listed: int
    """How many of them had their rows listed. The next three sizes are of those."""
    staged_bytes: int
    chunk_bytes: int
    selection_bytes: int | None
    """None unless the selection is sparse."""
    store_bytes: int
    has_twin: bool
    """Another tenant has the same order, and so reads the same chunks."""


class Room(NamedTuple):
    fair: int
    private: int
    """The largest lease that can be had."""
    for_chunks: int
    """The same for the listed chunks, of which others may have pinned some."""


def choose(sizes: Sizes, room: Room) -> Choice:
    whole_store_fits = sizes.store_bytes <= room.fair
    if sizes.selection_bytes and sizes.selection_bytes <= room.private and not whole_store_fits:
        return Choice(Holding.SELECTION, sizes.listed, True)
    # Chunks full of unselected rows can crowd out read-ahead. Staging drops those rows, but is
    # shared with no other feed or epoch.
    if (
        sizes.listed == sizes.batches
        and is_sparse(sizes.staged_bytes, sizes.chunk_bytes)
        and not (whole_store_fits or 2 * sizes.chunk_bytes <= room.fair or sizes.has_twin)
        and sizes.staged_bytes <= room.private
    ):
        return Choice(Holding.STAGED, sizes.listed, True)
    # The chunks of a few batches may fit where the window's do not, but would be read again and
    # again for the later ones.
    if max(sizes.chunk_bytes, sizes.all_chunk_bytes) <= room.for_chunks:
        return Choice(Holding.CHUNKS, sizes.listed, True)
    fitting = (room.private - room.private // _HEADROOM) // sizes.batch_bytes
    if not fitting:
        return Choice(Holding.NOTHING, 1, sizes.batches == 1)
    passes = -(-sizes.batches // fitting)
    return Choice(Holding.STAGED, -(-sizes.batches // passes), passes == 1)


def is_sparse(row_bytes: float, chunk_bytes: float) -> bool:
    """Whether rows take so much less than their chunks that picking them out pays."""
    return 3 * row_bytes < 2 * chunk_bytes


def staged_bytes(rows: int, batches: int, row_bytes: int) -> int:
    return rows * (row_bytes + ROW_PLAN_BYTES) + batches * _BATCH_PLAN_BYTES


def stretch_end(
    order: Listable, batch: int, row_bytes: int, fair: int, reach: int | None = None
) -> int:
    """The end of the window that holds `batch`, or of several windows if they are small.

    It goes by whole batches, so that a job's first rank does not plan far ahead of the others.
    With a `reach`, it takes in no more windows than those batches need.
    """
    batch_bytes = max(1, order.batch_rows() * row_bytes)
    least = max(1, min(SEGMENT_BYTES, fair // 4) // batch_bytes)
    least = min(least, reach or least)
    stop = order.window_end(min(batch + least, order.batch_count) - 1)
    return stop if stop - batch <= 2 * least else order.window_end(batch)


def listed_rows(reserved_rows: int, fair: int) -> int:
    """The most row ids to list at once: those that the job has reserved for, and a few more."""
    return reserved_rows + min(UNRESERVED_ROWS, fair // PLAN_SHARE)


def listed_batches(batches: int, batch_rows: int, rows: int) -> int:
    return max(1, min(batches, _MAX_LISTED_BATCHES, rows // max(1, batch_rows)))
