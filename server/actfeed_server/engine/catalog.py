"""The stores that a daemon serves, by name."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import cachetools

from actfeed_proto.errors import Error, NotFoundError
from actfeed_server.engine.folders import find_store, open_confined, store_names
from actfeed_storage.io.files import close_idle_files
from actfeed_storage.read.opening import ReadOptions, open_store
from actfeed_storage.read.store import Store

logger = logging.getLogger(__name__)

_SNAPSHOTS = 1024  # Over months, many more stores come and go.
_ADVISED_ARRAYS = 64


@dataclass(frozen=True)
class Served:
    stores: Mapping[str, str] | None
    """Each store's location by its name. With None, a private daemon's, names are locations."""
    folders: tuple[tuple[str, Path], ...] = ()
    """Folders of stores, each after the prefix that its stores' names take."""


class Lineage:
    """One history of the store at a location. Its snapshots share their cached chunks.

    A copy that has diverged can be moved into the store's place, and its chunks pass every check
    of their own. So what was read is in doubt until the store's commits have been seen again.
    A store without commits stays in doubt.
    """

    def __init__(self) -> None:
        self.reads = 0
        self._confirmed = 0
        self._lock = threading.Lock()

    @property
    def in_doubt(self) -> bool:
        return self.reads > self._confirmed

    def note_read(self) -> None:
        with self._lock:
            self.reads += 1

    def confirm(self, reads: int) -> None:
        with self._lock:
            self._confirmed = max(self._confirmed, reads)


@dataclass(frozen=True)
class Snapshot:
    """A store at one commit."""

    store: Store
    lineage: Lineage


class Catalog:
    """Folders are looked at for each request, so their new stores are served at once."""

    def __init__(self, served: Served, options: ReadOptions) -> None:
        self.served = served
        self._options = options.for_daemon()
        self._lock = threading.Lock()
        self._snapshots = cachetools.LRUCache[str | Path, Snapshot](_SNAPSHOTS)

    def names(self) -> list[str]:
        served = self.served
        names = set(served.stores or ())
        for prefix, folder in served.folders:
            try:
                names.update(prefix + name for name in store_names(folder))
            except OSError as error:
                logger.warning("cannot list a folder", extra={"folder": folder, "error": error})
        return sorted(names)

    def locate(self, name: str) -> str | Path | None:
        """A location that the operator named, or the `Path` of a store found in a folder."""
        served = self.served
        if served.stores is None:
            return name
        if name in served.stores:
            return served.stores[name]
        for prefix, folder in served.folders:
            if name.startswith(prefix) and (path := find_store(folder, name[len(prefix) :])):
                return path
        return None

    def last_seen(self, name: str) -> Snapshot | None:
        """The store as it was last opened, which costs no read."""
        location = self._location(name)
        with self._lock:
            return self._snapshots.get(location)

    def latest(self, name: str) -> Snapshot:
        location, earlier = self._location(name), self.last_seen(name)
        reads = earlier.lineage.reads if earlier else 0
        if isinstance(location, Path):
            store = open_confined(location, self._options)
        else:
            store = open_store(location, self._options)
        with self._lock:
            before = self._snapshots.get(location)
            if before and _continues(before.store, store):
                lineage = before.lineage
            else:
                lineage, before = Lineage(), None
                close_idle_files()
            snapshot = self._snapshots[location] = Snapshot(store, lineage)
        if earlier and earlier.lineage is lineage and store.has_commits:
            lineage.confirm(reads)
        if not before and logger.isEnabledFor(logging.WARNING):
            _log_opened(name, store)
        return snapshot

    def _location(self, name: str) -> str | Path:
        if (location := self.locate(name)) is None:
            raise no_such_store(name, "it has just been removed")
        return location


def no_such_store(name: str, remark: str) -> NotFoundError:
    return NotFoundError(f"the daemon serves no store named {name[:200]!r}; {remark}")


def _log_opened(name: str, store: Store) -> None:
    facts = {"store": name, "location": store.files.location, "rows": store.rows}
    logger.info("opened a store", extra=facts)
    for array in itertools.islice(store.arrays, _ADVISED_ARRAYS):
        with contextlib.suppress(Error):  # Whoever asks for that array gets the error.
            if advice := store.layout_advice(array):
                logger.warning("slow layout", extra={"store": name, "advice": advice})


def _continues(before: Store, after: Store) -> bool:
    """False if a store was replaced, as by a copy of itself that has since diverged."""
    if before.has_commits and after.has_commits:
        return after.rows >= before.rows and (
            after.identity(before.rows) == before.identity(before.rows) or not before.rows
        )
    # Other stores have no commits: their cache keys tell their versions apart.
    return not (before.has_commits or after.has_commits)
