"""Fetches an array's stored chunks, from files of their own or from shards, in few reads."""

import contextlib
import itertools
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from actfeed_storage.base.dtypes import DTYPES, Bytes, Ids
from actfeed_storage.base.stopwatch import decoding
from actfeed_storage.io.files import SECTOR, File, FileChunks, FileReplacedError, Files, Stat
from actfeed_storage.kernels.loops import Chunks
from actfeed_storage.read.anyzarr.byte_codecs import CHECKSUM_BYTES
from actfeed_storage.read.anyzarr.faults import Damage
from actfeed_storage.read.anyzarr.pipeline import (
    SHARDING,
    Pipeline,
    Shape,
    named_codecs,
    v3_pipeline,
)
from actfeed_storage.read.anyzarr.shard_index import ABSENT, IndexFormat, ShardIndex
from actfeed_storage.read.chunks import RESTORE, BadChunkError, ChunkReader

_REQUEST_BYTES = 1 << 20
_REQUEST_TILES = 256  # Up to two buffers a tile, and one system call takes at most 1,024.
_ATTEMPTS = 4


@dataclass(frozen=True)
class StoredArray:
    """What an array's metadata says. Values travel as the type that `bits_name` gives."""

    shape: Shape
    dtype: str
    fill: Any
    chunk_shape: Shape
    """Of what is decoded at once: in a sharded array, the inner chunk."""
    pipeline: Pipeline
    index: IndexFormat | None
    file_key: Callable[[Shape], str]
    """The key of the file at these coordinates in the grid of files."""

    @cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * DTYPES[self.dtype].itemsize

    def locate(self, place: Shape) -> tuple[Shape, int]:
        """A chunk's file, as coordinates, and its slot in that file's index."""
        if self.index is None:
            return place, 0
        shard, slot = [], 0
        for at, count in zip(place, self.index.grid, strict=True):
            shard.append(at // count)
            slot = slot * count + at % count
        return tuple(shard), slot


def v3_chunking(
    codecs: Any, shape: Shape, dtype: np.dtype[Any], fill: Any
) -> tuple[Shape, Pipeline, IndexFormat | None]:
    """A `StoredArray`'s chunk shape, pipeline and index, for files that hold `shape`."""
    named = named_codecs(codecs)
    if [name for name, _ in named] != [SHARDING]:
        return shape, v3_pipeline(codecs, shape, dtype, fill), None
    settings = named[0][1]
    index = IndexFormat.of(settings, shape)
    return index.chunk_shape, v3_pipeline(settings["codecs"], index.chunk_shape, dtype, fill), index


class Tile(NamedTuple):
    """The share of one stored chunk in one of the reader's chunks."""

    chunk: int
    place: Shape
    """The stored chunk's coordinates."""
    target: Bytes
    skip: int = 0
    """In a direct read, how many of the stored bytes come before `target`."""


class _Span(NamedTuple):
    start: int
    stop: int
    length: int
    tile: Tile


class StoredReader(ChunkReader):
    """Subclasses say which tiles make a chunk, and what to do with each."""

    direct = False
    """Whether the stored bytes go straight into the targets, and `deliver` is never called."""
    uncompressed = False
    """Whether they can: the same, or with a crc32c after each chunk."""
    tail_bytes = 0
    """How many of the bytes after a chunk in its shard `deliver` wants to see too."""

    def __init__(self, files: Files, array: StoredArray) -> None:
        self.files = files
        self.array = array
        self.scratch_bytes = files.scratch_bytes
        if array.index:
            self.scratch_bytes += array.index.size + files.gap_bytes
        if not self.direct:
            stored = max(array.pipeline.stored_limit, _REQUEST_BYTES if array.index else 0)
            self.scratch_bytes += stored + array.pipeline.scratch_bytes

    def deliver(self, tile: Tile, data: Bytes, length: int) -> None:
        """Decode a chunk, the first `length` bytes of `data`. May raise `Damage`."""
        self.array.pipeline.decode(data[:length], tile.target)

    @abstractmethod
    def absent(self, tile: Tile) -> None:
        """Fill in for a chunk that is not stored, or raise."""

    def version(self, shard: Shape) -> Hashable:
        return None

    def fault(self, tile: Tile, fault: str, remedy: str = RESTORE) -> BadChunkError:
        shard, _ = self.array.locate(tile.place)
        key = self.array.file_key(shard)
        self.files.forget(key, self.version(shard))
        return BadChunkError.of(self.files.name(key), self.rows_lost(tile), fault, remedy)

    def rows_lost(self, tile: Tile) -> range:
        return self.rows_of(tile.chunk)

    def fetch(self, tiles: Sequence[Tile]) -> int:
        """Read, check and deliver. Returns the bytes read."""
        by_file: dict[Shape, list[tuple[int, Tile]]] = defaultdict(list)
        for tile in tiles:
            shard, slot = self.array.locate(tile.place)
            by_file[shard].append((slot, tile))
        total = self._fetch_together(by_file) if self.uncompressed else 0
        return total + sum(self._fetch_file(shard, slots) for shard, slots in by_file.items())

    def _fetch_together(self, by_file: dict[Shape, list[tuple[int, Tile]]]) -> int:
        """Read in few calls, and remove the files that gave all of their tiles without a fault."""
        tail = 0 if self.direct else CHECKSUM_BYTES
        asked: list[tuple[Shape, int]] = []

        def files() -> Iterator[FileChunks]:
            for shard, slots in by_file.items():
                with contextlib.suppress(FileNotFoundError, FileReplacedError, Damage):
                    file = self.files.open(self.array.file_key(shard), self.version(shard))
                    stat, offsets, nbytes = self._offsets(file, shard, slots, tail)
                    targets = [tile.target for _, tile in slots]
                    asked.append((shard, nbytes))
                    yield file, Chunks(offsets, targets, np.empty((len(slots), 0), np.uint8)), stat

        good, start, total = self.files.read_together(files(), tail), 0, 0
        for shard, index_bytes in asked:
            slots = by_file[shard]
            arrived = list(itertools.compress(slots, good[start : start + len(slots)]))
            if len(arrived) == len(slots):
                del by_file[shard]
            total += index_bytes + sum(len(tile.target) + tail for _, tile in arrived)
            start += len(slots)
        return total

    def _offsets(
        self, file: File, shard: Shape, slots: list[tuple[int, Tile]], tail: int
    ) -> tuple[Stat, Ids, int]:
        """The file's version, where each tile starts in it, and the bytes read to find that out."""
        if self.array.index:
            index = ShardIndex(self.array.index, self.files.name(self.array.file_key(shard)), file)
            entries = index.find([slot for slot, _ in slots])
            stat, nbytes = index.stat, index.bytes_read
        else:
            stat, nbytes = file.stat(), 0
            entries = [(0, stat.size)] * len(slots)
        size = self.array.chunk_bytes + tail
        if any(length != size or offset + size > stat.size for offset, length in entries):
            raise Damage("is absent or out of place")
        starts = [offset + tile.skip for (offset, _), (_, tile) in zip(entries, slots, strict=True)]
        return stat, np.array(starts, np.int64), nbytes

    def _fetch_file(self, shard: Shape, slots: list[tuple[int, Tile]]) -> int:
        key = self.array.file_key(shard)
        tiles = [tile for _, tile in slots]
        for _ in range(_ATTEMPTS):
            try:
                file = self.files.open(key, self.version(shard))
                if self.array.index:
                    index = ShardIndex(self.array.index, self.files.name(key), file)
                    return self._from_shard(file, index, slots)
                return self._from_raw(file, tiles) if self.direct else self._from_whole(file, tiles)
            except FileReplacedError:
                continue
            except FileNotFoundError:
                for tile in tiles:
                    self.absent(tile)
                return 0
            except Damage as damage:
                raise self.fault(tiles[0], str(damage)) from None
        raise FileReplacedError(
            f"{self.files.name(key)} keeps changing while it is read; stop what is writing it"
        )

    def _from_whole(self, file: File, tiles: list[Tile]) -> int:
        data = file.read_all(self.array.pipeline.stored_limit)
        if data is None:
            raise Damage("is larger than any encoding of its values")
        for tile in tiles:
            self._deliver(tile, data, len(data))
        return len(data)

    def _from_raw(self, file: File, tiles: list[Tile]) -> int:
        total, size = 0, self.array.chunk_bytes
        spans = [_Span(p.skip, p.skip + len(p.target), size, p) for p in tiles]
        for request in self._requests(spans, 0):
            buffers = [span.tile.target for span in request]
            aligned = not any((b.ctypes.data | len(b) | request[0].start) % SECTOR for b in buffers)
            count = file.read_into(request[0].start, buffers, aligned=aligned)
            total += count
            if count < request[-1].stop - request[0].start or file.stat().size != size:
                raise Damage(f"holds {file.stat().size:,} bytes, not {size:,}")
        return total

    def _from_shard(self, file: File, index: ShardIndex, slots: list[tuple[int, Tile]]) -> int:
        size, spans = index.stat.size, []
        for (_, tile), entry in zip(slots, index.find([slot for slot, _ in slots]), strict=True):
            offset, length = entry
            if entry == ABSENT:
                self.absent(tile)
            elif offset + length > size:
                raise self.fault(tile, "lies outside its shard")
            elif not self.direct and length <= self.array.pipeline.stored_limit:
                stop = min(size, offset + length + self.tail_bytes)
                spans.append(_Span(offset, stop, length, tile))
            elif self.direct and length == self.array.chunk_bytes:
                start = offset + tile.skip
                spans.append(_Span(start, start + len(tile.target), length, tile))
            else:
                raise self.fault(tile, f"has an impossible length, {length:,} bytes")
        spans.sort(key=lambda span: span.start)
        total = index.bytes_read
        for request in self._requests(spans, self.files.gap_bytes):
            start, stop = request[0].start, max(span.stop for span in request)
            buffers = self._scatter(request) if self.direct else [np.empty(stop - start, np.uint8)]
            if file.read_version(index.stat, start, buffers) < stop - start:
                raise self.fault(request[-1].tile, "is cut short")
            total += stop - start
            for span in () if self.direct else request:
                data = buffers[0][span.start - start : span.stop - start]
                self._deliver(span.tile, data, span.length)
        return total

    def _requests(self, spans: list[_Span], gap: int) -> Iterator[list[_Span]]:
        """Ascending spans, grouped so that one read serves each group."""
        request: list[_Span] = []
        for span in spans:
            if request and (
                span.start - request[-1].stop > gap
                or len(request) == _REQUEST_TILES
                or (self.direct and span.start < request[-1].stop)
                or (not self.direct and span.stop - request[0].start > _REQUEST_BYTES)
            ):
                yield request
                request = []
            request.append(span)
        if request:
            yield request

    def _scatter(self, request: list[_Span]) -> list[Bytes]:
        """The targets, with a throwaway buffer for each gap between them."""
        buffers, at = [], request[0].start
        waste = np.empty(self.files.gap_bytes, np.uint8)
        for span in request:
            if span.start > at:
                buffers.append(waste[: span.start - at])
            buffers.append(span.tile.target)
            at = span.stop
        return buffers

    def _deliver(self, tile: Tile, data: Bytes, length: int) -> None:
        try:
            with decoding:
                self.deliver(tile, data, length)
        except Damage as damage:
            raise self.fault(tile, str(damage)) from None
