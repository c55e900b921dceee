"""A feed's running parts, held apart from it so that dropping the feed can stop them."""

import atexit
import dataclasses
import os
import threading
import time
import weakref
from typing import Any, TypedDict

from actfeed._feed.arguments import warn
from actfeed._feed.delivery import Delivery
from actfeed._feed.workers import elsewhere_error
from actfeed._remote.prefetch import Prefetcher, StreamOptions, Tally
from actfeed._remote.private import PrivateDaemon
from actfeed._remote.source import Source
from actfeed_proto.errors import Error, InvalidArgumentError
from actfeed_storage.order.rows import Position, Share

_PARCEL_BATCHES = 64
COPIED_PARCEL_BYTES = 8 << 20  # Its batches are all finished ahead of time, perhaps onto a GPU.


class Stats(TypedDict):
    """Counts of the batches handed to the caller, and of the chunks behind them."""

    batches: int
    rows: int
    bytes: int
    load_seconds: float
    mean_load_seconds: float
    wait_seconds: float
    cache_hits: int
    cache_misses: int
    transport: str | None


class BatchStream:
    """Gives the batch at any position, from the prefetch queue when it is the next one there."""

    def __init__(self, options: StreamOptions, daemon: PrivateDaemon | None) -> None:
        self.options = options
        self._daemon = daemon
        self._closed = False
        self._pid = os.getpid()
        self._prefetcher: Prefetcher | None = None
        self._expected = Position(0, 0)
        self._tally = Tally()
        self._warned = False
        self._batches = self._rows = self._bytes = 0
        self._load_seconds = self._wait_seconds = 0.0
        _open.add(self)

    def batch_at(self, source: Source, delivery: Delivery, position: Position, step: int) -> Any:
        self.check_open()
        began = time.perf_counter()
        try:
            prefetcher, count = self._prefetcher, source.batch_count
            # One batch may lie between: the partial batch that steps skip.
            follows = position in (self._expected, self._expected.advanced(1, count))
            if not (prefetcher and follows):
                self.reset()
                most = self._parcel_batches(source, delivery)
                prefetcher = Prefetcher(source, self.options, position, most, delivery, self._tally)
                self._prefetcher = prefetcher
                self.check_open()  # A DataLoader's relay thread may have raced with `close`.
            while (batch := prefetcher.get(step, self._warn)).position != position:
                pass
            if isinstance(batch.value, Error):
                raise batch.value
            self._expected = position.advanced(1, count)
        except BaseException:
            self.reset()  # Ctrl-C may have come between taking a batch and counting it.
            raise
        self._batches += 1
        self._rows += batch.rows
        self._bytes += batch.nbytes
        self._load_seconds += batch.load_seconds
        self._wait_seconds += time.perf_counter() - began
        return delivery.hand_over(batch.value)

    def stats(self) -> Stats:
        return Stats(
            batches=self._batches,
            rows=self._rows,
            bytes=self._bytes,
            load_seconds=self._load_seconds,
            mean_load_seconds=self._load_seconds / max(1, self._batches),
            wait_seconds=self._wait_seconds,
            cache_hits=self._tally.cache_hits,
            cache_misses=self._tally.cache_misses,
            transport=self._tally.transport,
        )

    def read_only(self, share: Share) -> None:
        """Take this part of each batch, in place of the rank's own."""
        self.reset()
        self.options = dataclasses.replace(self.options, share=share)

    def check_open(self) -> None:
        if self._pid != os.getpid():
            raise elsewhere_error("ask the daemon")
        if self._closed:
            raise InvalidArgumentError("the feed is closed; open a new one")

    def reset(self) -> None:
        """Drop what was prefetched. A forked child has none of its parent's threads to stop."""
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher and self._pid == os.getpid():
            prefetcher.close()

    def close(self) -> None:
        self._closed = True
        self.reset()
        if self._daemon:
            self._daemon.release()

    def close_soon(self) -> None:
        """For the garbage collector, which may run on a thread that `close` would wait for."""
        if not self._closed:
            threading.Thread(target=self.close, name="actfeed-close", daemon=True).start()

    def _parcel_batches(self, source: Source, delivery: Delivery) -> int:
        if not self.options.prefetch:
            return 1
        if not delivery.copies:
            return _PARCEL_BATCHES
        own = len(self.options.share.of(source.spec.batch_size))
        rows = own * source.info.rows // max(1, source.info.count)
        return max(1, min(_PARCEL_BATCHES, COPIED_PARCEL_BYTES // max(1, rows * source.row_bytes)))

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)


def require_usable_grpc() -> None:
    if _forked_mid_stream:
        raise InvalidArgumentError(
            "this process was forked while its parent was reading a feed, and gRPC can crash or "
            'hang after that; start it with the "spawn" or "forkserver" method, or close the '
            "parent's feeds first"
        )


def _note_fork() -> None:
    global _forked_mid_stream
    _forked_mid_stream = _forked_mid_stream or any(stream._prefetcher for stream in _open)


@atexit.register
def _close_all() -> None:
    for stream in list(_open):
        stream.close()


_open: weakref.WeakSet[BatchStream] = weakref.WeakSet()
_forked_mid_stream = False
os.register_at_fork(after_in_child=_note_fork)
