"""A call's requests as gRPC gives them, with a way to see their end before they are all read."""

import contextlib
import queue
import threading
from collections.abc import Iterator

import grpc

from actfeed_proto.errors import UnavailableError

_MOST_EARLY_BYTES = 16 << 10  # They are outside the budget, and a credit takes a few dozen.


class Inbox(Iterator[bytes]):
    def __init__(self, raw: Iterator[bytes]) -> None:
        self._raw = raw
        self._early: queue.SimpleQueue[bytes | None] | None = None

    def __next__(self) -> bytes:
        if self._early and (data := self._early.get()) is not None:
            return data
        self._early = None
        return next(self._raw)

    def set_at_end(self, event: threading.Event) -> None:
        """Set `event` if the requests end before something else has set it.

        gRPC shows their end only to a reader, so a thread reads ahead. It stops at the first
        request after `event` is set, or with the call.
        """
        early: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

        def read() -> None:
            room = _MOST_EARLY_BYTES
            try:
                with contextlib.suppress(grpc.RpcError):  # The next reader meets it too.
                    while room > 0 and not event.is_set():
                        if (data := next(self._raw, None)) is None:
                            self._raw = iter(())
                            return event.set()
                        early.put(data)
                        room -= len(data) + 1
            finally:
                early.put(None)

        try:
            threading.Thread(target=read, name="actfeed-inbox", daemon=True).start()
        except RuntimeError:
            raise UnavailableError("the daemon cannot start another thread just now") from None
        self._early = early
