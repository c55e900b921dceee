"""The shuffle's temporary files. A run holds some rows, sorted by their places in the new store.

A run's file is its places as int64, and then its records. A record is 64-bit words: the place,
the row of every array, and a checksum. The new store's own checksums are made later, and would
not show a row that was damaged here.
"""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from actfeed_proto.errors import CorruptDataError
from actfeed_storage.base.dtypes import Array, Ids, Words, as_bytes
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.io.durable import partial_path, sync_folder

_WORD = 8
_SALT = np.uint64(0x9E37_79B9_7F4A_7C15)  # So that a record of zeros fails its checksum.


class Records:
    """Packs the rows of these arrays into records, and back."""

    def __init__(self, arrays: Sequence[ArrayInfo]) -> None:
        ends = (_WORD + np.cumsum([info.row_bytes for info in arrays])).tolist()
        self._fields = [(i, slice(e - i.row_bytes, e)) for i, e in zip(arrays, ends, strict=True)]
        self.words = -(-ends[-1] // _WORD) + 1

    def pack(self, places: Ids, rows: Mapping[str, Array]) -> Words:
        records = np.zeros((len(places), self.words), np.uint64)
        records[:, 0] = places
        for info, columns in self._fields:
            as_bytes(records)[:, columns] = as_bytes(rows[info.name])
        records[:, -1] = _checksums(records)
        return records

    def unpack(self, records: Words) -> dict[str, Array]:
        data = as_bytes(records)
        return {info.name: info.from_bytes(data[:, at].copy()) for info, at in self._fields}


class SortedRun:
    """`count` of the `total` rows, whose places are spread evenly because they are random."""

    def __init__(self, path: Path, count: int, total: int, words: int) -> None:
        self.path = path
        self.count = count
        self.total = total
        self.words = words
        self._last_found = (0, 0)

    def write(self, pieces: Iterable[Words]) -> None:
        """Write every record, in order. The file appears only once it is whole and durable."""
        partial, done = partial_path(self.path), 0
        try:
            with partial.open("xb") as file:
                for records in pieces:
                    file.seek(_WORD * done)
                    file.write(records[:, 0].tobytes())
                    file.seek(self._offset(done))
                    file.write(records.data)
                    done += len(records)
                file.flush()
                os.fsync(file.fileno())
            if done != self.count:
                raise _damaged(self.path.parent)
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(self.path.parent)

    def find(self, place: int) -> int:
        """How many records lie before `place`. One small read around a guess mostly tells."""
        last_place, last = self._last_found
        ahead = (place - last_place) * self.count // self.total
        radius = 4 * math.isqrt(abs(ahead)) + 16
        while True:
            low, high = (min(self.count, max(0, last + ahead + by)) for by in (-radius, radius))
            places = np.empty(high - low, np.int64)
            self._read(_WORD * low, places)
            at = int(np.searchsorted(places, place))
            if (at > 0 or low == 0) and (at < len(places) or high == self.count):
                self._last_found = (place, low + at)
                return low + at
            radius *= 4

    def read(self, first: int, records: Words) -> None:
        self._read(self._offset(first), records)
        if not np.array_equal(records[:, -1], _checksums(records)):
            raise _damaged(self.path.parent)

    def _offset(self, record: int) -> int:
        return _WORD * (self.count + record * self.words)

    def _read(self, offset: int, values: Array) -> None:
        # No file stays open, so any number of runs can be merged under a low limit on them.
        if values.size:
            with self.path.open("rb") as file:
                file.seek(offset)
                if file.readinto(values.data) != values.nbytes:
                    raise _damaged(self.path.parent)


def merge(
    runs: Sequence[SortedRun], start: int, stop: int, buffer_rows: int, piece_rows: int
) -> Iterator[Words]:
    """The records of `runs` whose places are `start` to `stop`, in order."""
    count, total = sum(run.count for run in runs), runs[0].total
    buffer = np.empty((min(buffer_rows, count, stop - start), runs[0].words), np.uint64)
    lows = np.array([run.find(start) for run in runs])
    while start < stop:
        # Aim a little under the buffer, and halve that where chance puts more rows in the range.
        end = min(stop, start + max(1, buffer_rows * total // count * 7 // 8))
        while (sizes := np.array([run.find(end) for run in runs]) - lows).sum() > len(buffer):
            if end == start + 1:
                raise _damaged(runs[0].path.parent)
            end = (start + end + 1) // 2
        if (sizes < 0).any():
            raise _damaged(runs[0].path.parent)
        filled = 0
        for run, low, size in zip(runs, lows.tolist(), sizes.tolist(), strict=True):
            run.read(low, buffer[filled : filled + size])
            filled += size
        places = buffer[:filled, 0].astype(np.int64)
        order = np.argsort(places)
        # Together the runs of all rows must hold each place once.
        in_range = (np.diff(places[order], prepend=start - 1, append=end) > 0).all()
        if not in_range or (count == total and filled != end - start):
            raise _damaged(runs[0].path.parent)
        for first in range(0, filled, piece_rows):
            yield buffer[order[first : first + piece_rows]]
        start, lows = end, lows + sizes


def _checksums(records: Words) -> Words:
    sums: Words = records[:, :-1].sum(axis=1, dtype=np.uint64) + _SALT
    return sums


def _damaged(folder: Path) -> CorruptDataError:
    return CorruptDataError(
        f"the shuffle's temporary files in {folder} are damaged; "
        "remove that folder and run the command again"
    )
