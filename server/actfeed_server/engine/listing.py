"""Which chunks hold the rows of some batches."""

from typing import NamedTuple

import numpy as np

from actfeed_server.engine.pinned import PinnedStore
from actfeed_server.memory.chunks import Want
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.kernels import loops
from actfeed_storage.kernels.loops import MAX_SPAN, Places, sorted_places
from actfeed_storage.order.rows import Batches

__all__ = ["ChunkPlan", "Listing", "Places"]

_SPAN_PER_ROW = 32  # A bitmap of so many chunks, with its counts, takes 6 bytes a row.


class ChunkPlan(NamedTuple):
    """The chunks that hold some rows, and for each row the place of its chunk in that list."""

    chunks: Ids
    places: Places

    @classmethod
    def of(cls, ids: Ids, chunk_rows: int) -> "ChunkPlan":
        first, last = (int(end(ids)) // chunk_rows if len(ids) else 0 for end in (np.min, np.max))
        if (span := last - first + 1) > min(MAX_SPAN, _SPAN_PER_ROW * len(ids)):
            return cls(*sorted_places(ids // chunk_rows))
        chunks, places = np.empty(min(len(ids), span), np.int64), np.empty(len(ids), np.int32)
        found = loops.place_rows(np.ascontiguousarray(ids), chunk_rows, first, span, chunks, places)
        chunks.resize(found, refcheck=False)
        return cls(chunks, places)


class Listing:
    """Some batches' row ids, and the chunks of each array that hold them."""

    def __init__(self, pinned: PinnedStore, batches: Batches) -> None:
        self.batches = batches
        sizes = {reader.info.chunk_rows for reader in pinned.readers.values()}
        self.plans = {size: ChunkPlan.of(batches.ids, size) for size in sizes}
        self.wants = [
            Want(pinned.cache_keys[name], r.info, r.rows, self.plans[r.info.chunk_rows].chunks)
            for name, r in pinned.readers.items()
        ]
        places = sum(plan.places.nbytes for plan in self.plans.values())
        self.nbytes = batches.ids.nbytes + 16 * len(batches) + places
