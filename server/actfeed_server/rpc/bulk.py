"""The bulk port: admits each plain TCP connection to the stream whose ticket it shows."""

import contextlib
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from actfeed_proto import bulk
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.engine.threads import ElasticPool
from actfeed_server.limits import Limits

_SENDERS = 64  # Most of their time goes on waiting for a socket, so cores do not bound them.
_FEWEST_STRANGERS = 64
_PAUSE_SECONDS = 0.1
_KEEPALIVE_SECONDS = 30


@dataclass(eq=False)
class Connections:
    """A stream's connections. The list only grows, until the stream ends."""

    sockets: list[socket.socket] = field(default_factory=list)
    settled: threading.Event = field(default_factory=threading.Event)
    """Set once the first has come, or the client has given up."""


@dataclass
class _Stranger:
    """A connection that has yet to show a whole ticket."""

    due: float
    shown: bytes = b""


class BulkServer:
    """One thread greets every connection, so a stranger costs a descriptor and nothing more.

    `on_refusal` hears of each connection that is closed for want of a ticket.
    """

    def __init__(self, limits: Limits, on_refusal: Callable[[], None]) -> None:
        self.port = 0
        self.senders = ElasticPool(_SENDERS, "actfeed-send")
        """For all but one of the connections over which a parcel is striped."""
        self._limits = limits
        self._on_refusal = on_refusal
        self._greeting = secrets.token_bytes(bulk.GREETING_BYTES)
        self._tickets: dict[bytes, Connections] = {}
        self._lock = threading.Lock()
        self._strangers: dict[socket.socket, _Stranger] = {}  # Oldest first.
        self._selector: selectors.BaseSelector

    @contextlib.contextmanager
    def serving(self, listeners: Sequence[socket.socket]) -> Iterator[None]:
        """Admit connections at `listeners`, which share one port."""
        stopped, stop = socket.socketpair()
        with stopped, stop, selectors.DefaultSelector() as self._selector:
            self._selector.register(stopped, selectors.EVENT_READ)
            for listener in listeners:
                listener.setblocking(False)
                self._selector.register(listener, selectors.EVENT_READ, (self._accept, listener))
            self.port = listeners[0].getsockname()[1]
            thread = threading.Thread(target=self._serve, name="actfeed-bulk", daemon=True)
            thread.start()
            try:
                yield
            finally:
                stop.send(b"\0")
                thread.join()
                for connection in self._strangers:
                    connection.close()

    @contextlib.contextmanager
    def offer(self, count: int) -> Iterator[tuple[pb.Bulk, Connections]]:
        """Tickets for `count` connections. They, and the connections, end with the `with`."""
        tickets = [secrets.token_bytes(bulk.TICKET_BYTES) for _ in range(count)]
        connections = Connections()
        self._tickets.update(dict.fromkeys(tickets, connections))
        try:
            yield pb.Bulk(port=self.port, greeting=self._greeting, tickets=tickets), connections
        finally:
            with self._lock:
                for ticket in tickets:
                    self._tickets.pop(ticket, None)
            for connection in connections.sockets:
                connection.close()

    def _serve(self) -> None:
        while True:
            for key, _ in self._selector.select(self._turn_away_overdue()):
                if key.data is None:
                    return
                handle, ready = key.data
                handle(ready)

    def _turn_away_overdue(self) -> float | None:
        """Returns the seconds until the next stranger is due. A newcomer unseats the oldest."""
        most = max(_FEWEST_STRANGERS, self._limits.streams * bulk.MOST_CONNECTIONS)
        while self._strangers:
            oldest, stranger = next(iter(self._strangers.items()))
            left = stranger.due - time.monotonic()
            if left > 0 and len(self._strangers) <= most:
                return left
            self._forget(oldest)
            self._refuse(oldest)
        return None

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # Out of descriptors for now.
            time.sleep(_PAUSE_SECONDS)
            return
        try:
            connection.setblocking(False)
            _tune(connection)
            connection.send(self._greeting)
            self._selector.register(connection, selectors.EVENT_READ, (self._read, connection))
        except OSError:
            connection.close()
        else:
            self._strangers[connection] = _Stranger(time.monotonic() + self._limits.stall_seconds)

    def _read(self, connection: socket.socket) -> None:
        stranger = self._strangers[connection]
        try:
            more = connection.recv(bulk.TICKET_BYTES - len(stranger.shown))
        except BlockingIOError:
            return
        except OSError:
            more = b""
        stranger.shown += more
        if more and len(stranger.shown) < bulk.TICKET_BYTES:
            return
        self._forget(connection)
        if not stranger.shown:  # A port check, or a client that sought another daemon.
            connection.close()
        elif not self._admit(connection, stranger.shown):
            self._refuse(connection)

    def _admit(self, connection: socket.socket, ticket: bytes) -> bool:
        with self._lock, contextlib.suppress(OSError):
            if connections := self._tickets.pop(ticket, None):
                connection.send(bulk.ADMITTED)
                connections.sockets.append(connection)
                connections.settled.set()
                return True
        return False

    def _forget(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._strangers[connection]

    def _refuse(self, connection: socket.socket) -> None:
        self._on_refusal()
        connection.close()


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A firewall forgets a connection that is silent while its trainer evaluates or checkpoints.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
