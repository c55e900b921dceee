"""One job's reads from storage: many at once, on threads that belong to the daemon."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from actfeed_proto.errors import Error, UnavailableError
from actfeed_server.engine.pinned import PinnedStore
from actfeed_server.engine.spec import TICK_SECONDS, Caller
from actfeed_server.memory.chunks import Pinned, Want
from actfeed_server.memory.pool import map_memory
from actfeed_storage.base.dtypes import Bytes, Ids
from actfeed_storage.io.files import SECTOR
from actfeed_storage.kernels.loops import Coding
from actfeed_storage.read.chunks import ChunkReader
from actfeed_storage.read.take import chunk_groups, take

Task = Callable[[], None]
OnRead = Callable[[int, int, float], None]
"""Hears of each read's chunks, bytes and seconds, on the thread that made it."""

_FLIGHT_BYTES = 96 << 20  # Being read into the cache, over all workers, until reads prove quick.
# If the disk then slows, progress and a revoked lease's memory wait for all that is in flight.
_MOST_FLIGHT_BYTES = 256 << 20
# A task costs Python the same whatever its size, so tasks grow while reads are quick.
_MOST_TASK_BYTES, _TASK_SECONDS = 64 << 20, 0.5
_TASK_CHUNKS = 1024
_PICK_CHUNKS = 256
# A client hears of progress when a read ends, so a slow disk gets a task in several reads.
_READ_SECONDS = 1.0
_LEAST_READ_BYTES = 1 << 20
_SCRATCH_BYTES = 1 << 20


