"""A thread that works through a stream ahead of its caller."""

import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable

from actfeed._core.epochs import Epoch
from actfeed._core.source import Stream
from actfeed._remote.receiver import Batch, Caller, Failure, Tally
from actfeed_proto.errors import Error
from actfeed_storage.order.rows import Position


class Prefetcher:
    """Keeps `depth` batches ready, of a stream whose `get` does work, as a mixture's does.

    A store's own stream needs none, because its receiver already converts ahead of time.
    """

    def __init__(
        self,
        open_stream: Callable[[Position, Caller], Stream],
        start: Position,
        epoch: Epoch,
        depth: int,
        caller: Caller,
    ) -> None:
        self._open_stream = open_stream
        self._next = start
        self._epoch = epoch
        self._depth = depth
        self._caller = caller
        self._waited: tuple[float, float | None] = (0.0, None)
        """The caller's finished waits in all, and the start of the one under way."""
        # The daemons must hear of the trainer's step and waiting, not of this thread's.
        self._relayed = Caller(self._warn, self._clock, caller.step)
        self._ready: queue.SimpleQueue[Batch | Failure | Callable[[], None]] = queue.SimpleQueue()
        self._closed = False
        self._start()

    def get(self) -> Batch:
        began, (before, _) = time.monotonic(), self._waited
        self._relayed.step = self._caller.step
        if self._ready.empty():
            self._waited = (before, began)
        while not isinstance(item := self._ready.get(), Batch):
            if not isinstance(item, Failure):
                item()
            elif item.is_stale(began) and not self._closed:
                self._stop()
                self._waited = (before, began)
                self._start()
            else:
                raise item.error
        self._waited = (self._clock(), None)
        self._next = self._epoch.after(item.position, False)
        self._relayed.ready_batches = self._ready.qsize()
        self._room.put(True)
        return item

    def close(self) -> None:
        self._closed = True
        self._stop()
        self._ready = queue.SimpleQueue()  # Frees the batches that were ready.
        self._ready.put(Failure(Error("the feed was closed or moved"), 0))

    def _start(self) -> None:
        self._stream = self._open_stream(self._next, self._relayed)
        # Not a semaphore: Ctrl-C in the middle of its `release` would leave its lock held.
        self._room: queue.SimpleQueue[bool] = queue.SimpleQueue()
        thread = threading.Thread(target=self._run, name="actfeed-prefetch", daemon=True)
        try:
            thread.start()
            self._thread = thread
        except BaseException:
            self._room.put(False)
            self._stream.close()
            raise

    def _stop(self) -> None:
        self._room.put(False)
        self._stream.close()
        self._thread.join()

    def _run(self) -> None:
        try:
            for made in itertools.count():
                if made >= self._depth and not self._room.get():
                    raise Error("the feed was closed or moved")
                self._ready.put(self._stream.get())
        except BaseException as error:
            self._ready.put(Failure(error, time.monotonic()))

    def _warn(self, tally: Tally, message: str) -> None:
        """A warning is raised on the caller's thread, where it can point at the caller's line."""
        self._ready.put(functools.partial(self._caller.warn, tally, message))

    def _clock(self) -> float:
        total, since = self._waited
        return total if since is None else total + time.monotonic() - since
