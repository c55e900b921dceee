"""Which chunks hold the rows of some batches."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actfeed_server.engine.pinned import PinnedStore
from actfeed_server.memory.chunks import Want
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.order.rows import Batches

Places = NDArray[np.int32]


class ChunkPlan(NamedTuple):
    """The chunks that hold some rows, and for each row the place of its chunk in that list."""

    chunks: Ids
    places: Places

    @classmethod
    def of(cls, ids: Ids, chunk_rows: int) -> "ChunkPlan":
        numbers = ids // chunk_rows
        if not len(ids):
            return cls(numbers, np.empty(0, np.int32))
        first, last = int(numbers.min()), int(numbers.max())
        if last - first > 2 * len(ids):
            chunks = np.unique(numbers)
            return cls(chunks, _places_by_hash(chunks, numbers))
        numbers -= first
        present = np.zeros(last - first + 1, bool)
        present[numbers] = True
        return cls(np.flatnonzero(present) + first, (np.cumsum(present, dtype="i4") - 1)[numbers])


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


def _places_by_hash(chunks: Ids, numbers: Ids) -> Places:
    """`chunks.searchsorted(numbers)`, but several times faster for all that do not collide."""
    mask = (1 << min(20, (16 * len(chunks)).bit_length())) - 1
    table = np.zeros(mask + 1, np.int32)
    table[chunks & mask] = np.arange(len(chunks))
    places: Places = table[numbers & mask]
    wrong = np.flatnonzero(chunks[places] != numbers)
    places[wrong] = chunks.searchsorted(numbers[wrong])
    return places
