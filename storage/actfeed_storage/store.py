"""What every store offers its readers, whoever wrote it and wherever it lies."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from actfeed_proto.errors import CorruptDataError, InvalidArgumentError, LimitError, NotFoundError
from actfeed_proto.spelling import option
from actfeed_storage.dtypes import DTYPES, Array, Bytes, Ids, is_float
from actfeed_storage.files import Files
from actfeed_storage.sizes import format_size

ROW_ID = "row_id"
MAX_CHUNK_BYTES = 1 << 30
"""The most that one chunk may decode to."""
BLOCK_BYTES = 128 << 10
RESTORE = "restore the file from a copy (`actfeed verify` lists every bad chunk)"

_WINDOW_BYTES = 1 << 30
_MIN_WINDOW_ROWS = 65_536
_SCAN_BYTES = 8 << 20


@dataclass(frozen=True)
class ArrayInfo:
    """One array of a store. `digest` tells apart the contents of a column added later."""

    name: str
    dtype: str
    row_shape: tuple[int, ...]
    chunk_rows: int
    digest: str = ""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * DTYPES[self.dtype].itemsize

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @property
    def is_activation(self) -> bool:
        return bool(self.row_shape) and is_float(self.dtype)

    def from_bytes(self, data: Bytes) -> Array:
        """Rows of this array, given as contiguous bytes, in their own type and shape."""
        return data.reshape(-1).view(DTYPES[self.dtype]).reshape(-1, *self.row_shape)


def widest(arrays: Iterable[ArrayInfo]) -> ArrayInfo:
    """The array that a store's layout and shuffle suit: activations, if there are any."""
    return max(arrays, key=lambda array: (array.is_activation, array.row_bytes))


