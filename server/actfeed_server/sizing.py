"""The buffers that a stream keeps for as long as it is open."""

import mmap
from dataclasses import dataclass

from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import FRAME_BYTES
from actfeed_server.cache.budget import Budget
from actfeed_server.feeds import Feed
from actfeed_server.fetch.loader import Crew
from actfeed_server.fetch.planner import ROW_PLAN_BYTES
from actfeed_server.parcels import ALIGNMENT, parcel_offsets
from actfeed_storage.order.rows import Share

_MAX_PARCEL_BATCHES = 1024
# A parcel's messages and wake-ups take about a millisecond, a tenth of a full slot's gather.
_MAX_SLOT_BYTES = 48 << 20
_MAX_FRAMED_BYTES = 24 << 20
_PIECE_COPIES = 3  # As gathered, as a reply, and inside gRPC.


@dataclass(frozen=True)
class Sizing:
    """`slots` is 0 without a ring. `piece_bytes` is 0 when every parcel fits a slot."""

    parcel_batches: int
    slot_rows: int
    slot_bytes: int
    slots: int
    piece_bytes: int
    crew: Crew
    nbytes: int

    @classmethod
    def of(cls, feed: Feed, start: pb.Start, share: Share, budget: Budget) -> "Sizing":
        """Take a small part of a fair share, and leave the rest for the window."""
        fair, outputs = budget.fair_share(), feed.view.outputs
        room = max(fair // 10, min(fair // 3, budget.limit // 80))
        rows = max(1, feed.order.batch_rows(share))
        batch_bytes = rows * sum(output.row_bytes for output in outputs)
        most = _MAX_SLOT_BYTES if start.ring_slots else _MAX_FRAMED_BYTES
        fitting = min(most, room // 8) // batch_bytes
        batches = max(1, min(start.parcel_batches, _MAX_PARCEL_BATCHES, fitting))
        rows *= batches
        items = None
        if start.feed.by_item:
            items = batches * (len(share.of(min(feed.order.batch_size, feed.order.count))) + 1)
            rows += rows // 2 if 8 * batch_bytes < room else 0  # Batches of items vary in size.
        slot_bytes = parcel_offsets(outputs, rows, items)[-1]
        slot_bytes += -slot_bytes % mmap.PAGESIZE
        # Three slots keep large batches flowing, unless every byte is needed to save on reads.
        window = feed.order.window_end(0) * feed.order.batch_rows(share) * feed.view.read_bytes
        least = min(3, fair // 3 // slot_bytes) if window < budget.limit else 1
        slots = min(max(room // slot_bytes, least, 1), start.ring_slots)
        piece_bytes = 0
        if start.feed.by_item or not slots:
            widest = max(output.row_bytes for output in outputs) + ALIGNMENT
            piece_bytes = max(widest, min(FRAME_BYTES, max(slot_bytes, room) // _PIECE_COPIES))
        crew = Crew.within(feed.view, fair // 24)
        buffers = slots * slot_bytes + _PIECE_COPIES * piece_bytes
        nbytes = buffers + crew.nbytes + rows * ROW_PLAN_BYTES + 2 * feed.order.nbytes
        return cls(batches, rows, slot_bytes, slots, piece_bytes, crew, nbytes)
