"""Writes a stream's parcels to its bulk connections, a stripe of each parcel to each."""

import itertools
import select
import socket
import time
from concurrent.futures import Executor

import numpy as np

from actfeed_proto.bulk import STRIPE
from actfeed_proto.errors import UnavailableError
from actfeed_server.engine.cursor import StreamParcel
from actfeed_server.engine.sizing import LEAST_STRIPE_BYTES, StreamBuffers
from actfeed_server.rpc.bulk import Connections
from actfeed_server.rpc.call import Call, CallEndedError

_TURN_SECONDS = 0.1
"""The longest that a client can keep a lease entered, or a thread that streams share."""


class StalledError(UnavailableError):
    """The client stopped reading, or never connected."""


class _Connection:
    """Its stripe's bytes from `_start` to `_stop` are still to go, after those in `_pending`."""

    def __init__(self, connection: socket.socket, piece_bytes: int) -> None:
        self.socket = connection
        self._scratch = np.zeros(piece_bytes, np.uint8)
        self._pending = memoryview(b"")
        self._start = self._stop = 0
        self._must_read = False
        # The kernel would otherwise queue megabytes, outside the budget, for a slow client.
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2 * piece_bytes)

    @property
    def busy(self) -> bool:
        return bool(self._pending) or self._start < self._stop

    def begin(self, number: int, size: int, start: int, stop: int) -> None:
        self._pending = memoryview(STRIPE.pack(number, size, start, stop))
        self._start, self._stop = start, stop

    def write(self, parcel: StreamParcel) -> float:
        """Write what the connection takes in one turn, short of reading the storage.

        Returns the seconds that it took.
        """
        began = time.perf_counter()
        try:
            if self._pending:
                self._pending = self._pending[self.socket.send(self._pending) :]
            if not self._pending and self._start < self._stop:
                descriptor = self.socket.fileno()
                sent = parcel.send(
                    descriptor, self._start, self._stop, self._scratch, _TURN_SECONDS
                )
                self._start += sent or 0
                self._must_read = sent is None
        except BlockingIOError:
            pass
        except OSError as error:
            raise UnavailableError(f"the bulk connection broke: {error.strerror}") from None
        return time.perf_counter() - began

    def read(self, parcel: StreamParcel) -> None:
        """If the rows are not in memory, read some: only once, however slowly they then leave."""
        if self._must_read:
            piece = parcel.piece(self._scratch, self._start, self._stop)
            self._pending, self._must_read = piece.data, False
            self._start += len(piece)


class Stripes:
    """Waits for the first connection. Later ones are used from the parcel after they arrive."""

    def __init__(
        self,
        call: Call,
        arrived: Connections,
        senders: Executor,
        buffers: StreamBuffers,
        stall_seconds: float,
    ) -> None:
        self._call = call
        self._arrived = arrived
        self._senders = senders
        self._piece_bytes = buffers.piece_bytes
        self._stall_seconds = stall_seconds
        self._connections: list[_Connection] = []
        self._numbers = itertools.count()
        began = time.monotonic()
        call.inbox.set_at_end(arrived.settled)
        while not arrived.settled.wait(_TURN_SECONDS):
            self._check(began, "no bulk connection came")
        if not arrived.sockets:  # The client could not reach the port, and has said so.
            raise CallEndedError

    def send(self, parcel: StreamParcel) -> float:
        """Returns once the kernel has all of the parcel, which must be outside its lease.

        The result is the seconds that other threads spent on it meanwhile.
        """
        for connection in self._arrived.sockets[len(self._connections) :]:
            self._connections.append(_Connection(connection, self._piece_bytes))
        number, size = next(self._numbers), parcel.size
        count = max(1, min(len(self._connections), size // LEAST_STRIPE_BYTES))
        cuts = sorted({parcel.row_start(size * index // count) for index in range(count + 1)})
        for index, (start, stop) in enumerate(itertools.pairwise(cuts)):
            self._connections[index].begin(number, size, start, stop)
        moved_at, helped = time.monotonic(), 0.0
        while busy := [connection for connection in self._connections if connection.busy]:
            if ready := _writable(busy):
                helped += self._take_turn(parcel, ready)
                moved_at = time.monotonic()
                self._call.progress()
            else:
                self._check(moved_at, "the client read no rows")
        return helped

    def _take_turn(self, parcel: StreamParcel, ready: list[_Connection]) -> float:
        others = [self._senders.submit(connection.write, parcel) for connection in ready[1:]]
        try:
            ready[0].write(parcel)
        finally:
            # Whatever happens, no thread is left with a socket that the call is about to close.
            failures = [other.exception() for other in others]
        if failure := next(filter(None, failures), None):
            raise failure
        for connection in ready:
            connection.read(parcel)  # Slow, so it stays off the threads that all streams share.
        return sum(other.result() for other in others)

    def _check(self, since: float, lack: str) -> None:
        self._call.check_open()
        if time.monotonic() > since + self._stall_seconds:
            raise StalledError(f"{lack} in {self._stall_seconds:g} s")


def _writable(connections: list[_Connection]) -> list[_Connection]:
    """Those that have room, or have failed, within a turn."""
    poller = select.poll()
    for connection in connections:
        poller.register(connection.socket, select.POLLOUT)
    ready = dict(poller.poll(1000 * _TURN_SECONDS))
    return [connection for connection in connections if connection.socket.fileno() in ready]
