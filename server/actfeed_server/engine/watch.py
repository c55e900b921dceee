"""Waits for the writers of followed stores, which may be on other hosts."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import cachetools

from actfeed_server.engine.catalog import Catalog, Snapshot
from actfeed_server.engine.spec import Caller
from actfeed_storage.format.places import LOCK_FILE, holder_name, lock_holder

T = TypeVar("T")

_POLL_SECONDS = 0.1  # No file system signals what another host has written.
_STORES = 1024
_LOCK_BYTES = 4096


class _Look(NamedTuple):
    snapshot: Snapshot
    pulse: object
    """It changes while the writer lives."""
    writer: str


class Watch:
    """However many ranks wait for a store, it is looked at about ten times a second."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        recent: cachetools.TTLCache[Hashable, _Look] = cachetools.TTLCache(_STORES, _POLL_SECONDS)
        self._recent = cachetools.cached(recent, lock=threading.Lock())(self._look)

    def until(self, store: str, found: Callable[[Snapshot], T | None], caller: Caller) -> T:
        """The first result of `found` that is not None. A writer that lives counts as progress."""
        snapshot, pulse = self._catalog.latest(store), None
        while (result := found(snapshot)) is None:
            time.sleep(_POLL_SECONDS)
            look = self._recent(store)
            if pulse is None or look.pulse == pulse:
                caller.miss_writer(look.writer)
            else:
                caller.progress()
            snapshot, pulse = look.snapshot, look.pulse
        caller.progress()
        return result

    def _look(self, name: str) -> _Look:
        snapshot = self._catalog.latest(name)
        store, stamp = snapshot.store, None
        writer = "its writer stopped before it had finished"
        try:
            lock = store.files.open_anew(LOCK_FILE)
            data, stamp = lock.read_all(_LOCK_BYTES), lock.stat().stamp
            holder = lock_holder(b"" if data is None else data.tobytes())
            writer = f"its writer{holder_name(holder)} shows no sign of life"
        except OSError:
            if store.finished:
                writer = "the harvest that could compute its dropped rows again is not running"
        return _Look(snapshot, (store.rows, stamp), writer)
