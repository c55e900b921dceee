"""What reads an array's chunks, whoever wrote it and wherever it lies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from actfeed_proto.errors import CorruptDataError
from actfeed_storage.base.dtypes import Array, Bytes
from actfeed_storage.format.arrays import ArrayInfo

RESTORE = "restore the file from a copy (`actfeed verify` lists every bad chunk)"


class BadChunkError(CorruptDataError):
    """A damaged or absent chunk. `file` and `fault` repeat its message, for listings."""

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


class ConvertingReader(ChunkReader):
    """Serves `info`, each chunk of which is made from the same chunk of `stored`.

    `convert` fills a chunk's bytes from its stored rows, with `work_bytes` of memory. Without
    it, the bytes are the same and only their shape differs.
    """

    def __init__(
        self,
        stored: ChunkReader,
        info: ArrayInfo,
        convert: Callable[[Array, Bytes], None] | None,
        work_bytes: int = 0,
    ) -> None:
        self.info = info
        self.rows = stored.rows * info.chunk_rows // stored.info.chunk_rows
        self.scratch_bytes = stored.scratch_bytes + work_bytes
        self.scratch_bytes += stored.info.chunk_bytes if convert else 0
        self._stored = stored
        self._convert = convert

    @property
    def read_bytes(self) -> int:
        return self._stored.read_bytes

    def read(self, chunks: Sequence[int], buffers: Sequence[Bytes]) -> int:
        stored, convert = self._stored, self._convert
        if convert is None:
            return stored.read(chunks, buffers)
        data = np.empty(stored.info.chunk_bytes, np.uint8)
        # Stored chunks that fit their buffers are read into them, so neighbours share a request.
        fits = len(data) <= self.info.chunk_bytes
        total = stored.read(chunks, [buffer[: len(data)] for buffer in buffers]) if fits else 0
        for chunk, buffer in zip(chunks, buffers, strict=True):
            if fits:
                data[:] = buffer[: len(data)]
            else:
                total += stored.read([chunk], [data])
            convert(stored.info.from_bytes(data), buffer)
        return total
