"""Finds a filtered harvest's sequences again. Its store lacks some tokens that the model read."""

import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence

from actfeed._harvest.sequences import Sequences
from actfeed._harvest.shuffling import spool
from actfeed._harvest.stream import Start, TokenStream
from actfeed._harvest.tokens import Numbered
from actfeed_proto.errors import MismatchError
from actfeed_storage.read.native import NativeStore

Marks = Sequence[Sequence[int]]
"""The `Start`s of some batches, in order, as a bookmark holds them."""


def with_mark(marks: Marks, start: Start) -> list[list[int]]:
    """Older marks lie further apart, so they stay few, and recent rows are found quickly."""
    kept = [start]
    earlier = [mark for mark in map(Start._make, marks) if mark.row < start.row]
    for before, mark in reversed(list(zip([Start(), *earlier], earlier, strict=False))):
        if kept[-1].row - before.row > start.row - kept[-1].row:
            kept.append(mark)
    return [list(mark) for mark in reversed(kept)]


class Replay:
    """Reads the corpus again, on one rank alone, and checks it against the store."""

    def __init__(self, open_stream: Callable[[NativeStore], TokenStream], batch_size: int) -> None:
        self._open_stream, self._size = open_stream, batch_size
        self._stream: TokenStream | None = None
        self._row = 0

    def batches(self, store: NativeStore, rows: range) -> Iterator[Sequences]:
        """Those that hold these stored rows."""
        if not self._stream or rows.start < self._row:
            marks = ((store.manifest and store.manifest.bookmark) or {}).get("marks", ())
            starts = [mark for mark in map(Start._make, marks) if mark.row <= rows.start]
            self._stream = self._open_stream(store)
            self._stream.skip_to(max(starts, default=Start()))
        stream, row = self._stream, rows.start
        while row < rows.stop:
            self._row = row
            while stream.known <= row and not stream.ended:
                stream.forget_before(row)
                stream.tokenise()
            difference = f"it has only {stream.known:,} rows"
            if stream.known > row:
                first = stream.batch_start(row)
                batch = stream.sequences(first, first + self._size)
                difference = batch.difference(store)
            if difference:
                raise MismatchError(
                    f"{store.files.location} was harvested from another corpus ({difference}); "
                    "give the same one, with the same options"
                )
            yield batch
            row = batch.row + batch.rows


class Recording:
    """Documents that can be read only once, kept in a temporary file to be read again."""

    def __init__(self, documents: Iterator[Numbered]) -> None:
        self._documents, self._size = documents, 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - It lasts as long as this object.
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Numbered]:
        offset = 0
        while True:
            self._file.seek(offset)
            if offset < self._size:
                document = pickle.load(self._file)
            elif (document := next(self._documents, None)) is None:
                return
            else:
                spool(self._file, document)
            offset = self._file.tell()
            self._size = max(self._size, offset)
            yield document
