"""Reads the uncompressed arrays that actfeed wrote, straight into the caller's buffers."""

import bisect
from collections.abc import Callable, Hashable, Iterator, Sequence

import google_crc32c
import numpy as np

from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.base.stopwatch import decoding
from actfeed_storage.format.layout import MAGIC, TRAILER, Layout
from actfeed_storage.io.files import File, FileChunks, Files, places_left, sector_aligned
from actfeed_storage.kernels.loops import Chunks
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

    @property
    def read_bytes(self) -> int:
        return self._layout.stride

    def read(self, chunks: Sequence[int], buffers: Sequence[Bytes]) -> int:
        layout = self._layout
        good = self._files.read_together(self._by_shard(chunks, buffers), layout.trailer_bytes)
        left, total = places_left(good, len(chunks)), good.count(1) * layout.stride
        for at in range(0, len(left), _BATCH_CHUNKS):
            batch = left[at : at + _BATCH_CHUNKS]
            total += self._read_batch([chunks[i] for i in batch], [buffers[i] for i in batch])
        return total

    def _by_shard(self, chunks: Sequence[int], buffers: Sequence[Bytes]) -> Iterator[FileChunks]:
        layout, numbers = self._layout, np.array(chunks, np.int64)
        offsets = numbers % layout.shard_chunks * layout.stride
        tags, start = layout.tags(numbers, self.rows), 0
        while start < len(chunks):
            end = (chunks[start] // layout.shard_chunks + 1) * layout.shard_chunks
            part = slice(start, bisect.bisect_left(chunks, end, start))
            yield self._open(chunks[start]), Chunks(offsets[part], buffers[part], tags[part]), None
            start = part.stop

    def _read_batch(self, chunks: Sequence[int], buffers: Sequence[Bytes]) -> int:
        """Reads remote chunks, and local ones that were not as expected."""
        trailers = sector_aligned(len(chunks), self._layout.trailer_bytes)
        total = self._fetch(chunks, buffers, trailers)
        with decoding:
            checked = map(self._check, chunks, buffers, trailers)
            untagged = [at for at, tagged in enumerate(checked) if not tagged]
        if untagged:
            total += self._by_index().read(
                [chunks[at] for at in untagged], [buffers[at] for at in untagged]
            )
        return total

    def _fetch(self, chunks: Sequence[int], buffers: Sequence[Bytes], trailers: Bytes) -> int:
        """Neighbouring chunks share a read. A chunk that is cut short gets a blank trailer."""
        layout, total, start = self._layout, 0, 0
        while start < len(chunks):
            chunk, within = chunks[start], chunks[start] % layout.shard_chunks
            into, stop = [buffers[start], trailers[start]], start + 1
            limit = min(len(chunks), start + layout.shard_chunks - within)
            while stop < limit and chunks[stop] == chunk + stop - start:
                into += buffers[stop], trailers[stop]
                stop += 1
            try:
                got = self._open(chunk).read_into(
                    within * layout.stride, into, aligned=layout.aligned
                )
            except FileNotFoundError:  # A remote file is looked for only by its first read.
                raise self._damaged(chunk, "is missing") from None
            trailers[start + got // layout.stride : stop] = 0
            total, start = total + got, stop
        return total

    def _open(self, chunk: int) -> File:
        layout, shard = self._layout, chunk // self._layout.shard_chunks
        try:
            return self._files.open(layout.key(shard), shard_version(layout, self.rows, shard))
        except FileNotFoundError:
            raise self._damaged(chunk, "is missing") from None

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
    info = layout.info
    return layout.store_id, info.digest, info.revision, min(rows, (shard + 1) * layout.shard_rows)


def tag_fault(layout: Layout, rows: int, chunk: int, trailer: Bytes) -> str | None:
    """What a chunk's tag shows to be wrong with it, in an array of `rows` rows."""
    _, _, salt, written, number = TRAILER.unpack_from(trailer.data)
    if salt != layout.salt or number != chunk:
        return "belongs to another store, array or shard"
    if written < min(layout.info.chunk_rows, rows - chunk * layout.info.chunk_rows):
        return "is older than the store's last commit"
    return None
