"""One pass over an array's rows in stored order, with the next chunks being read meanwhile."""

import bisect
import functools
import itertools
import operator
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np

from actfeed_storage.base.dtypes import Array, Bytes, Ids
from actfeed_storage.io.files import Files
from actfeed_storage.read.chunks import ChunkReader
from actfeed_storage.read.take import pick_rows

T = TypeVar("T")

_LEAST_READ_BYTES, _MOST_READ_BYTES = 256 << 10, 1 << 20
_MOST_READ_CHUNKS = 256
_SMALL_CHUNK_BYTES = 4 << 10
_CHUNK_BYTES = 512  # What Python spends on a chunk while it is read.
_NO_CHUNKS = np.empty(0, np.int64), np.empty((0, 0), np.uint8)


@dataclass(frozen=True)
class ScanOptions:
    """How the rows behind a filter, moments, items or a subset are read. It changes no result."""

    threads: Executor | None = None
    """Without any, one read is made at a time."""
    depth: int = 0
    """The most reads that are under way or waiting to be used."""
    memory: int = 0
    """For those reads, on top of what the work itself declares."""
    on_read: Callable[[int, int, float], None] = lambda chunks, nbytes, seconds: None
    """Hears of each read, on the thread that made it."""
    confirm: Callable[[], None] = lambda: None
    """Called after the last read, before the result is kept or used. It may raise."""

    def shared_by(self, scans: int) -> "ScanOptions":
        return replace(self, depth=max(2, self.depth // scans), memory=self.memory // scans)


SERIAL = ScanOptions()


def full_speed(files: Files, nbytes: int = 1 << 62) -> tuple[int, int]:
    """The `depth` and `memory` beyond which scanning `nbytes` in usual chunks gains nothing."""
    # Reads are used in order, so at any time some have ended and wait for an earlier one.
    depth = min(2 * files.concurrency, nbytes // _SMALL_CHUNK_BYTES + 1)
    buffers = min((depth + 1) * _MOST_READ_BYTES * 5 // 4, 4 * nbytes)
    return depth, buffers + (depth + 1) * files.scratch_bytes


def in_order(
    tasks: Iterable[Callable[[], T]], threads: Executor | None, depth: int
) -> Generator[T, None, None]:
    """The tasks' results, up to `depth` of which exist at once. Closing it waits for the tasks."""
    if threads is None or depth < 2:
        yield from map(operator.call, tasks)
        return
    running: deque[Future[T]] = deque()
    try:
        for task in tasks:
            running.append(threads.submit(task))
            if len(running) == depth:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        wait(running)


class Scan:
    """Reads each of `chunks` once. They ascend, and there are at most `count`.

    If `options` allow no reading ahead, it holds one chunk, or as many as fit `own_bytes`.
    """

    def __init__(
        self,
        reader: ChunkReader,
        chunks: Iterator[int],
        count: int,
        options: ScanOptions,
        own_bytes: int,
    ) -> None:
        self._info = info = reader.info
        self._held: tuple[Ids, Bytes] = _NO_CHUNKS
        self._end = 0
        """The row after the last of the chunks held."""
        most, depth = _read_ahead(reader, count, options)
        if depth < 2:
            most = max(1, min(_MOST_READ_CHUNKS, own_bytes // info.chunk_bytes))
        groups = iter(lambda: list(itertools.islice(chunks, most)), [])
        tasks = (functools.partial(_read, reader, group, options) for group in groups)
        self._reads = in_order(tasks, options.threads, depth)

    @classmethod
    def of_range(
        cls,
        reader: ChunkReader,
        rows: range,
        options: ScanOptions,
        own_bytes: int = _MOST_READ_BYTES,
    ) -> Self:
        """For these rows, to be taken as ranges."""
        size = reader.info.chunk_rows
        chunks = range(rows.start // size, -(-rows.stop // size))
        return cls(reader, iter(chunks), len(chunks), options, own_bytes)

    @classmethod
    def of_ids(
        cls,
        reader: ChunkReader,
        ascending: Iterable[Ids],
        rows: int,
        options: ScanOptions,
        own_bytes: int = _MOST_READ_BYTES,
    ) -> Self:
        """For these ids, `rows` in all. They come lazily, since they might not fit in memory."""
        size = reader.info.chunk_rows
        count = min(rows, -(-reader.rows // size))
        return cls(reader, _chunks_of(ascending, size), count, options, own_bytes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reads.close()

    def take(self, ids: Ids | range) -> Array:
        """The next rows, in the array's own type and shape. Ids always get a copy."""
        info, done = self._info, 0
        out = np.empty((len(ids), info.row_bytes), np.uint8)
        while done < len(ids):
            if ids[done] >= self._end:
                self._held = _NO_CHUNKS  # Their memory is needed for the next read.
                self._held = next(self._reads)
                self._end = (int(self._held[0][-1]) + 1) * info.chunk_rows
            stop = bisect.bisect_left(ids, self._end, done)
            if not isinstance(ids, range):
                pick_rows(info, *self._held, ids[done:stop], out[done:stop], None)
            elif stop - done == len(ids):
                return info.from_bytes(self._slice(ids))
            else:
                out[done:stop] = self._slice(ids[done:stop])
            done = stop
        return info.from_bytes(out)

    def _slice(self, ids: range) -> Bytes:
        chunks, data = self._held
        first = ids.start - int(chunks[0]) * self._info.chunk_rows
        return data.reshape(-1, self._info.row_bytes)[first : first + len(ids)]


def scan_file(files: Files, key: str, limit: int, options: ScanOptions) -> Bytes | None:
    """A whole file, or None if it is longer than `limit`. The caller must check its contents."""
    file = files.open_anew(key)
    if (size := file.stat().size) > limit:
        return None
    data = np.empty(size, np.uint8)

    def read(start: int) -> int:
        started = time.perf_counter()
        nbytes = file.read_into(start, [data[start : start + step]])
        options.on_read(0, nbytes, time.perf_counter() - started)
        return nbytes

    depth = min(options.depth, options.memory // max(1, files.scratch_bytes))
    step = max(_MOST_READ_BYTES, -(-size // max(1, depth)))
    tasks = (functools.partial(read, start) for start in range(0, size, step))
    return data[: sum(in_order(tasks, options.threads, depth))]


def _read_ahead(reader: ChunkReader, count: int, options: ScanOptions) -> tuple[int, int]:
    """How many chunks make one read, and how many such reads fit at once."""
    if options.threads is None:
        return 0, 0
    room = options.memory // (options.depth + 1) - reader.scratch_bytes
    size = max(_LEAST_READ_BYTES, min(_MOST_READ_BYTES, room))
    # Chunks that lie apart take a request each, one after another, so few are spread over all.
    most = min(_MOST_READ_CHUNKS, size // reader.info.chunk_bytes, -(-count // options.depth)) or 1
    each = most * (reader.info.chunk_bytes + _CHUNK_BYTES) + reader.scratch_bytes
    # One more read may still be in memory, behind the rows that were taken last.
    return most, min(options.depth, options.memory // each - 1, count)


def _read(reader: ChunkReader, chunks: list[int], options: ScanOptions) -> tuple[Ids, Bytes]:
    started, data = time.perf_counter(), np.empty((len(chunks), reader.info.chunk_bytes), np.uint8)
    nbytes = reader.read(chunks, list(data))
    options.on_read(len(chunks), nbytes, time.perf_counter() - started)
    return np.array(chunks), data


def _chunks_of(ascending: Iterable[Ids], chunk_rows: int) -> Iterator[int]:
    last = -1
    for ids in ascending:
        numbers = ids // chunk_rows
        yield from map(int, numbers[np.diff(numbers, prepend=last) > 0])
        last = int(numbers[-1])
