"""One request's reads from storage: many at once, in the order that they were asked for."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from actfeed_server.cache.budget import Budget
from actfeed_server.cache.chunks import Pinned, Want
from actfeed_server.cache.pool import map_memory
from actfeed_server.outputs import View
from actfeed_storage.dtypes import Bytes, Ids
from actfeed_storage.files import SECTOR
from actfeed_storage.store import ChunkReader

Task = Callable[[], None]

_FLIGHT_BYTES = 96 << 20  # Being read into the cache, over all workers.
_TASK_CHUNKS = 256
# A client hears of progress when a read ends, so a slow disk gets a task in several reads.
_READ_SECONDS = 1.0
_LEAST_READ_BYTES = 1 << 20
_SCRATCH_BYTES = 1 << 20
_COPY_BYTES = 128 << 10
_CUT_ROWS = 1 << 14


@dataclass(frozen=True)
class Crew:
    """How many reads run at once, and the scratch space in which each picks rows from chunks."""

    workers: int
    task_bytes: int
    """Of each task that reads into the cache."""
    scratch_bytes: int
    """Of each worker."""
    nbytes: int

    @classmethod
    def within(cls, view: View, nbytes: int) -> "Crew":
        """The largest crew that fits `nbytes`, or else one worker with room for one chunk."""
        readers = view.readers.values()
        chunk = max((reader.info.chunk_bytes for reader in readers), default=1)
        decoding = max((reader.scratch_bytes for reader in readers), default=0)
        most = view.store.files.concurrency
        workers = max(1, min(most, nbytes // (chunk + decoding)))
        scratch = max(chunk, min(_SCRATCH_BYTES, nbytes // workers - decoding))
        return cls(workers, _FLIGHT_BYTES // most, scratch, workers * (scratch + decoding))


class Load:
    """Tasks under way. The first failure stops the rest, and `wait` raises it."""

    def __init__(self, tasks: Iterator[Task]) -> None:
        self._tasks: Iterator[Task] = tasks
        self._lock = threading.Lock()
        self._futures: list[Future[None]] = []

    def start(self, executor: ThreadPoolExecutor, workers: int) -> None:
        self._futures = [executor.submit(self._work) for _ in range(workers)]

    def cancel(self) -> None:
        self._tasks = iter(())

    def wait(self) -> None:
        """Returns or raises only once no task is running."""
        failures = [future.exception() for future in self._futures]
        if failure := next(filter(None, failures), None):
            raise failure
        self._futures = []

    def _work(self) -> None:
        try:
            while True:
                with self._lock:
                    task = next(self._tasks, None)
                if task is None:
                    return
                task()
        except BaseException:
            self.cancel()
            raise


class Loader:
    """`on_read(chunks, bytes, seconds)` hears of each read, and may raise to stop the load."""

    def __init__(
        self, budget: Budget, crew: Crew, on_read: Callable[[int, int, float], None]
    ) -> None:
        self._budget = budget
        self._crew = crew
        self._on_read = on_read
        self._read_bytes = _LEAST_READ_BYTES
        self._executor = ThreadPoolExecutor(crew.workers, "actfeed-read")
        size = crew.scratch_bytes + -crew.scratch_bytes % SECTOR
        scratch = np.frombuffer(map_memory(crew.workers * size), np.uint8)
        self._scratches = list(scratch.reshape(crew.workers, size))

    def close(self) -> None:
        self._executor.shutdown()
        self._scratches = []

    def start(self, tasks: Iterator[Task], count: int | None = None) -> Load:
        """Run `tasks`, of which there are at most `count`."""
        load = Load(tasks)
        workers = self._crew.workers
        load.start(self._executor, workers if count is None else min(count, workers))
        return load

    def chunk_tasks(self, want: Want, pinned: Pinned) -> list[Task]:
        """Tasks that read into the cache the leased chunks that it lacks."""
        with self._budget.lock:
            unready = pinned.pool.unready(pinned.slots)
        chunks, slots = want.chunks[unready], pinned.slots[unready]
        crew = self._crew
        size = min(crew.task_bytes // want.reader.info.chunk_bytes, len(chunks) // crew.workers)
        size = max(1, min(size, _TASK_CHUNKS))
        return [
            functools.partial(
                self._cache, want.reader, pinned, chunks[at : at + size], slots[at : at + size]
            )
            for at in range(0, len(chunks), size)
        ]

    def row_tasks(
        self, readers: Mapping[str, ChunkReader], ids: Ids, outs: Mapping[str, Bytes]
    ) -> Iterator[Task]:
        """Tasks that write rows `ids` of each array to `outs`, reading each chunk once."""
        order = np.argsort(ids)
        ascending = ids[order]
        for name, out in outs.items():
            info = readers[name].info
            most = max(1, min(self._crew.scratch_bytes // info.chunk_bytes, _TASK_CHUNKS))
            for part in _whole_chunks(ascending, info.chunk_rows, most):
                yield functools.partial(
                    self._pick, readers[name], ascending[part], order[part], out
                )

    def read_rows(
        self, readers: Mapping[str, ChunkReader], ids: Ids, name: str, out: Bytes
    ) -> None:
        self._on_read(0, 0, 0.0)  # Raises if the request has ended, and this loader with it.
        self.start(self.row_tasks(readers, ids, {name: out}), len(ids)).wait()

    def _cache(self, reader: ChunkReader, pinned: Pinned, chunks: Ids, slots: Ids) -> None:
        pool = pinned.pool
        while True:
            most = max(1, self._read_bytes // reader.info.chunk_bytes)
            with self._budget.lock:
                mine = pool.claim(slots, most)
            if not len(mine):
                return self._on_read(0, 0, 0.0)
            ready = False
            try:
                started = time.perf_counter()
                buffers = [pool.chunks[slot] for slot in slots[mine].tolist()]
                count = reader.read(chunks[mine].tolist(), buffers)
                ready = True
            finally:
                with self._budget.lock:
                    pool.finish(slots[mine], ready=ready)
            seconds = max(1e-6, time.perf_counter() - started)
            rate = len(mine) * reader.info.chunk_bytes / seconds
            self._read_bytes = max(_LEAST_READ_BYTES, int(rate * _READ_SECONDS))
            self._on_read(len(mine), count, seconds)
            if len(mine) == len(slots):
                return None

    def _pick(self, reader: ChunkReader, ids: Ids, places: Ids, out: Bytes) -> None:
        info = reader.info
        started = time.perf_counter()
        numbers = ids // info.chunk_rows
        is_new = np.diff(numbers, prepend=-1) > 0
        chunks = numbers[is_new]
        sources = ids + (np.cumsum(is_new) - 1 - numbers) * info.chunk_rows
        scratch = self._scratches.pop()
        try:
            buffers = scratch[: len(chunks) * info.chunk_bytes].reshape(len(chunks), -1)
            count = reader.read(chunks.tolist(), list(buffers))
            rows = buffers.reshape(-1, info.row_bytes)
            for part in pieces(len(ids), info.row_bytes):
                out[places[part]] = rows.take(sources[part], axis=0, mode="clip")
        finally:
            self._scratches.append(scratch)
        self._on_read(len(chunks), count, time.perf_counter() - started)


def _whole_chunks(ascending: Ids, chunk_rows: int, most: int) -> Iterator[slice]:
    """Stretches of row ids that each lie in at most `most` chunks, and share none."""
    start = 0
    while start < len(ascending):
        numbers = ascending[start : start + _CUT_ROWS] // chunk_rows
        firsts = start + np.flatnonzero(np.diff(numbers, prepend=-1))[::most]
        start = int(ascending.searchsorted((numbers[-1] + 1) * chunk_rows))
        yield from itertools.starmap(slice, itertools.pairwise([*firsts.tolist(), start]))


def pieces(rows: int, row_bytes: int) -> Sequence[slice]:
    """Stretches of rows small enough to pass through the processor's cache."""
    step = max(1, _COPY_BYTES // row_bytes)
    return [slice(*pair) for pair in itertools.pairwise(range(0, rows + step, step))]
