"""Results that are kept on disk and shared by processes, such as moments and filters' rows.

A key names what its result was worked out from, and a file's checksum covers its key. So a damaged
or misplaced file counts as absent, and any of them can be deleted at any time.
"""

import contextlib
import fcntl
import hashlib
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from actfeed_proto.errors import Error
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.base.user_cache import user_cache_folder
from actfeed_storage.io.durable import replace_file
from actfeed_storage.io.local_files import Descriptor

T = TypeVar("T")
Progress = Callable[[int, int], None]
"""Takes the work done and the total, and may raise to stop the work."""

SEAL_BYTES = 32
MOST_FILES, MOST_BYTES = 1024, 1 << 30
"""In one folder. Clients choose subsets and filters, so there must be a bound."""
PATIENCE_SECONDS = 10.0
"""A process that shows no progress for this long is not waited for."""

_LOOK_SECONDS = 0.05
_SIGN_SECONDS = 0.25


def sealed(key: str, *payload: bytes | memoryview) -> bytes:
    return b"".join([_seal(key, payload), *payload])


def is_sealed(key: str, data: bytes | memoryview) -> bool:
    return data[:SEAL_BYTES] == _seal(key, [data[SEAL_BYTES:]])


def recall(key: str, read: Callable[[], bytes | Bytes | None]) -> Bytes | None:
    """The payload of the file that `read` gives, unless it is absent, unreadable or damaged."""
    with contextlib.suppress(OSError, Error):
        if (found := read()) is not None:
            data = np.frombuffer(found, np.uint8)
            return data[SEAL_BYTES:] if is_sealed(key, data.data) else None
    return None


def keep(folders: Iterable[Path | None], key: str, *payload: bytes | memoryview) -> None:
    """In the first folder that takes it. With none, it is simply computed again next time."""
    for folder in filter(None, folders):
        with contextlib.suppress(OSError):
            replace_file(folder / key, sealed(key, *payload))
            _drop_oldest(folder)
            return


def computed_once(
    key: str, known: Callable[[], T | None], compute: Callable[[Progress], T], progress: Progress
) -> T:
    """What is `known`, perhaps after another process has computed it. `compute` must keep it."""
    if (result := known()) is not None:
        return result
    with _turn(key, progress) as advance:
        return result if (result := known()) is not None else compute(advance)


def _seal(key: str, payload: Iterable[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256(key.encode())
    for data in payload:
        digest.update(data)
    return digest.digest()


def _drop_oldest(folder: Path) -> None:
    found = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process is dropping files too.
            status = path.stat()
            found.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for newer, (_, size, path) in enumerate(sorted(found, reverse=True)):
        total += size
        if newer >= MOST_FILES or (newer and total > MOST_BYTES):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _turn(key: str, progress: Progress) -> Iterator[Progress]:
    """Holds the key's lock if it can. The lock only saves work, so nothing fails without it."""
    folder = user_cache_folder("locks")
    if folder is None or (lock := _wait_for(folder / key, progress)) is None:
        yield progress
        return
    signed_at = time.monotonic()

    def advance(done: int, total: int) -> None:
        nonlocal signed_at
        if time.monotonic() > signed_at + _SIGN_SECONDS:
            signed_at = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(lock.number)
        progress(done, total)

    try:
        yield advance
    finally:
        with contextlib.suppress(OSError):
            (folder / key).unlink()
        with contextlib.suppress(OSError):
            fcntl.flock(lock.number, fcntl.LOCK_UN)


def _wait_for(path: Path, progress: Progress) -> Descriptor | None:
    """`flock` cannot time out or report, so this looks again and again.

    The holder touches the file as it advances, and that counts as the waiter's progress.
    """
    touched, deadline = None, math.inf
    while time.monotonic() < deadline:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = Descriptor(str(path), os.O_RDWR | os.O_CREAT)
            latest = os.fstat(lock.number).st_mtime_ns
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock.number, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
        except OSError:
            return None
        if latest != touched:
            touched, deadline = latest, time.monotonic() + PATIENCE_SECONDS
            progress(0, 0)
        time.sleep(_LOOK_SECONDS)
    return None
