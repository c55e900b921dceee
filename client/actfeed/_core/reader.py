"""A feed's running parts, held apart from it so that dropping the feed can stop them."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from actfeed._core.arguments import warn
from actfeed._core.source import Source, Stream, batch_at
from actfeed._remote.private import leave_at_exit
from actfeed._remote.receiver import Caller, Tally
from actfeed_proto.errors import Error, InvalidArgumentError
from actfeed_storage.order.rows import Position

S = TypeVar("S", bound=Source)


class Reader(Generic[S]):
    """Gives a source's batch at any position, from the running stream if it is the next one there.

    `hand_over` sees each batch on the caller's thread. `lock` keeps the caller apart from the
    threads that serve a DataLoader's workers.
    """

    def __init__(self, source: S, hand_over: Callable[[Any], Any] | None = None) -> None:
        self.source = source
        self.lock = threading.RLock()
        self.stream: Stream | None = None
        self._hand_over = hand_over
        self.closed = False
        self._pid = os.getpid()
        self._expected = 0
        self._caller = Caller(_warn_once_for_each_store())
        _open.add(self)

    def batch_at(self, position: Position) -> Any:
        self.check_open()
        try:
            stream, epoch = self.stream, self.source.epoch
            self._caller.step = epoch.step_at(position)
            # One batch may lie between: the partial batch that steps skip.
            if not (stream and 0 <= epoch.index(position) - self._expected <= 1):
                self._stop_stream()
                self.stream = stream = self.source.stream(position, self._caller)
                self.check_open()  # A DataLoader's relay thread may have raced with `close`.
            batch = batch_at(stream, position)
            if isinstance(batch.value, Error):
                raise batch.value
            self._expected = epoch.index(position) + 1
        except BaseException:
            self._stop_stream()  # Ctrl-C may have come between taking a batch and counting it.
            raise
        for tally, rows, nbytes, seconds in batch.receipts:
            tally.batches += 1
            tally.rows += rows
            tally.bytes += nbytes
            tally.load_seconds += seconds
        return self._hand_over(batch.value) if self._hand_over else batch.value

    def restore(self, state: Mapping[str, Any]) -> Position:
        """Read the source that saved `state` from now on. If it is refused, nothing changes."""
        self.check_open()
        source, position = self.source.restored(state)
        self._stop_stream()
        self.source = source
        return position

    def check_open(self, action: str = "ask the daemon") -> None:
        if self._pid != os.getpid():
            raise elsewhere_error(action)
        if self.closed:
            raise InvalidArgumentError("the feed is closed; open a new one")

    def close(self) -> None:
        self.closed = True
        self._stop_stream()
        self.source.close()

    def close_soon(self) -> None:
        """For the garbage collector, which may run on a thread that `close` would wait for."""
        if not self.closed:
            threading.Thread(target=self.close, name="actfeed-close", daemon=True).start()

    def _stop_stream(self) -> None:
        """Drop what was prefetched. A forked child has none of its parent's threads to stop."""
        stream, self.stream = self.stream, None
        if stream and self._pid == os.getpid():
            stream.close()


def _warn_once_for_each_store() -> Callable[[Tally, str], None]:
    warned: set[Tally] = set()

    def warn_once(tally: Tally, message: str) -> None:
        if tally not in warned:
            warned.add(tally)
            warn(message)

    return warn_once


def elsewhere_error(action: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"cannot {action} here: this is a copy of a feed that another process opened. A DataLoader "
        "worker can iterate over it and seek; any other process must open a feed of its own"
    )


def require_usable_grpc() -> None:
    if _forked_mid_stream:
        raise InvalidArgumentError(
            "this process was forked while its parent was reading a feed, and gRPC can crash or "
            'hang after that; start it with the "spawn" or "forkserver" method, or close the '
            "parent's feeds first"
        )


def _note_fork() -> None:
    global _forked_mid_stream
    _forked_mid_stream = _forked_mid_stream or any(reader.stream for reader in _open)


@atexit.register
def _close_all() -> None:
    try:
        for reader in list(_open):
            reader.close()
    finally:
        leave_at_exit()


_open: weakref.WeakSet[Reader[Any]] = weakref.WeakSet()
_forked_mid_stream = False
os.register_at_fork(after_in_child=_note_fork)
