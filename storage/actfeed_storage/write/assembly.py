"""Puts rows together from the pieces of global tensors, wherever those pieces are held.

Each shard has one owner, the rank that holds most of it. Other ranks leave their share of it in a
scratch file in the sink, which all of them can reach in any case.
"""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from actfeed_proto.errors import StorageError
from actfeed_storage.base.dtypes import DTYPES, Array, as_bytes
from actfeed_storage.write.boxes import Box
from actfeed_storage.write.pieces import LocalPieces, Outline, batches
from actfeed_storage.write.sink import Sink


class _Cut(NamedTuple):
    """The rows of one piece that lie in one shard, numbered as in the store."""

    name: str
    rank: int
    piece: int
    box: Box
    start: int
    stop: int
    row_bytes: int
    offset: int = -1
    """Where it lies in its rank's scratch file, if another rank owns the shard."""


class Assembly:
    """One append of the store's `rows`. Every rank makes the same plan.

    `head` fills the store's last shard and `tail` begins a new one. Both are rank 0's. Between
    them lie whole shards, and `shards` are this rank's. `head` also takes in the shards of the
    store's first `leading` rows.
    """

    def __init__(
        self,
        sink: Sink,
        outlines: Sequence[Mapping[str, Outline]],
        mine: Mapping[str, LocalPieces],
        rank: int,
        rows: range,
        shard_rows: int,
        leading: int = 0,
    ) -> None:
        self._sink = sink
        self._arrays = {name: outline for each in outlines for name, outline in each.items()}
        self._mine = mine
        self._rank = rank
        self._shard_rows = shard_rows
        self.rows = rows
        least = max(rows.start, leading)
        self.head = rows[: least + -least % shard_rows - rows.start]
        self.tail = range(max(self.head.stop, rows.stop - rows.stop % shard_rows), rows.stop)
        self.shards: list[range] = []
        self._cuts: dict[int, list[_Cut]] = collections.defaultdict(list)
        for cut in self._cut(outlines):
            self._cuts[cut.start // shard_rows].append(cut)
        ends = [0] * len(outlines)
        owned = [0] * len(outlines)
        for shard, cuts in sorted(self._cuts.items()):
            start = shard * shard_rows
            owner = 0
            if self.head.stop <= start < self.tail.start:
                shares = [0] * len(outlines)
                for cut in cuts:
                    shares[cut.rank] += (cut.stop - cut.start) * cut.row_bytes
                owner = max(range(len(shares)), key=lambda r: (shares[r], -owned[r]))
                owned[owner] += 1
                self.shards += [range(start, start + shard_rows)] if owner == rank else []
            for index, cut in enumerate(cuts):
                if cut.rank != owner:
                    cuts[index] = cut._replace(offset=ends[cut.rank])
                    ends[cut.rank] += (cut.stop - cut.start) * cut.row_bytes

    def send(self) -> None:
        """Write what this rank holds of other ranks' shards."""
        cuts = [cut for cuts in self._cuts.values() for cut in cuts if cut.rank == self._rank]
        if leaving := sorted((c for c in cuts if c.offset >= 0), key=lambda cut: cut.offset):
            with closing(self._sink.upload(self._key(self._rank), durable=False)) as upload:
                for cut in leaving:
                    for rows in batches(range(cut.start, cut.stop), cut.row_bytes):
                        values = np.ascontiguousarray(self._own(cut, rows))
                        upload.write([as_bytes(values).reshape(-1)])
                upload.publish()

    def read(self, rows: range) -> Iterator[tuple[range, dict[str, Array]]]:
        """Whole rows of shards that this rank owns, a few megabytes at a time."""
        arrays, size = self._arrays.items(), self._shard_rows
        row_bytes = sum(math.prod(o.shape[1:]) * DTYPES[o.dtype].itemsize for _, o in arrays)
        starts = range(rows.start - rows.start % size, rows.stop, size)
        shards = (range(max(at, rows.start), min(at + size, rows.stop)) for at in starts)
        for batch in (batch for shard in shards for batch in batches(shard, row_bytes)):
            whole = {
                name: np.empty((len(batch), *o.shape[1:]), DTYPES[o.dtype]) for name, o in arrays
            }
            for cut in self._cuts[batch.start // size]:
                if common := range(max(batch.start, cut.start), min(batch.stop, cut.stop)):
                    place = slice(common.start - batch.start, common.stop - batch.start)
                    fetch = self._own if cut.offset < 0 else self._received
                    whole[cut.name][place, *cut.box.slices[1:]] = fetch(cut, common)
            yield batch, whole

    def close(self) -> None:
        self._sink.remove(self._key(self._rank))

    def _cut(self, outlines: Sequence[Mapping[str, Outline]]) -> Iterator[_Cut]:
        for rank, each in enumerate(outlines):
            for name, outline in each.items():
                for piece, box in enumerate(outline.boxes):
                    row_bytes = math.prod(box.sizes[1:]) * DTYPES[outline.dtype].itemsize
                    start = self.rows.start + box.offsets[0]
                    end = start + box.sizes[0]
                    while row_bytes and start < end:
                        stop = min(end, start - start % self._shard_rows + self._shard_rows)
                        yield _Cut(name, rank, piece, box, start, stop, row_bytes)
                        start = stop

    def _own(self, cut: _Cut, rows: range) -> Array:
        first = rows.start - self.rows.start - cut.box.offsets[0]
        values = self._mine[cut.name].values[cut.piece][first : first + len(rows)]
        return values.astype(DTYPES[values.dtype.name], copy=False)

    def _received(self, cut: _Cut, rows: range) -> Array:
        values = np.empty((len(rows), *cut.box.sizes[1:]), DTYPES[self._arrays[cut.name].dtype])
        files, key = self._sink.files, self._key(cut.rank)
        offset = cut.offset + (rows.start - cut.start) * cut.row_bytes
        with suppress(FileNotFoundError):
            file = files.open_anew(key)
            if file.read_into(offset, [as_bytes(values).reshape(-1)]) == values.nbytes:
                return values
        raise StorageError(
            f"{files.name(key)}, with rank {cut.rank}'s pieces of {cut.name!r}, is missing or too "
            "short; check that the file system shows each rank what the others wrote"
        )

    def _key(self, rank: int) -> str:
        return self._sink.scratch_key(f"{self.rows.start}-{rank}")
