"""Results that feeds share, each built once: subsets, filters, item boundaries, orders, moments."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from actfeed_server.memory.budget import Budget, Reservation, Reserve

_KEEP_SECONDS = 600.0
_GRACE_SECONDS = 5.0  # An upload is unused until its client's next call.
_KEEP_SHARE = 8  # Unused results take at most this fraction of the budget.
_KEEP_COUNT = 256
_ENTRY_BYTES = 1024

Progress = Callable[[int, int], None]
"""Takes the work done and the total, and may raise to stop the work."""


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Sized)


@dataclass(eq=False)
class _Entry:
    building: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None
    reservation: Reservation | None = None
    users: int = 0
    used_at: float = 0.0
    advances: int = 0

    @property
    def nbytes(self) -> int:
        return self.reservation.nbytes if self.reservation else 0


class ResultCache:
    def __init__(self, budget: Budget, reserve: Reserve) -> None:
        self._budget = budget
        self._reserve = reserve
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}

    @contextlib.contextmanager
    def use(
        self,
        key: Hashable,
        what: str,
        peak_bytes: int,
        build: Callable[[Progress], T],
        progress: Progress,
    ) -> Iterator[T]:
        """The result under `key`. If nobody has it, `build` makes it within `peak_bytes`.

        Callers that wait for another's build hear of its progress too.
        """
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
            entry.users += 1
        try:
            heard = entry.advances
            while not entry.building.acquire(timeout=0.25):
                if heard != (heard := entry.advances):
                    progress(0, 0)
            try:
                if entry.value is None:
                    self._build(entry, what, peak_bytes, build, progress)
            finally:
                entry.building.release()
            yield entry.value
        finally:
            with self._lock:
                entry.users -= 1
                entry.used_at = time.monotonic()
            self.expire()

    def drop_unused(self, nbytes: int) -> bool:
        """Free up to `nbytes` from the results that were used longest ago. False if none went."""
        with self._lock:
            before = len(self._entries)
            for key, entry in self._unused():
                if nbytes > 0:
                    nbytes -= entry.nbytes
                    self._drop(key)
            return len(self._entries) < before

    def expire(self) -> None:
        """Drop the unused results that are too old, or too many."""
        with self._lock:
            room = self._budget.limit // _KEEP_SHARE
            for count, (key, entry) in enumerate(reversed(self._unused())):
                room -= entry.nbytes
                seconds = _KEEP_SECONDS if room >= 0 and count < _KEEP_COUNT else _GRACE_SECONDS
                if entry.value is None or time.monotonic() - entry.used_at > seconds:
                    self._drop(key)

    def _unused(self) -> list[tuple[Hashable, _Entry]]:
        unused = [(key, entry) for key, entry in self._entries.items() if not entry.users]
        return sorted(unused, key=lambda pair: pair[1].used_at)

    def _drop(self, key: Hashable) -> None:
        if reservation := self._entries.pop(key).reservation:
            reservation.release()

    def _build(
        self,
        entry: _Entry,
        what: str,
        peak_bytes: int,
        build: Callable[[Progress], Sized],
        progress: Progress,
    ) -> None:
        def report(done: int, total: int) -> None:
            entry.advances += 1
            progress(done, total)

        peak = self._reserve(peak_bytes, what)
        try:
            value = build(report)
        finally:
            peak.release()
        entry.reservation = self._reserve(value.nbytes + _ENTRY_BYTES, what)
        entry.value = value
