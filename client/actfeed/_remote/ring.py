"""The client's side of a shared-memory ring."""

import contextlib
import mmap
import os
import socket
import threading
import weakref
from collections.abc import Callable

import numpy as np

from actfeed._remote.pins import Pins
from actfeed_proto import local
from actfeed_proto.errors import UnavailableError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.base.dtypes import Bytes

_HANDOVER_SECONDS = 10.0
_MAX_RETIRED = 32


class Ring:
    """A slot is free, credited to the daemon, or lent to the caller until its last view dies."""

    def __init__(
        self, offer: pb.Ring, on_free: Callable[[object], None], pins: Pins | None = None
    ) -> None:
        """Raises `OSError` unless the daemon is on this host and belongs to this user.

        `on_free` runs wherever a batch dies, so it must be a built-in that takes no lock. Python
        code there would swallow any Ctrl-C that arrived during it.
        """
        if not (local.SUPPORTED and offer.slots):
            raise OSError("the operating system has no memfd")
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_HANDOVER_SECONDS)
            connection.connect(local.socket_address(offer.socket))
            if not local.peer_is_same_user(connection):
                raise PermissionError("the daemon runs as another user")
            try:
                connection.sendall(offer.ticket)
                answer, descriptors, *_ = socket.recv_fds(connection, 1, 1, socket.MSG_CMSG_CLOEXEC)
            except ConnectionError:
                answer = b""
        if not answer:  # This process was slow or stopped, and its stream ended meanwhile.
            raise UnavailableError("the daemon withdrew its shared memory before it was taken")
        if not descriptors:
            raise OSError("the daemon did not hand over its ring")
        try:
            self._memory = mmap.mmap(descriptors[0], offer.slots * offer.slot_bytes)
        finally:
            os.close(descriptors[0])
        self._free = list(range(offer.slots))[::-1]  # The slot used last is likeliest in cache.
        self._lent: dict[int, weakref.ref[Bytes]] = {}
        self._lock = threading.Lock()
        self._slots = offer.slots
        self._slot_bytes = offer.slot_bytes
        self._on_free = on_free
        # Some slots are never lent, so that a caller who keeps its batches still gets more.
        self._lendable = offer.slots - (2 if offer.slots > 4 else 1)
        # An old ring holds a descriptor while the caller keeps a batch in it, so stop lending.
        if len(_retired) >= _MAX_RETIRED:
            self._lendable = 0
        if pins:  # A GPU's batches give their slot back before the next is taken.
            self._lendable = max(1, self._lendable)
            pins.add(np.frombuffer(self._memory, np.uint8))

    def credit(self, count: int) -> list[int]:
        """Up to `count` free slots, for the daemon to fill."""
        with self._lock:
            self._collect()
            return [self._free.pop() for _ in range(min(count, len(self._free)))]

    def take(self, slot: int, size: int) -> Bytes:
        """A filled slot's bytes, for the caller to keep: lent if it can be spared, else copied."""
        data = np.frombuffer(self._memory, np.uint8, size, slot * self._slot_bytes)
        with self._lock:
            self._collect()
            if len(self._lent) < self._lendable:
                self._lent[slot] = weakref.ref(data, self._on_free)
                return data
        copy = data.copy()
        self.give_back(slot)
        return copy

    def give_back(self, slot: int) -> None:
        with self._lock:
            self._free.append(slot)
        self._on_free(slot)

    def retire(self) -> None:
        """The stream has ended. Keep only the memory that the caller's batches are in.

        The ring must be unpinned first.
        """
        with self._lock:
            self._collect()
            kept = set(self._lent)
        if kept:
            _retired.add(self._memory)
            size = self._slot_bytes
            for slot in set(range(self._slots)) - kept:
                with contextlib.suppress(OSError):
                    self._memory.madvise(mmap.MADV_REMOVE, slot * size, size)

    def _collect(self) -> None:
        for slot in [slot for slot, view in self._lent.items() if view() is None]:
            del self._lent[slot]
            self._free.append(slot)


_retired: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
