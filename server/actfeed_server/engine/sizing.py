"""The buffers that a job and its streams keep while they are open, from sizes alone.

They take a small part of the job's fair share, and leave the rest for its windows.
"""

import mmap
from dataclasses import dataclass

from actfeed_server.engine.choice import PLAN_SHARE, ROW_PLAN_BYTES, SEGMENT_BYTES, UNRESERVED_ROWS
from actfeed_server.engine.feeds import ResolvedFeed
from actfeed_server.engine.loader import ReadLimits
from actfeed_server.engine.parcels import ALIGNMENT, parcel_offsets
from actfeed_server.engine.pinned import Output
from actfeed_server.engine.spec import StreamSpec
from actfeed_storage.order.rows import Share
from actfeed_storage.order.shuffle import DEFAULT_LANES, Window, resolved_fields

_MAX_PLAN_ROWS = 1 << 20
_MAX_PARCEL_BATCHES = 1024
# A parcel's messages and wake-ups take about a millisecond, a tenth of a full slot's gather.
_MAX_SLOT_BYTES = 96 << 20
_MAX_BULK_BYTES = 48 << 20
_MAX_FRAMED_BYTES = 24 << 20
# Under this size those messages cost more than the gather, so a ring gives up slots to reach it.
_GOOD_SLOT_BYTES = 4 << 20
_MAX_PIECE_BYTES = 2 << 20  # One reply's worth.
_MAX_BULK_PIECE_BYTES = 256 << 10  # It stays in the processor's cache until it is sent.
# As gathered, and twice more: as a reply and inside gRPC, or waiting in a bulk connection's socket.
_PIECE_COPIES = 3
_PLACE_BYTES = 16  # An int64, and the kernel's checked copy of it.
_MANY_RANKS = 8
LEAST_STRIPE_BYTES = 1 << 20
"""A smaller part of a parcel is not worth a connection of its own."""
_WINDOW_MARGIN = 1.05  # A window's chunks and row ids, against its rows.


