"""Reads the uncompressed arrays that actfeed wrote, straight into the caller's buffers."""

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence

import google_crc32c

from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.base.stopwatch import decoding
from actfeed_storage.format.layout import MAGIC, TRAILER, Layout
from actfeed_storage.io.files import Files, Read, sector_aligned
from actfeed_storage.read.chunks import BadChunkError, ChunkReader

_BATCH_CHUNKS = 256  # Two buffers a chunk, and one system call takes at most 1,024.


class TaggedReader(ChunkReader):
    """`by_index` opens a reader that follows the shard index, for chunks that bear no tag."""

    def __init__(
        self, files: Files, layout: Layout, rows: int, by_index: Callable[[], ChunkReader]
    ) -> None:
        self.info = layout.info
        self.rows = rows
        self.scratch_bytes = files.scratch_bytes
        self._files = files
        self._layout = layout
        self._by_index = by_index
        self._trailer = struct.Struct(f"{TRAILER.format}{layout.trailer_bytes - TRAILER.size}x")

    @property
    def read_bytes(self) -> int:
        return self._layout.stride

    def read(self, chunks: Sequence[int], buffers: Sequence[Bytes]) -> int:
        total = 0
        for at in range(0, len(chunks), _BATCH_CHUNKS):
            batch = slice(at, at + _BATCH_CHUNKS)
            total += self._read_batch(chunks[batch], buffers[batch])
        return total

    def _read_batch(self, chunks: Sequence[int], buffers: Sequence[Bytes]) -> int:
        # This loop and that of `_fetch` hold the GIL for every chunk of a cold read. So they call
        # little, and leave to `_check` whatever is not a full chunk with the expected trailer.
        trailers = sector_aligned(len(chunks), self._layout.trailer_bytes)
        total = self._fetch(chunks, buffers, trailers)
        crc32c, salt, full = google_crc32c.value, self._layout.salt, self.info.chunk_rows
        # Not of a memoryview: Python 3.11 crashes if it collects one that a traceback still uses.
        found = self._trailer.iter_unpack(trailers)  # type: ignore[arg-type]
        with decoding:
            untagged = [
                at
                for at, (chunk, data, fields) in enumerate(zip(chunks, buffers, found, strict=True))
                if fields != (crc32c(data), MAGIC, salt, full, chunk)
                and not self._check(chunk, data, trailers[at])
            ]
        if untagged:
            total += self._by_index().read(
                [chunks[at] for at in untagged], [buffers[at] for at in untagged]
            )
        return total

    def _fetch(self, chunks: Sequence[int], buffers: Sequence[Bytes], trailers: Bytes) -> int:
        """Neighbouring chunks share a read. A chunk that is cut short gets a blank trailer."""
        layout, count = self._layout, len(chunks)
        stride, shard_chunks = layout.stride, layout.shard_chunks
        starts = [0]

        def reads() -> Iterator[Read]:
            first = end = 0  # The open shard holds chunks `first` to `end`.
            while (start := starts[-1]) < count:
                chunk = chunks[start]
                if not first <= chunk < end:
                    shard = chunk // shard_chunks
                    first, end = shard * shard_chunks, (shard + 1) * shard_chunks
                    version = shard_version(layout, self.rows, shard)
                    try:
                        file = self._files.open(layout.key(shard), version)
                    except FileNotFoundError:
                        raise self._damaged(chunk, "is missing") from None
                into, stop = [buffers[start], trailers[start]], start + 1
                while stop < count and chunks[stop] == chunk + stop - start < end:
                    into += buffers[stop], trailers[stop]
                    stop += 1
                starts.append(stop)
                yield file, (chunk - first) * stride, into

        total = done = 0
        try:
            for got in self._files.read_each(reads(), aligned=layout.aligned):
                start, stop = starts[done], starts[done + 1]
                if got < (stop - start) * stride:
                    trailers[start + got // stride : stop] = 0
                total, done = total + got, done + 1
        except FileNotFoundError:  # A remote file is looked for only by its first read.
            raise self._damaged(chunks[starts[done]], "is missing") from None
        return total

    def _check(self, chunk: int, data: Bytes, trailer: Bytes) -> bool:
        """False if there is no tag: another program rewrote the shard, or it is damaged."""
        checksum, magic, *_ = TRAILER.unpack_from(trailer.data)
        if magic != MAGIC:
            return False
        if google_crc32c.value(data) != checksum:
            raise self._damaged(chunk, "fails its checksum")
        if fault := tag_fault(self._layout, self.rows, chunk, trailer):
            raise self._damaged(chunk, fault)
        return True

    def _damaged(self, chunk: int, fault: str) -> BadChunkError:
        shard = chunk // self._layout.shard_chunks
        key = self._layout.key(shard)
        self._files.forget(key, shard_version(self._layout, self.rows, shard))
        return BadChunkError.of(self._files.name(key), self.rows_of(chunk), fault)


def shard_version(layout: Layout, rows: int, shard: int) -> Hashable:
    """A commit replaces the last shard, so an open file is good for one row count only."""
    return layout.store_id, layout.info.digest, min(rows, (shard + 1) * layout.shard_rows)


def tag_fault(layout: Layout, rows: int, chunk: int, trailer: Bytes) -> str | None:
    """What a chunk's tag shows to be wrong with it, in an array of `rows` rows."""
    _, _, salt, written, number = TRAILER.unpack_from(trailer.data)
    if salt != layout.salt or number != chunk:
        return "belongs to another store, array or shard"
    if written < min(layout.info.chunk_rows, rows - chunk * layout.info.chunk_rows):
        return "is older than the store's last commit"
    return None
