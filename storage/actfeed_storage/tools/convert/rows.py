"""Reads the selected rows of a store in stored order, passing over each chunk once."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from actfeed_proto.errors import LimitError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import DTYPES, Array, Ids
from actfeed_storage.base.sizes import format_size
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.order.selection import Selection
from actfeed_storage.read.chunks import ChunkReader
from actfeed_storage.read.scan import SERIAL, Scan
from actfeed_storage.read.store import Store

SOURCE_ROW = "source_row"

_SMALL_PIECE_BYTES = 64 << 10
_MOST_PIECE_BYTES = 8 << 20
_MOST_PIECE_ROWS = 1 << 16
_PIECES = 256  # The writer queues up to 64 pieces, which are then a quarter of the budget.
_MOST_QUEUED_BYTES = 192 << 20


class SelectedRows:
    """`names` gives the new store's name for each array to read, and `viewed` any other type.

    `held` bytes of `memory` are taken by selections and items. `origin` adds `SOURCE_ROW`.
    """

    def __init__(
        self,
        store: Store,
        names: Mapping[str, str],
        viewed: Mapping[str, str],
        selection: Selection,
        *,
        memory: int,
        held: int,
        origin: bool,
    ) -> None:
        self.count = selection.count
        self._selection = selection
        self._origin = origin
        self._viewed = viewed
        readers = {ours: store.reader(theirs) for theirs, ours in names.items()}
        self.arrays = [
            replace(reader.info, name=name, dtype=viewed.get(name, reader.info.dtype))
            for name, reader in readers.items()
        ]
        self.arrays += [ArrayInfo(SOURCE_ROW, "int64", (), 1)] * origin
        fixed = (
            sum(reader.info.chunk_bytes for reader in readers.values())
            + max(reader.scratch_bytes for reader in readers.values())
            + held
        )
        if memory < fixed * 9 // 8:
            raise LimitError(
                f"{option('memory')} ({format_size(memory)}) cannot hold a chunk of each array, "
                f"the choice of rows and the items' ends; "
                f"give {format_size(fixed * 5 // 4)} or more"
            )
        free = memory - fixed
        piece_bytes = min(_MOST_PIECE_BYTES, max(free // _PIECES, _SMALL_PIECE_BYTES), free // 8)
        row_bytes = sum(info.row_bytes for info in self.arrays)
        self.piece_rows = max(1, min(_MOST_PIECE_ROWS, piece_bytes // row_bytes))
        self.spare_bytes = free - min(free // 3, _MOST_QUEUED_BYTES)
        """What is left of `memory` beside the chunks being read and the pieces being written."""
        self._readers = readers
        self._scans: dict[str, Scan] = {}
        self._position = -1

    def read(self, start: int, stop: int) -> Iterator[dict[str, Array]]:
        """Entries `start` to `stop` of the selection, `piece_rows` at a time."""
        for first, ids in zip(itertools.count(start, self.piece_rows), self._ids(start, stop)):
            # Scans outlive a call, because one chunk can hold the rows of many calls.
            if first != self._position:
                self._scans = {name: self._scan(r, first) for name, r in self._readers.items()}
            self._position = -1  # A scan that fails cannot go on.
            rows = {name: scan.take(ids) for name, scan in self._scans.items()}
            rows |= {name: rows[name].view(DTYPES[dtype]) for name, dtype in self._viewed.items()}
            self._position = first + len(ids)
            yield rows | {SOURCE_ROW: ids} if self._origin else rows

    def rest(self) -> None:
        """Give up the chunks that are held for the next call."""
        self._scans, self._position = {}, -1

    def _ids(self, start: int, stop: int) -> Iterator[Ids]:
        for first in range(start, stop, self.piece_rows):
            yield self._selection.select(np.arange(first, min(stop, first + self.piece_rows)))

    def _scan(self, reader: ChunkReader, start: int) -> Scan:
        ids, piece_bytes = self._ids(start, self.count), self.piece_rows * reader.info.row_bytes
        return Scan.of_ids(reader, ids, self.count - start, SERIAL, piece_bytes)
