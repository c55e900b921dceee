"""The files through which a store's writer and its followers know of one another.

They may be on different hosts, so each shows that it lives by touching its file, and only the
clock of the file system or the object store is ever compared.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from actfeed_storage.io.durable import partial_path
from actfeed_storage.io.locations import BUCKET_SCHEMES, Location, is_url, url_scheme
from actfeed_storage.io.object_writes import Found, WritableObjects

LOCK_FILE = ".writer.lock"
PLACES = ".followers"
MOST_PLACES = 1 << 14

_MOST_BYTES = 4096
_READERS = 32
_READ_SECONDS = 60.0
_RECORD_SECONDS = 1.0


class Place(NamedTuple):
    """Where a follower is."""

    store_id: str
    name: str
    """For messages."""
    row: int
    """It needs no earlier one."""
    lease_seconds: float
    closed: bool


def lock_holder(data: bytes) -> dict[str, Any]:
    """What a lock file says of its writer. Empty if that has not filled it yet."""
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        return {}


def holder_name(holder: dict[str, Any]) -> str:
    return f" (process {holder.get('pid')!r} on {holder.get('host')!r})" if holder else ""


def record_place(root: Location, follower: str, place: Place) -> None:
    """Raises `OSError` if it cannot. Nothing is synced, since a follower soon says it again."""
    data = json.dumps(place._asdict()).encode()
    if is_url(root):
        _record_in_bucket(WritableObjects(str(root), _RECORD_SECONDS), follower, data)
    else:
        _record_in_folder(Path(root), follower, data)


def _record_in_bucket(files: WritableObjects, follower: str, data: bytes) -> None:
    if not files.find(key := f"{PLACES}/{follower}"):
        _check_room(sum(1 for _ in files.below(PLACES)))
    files.put(key, data)


def _check_room(followers: int) -> None:
    if followers > MOST_PLACES:
        raise OSError(f"it has more than {MOST_PLACES:,} followers")


def _record_in_folder(root: Path, follower: str, data: bytes) -> None:
    # Whoever can write in the store must not get a daemon to write elsewhere, through a link.
    folder = os.open(root / PLACES, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    partial = partial_path(Path(follower)).name
    try:
        if not os.access(follower, os.F_OK, dir_fd=folder):
            _check_room(len(os.listdir(folder)))
        created = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
        with open(created, "wb") as file:
            file.write(data)
        os.replace(partial, follower, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial, dir_fd=folder)
        os.close(folder)


def read_places(root: Location, store_id: str) -> tuple[list[Place], list[str]]:
    """The places that count, and the keys of the files that never will again.

    A lease runs until the newest file's time, not until now, so the last follower's never ends.
    """
    if is_url(root) and url_scheme(root) not in BUCKET_SCHEMES:
        return [], []
    found = list(_in_bucket(str(root)) if is_url(root) else _in_folder(Path(root)))
    ours = [(key, at, place) for key, at, place in found if place and place.store_id == store_id]
    newest = max((at for _, at, _ in ours), default=0)
    leased = {key: place for key, at, place in ours if at + place.lease_seconds >= newest}
    counted = [place for place in leased.values() if not place.closed]
    last = [place for _, at, place in ours if at == newest]
    return counted or last, [key for key, _, _ in found if key not in leased]


def _in_bucket(url: str) -> Iterator[tuple[str, float, Place | None]]:
    def read(found: Found) -> bytes | None:
        return _contents(url, found.key, found.tags.get("e_tag", str(found.time)))

    listed = list(WritableObjects(url, _READ_SECONDS).below(PLACES))
    listed = [found for found in listed if found.size <= _MOST_BYTES]
    with ThreadPoolExecutor(_READERS) as readers:
        for found, data in zip(listed, readers.map(read, listed), strict=True):
            if data is not None:
                yield found.key, found.time, _parsed(data)


@functools.lru_cache(MOST_PLACES)
def _contents(url: str, key: str, version: str) -> bytes | None:
    """A follower that has not moved costs no request of its own."""
    return WritableObjects(url, _READ_SECONDS).read(key, _MOST_BYTES)


def _in_folder(root: Path) -> Iterator[tuple[str, float, Place | None]]:
    names = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        names = [name for name in os.listdir(root / PLACES) if not name.startswith(".")]
    for name in names:
        # Opening a file makes NFS ask its server for the time, which a bare `stat` does not.
        with contextlib.suppress(FileNotFoundError), open(root / PLACES / name, "rb") as file:
            at, data = os.fstat(file.fileno()).st_mtime, file.read(_MOST_BYTES)
            yield f"{PLACES}/{name}", at, _parsed(data)


def _parsed(data: bytes) -> Place | None:
    """None for a file that a host's crash left empty."""
    try:
        fields = json.loads(data)
        return Place(*(kind(fields[name]) for name, kind in Place.__annotations__.items()))
    except (ValueError, TypeError, KeyError):
        return None
