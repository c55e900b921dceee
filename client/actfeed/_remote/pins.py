"""Keeps the memory that parcels arrive in pinned, so that a GPU can read it where it lies."""

import threading
from collections.abc import Callable
from typing import Protocol

from actfeed_storage.base.dtypes import Bytes


class Pinner(Protocol):
    """Given only if batches are copied to a GPU as they arrive, and keep no view of a parcel."""

    def __call__(self, memory: Bytes) -> Callable[[], None] | None:
        """Pin `memory`, and return what unpins it. None if it could not be pinned."""


class Pins:
    """What one call has pinned. The receiving thread closes it when the call ends.

    It keeps each region alive until then, so none is unmapped while it is pinned. Nothing is left
    to the garbage collector, which also runs in a forked child, where CUDA must not be called.
    """

    def __init__(self, pinner: Pinner) -> None:
        self._pinner: Pinner | None = pinner
        self._pinned: dict[int, tuple[Bytes, Callable[[], None]]] = {}
        self._lock = threading.Lock()

    def add(self, memory: Bytes) -> None:
        with self._lock:
            if self._pinner and (unpin := self._pinner(memory)):
                self._pinned[id(memory)] = memory, unpin

    def discard(self, memory: Bytes) -> None:
        with self._lock:
            if pinned := self._pinned.pop(id(memory), None):
                pinned[1]()

    def close(self) -> None:
        with self._lock:
            self._pinner = None
        for memory, _ in list(self._pinned.values()):
            self.discard(memory)
