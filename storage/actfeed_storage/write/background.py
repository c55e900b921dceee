"""Writes whole shards on threads of their own, while the caller prepares the next rows."""

import collections
from collections.abc import Iterator, Mapping
from concurrent.futures import Future

from actfeed_storage.base.dtypes import Array
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.write.rows import WriteOptions, checked_rows
from actfeed_storage.write.shards import Part, ShardWriter
from actfeed_storage.write.sink import Sink
from actfeed_storage.write.sums import new_sums
from actfeed_storage.write.threads import TaskQueue

_QUEUED_BYTES = 128 << 20
_QUEUED_BATCHES = 64

_Write = Future[Future[Part] | None]


class BackgroundWriter:
    """Makes one part of each shard. The caller waits only when the disk has fallen behind."""

    def __init__(self, sink: Sink, manifest: Manifest, options: WriteOptions) -> None:
        self.arrays = manifest.arrays
        self._manifest = manifest
        self._options = options
        self._tasks = TaskQueue("write")
        self._queued: collections.deque[tuple[_Write, int]] = collections.deque()
        self._ended: collections.deque[tuple[int, _Write]] = collections.deque()
        # Only the queue's thread uses these.
        self._writer = ShardWriter(sink, manifest, manifest.arrays.values())
        self._sums = new_sums(manifest)

    @property
    def backlog(self) -> int:
        return self._writer.backlog

    def write(self, start: int, arrays: Mapping[str, Array], *, last: bool) -> None:
        """Queue the next rows of a shard, from row `start`. `last` ends the shard."""
        size = sum(values.nbytes for values in arrays.values())
        queued = self._queued
        while queued and (
            queued[0][0].done()
            or len(queued) >= _QUEUED_BATCHES
            or (len(queued) > 1 and size + sum(held for _, held in queued) > _QUEUED_BYTES)
        ):
            queued.popleft()[0].result()
        queued.append((self._tasks.submit(self._write, start, arrays, last), size))
        if last:
            self._ended.append((start, queued[-1][0]))

    def parts(self, before: int) -> Iterator[Part]:
        """The parts that have become durable. It waits for those that begin before row `before`."""
        while self._ended:
            start, write = self._ended[0]
            sealed = write.result() if start < before or write.done() else None
            if not sealed or not (start < before or sealed.done()):
                return
            yield sealed.result()
            self._ended.popleft()

    def close(self) -> None:
        self._tasks.shutdown(cancel_futures=True)
        self._writer.close()

    def _write(self, start: int, arrays: Mapping[str, Array], last: bool) -> Future[Part] | None:
        arrays = checked_rows(arrays, self._manifest, self._options, start)
        self._writer.write(start, arrays, self._sums)
        if not last:
            return None
        sums, self._sums = self._sums, new_sums(self._manifest)
        return self._writer.seal(sums)
