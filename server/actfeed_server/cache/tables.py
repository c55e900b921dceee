"""Subsets, filter results and item boundaries: built once, and shared among feeds."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from actfeed_server.cache.budget import Budget

_KEEP_SECONDS = 600.0
_GRACE_SECONDS = 5.0  # An upload is unused until its client's next call.
_KEEP_SHARE = 8  # Unused tables take at most this fraction of the budget.
_ENTRY_BYTES = 1024


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Sized)


@dataclass(eq=False)
class _Entry:
    building: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None
    release: Callable[[], None] = lambda: None
    users: int = 0
    used_at: float = 0.0
    progress: object = None


class Tables:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}
        budget.reclaimers.append(self.drop_unused)

    @contextlib.contextmanager
    def use(
        self,
        key: Hashable,
        what: str,
        peak_bytes: int,
        build: Callable[[Callable[[int, int], None]], T],
        progress: Callable[[int, int], None],
    ) -> Iterator[T]:
        """The table under `key`. If nobody has it, `build` makes it within `peak_bytes`.

        Callers that wait for another's build hear of its progress too.
        """
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
            entry.users += 1
        try:
            heard = entry.progress
            while not entry.building.acquire(timeout=0.25):
                if heard != (heard := entry.progress):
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

    def drop_unused(self, nbytes: int) -> None:
        """Free `nbytes`, or as many as there are, from the tables that were used longest ago."""
        with self._lock:
            for key, entry in sorted(self._entries.items(), key=lambda pair: pair[1].used_at):
                if nbytes > 0 and not entry.users and entry.value is not None:
                    nbytes -= entry.value.nbytes + _ENTRY_BYTES
                    del self._entries[key]
                    entry.release()

    def expire(self) -> None:
        """Drop the unused tables that are too old, or too many."""
        with self._lock:
            room = self._budget.limit // _KEEP_SHARE
            unused = [(key, entry) for key, entry in self._entries.items() if not entry.users]
            for key, entry in sorted(unused, key=lambda pair: -pair[1].used_at):
                age = time.monotonic() - entry.used_at
                if entry.value is not None:
                    room -= entry.value.nbytes + _ENTRY_BYTES
                    if age < (_KEEP_SECONDS if room >= 0 else _GRACE_SECONDS):
                        continue
                del self._entries[key]
                entry.release()

    def _build(
        self,
        entry: _Entry,
        what: str,
        peak_bytes: int,
        build: Callable[[Callable[[int, int], None]], Sized],
        progress: Callable[[int, int], None],
    ) -> None:
        def report(done: int, total: int) -> None:
            entry.progress = object()
            progress(done, total)

        release = self._budget.reserve(peak_bytes, what)
        try:
            value = build(report)
        finally:
            release()
        entry.release = self._budget.reserve(value.nbytes + _ENTRY_BYTES, what)
        entry.value = value
