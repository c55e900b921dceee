"""Shared-memory rings, and the socket over which their clients collect them."""

import contextlib
import fcntl
import mmap
import os
import secrets
import socket
import threading
from collections.abc import Iterator

import numpy as np

from actfeed_proto import local
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.base.dtypes import Bytes

_TICKET_SECONDS = 2.0


class RingServer:
    """Gives each ring, once, to the process of this user that shows its ticket."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(16)
        self._offers: dict[bytes, int] = {}
        self._lock = threading.Lock()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(local.socket_address(self._name))
        self._listener.listen(socket.SOMAXCONN)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="actfeed-rings", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    @contextlib.contextmanager
    def offer(self, slots: int, slot_bytes: int) -> Iterator[tuple[pb.Ring, Bytes]]:
        """A new ring, as its client will hear of it and as `[slots, slot_bytes]`.

        A memfd has no name, so it vanishes with its last user, however that user ends. The seals
        keep a client from shrinking it, which would kill the daemon with SIGBUS.
        """
        ticket = secrets.token_bytes(local.TICKET_BYTES)
        descriptor = os.memfd_create("actfeed-ring", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(descriptor, slots * slot_bytes)
            seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
            memory = np.frombuffer(mmap.mmap(descriptor, slots * slot_bytes), np.uint8)
            self._offers[ticket] = descriptor
            ring = pb.Ring(socket=self._name, ticket=ticket, slots=slots, slot_bytes=slot_bytes)
            yield ring, memory.reshape(slots, slot_bytes)
        finally:
            with self._lock:
                self._offers.pop(ticket, None)
                os.close(descriptor)

    def _serve(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError:  # Closed, or out of descriptors for now.
                self._closed.wait(0.1)
                continue
            with connection, contextlib.suppress(OSError):
                if local.peer_is_same_user(connection):
                    connection.settimeout(_TICKET_SECONDS)
                    ticket = connection.recv(local.TICKET_BYTES)
                    with self._lock:
                        if (descriptor := self._offers.pop(ticket, None)) is not None:
                            socket.send_fds(connection, [b"\1"], [descriptor])
