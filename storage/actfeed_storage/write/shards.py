"""Writes rows as shard files, and reports each durable run of them as a part."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import closing
from typing import NamedTuple

import google_crc32c
import numpy as np

from actfeed_proto.errors import LimitError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array, Bytes, as_bytes
from actfeed_storage.base.sizes import format_size
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.format.centres import read_coding
from actfeed_storage.format.layout import MAGIC, TRAILER, Layout
from actfeed_storage.format.manifest import Commit, Loss, Manifest
from actfeed_storage.io.files import close_idle_files
from actfeed_storage.read.native import NativeStore
from actfeed_storage.write.encoding import Encoder
from actfeed_storage.write.sink import Sink
from actfeed_storage.write.sums import Sums, adding
from actfeed_storage.write.threads import TaskQueue, Workers

_ABSENT = np.iinfo(np.uint64).max
_WRITE_CHUNKS = 64
_THREADS = 4


class Part(NamedTuple):
    """Rows `start` to `stop` of some arrays, which are durable but not yet committed."""

    start: int
    stop: int
    checksums: Mapping[str, bytes]
    """Those of each array's new chunks, in order. They go into the commit's hash."""
    sums: Sums
    """The moments of these rows, unless the committer's own sums include them already."""
    losses: Mapping[str, Loss] = {}
    """What was measured of each quantised array."""


def check_shards(sink: Sink, manifest: Manifest, arrays: Iterable[ArrayInfo]) -> None:
    for info in arrays:
        if (size := Layout.of(manifest, info).most_shard_bytes) > sink.most_file_bytes:
            raise LimitError(
                f"a shard of {info.name!r} takes {format_size(size)}, and {sink.files.location} "
                f"takes files of up to {format_size(sink.most_file_bytes)}; write a store whose "
                f"{option('shard_rows')} is less than {manifest.shard_rows:,}"
            )


