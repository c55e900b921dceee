"""Makes a bulk connection to the one daemon that offered it."""

import contextlib
import errno
import os
import selectors
import socket
import struct
import time
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from actfeed_proto import bulk

_TICK_SECONDS = 0.1
_ROUND_TRIP = struct.Struct("68xI")  # Linux's `tcp_info`, as far as `tcpi_rtt` in microseconds.


class Target(NamedTuple):
    family: int
    address: Any


def host_of(address: str) -> str | None:
    """The host in a daemon's address, which may be any of gRPC's targets. None for a socket."""
    if address.startswith(("unix:", "unix-abstract:")):
        return None
    first = address.rpartition("/")[2].partition(",")[0]
    for scheme in ("dns:", "ipv4:", "ipv6:"):
        if first.startswith(scheme) and first.count(":") > 1:
            first = first.removeprefix(scheme)
    try:
        return urllib.parse.urlsplit(f"//{first}").hostname
    except ValueError:
        return None


def targets_of(host: str, port: int) -> list[Target]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(Target(family, address) for family, *_, address in found))


def dial(
    targets: list[Target],
    greeting: bytes,
    seconds: float,
    on_tick: Callable[[], None],
    wanted: int = 1,
) -> list[socket.socket]:
    """Up to `wanted` connections, to those targets that send `greeting`. Nothing is sent to any.

    A name may stand for several replicas, and gRPC does not say which one it chose, so all are
    tried at once. Raises `OSError` if none is the daemon.
    """
    failure: OSError = TimeoutError(f"no answer in {seconds:.2g} s")
    deadline = time.monotonic() + seconds
    unheard: dict[socket.socket, bytes] = {}
    greeted: list[socket.socket] = []
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
        for target in targets:
            try:
                connection = stack.enter_context(socket.socket(target.family))
                connection.setblocking(False)
                if (code := connection.connect_ex(target.address)) not in (0, errno.EINPROGRESS):
                    raise OSError(code, os.strerror(code))
                selector.register(connection, selectors.EVENT_READ, connection)
                unheard[connection] = greeting
            except OSError as error:
                failure = error
        while selector.get_map() and len(greeted) < wanted and time.monotonic() < deadline:
            on_tick()
            for key, _ in selector.select(_TICK_SECONDS):
                connection = key.data
                try:
                    heard = connection.recv(len(unheard[connection]))
                    if not (heard and unheard[connection].startswith(heard)):
                        raise ConnectionError("another program or another daemon answers there")
                except OSError as error:
                    failure = error
                    selector.unregister(connection)
                    continue
                unheard[connection] = unheard[connection].removeprefix(heard)
                if not unheard[connection]:
                    selector.unregister(connection)
                    greeted.append(connection)
        if wanted and not greeted:
            raise failure
        return [connection.dup() for connection in greeted[:wanted]]


def show_tickets(
    connections: Sequence[socket.socket], tickets: Sequence[bytes], seconds: float
) -> None:
    """Raises `OSError` unless the daemon admits them all. They then block without limit."""
    for connection, ticket in zip(connections, tickets, strict=False):
        connection.settimeout(seconds)
        connection.sendall(ticket)
    for connection in connections:
        if connection.recv(1) != bulk.ADMITTED:
            raise ConnectionError("the daemon no longer takes its ticket")
        connection.settimeout(None)


def round_trip_seconds(connection: socket.socket) -> float:
    """As the kernel timed the handshake, or 0 on a system that does not tell."""
    if hasattr(socket, "TCP_INFO"):
        with contextlib.suppress(OSError, struct.error):
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ROUND_TRIP.size)
            return float(_ROUND_TRIP.unpack(info)[0]) / 1e6
    return 0.0