def default_shuffle(arrays: Iterable[ArrayInfo]) -> tuple[int, int]:
    """The default `(block_rows, window_rows)` for a store of these arrays."""
    row_bytes = widest(arrays).row_bytes
    return rows_in_block(row_bytes), max(_MIN_WINDOW_ROWS, _WINDOW_BYTES // row_bytes)


def rows_in_block(row_bytes: int) -> int:
    """The largest power of two of such rows that fits `BLOCK_BYTES`, and at least one."""
    return 1 << (max(1, BLOCK_BYTES // row_bytes).bit_length() - 1)


def check_chunk_bytes(name: str, size: int) -> None:
    if size > MAX_CHUNK_BYTES:
        raise LimitError(
            f"a chunk of {name!r} decodes to {format_size(size)}, over the limit of "
            f"{format_size(MAX_CHUNK_BYTES)} on decoded chunk size; write the array with "
            "fewer rows in a chunk"
        )


class BadChunkError(CorruptDataError):
    """A damaged or absent chunk. `file` and `fault` are its message's parts, for listings."""

    file = ""
    fault = ""

    @classmethod
    def of(cls, file: str, rows: range, fault: str, remedy: str = RESTORE) -> "BadChunkError":
        error = cls(
            f"{file}: the chunk of rows {rows.start:,} to {rows.stop - 1:,} {fault}; {remedy}"
        )
        error.file, error.fault = file, fault
        return error


class ChunkReader(ABC):
    """Reads one array. Here a chunk is `info.chunk_rows` whole rows. Safe to share by threads."""

    info: ArrayInfo
    rows: int
    scratch_bytes: int = 0
    """The most memory that one call of `read` takes besides its buffers."""

    @property
    def read_bytes(self) -> int:
        """What reading one chunk takes from storage, if that is uncompressed."""
        return self.info.chunk_bytes

    @abstractmethod
    def read(self, chunks: Sequence[int], buffers: Sequence[Bytes]) -> int:
        """Fill flat buffers of `info.chunk_bytes` with checked, decoded chunks, given ascending.

        Rows past `rows` are left undefined. Returns the bytes read from storage.
        """

    def rows_of(self, chunk: int) -> range:
        size = self.info.chunk_rows
        return range(chunk * size, min(self.rows, (chunk + 1) * size))

    def read_rows(self, start: int, stop: int) -> Array:
        """Rows `start` to `stop`, in the array's own type and shape."""
        size = self.info.chunk_rows
        chunks = range(start // size, -(-stop // size))
        data = np.empty((len(chunks), self.info.chunk_bytes), np.uint8)
        self.read(chunks, list(data))
        return self.info.from_bytes(data)[start % size :][: stop - start]

    def scan(self, stop: int | None = None) -> Iterator[tuple[int, Array]]:
        """The rows before `stop` as `(first row, rows)`, a few megabytes at a time."""
        stop = self.rows if stop is None else stop
        step = max(1, _SCAN_BYTES // self.info.chunk_bytes) * self.info.chunk_rows
        for start in range(0, stop, step):
            yield start, self.read_rows(start, min(stop, start + step))


class Store(ABC):
    """A store as it stood when it was opened. Later commits need a new `open_store`."""

    files: Files
    rows: int
    arrays: Mapping[str, ArrayInfo]
    block_rows: int
    window_rows: int
    provenance: Mapping[str, Any]
    items: int = 0
    finished: bool = True
    """False while a writer has the store open, or after one died."""
    left_out: Mapping[str, str] = MappingProxyType({})
    """The arrays that are not in `arrays`, with the reason: another length, or unreadable."""

    @abstractmethod
    def identity(self, rows: int) -> str:
        """Names the first `rows` rows: equal in a copy, and unchanged by later appends."""

    def is_pinned_by(self, identity: str, rows: int, names: Iterable[str]) -> bool:
        """Whether a feed of these arrays that saved `identity` was given the same values."""
        return identity == self.identity(rows)

    def array_identity(self, name: str, rows: int) -> str:
        """As `identity`, but sure to cover this array, which a sample of the widest does not."""
        return self.identity(rows)

    @abstractmethod
    def open_reader(self, info: ArrayInfo) -> ChunkReader: ...

    @abstractmethod
    def cache_key(self, name: str) -> Hashable:
        """Equal for two stores when that array's full chunks are the same bytes in one place."""

    def layout_advice(self, name: str) -> str | None:
        """Why shuffled reads of that array are slow, if they are, and the command that helps."""
        return None

    def caveat(self, name: str) -> str | None:
        """What that array's metadata says about its values that reading them does not apply."""
        return None

    def attributes(self, name: str) -> Collection[str]:
        """The names of the attributes that another program gave that array."""
        return ()

    def for_arrays(self, names: Sequence[str]) -> "Store":
        """The store as a feed of these arrays sees it: every array in it has the same rows."""
        return self

    def items_at(self, rows: int) -> int:
        """How many items had been committed when the store first held `rows` rows."""
        return 0

    def item_ends(self, items: int) -> Ids:
        """The row after each of the first `items` items."""
        return np.empty(0, np.int64)

    def array(self, name: str) -> ArrayInfo:
        if name not in self.arrays:
            raise NotFoundError(
                f"the store has no array {name!r}; it has {listing([*self.arrays, ROW_ID])}"
            )
        return self.arrays[name]

    def reader(self, name: str) -> ChunkReader:
        return self.open_reader(self.array(name))

    def default_array(self) -> str:
        """The array meant when a feed names none."""
        return self._only(self.arrays.values())

    @staticmethod
    def _only(among: Iterable[ArrayInfo]) -> str:
        arrays = list(among)
        for candidates in (
            [array.name for array in arrays if array.is_activation],
            [array.name for array in arrays if array.row_shape],
            [array.name for array in arrays],
        ):
            if len(candidates) == 1:
                return candidates[0]
            if candidates:
                raise InvalidArgumentError(
                    f"the store has several arrays to choose from: {listing(candidates)}; "
                    f"name one or more with {option('arrays=')}"
                )
        raise InvalidArgumentError("the store has no rows yet; wait for its writer's first commit")


def listing(names: Iterable[str]) -> str:
    """Names for an error message, quoted so that they stay text, and not too many."""
    ordered = sorted(names)
    more = f" and {len(ordered) - 50} more" if len(ordered) > 50 else ""
    return ", ".join(map(repr, ordered[:50])) + more if ordered else "none"