class ShardWriter:
    """Writes these arrays on the caller's thread, while other threads publish the full shards."""

    def __init__(self, sink: Sink, manifest: Manifest, arrays: Iterable[ArrayInfo]) -> None:
        self._syncer = TaskQueue("sync")
        self._publishers = Workers("publish", sink.publishers)
        arrays = list(arrays)
        self.backlog = max(1, sink.publishers // max(1, sum(a.is_activation for a in arrays)))
        """The most full shards of one array that wait to become durable."""
        self._arrays = {
            a.name: _ArrayWriter(sink, manifest, a, self._publish, self.backlog) for a in arrays
        }
        self._encoders = {name: array.encoder for name, array in self._arrays.items()}
        self._codings = {name: e.coding for name, e in self._encoders.items() if e.coding}
        self._workers = Workers("rows", min(_THREADS, os.cpu_count() or 1))
        self._rows: range | None = None

    def write(self, start: int, arrays: Mapping[str, Array], sums: Sums | None = None) -> None:
        """Add checked rows, which are not needed afterwards, and add their moments to `sums`.

        A part may begin at any row if the rows before it in its shard are durable.
        """
        self._syncer.check()
        stored = {
            name: self._encoders[name].encode(start, rows, self._workers)
            for name, rows in arrays.items()
        }
        with adding(sums or {}, stored, self._codings, self._workers):
            for name, values in stored.items():
                self._arrays[name].write(start, as_bytes(values))
        self._rows = range(start if self._rows is None else self._rows.start, start + len(values))

    def seal(self, sums: Sums | None = None) -> Future[Part]:
        """End the part that holds the rows written since the last one, and make it durable."""
        rows, self._rows = self._rows, None
        assert rows is not None
        checksums = {name: array.seal(rows.stop) for name, array in self._arrays.items()}
        losses = {name: e.meter.take() for name, e in self._encoders.items() if e.meter}
        return self._syncer.submit(Part, rows.start, rows.stop, checksums, sums or {}, losses)

    @property
    def has_rows(self) -> bool:
        return self._rows is not None

    def close(self) -> None:
        """Wait for the sealed parts, and drop the rest."""
        self._workers.shutdown(cancel_futures=True)
        self._syncer.shutdown()
        self._publishers.shutdown(cancel_futures=True)
        for array in self._arrays.values():
            array.close()

    def _publish(self, shard: "_ShardFile") -> Future[None]:
        """Shards may become durable in any order, but each counts only after those before it."""
        return self._syncer.submit(self._publishers.submit(shard.publish).result)


class _ArrayWriter:
    def __init__(
        self,
        sink: Sink,
        manifest: Manifest,
        info: ArrayInfo,
        publish: Callable[["_ShardFile"], Future[None]],
        backlog: int,
    ) -> None:
        self._sink = sink
        self._manifest = manifest
        self._layout = Layout.of(manifest, info)
        self.encoder = Encoder(self._layout, read_coding(sink.files, info))
        self._start_publishing = publish
        self._backlog = backlog
        self._shard: _ShardFile | None = None
        self._syncing: collections.deque[tuple[_ShardFile, Future[None]]] = collections.deque()
        self._checksums = bytearray()
        # Holds the rows that do not fill a chunk yet.
        self._edge = np.zeros((info.chunk_rows, info.stored.row_bytes), np.uint8)

    def write(self, row: int, rest: Bytes) -> None:
        chunk_rows, shard_rows = len(self._edge), self._layout.shard_rows
        while len(rest):
            shard = self._shard or self._open_shard(row)
            held = row % chunk_rows
            if held or len(rest) < chunk_rows:
                count = min(len(rest), chunk_rows - held)
                self._edge[held : held + count] = rest[:count]
                if held + count == chunk_rows:
                    shard.write(self._edge, chunk_rows)
            else:
                room = min(shard_rows - row % shard_rows, _WRITE_CHUNKS * chunk_rows)
                count = min(len(rest) - len(rest) % chunk_rows, room)
                shard.write(rest[:count], chunk_rows)
            row += count
            rest = rest[count:]
            if row % shard_rows == 0:
                self._publish(shard)

    def seal(self, stop: int) -> bytes:
        if self._shard:
            if held := stop % len(self._edge):
                self._edge[held:] = 0
                self._shard.write(self._edge, held)
            self._publish(self._shard)
        checksums, self._checksums = bytes(self._checksums), bytearray()
        return checksums

    def close(self) -> None:
        for shard in (self._shard, *(shard for shard, _ in self._syncing)):
            if shard:
                shard.upload.close()

    def _open_shard(self, row: int) -> "_ShardFile":
        number, kept = divmod(row, self._layout.shard_rows)
        shard = self._shard = _ShardFile(self._sink, self._layout, self.encoder, number)
        if kept:
            # Committed bytes are never overwritten, so a short shard grows as a copy. Reading it
            # checks it, or a damaged chunk would get a fresh, good checksum here.
            self._wait(0)
            written = dataclasses.replace(self._manifest, commits=(Commit(row, row, ""),))
            reader = NativeStore(self._sink.files, written).open_reader(self._layout.info)
            chunk_rows = len(self._edge)
            edge, step = row - kept % chunk_rows, _WRITE_CHUNKS * chunk_rows
            for start in range(row - kept, edge, step):
                shard.write(as_bytes(reader.read_rows(start, min(edge, start + step))), chunk_rows)
            if edge < row:
                self._edge[: row - edge] = as_bytes(reader.read_rows(edge, row))
            close_idle_files()  # An open file would keep the old shard's space after its rename.
        return shard

    def _publish(self, shard: "_ShardFile") -> None:
        self._wait(self._backlog - 1)  # This bounds the open files and the bytes not yet durable.
        self._checksums += shard.checksums
        self._syncing.append((shard, self._start_publishing(shard)))
        self._shard = None

    def _wait(self, left: int) -> None:
        while len(self._syncing) > left:
            self._syncing[0][1].result()
            self._syncing.popleft()


class _ShardFile:
    def __init__(self, sink: Sink, layout: Layout, encoder: Encoder, number: int) -> None:
        self.upload = sink.upload(layout.key(number))
        self.checksums = bytearray()
        self._mark = np.frombuffer(sink.shard_mark(), np.uint8)
        self._layout = layout
        self._compress = encoder.compress
        self._first_chunk = number * layout.shard_chunks
        self._index: list[tuple[int, int]] = []
        self._size = 0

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
        self.upload.write(buffers)

    def publish(self) -> None:
        index = np.full((self._layout.shard_chunks, 2), _ABSENT, "<u8")
        index[: len(self._index)] = self._index
        data = index.reshape(-1).view(np.uint8)
        checksum = np.array([google_crc32c.value(data)], "<u4").view(np.uint8)
        with closing(self.upload):
            self.upload.write([self._mark, data, checksum])
            self.upload.publish()
