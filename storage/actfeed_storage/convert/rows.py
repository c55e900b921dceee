"""Reads the selected rows of a store in stored order, passing over each chunk once."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from actfeed_proto.errors import LimitError
from actfeed_proto.spelling import option
from actfeed_storage.dtypes import DTYPES, Array, Ids
from actfeed_storage.selection import Selection
from actfeed_storage.sizes import format_size
from actfeed_storage.store import ArrayInfo, ChunkReader, Store

SOURCE_ROW = "source_row"

_SMALL_PIECE_BYTES = 64 << 10
_MOST_PIECE_BYTES = 8 << 20
_MOST_PIECE_ROWS = 1 << 16
_PIECES = 256  # The writer queues up to 64 pieces, which are then a quarter of the budget.
_MOST_QUEUED_BYTES = 192 << 20
_ITEM_BYTES = 40  # An item's end, and the temporaries of carrying it over.


class SelectedRows:
    """`names` gives the new store's name for each array to read. `origin` adds `SOURCE_ROW`."""

    def __init__(
        self,
        store: Store,
        names: Mapping[str, str],
        selection: Selection,
        memory: int,
        origin: bool,
    ) -> None:
        self.count = selection.count
        self._selection = selection
        self._origin = origin
        readers = {ours: store.reader(theirs) for theirs, ours in names.items()}
        self.arrays = [replace(reader.info, name=name) for name, reader in readers.items()]
        self.arrays += [ArrayInfo(SOURCE_ROW, "int64", (), 1)] * origin
        fixed = (
            sum(reader.info.chunk_bytes for reader in readers.values())
            + max(reader.scratch_bytes for reader in readers.values())
            + selection.nbytes
            + _ITEM_BYTES * store.items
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
        self._cursors = {name: _Cursor(reader, self.piece_rows) for name, reader in readers.items()}

    def read(self, start: int, stop: int) -> Iterator[dict[str, Array]]:
        """Entries `start` to `stop` of the selection, `piece_rows` at a time."""
        for first in range(start, stop, self.piece_rows):
            ids = self._selection.select(np.arange(first, min(stop, first + self.piece_rows)))
            rows = {name: cursor.take(ids) for name, cursor in self._cursors.items()}
            yield rows | {SOURCE_ROW: ids} if self._origin else rows


class _Cursor:
    """Keeps the chunks that it read last, since a chunk can be far larger than a piece."""

    def __init__(self, reader: ChunkReader, piece_rows: int) -> None:
        self._reader = reader
        self._most_chunks = -(-piece_rows // reader.info.chunk_rows)
        self._data: Array | None = None
        self._chunks = np.empty(0, np.int64)

    def take(self, ids: Ids) -> Array:
        """A copy of the rows `ids`, which ascend."""
        info = self._reader.info
        if self._data is None:
            self._data = np.empty((self._most_chunks, info.chunk_bytes), np.uint8)
        rows = np.empty((len(ids), *info.row_shape), DTYPES[info.dtype])
        chunks, within = np.divmod(ids, info.chunk_rows)
        done = 0
        while done < len(ids):
            slots = np.searchsorted(self._chunks, chunks[done:])
            held = np.append(self._chunks, -1)[slots] == chunks[done:]
            count = len(held) if held.all() else int(held.argmin())
            if count:
                places = slots[:count] * info.chunk_rows + within[done : done + count]
                np.take(info.from_bytes(self._data), places, 0, rows[done : done + count], "clip")
                done += count
            else:
                wanted = np.unique(chunks[done:])[: self._most_chunks]
                self._chunks = wanted[:0]  # A read that fails leaves nothing of use.
                self._reader.read(wanted.tolist(), list(self._data[: len(wanted)]))
                self._chunks = wanted
        return rows
