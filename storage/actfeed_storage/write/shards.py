"""Writes an array's rows as shard files. A shard appears whole, by rename, or not at all."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import Executor, Future

import google_crc32c
import numpy as np

from actfeed_storage.dtypes import Array, Bytes, as_bytes
from actfeed_storage.files import close_idle_files, skip_bytes
from actfeed_storage.io.durable import make_folder, partial_path, sync_folder
from actfeed_storage.layout import MAGIC, TRAILER, Layout
from actfeed_storage.local_files import LocalFiles
from actfeed_storage.manifest import Commit, Manifest
from actfeed_storage.native import NativeStore
from actfeed_storage.store import ArrayInfo, ChunkReader
from actfeed_storage.write.lock import Fence

_ABSENT = np.iinfo(np.uint64).max
_WRITE_CHUNKS = 64
_WRITE_BACK_BYTES = 8 << 20


class ArrayWriter:
    """Appends from row `start`. The rows before it in its shard must be on disk.

    Full shards are synced by `syncer` while the next one is written.
    """

    def __init__(
        self, fence: Fence, manifest: Manifest, info: ArrayInfo, start: int, syncer: Executor
    ) -> None:
        self.rows = start
        self._fence = fence
        self._manifest = manifest
        self._layout = layout = Layout.of(manifest, info)
        self._syncer = syncer
        self._shard: _ShardFile | None = None
        self._syncing: Future[None] | None = None
        self._digest = hashlib.sha256()
        # Holds the `rows % chunk_rows` rows that do not fill a chunk yet.
        self._edge = np.zeros((layout.info.chunk_rows, layout.info.row_bytes), np.uint8)

    def append(self, values: Array) -> None:
        """Add C-contiguous rows of the array's own type. They are not needed afterwards."""
        rest = as_bytes(values)
        chunk_rows, shard_rows = self._layout.info.chunk_rows, self._layout.shard_rows
        while len(rest):
            shard = self._shard = self._shard or self._open_shard()
            held = self.rows % chunk_rows
            if held or len(rest) < chunk_rows:
                count = min(len(rest), chunk_rows - held)
                self._edge[held : held + count] = rest[:count]
                if held + count == chunk_rows:
                    shard.write(self._edge, chunk_rows)
            else:
                room = min(shard_rows - self.rows % shard_rows, _WRITE_CHUNKS * chunk_rows)
                count = min(len(rest) - len(rest) % chunk_rows, room)
                shard.write(rest[:count], chunk_rows)
            self.rows += count
            rest = rest[count:]
            if self.rows % shard_rows == 0:
                self._publish(shard)

    def flush(self) -> str:
        """Make every row durable. Returns a digest of the chunks written since the last flush."""
        digest = self.seal()
        self.wait()
        return digest

    def seal(self) -> str:
        """As `flush`, but the rows are durable only after `wait`."""
        if self._shard:
            if held := self.rows % self._layout.info.chunk_rows:
                self._edge[held:] = 0
                self._shard.write(self._edge, held)
            self._publish(self._shard)
        digest, self._digest = self._digest.hexdigest(), hashlib.sha256()
        return digest

    def skip(self, stop: int, digest: str) -> None:
        """Pass over a whole shard that another writer made."""
        assert self._shard is None
        self.rows = stop
        self._digest.update(digest.encode())

    def abandon(self) -> None:
        """Drop the shard being written."""
        if self._shard:
            self._shard.discard()
            self._shard = None

    def _open_shard(self) -> "_ShardFile":
        layout = self._layout
        shard = self._shard = _ShardFile(self._fence, layout, self.rows // layout.shard_rows)
        if kept := self.rows % layout.shard_rows:
            # Committed bytes are never overwritten, so a short shard grows as a copy. Reading it
            # checks it, or a damaged chunk would get a fresh, good checksum here.
            self.wait()
            reader, chunk_rows = self._reader(), layout.info.chunk_rows
            edge = self.rows - kept % chunk_rows
            step = _WRITE_CHUNKS * chunk_rows
            for start in range(self.rows - kept, edge, step):
                shard.write(as_bytes(reader.read_rows(start, min(edge, start + step))), chunk_rows)
            if edge < self.rows:
                self._edge[: self.rows - edge] = as_bytes(reader.read_rows(edge, self.rows))
            close_idle_files()  # An open file would keep the old shard's space after its rename.
        return shard

    def _reader(self) -> ChunkReader:
        commits = (Commit(self.rows, self.rows, ""),)
        written = dataclasses.replace(self._manifest, commits=commits)
        return NativeStore(LocalFiles(self._fence.root), written).open_reader(self._layout.info)

    def _publish(self, shard: "_ShardFile") -> None:
        self.wait()
        self._digest.update(shard.checksums)
        self._syncing, self._shard = self._syncer.submit(shard.publish), None

    def wait(self) -> None:
        if self._syncing:
            self._syncing.result()
            self._syncing = None


class _ShardFile:
    def __init__(self, fence: Fence, layout: Layout, shard: int) -> None:
        self._fence = fence
        self._layout = layout
        self._path = fence.root / layout.key(shard)
        self._partial = partial_path(fence.root / layout.info.name / "shard")
        self._file = self._partial.open("xb", buffering=0)
        self._first_chunk = shard * layout.shard_chunks
        self._index: list[tuple[int, int]] = []
        self._size = self._written_back = 0
        self._compress = _compressor(layout)
        self.checksums = bytearray()

    def write(self, rows: Bytes, written: int) -> None:
        """Add whole chunks, each with `written` real rows."""
        layout = self._layout
        chunks = rows.reshape(-1, layout.info.chunk_bytes)
        trailers = np.zeros((len(chunks), layout.trailer_bytes), np.uint8)
        buffers = []
        for chunk, trailer in zip(chunks, trailers, strict=True):
            data = self._compress(chunk)
            checksum = google_crc32c.value(data)
            number = self._first_chunk + len(self._index)
            TRAILER.pack_into(trailer.data, 0, checksum, MAGIC, layout.salt, written, number)
            self.checksums += checksum.to_bytes(4, "little")
            self._index.append((self._size, len(data) + 4))
            self._size += len(data) + len(trailer)
            buffers += [data, trailer]
        self._write_fully(buffers)
        fresh = self._size - self._written_back
        if fresh >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # Linux starts writing dirty pages at this advice, so the disk need not wait for fsync.
            os.posix_fadvise(self._file.fileno(), self._written_back, fresh, os.POSIX_FADV_DONTNEED)
            self._written_back = self._size

    def publish(self) -> None:
        try:
            index = np.full((self._layout.shard_chunks, 2), _ABSENT, "<u8")
            index[: len(self._index)] = self._index
            data = index.reshape(-1).view(np.uint8)
            self._write_fully([data, np.array([google_crc32c.value(data)], "<u4").view(np.uint8)])
            os.fsync(self._file.fileno())
            self._fence.check()
            make_folder(self._path.parent)
            self._partial.replace(self._path)
            sync_folder(self._path.parent)
        finally:
            self.discard()

    def discard(self) -> None:
        self._file.close()
        self._partial.unlink(missing_ok=True)

    def _write_fully(self, buffers: list[Bytes]) -> None:
        while buffers:
            count = os.writev(self._file.fileno(), buffers)  # type: ignore[arg-type]
            buffers = skip_bytes(buffers, count)


def _compressor(layout: Layout) -> Callable[[Bytes], Bytes]:
    codec = layout.codec()
    if codec is None:
        return lambda chunk: chunk
    import numcodecs

    settings = codec["configuration"]
    if codec["name"] == "zstd":
        encoder, element = numcodecs.Zstd(settings["level"]), "u1"
    else:
        encoder = numcodecs.Blosc(settings["cname"], settings["clevel"], numcodecs.Blosc.SHUFFLE)
        element = f"u{settings['typesize']}"
    return lambda chunk: np.frombuffer(encoder.encode(chunk.view(element)), np.uint8)