@dataclass(frozen=True)
class JobBuffers:
    """What a job has once, however many ranks it has."""

    reads: ReadLimits
    plan_rows: int
    """The row ids for whose listing it reserves memory."""

    @classmethod
    def of(cls, feed: ResolvedFeed, fair: int) -> "JobBuffers":
        pinned = feed.pinned
        reads = ReadLimits.within(pinned, fair // 24)
        window, row_bytes = window_rows(feed), max(1, pinned.read_bytes)
        if window * row_bytes > fair:  # It will be staged, and such a lease covers its own ids.
            return cls(reads, 0)
        short_windows = 2 * min(SEGMENT_BYTES, fair // 4) // row_bytes
        wanted = min(
            _MAX_PLAN_ROWS, fair // PLAN_SHARE, feed.rows, max(short_windows, window * 9 // 8)
        )
        return cls(reads, max(0, wanted - UNRESERVED_ROWS))

    @property
    def nbytes(self) -> int:
        return self.reads.nbytes + self.plan_rows * ROW_PLAN_BYTES


@dataclass(frozen=True)
class StreamBuffers:
    """`slots` is 0 without a ring. `piece_bytes` is 0 when every parcel fits a slot.

    Each bulk connection has a piece of its own.
    """

    outputs: tuple[Output, ...]
    parcel_batches: int
    slot_rows: int
    slot_bytes: int
    slots: int
    piece_bytes: int
    connections: int
    nbytes: int

    @classmethod
    def of(
        cls, feed: ResolvedFeed, stream: StreamSpec, fair: int, limit: int, copies: float
    ) -> "StreamBuffers":
        """One stream's part of its job's allowance.

        `copies` is how many whole batches the job's streams take between them: about 1 for the
        ranks of one run, and more in a sweep.
        """
        order, share, outputs = (
            feed.order,
            stream.share,
            feed.pinned.sent(quantized=stream.quantized),
        )
        window = window_rows(feed) * feed.pinned.read_bytes
        part = fraction(share) / max(1, copies)
        room = int(part * _allowance(fair, limit, window, has_ranks=fraction(share) < 1))
        rows = max(1, order.batch_rows(share))
        # Expanded, since that is what a parcel costs its client.
        batch_bytes = rows * feed.pinned.served_bytes
        fitting = _parcel_bytes(stream, room, by_item=feed.spec.by_item) // batch_bytes
        plan_bytes = ROW_PLAN_BYTES
        if stream.connections:  # The places of all the arrays' rows are listed at once.
            plan_bytes += _PLACE_BYTES * sum(len(output.arrays) for output in outputs)
            fitting = min(fitting, room // 4 // (rows * plan_bytes))
        batches = max(1, min(stream.parcel_batches, _MAX_PARCEL_BATCHES, fitting))
        rows *= batches
        items = None
        if feed.spec.by_item:
            items = batches * (len(share.of(min(order.batch_size, order.count))) + 1)
            rows += rows // 2 if 8 * batch_bytes < room else 0  # Batches of items vary in size.
        slot_bytes = parcel_offsets(outputs, rows, items)[-1]
        slot_bytes += -slot_bytes % mmap.PAGESIZE
        # Three slots keep large batches flowing, unless every byte is needed to save on reads.
        least = min(3, int(part * fair) // 3 // slot_bytes) if window < limit else 1
        least = least if batches == 1 else 2
        slots = min(max(room // slot_bytes, least, 1), stream.ring_slots)
        piece_bytes = 0
        if feed.spec.by_item or not slots:
            widest = max(output.row_bytes for output in outputs) + ALIGNMENT
            most = _MAX_BULK_PIECE_BYTES if stream.connections else _MAX_PIECE_BYTES
            piece_bytes = max(widest, min(most, max(slot_bytes, room) // _PIECE_COPIES))
        in_pieces, connections = _PIECE_COPIES * piece_bytes, 0
        if stream.connections:
            useful = min(slot_bytes // LEAST_STRIPE_BYTES, room // in_pieces)
            connections = max(1, min(stream.connections, useful))
        nbytes = slots * slot_bytes + max(1, connections) * in_pieces + rows * plan_bytes
        return cls(outputs, batches, rows, slot_bytes, slots, piece_bytes, connections, nbytes)


def window_rows(feed: ResolvedFeed) -> int:
    """The most rows in a window. A global shuffle has one, and stored order one for each batch."""
    order = feed.order
    return min(feed.rows, order.window_batches * order.batch_rows())


def lanes_read(share: Share, feed: ResolvedFeed) -> float:
    """The part of a window's blocks that hold the rows of this share of its batches."""
    in_lanes = isinstance(feed.spec.shuffle, Window)
    return fraction(whole_lanes(share, share, feed)) if in_lanes else 1


def fraction(share: Share) -> float:
    return (share.stop - share.start) / share.parts


def whole_lanes(first: Share, last: Share, feed: ResolvedFeed) -> Share:
    """From the start of one share to the end of another, widened to the lanes that they touch."""
    shuffle = feed.spec.shuffle
    lanes = resolved_fields(shuffle)[2] if isinstance(shuffle, Window) else DEFAULT_LANES
    return Share(first.start * lanes // first.parts, -(-last.stop * lanes // last.parts), lanes)


def _parcel_bytes(stream: StreamSpec, room: int, *, by_item: bool) -> int:
    """The most that several batches may take in one parcel, for a stream that has `room`."""
    if stream.connections:  # The rows take no room on their way.
        return min(_MAX_BULK_BYTES, room)
    tight = room // 4
    if stream.ring_slots and fraction(stream.share) <= 1 / _MANY_RANKS:
        # Among many ranks the daemon always has another's slot to fill, so two each are enough.
        # A slot of items is half as large again as its batches, and any slot is whole pages.
        tight = max(tight, room // (3 if by_item else 2) - 2 * mmap.PAGESIZE)
    most = _MAX_SLOT_BYTES if stream.ring_slots else _MAX_FRAMED_BYTES
    return min(most, max(room // 8, min(tight, _GOOD_SLOT_BYTES)))


def _allowance(fair: int, limit: int, window: int, *, has_ranks: bool) -> int:
    """The bytes for the rings and frames of all the ranks of one run."""
    alone = max(fair // 10, min(fair // 3, limit // 80))
    if not has_ranks:
        return alone
    # Each rank's parcel costs as many messages as a whole one, so ranks also get what the
    # windows leave, up to a fifth.
    windows = min(2, int(fair / (window * _WINDOW_MARGIN + 1)))
    left = fair - int(windows * window * _WINDOW_MARGIN) - fair // 32 if windows else 0
    return max(alone, min(fair // 5, left))
