"""One rank's part of a shared write: whole shards, written on threads of their own."""

import collections
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple

from actfeed_storage.dtypes import Array
from actfeed_storage.io.durable import writing
from actfeed_storage.manifest import Manifest
from actfeed_storage.write.gatherer import Gatherer, Sums, new_sums
from actfeed_storage.write.lock import Fence
from actfeed_storage.write.rows import WriteOptions, checked_rows
from actfeed_storage.write.shards import ArrayWriter
from actfeed_storage.write.threads import Workers

_QUEUED_BYTES = 128 << 20
_QUEUED_PIECES = 64


class Part(NamedTuple):
    """Rows `start` to `stop` of every array, which lie in one shard and are durable."""

    start: int
    stop: int
    digests: list[str]
    sums: Sums


class PartWriter:
    """Takes rows from one thread, and makes it wait only when the disk has fallen behind."""

    def __init__(self, fence: Fence, manifest: Manifest, options: WriteOptions) -> None:
        self._fence = fence
        self._manifest = manifest
        self._options = options
        self._thread = Workers("write")
        self._syncer = Workers("sync")
        self._gatherer = Gatherer()
        self._queued: collections.deque[tuple[Future[None], int]] = collections.deque()
        self._sealed: collections.deque[tuple[int, Future[Part]]] = collections.deque()
        # These belong to the writing thread.
        self._writers: dict[str, ArrayWriter] = {}
        self._start = 0
        self._sums: Sums = {}
        self._syncing: Future[None] | None = None
        self._failure: BaseException | None = None

    def write(self, start: int, arrays: Mapping[str, Array], *, last: bool) -> None:
        """Queue the next rows of a shard, from row `start`. `last` ends the shard."""
        size = sum(values.nbytes for values in arrays.values())
        queued = self._queued
        while queued and (
            queued[0][0].done()
            or len(queued) >= _QUEUED_PIECES
            or (len(queued) > 1 and size + sum(held for _, held in queued) > _QUEUED_BYTES)
        ):
            queued.popleft()[0].result()
        part: Future[Part] | None = Future() if last else None
        queued.append((self._thread.submit(self._write, start, arrays, part), size))
        if part:
            self._sealed.append((start, part))

    def durable(self, before: int) -> list[Part]:
        """Wait for the shards ended before row `before`. Returns those not yet returned."""
        parts: list[Part] = []
        while self._sealed and (self._sealed[0][0] < before or self._sealed[0][1].done()):
            if parts and self._sealed[0][1].exception():
                break  # The next call raises it, once the good shards before it are counted.
            parts.append(self._sealed.popleft()[1].result())
        return parts

    def check(self) -> None:
        """Raise what went wrong on the writing threads, if anything has."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._gatherer.close()
        self._syncer.shutdown()
        for writer in self._writers.values():
            writer.abandon()

    def _write(self, start: int, arrays: Mapping[str, Array], part: Future[Part] | None) -> None:
        try:
            self.check()  # After a failure the rows that follow would land in the wrong place.
            arrays = checked_rows(arrays, self._manifest, self._options, start)
            with writing(self._fence.root):
                if not self._writers:
                    self._begin(start)
                with self._gatherer.adding(self._sums, arrays):
                    for name, writer in self._writers.items():
                        writer.append(arrays[name])
                if part:
                    self._seal(part)
        except BaseException as error:
            self._failure = self._failure or error
            if part:
                part.set_exception(error)
            raise

    def _begin(self, start: int) -> None:
        self._start = start
        self._sums = new_sums(self._manifest)
        self._writers = {
            name: ArrayWriter(self._fence, self._manifest, info, start, self._syncer)
            for name, info in sorted(self._manifest.arrays.items())
        }

    def _seal(self, part: Future[Part]) -> None:
        writers = list(self._writers.values())
        done = Part(self._start, writers[0].rows, [writer.seal() for writer in writers], self._sums)
        self._writers = {}
        if self._syncing:
            self._syncing.result()  # Bounds the open files, and the data that is not yet synced.
        self._syncing = self._syncer.submit(self._finish, writers, done, part)

    def _finish(self, writers: list[ArrayWriter], done: Part, part: Future[Part]) -> None:
        try:
            with writing(self._fence.root):
                for writer in writers:
                    writer.wait()
        except BaseException as error:
            self._failure = self._failure or error
            part.set_exception(error)
        else:
            part.set_result(done)
