"""The Unix socket over which a daemon hands a shared-memory ring to a client on its host."""

import os
import socket
import struct

TICKET_BYTES = 16
SUPPORTED = hasattr(os, "memfd_create") and hasattr(socket, "SO_PEERCRED")

_CREDENTIALS = struct.Struct("iII")


def socket_address(name: str) -> str:
    """An abstract address: it has no file, so a killed daemon leaves nothing behind."""
    return f"\0actfeed-{name}"


def peer_is_same_user(connection: socket.socket) -> bool:
    return _peer(connection)[1] == os.geteuid()


def peer_pid(connection: socket.socket) -> int:
    return _peer(connection)[0]


def _peer(connection: socket.socket) -> tuple[int, ...]:
    """Its process, user and group."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)
