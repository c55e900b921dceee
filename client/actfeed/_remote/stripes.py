"""Receives the stripes of a stream's parcels from its bulk connections, straight into place."""

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from actfeed._remote.buffers import Buffers
from actfeed_proto.bulk import STRIPE
from actfeed_proto.errors import UnavailableError
from actfeed_storage.base.dtypes import Bytes

_TICK_SECONDS = 0.1
# A call that waits for a whole stripe returns this often, so that a slow link is seen to move.
_RECEIVE_TIMEOUT = struct.pack("ll", 0, 250_000)


@dataclass
class _Arriving:
    data: Bytes
    missing: int


class Stripes:
    """A thread for each connection, so the next parcel arrives while this one is converted.

    `on_fault` is called if one of them meets an error that is not the network's. `close` raises it.
    """

    def __init__(
        self, connections: list[socket.socket], buffers: Buffers, on_fault: Callable[[], None]
    ) -> None:
        self._buffers = buffers
        self._on_fault = on_fault
        self._changed = threading.Condition(threading.Lock())
        self._arriving: dict[int, _Arriving] = {}
        self._taken = 0
        self._sockets = connections
        self._threads: list[threading.Thread] = []
        self._broken: OSError | None = None
        self._fault: Exception | None = None
        self._moved_at: float | None = None

    def start(self) -> None:
        for connection in self._sockets:
            thread = threading.Thread(
                target=self._receive, args=(connection,), name="actfeed-stripes", daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def take(self, size: int, on_tick: Callable[[bool], None]) -> Bytes:
        """The next parcel, whose last bytes may still be on their way.

        `on_tick(moved)` is called during a long wait, and may raise to end it.
        """
        number, self._taken = self._taken, self._taken + 1
        with self._changed:
            arriving = self._parcel(number, size)
            while missing := arriving.missing:
                if self._broken:
                    raise UnavailableError(f"the bulk connection broke: {self._broken}")
                self._changed.wait(_TICK_SECONDS)
                on_tick(arriving.missing < missing)
            return self._arriving.pop(number).data

    def quiet_seconds(self) -> float:
        """Since a parcel last moved or a connection broke. It is 0 until either has happened."""
        return 0.0 if self._moved_at is None else time.monotonic() - self._moved_at

    def hang_up(self) -> None:
        """Waits for nothing, so `on_tick` may call it."""
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        for thread in self._threads:
            thread.join()
        for connection in self._sockets:
            connection.close()
        self._arriving.clear()
        if self._fault:
            raise self._fault

    def _parcel(self, number: int, size: int) -> _Arriving:
        if number not in self._arriving:
            self._moved_at = time.monotonic()
            self._arriving[number] = _Arriving(self._buffers.take(size), size)
        arriving = self._arriving[number]
        if len(arriving.data) != size:
            raise UnavailableError("the bulk connection is out of step with its stream")
        return arriving

    def _receive(self, connection: socket.socket) -> None:
        try:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _RECEIVE_TIMEOUT)
            while True:
                self._receive_stripe(connection)
        except OSError as error:
            with self._changed:
                self._broken, self._moved_at = error.with_traceback(None), time.monotonic()
                self._changed.notify()
        except Exception as error:
            self._fault = error
            self._on_fault()

    def _receive_stripe(self, connection: socket.socket) -> None:
        prefix, filled = memoryview(bytearray(STRIPE.size)), 0
        while filled < STRIPE.size:
            filled += _receive_into(connection, prefix[filled:])
        number, size, start, stop = STRIPE.unpack(prefix)
        if not start < stop <= size:
            raise UnavailableError("the bulk connection is out of step with its stream")
        with self._changed:
            arriving = self._parcel(number, size)
        while start < stop:
            start += (count := _receive_into(connection, arriving.data[start:stop].data))
            with self._changed:
                arriving.missing -= count
                if count:
                    self._moved_at = time.monotonic()
                if not arriving.missing:
                    self._changed.notify()


def _receive_into(connection: socket.socket, out: memoryview) -> int:
    try:
        if count := connection.recv_into(out, 0, socket.MSG_WAITALL):
            return count
    except BlockingIOError:
        return 0
    raise ConnectionError("the daemon closed it")