@dataclass(frozen=True)
class ReadLimits:
    """How many reads run at once, and the scratch space in which each picks rows from chunks."""

    workers: int
    task_bytes: int
    """Of each task that reads into the cache, until reads prove quick."""
    scratch_bytes: int
    """Of each worker."""
    nbytes: int

    @classmethod
    def within(cls, pinned: PinnedStore, nbytes: int) -> "ReadLimits":
        """The most workers that fit `nbytes`, or else one with room for one chunk."""
        readers = pinned.readers.values()
        chunk = max((reader.info.chunk_bytes for reader in readers), default=1)
        decoding = max((reader.scratch_bytes for reader in readers), default=0)
        most = pinned.store.files.concurrency
        workers = max(1, min(most, nbytes // (chunk + decoding)))
        scratch = max(chunk, min(_SCRATCH_BYTES, nbytes // workers - decoding))
        return cls(workers, _FLIGHT_BYTES // most, scratch, workers * (scratch + decoding))


class Load:
    """Tasks under way. The first failure stops the rest. It is `done` once none is running."""

    def __init__(self, tasks: Iterator[Task] | None) -> None:
        self.tasks = tasks
        """None once there are no more to start."""
        self.running = 0
        self.failure: BaseException | None = None
        self.done = threading.Event()
        self.settle()

    def settle(self) -> None:
        if self.tasks is None and not self.running:
            self.done.set()


class Loader:
    """The loads of one queue run in order, and the queues take turns."""

    def __init__(self, limits: ReadLimits, threads: Executor, on_read: OnRead) -> None:
        self.advances = 0
        """Grows whenever the job's work gets further, so that its waiting callers can tell."""
        self.chunks_read = self.bytes_read = 0
        self._limits = limits
        self._threads = threads
        self._on_read = on_read
        self._changed = threading.Condition()
        self._queues: dict[Hashable, deque[Load]] = {}
        self._workers = 0
        self._closed = False
        self._rate = 0.0  # Of the last read, in bytes a second.
        size = limits.scratch_bytes + -limits.scratch_bytes % SECTOR
        scratch = np.frombuffer(map_memory(limits.workers * size), np.uint8)
        self._scratches = list(scratch.reshape(limits.workers, size))

    def close(self) -> None:
        """Fail the loads that are left, and wait for the tasks that are running."""
        with self._changed:
            self._closed = True
            for load in [load for loads in self._queues.values() for load in loads]:
                self._fail(load, UnavailableError("the stream has ended"))
            self._queues.clear()
            self._changed.wait_for(lambda: not self._workers)
            self._scratches = []

    def advance(self, *_: object) -> None:
        self.advances += 1

    def start(self, tasks: Iterator[Task] | None, queue: Hashable) -> Load:
        load = Load(tasks)
        with self._changed:
            if self._closed:
                self._fail(load, UnavailableError("the stream has ended"))
            elif tasks:
                self._queues.setdefault(queue, deque()).append(load)
                self._add_worker()
        return load

    def wait(self, load: Load, caller: Caller, tick: Callable[[], bool] = lambda: True) -> None:
        """Until the load is done or `tick` returns False. Raises the load's failure."""
        seen = self.advances
        while not load.done.wait(TICK_SECONDS) and tick():
            if seen == (seen := self.advances):
                caller.check_open()
            else:
                caller.progress()
        if load.failure:
            raise load.failure

    def read_rows(
        self, reader: ChunkReader, ids: Ids, out: Bytes, coding: Coding | None, caller: Caller
    ) -> None:
        """Write rows `ids` to `out`, past the cache, and expanded if there is a `coding`."""
        self.wait(
            self.start(self.row_tasks([(reader, out)], ids, coding=coding), id(caller)), caller
        )

    def chunk_tasks(
        self, reader: ChunkReader, want: Want, pinned: Pinned, ended: Callable[[], bool]
    ) -> list[Task]:
        """Tasks that read into the cache the leased chunks that it lacks, until the lease ends."""
        with pinned.pool.loaded:
            unready = pinned.pool.unready(pinned.slots)
        chunks, slots, limits = want.chunks[unready], pinned.slots[unready], self._limits
        quick = min(_MOST_TASK_BYTES, int(self._rate * _TASK_SECONDS))
        quick = min(quick, _MOST_FLIGHT_BYTES // limits.workers)
        size = max(limits.task_bytes, quick) // reader.info.chunk_bytes
        size = min(size, len(chunks) // limits.workers)
        size = max(1, min(size, _TASK_CHUNKS))
        parts = (slice(at, at + size) for at in range(0, len(chunks), size))
        cache = functools.partial(self._cache, reader, pinned, ended)
        return [functools.partial(cache, chunks[p], slots[p]) for p in parts]

    def row_tasks(
        self,
        outs: list[tuple[ChunkReader, Bytes]],
        ids: Ids,
        places: Ids | None = None,
        present: Mapping[ChunkReader, Bytes] | None = None,
        coding: Coding | None = None,
    ) -> Iterator[Task]:
        """Tasks that write rows `ids` of each array to `out[places]`, reading each chunk once.

        With `present`, which has a flag for each place, they skip the rows that are there
        already, and flag the others.
        """
        order = np.argsort(ids)
        ascending, places = ids[order], order if places is None else places[order]
        for reader, out in outs:
            most = max(1, min(self._limits.scratch_bytes // reader.info.chunk_bytes, _PICK_CHUNKS))
            flags = present[reader] if present else None
            for part in chunk_groups(ascending, reader.info.chunk_rows, most):
                yield functools.partial(
                    self._pick, reader, ascending[part], places[part], out, flags, coding
                )

    def _add_worker(self) -> None:
        if self._workers < self._limits.workers:
            self._threads.submit(self._work)
            self._workers += 1

    def _work(self) -> None:
        """One task, and then back to the end of the line, so that jobs share the threads fairly."""
        with self._changed:
            started = self._next_task()
            if started:
                self._add_worker()
        failure = None
        try:
            if started:
                started[1]()
        except BaseException as error:
            # A traceback would keep the read's buffers until the next garbage collection.
            failure = error.with_traceback(None) if isinstance(error, Error) else error
        with self._changed:
            if started:
                load = started[0]
                load.running -= 1
                if failure:
                    self._fail(load, failure)
                load.settle()
            self._workers -= 1
            if self._queues:
                self._add_worker()
            self._changed.notify_all()

    def _next_task(self) -> tuple[Load, Task] | None:
        while self._queues:
            loads = self._queues.pop(queue := next(iter(self._queues)))
            load = loads[0]
            try:
                task = next(load.tasks or iter(()), None)
            except Exception as error:
                task, load.failure = None, error
            if task is None:
                load.tasks = None
                loads.popleft().settle()
            if loads:
                self._queues[queue] = loads
            if task:
                load.running += 1
                return load, task
        return None

    @staticmethod
    def _fail(load: Load, failure: BaseException) -> None:
        load.tasks, load.failure = None, load.failure or failure
        load.settle()

    def _cache(
        self,
        reader: ChunkReader,
        pinned: Pinned,
        ended: Callable[[], bool],
        chunks: Ids,
        slots: Ids,
    ) -> None:
        pool = pinned.pool
        while not self._closed:
            read_bytes = max(_LEAST_READ_BYTES, int(self._rate * _READ_SECONDS))
            most = max(1, read_bytes // reader.info.chunk_bytes)
            with pool.loaded:
                mine = pool.claim(slots, most)
            if not len(mine):
                return self.advance()
            ready = False
            try:
                started = time.perf_counter()
                buffers = [pool.chunks[slot] for slot in slots[mine].tolist()]
                count = reader.read(chunks[mine].tolist(), buffers)
                seconds = max(1e-6, time.perf_counter() - started)
                self._report(len(mine), count, seconds)
                ready = True
            finally:
                with pool.loaded:
                    pool.finish(slots[mine], ready=ready)
            self._rate = len(mine) * reader.info.chunk_bytes / seconds
            if len(mine) == len(slots) or ended():
                return None
        raise UnavailableError("the stream has ended")

    def _pick(
        self,
        reader: ChunkReader,
        ids: Ids,
        places: Ids,
        out: Bytes,
        present: Bytes | None,
        coding: Coding | None,
    ) -> None:
        if present is not None:
            absent = present[places] == 0
            ids, places = ids[absent], places[absent]
        if not len(ids):
            return
        started, scratch = time.perf_counter(), self._scratches.pop()
        try:
            chunks, nbytes = take(reader, ids, out, places, scratch, coding)
        finally:
            self._scratches.append(scratch)
        self._report(chunks, nbytes, time.perf_counter() - started)
        if present is not None:
            present[places] = 1

    def _report(self, chunks: int, nbytes: int, seconds: float) -> None:
        """Call this before the chunks are served: it is what makes the store be checked again."""
        with self._changed:
            self.chunks_read += chunks
            self.bytes_read += nbytes
        self.advance()
        self._on_read(chunks, nbytes, seconds)
