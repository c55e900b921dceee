"""One writer for each store, on one host or many.

The lock is a file that names its holder. Its `flock` settles at once whether a holder on this
host lives. Across hosts `flock` may be absent or local, so the holder also keeps touching the
file, and one left untouched for a lease may be taken. A holder that only stalled finds that out
through its `Fence` before it can publish anything.
"""

import contextlib
import fcntl
import json
import os
import socket
import threading
import time
import uuid
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from actfeed_proto.errors import StoreLockedError
from actfeed_storage.format.places import LOCK_FILE, holder_name, lock_holder
from actfeed_storage.io.durable import partial_path

_BEAT_SECONDS = 1.0
_TOUCHES_A_BEAT = 4  # A waiting follower, whose timeout may be short, also goes by them.
_LEASE_SECONDS = 30.0


@dataclass(frozen=True)
class Fence:
    """Proof of holding a store's lock, which other ranks can carry.

    Check it between making a partial file and renaming it. A new holder deletes all partial files
    before it reads the store, so either the check or the rename fails for the old one.
    """

    root: Path
    token: str

    def holds(self) -> bool:
        try:
            return lock_holder((self.root / LOCK_FILE).read_bytes()).get("token") == self.token
        except FileNotFoundError:
            return False

    def check(self) -> None:
        if not self.holds():
            raise StoreLockedError(
                f"this writer no longer holds {self.root}: its lock was removed, or taken over "
                "while it stalled; let any other writer finish, then run it again, or append, to "
                "carry on"
            )


class WriterLock:
    """Held from creation to `release`, or until the process dies."""

    def __init__(self, root: Path) -> None:
        self.fence = Fence(root, uuid.uuid4().hex)
        self._path = root / LOCK_FILE
        self._released = threading.Event()
        while not self._create():
            with contextlib.suppress(FileNotFoundError):
                self._remove_if_dead()
        self._heart = threading.Thread(target=self._beat, name="actfeed-lock", daemon=True)
        self._heart.start()

    def release(self) -> None:
        if not self._file.closed:
            self._released.set()
            self._heart.join()
            with self._file:
                if self.fence.holds():
                    self._path.unlink(missing_ok=True)

    def _create(self) -> bool:
        try:
            self._file = self._path.open("xb", buffering=0)
        except FileExistsError:
            return False
        _held.add(self)
        try:
            locked = _flock(self._file, fcntl.LOCK_EX)
            holder = {"token": self.fence.token, "pid": os.getpid(), "flock": locked, **machine()}
            self._file.write(json.dumps(holder).encode())
            os.fsync(self._file.fileno())
        except BaseException:
            self._path.unlink(missing_ok=True)
            self._file.close()
            raise
        return True

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS / _TOUCHES_A_BEAT):
            with contextlib.suppress(OSError):  # If the lock is lost, the next fence check says so.
                os.utime(self._file.fileno())

    def _remove_if_dead(self) -> None:
        """Raises if the holder lives.

        No file system signals a change made on another host. So the file of a holder there is
        looked at twice more, to see if it was touched: after a few beats, and when its lease ends.
        """
        seen = None
        while True:
            with self._path.open("r+b") as file:
                data = file.read()
                holder, touched = lock_holder(data), os.fstat(file.fileno()).st_mtime
                try:
                    locked = _flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise refusal(self.fence.root, holder) from None
                if seen and seen[0] != data:
                    return
                if seen and seen[1] != touched:
                    raise refusal(self.fence.root, holder)
                here = locked and holder.get("flock") and machine().items() <= holder.items()
                # A writer fills the file as soon as it makes it, so an empty one is soon stale.
                lease = _LEASE_SECONDS if holder else _BEAT_SECONDS
                left = 0 if here else min(lease, touched + lease - self._server_time())
                if left <= 0 or (seen and seen[2]):
                    if self._path.read_bytes() == data:
                        self._path.unlink()
                    return
            wait = left if seen else min(left, 3 * _BEAT_SECONDS)
            seen = (data, touched, wait == left)
            time.sleep(wait)

    def _server_time(self) -> float:
        """The time by the clock that stamps the lock, which this host's may not match."""
        probe = partial_path(self._path)
        try:
            with probe.open("xb") as file:
                return os.fstat(file.fileno()).st_mtime
        finally:
            probe.unlink(missing_ok=True)


def refusal(where: object, holder: dict[str, Any]) -> StoreLockedError:
    return StoreLockedError(
        f"another writer{holder_name(holder)} has {where} open; "
        "wait for it or close it, or write to another store. If both are tasks of one job, "
        "as under srun or mpirun, each believes that it writes alone: start them with "
        "torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each (a Writer "
        "also needs their group)"
    )


def _flock(file: IO[bytes], operation: int) -> bool:
    """False where the file system has no `flock`."""
    try:
        fcntl.flock(file, operation)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def machine() -> dict[str, str]:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return {"host": socket.gethostname(), "boot": boot.read_text().strip() if boot.exists() else ""}


def _close_in_child() -> None:
    """A forked worker must not keep the lock alive after the writer is killed."""
    for lock in _held:
        lock._file.close()


_held: weakref.WeakSet[WriterLock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_in_child)
