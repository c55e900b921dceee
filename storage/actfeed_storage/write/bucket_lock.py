"""Turns a second writer away from a store in a bucket while the first one lives.

The lock is an object that names its holder, who keeps rewriting it. It only spares a live writer
from being taken over. The rows' safety does not depend on it, or on any clock: see `bucket.py`.
"""

import contextlib
import functools
import json
import os
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import psutil

from actfeed_proto.errors import Error
from actfeed_storage.format.places import LOCK_FILE, lock_holder
from actfeed_storage.io.buckets import Conflict, no_conditional_writes
from actfeed_storage.io.object_writes import WritableObjects
from actfeed_storage.io.retries import retrying
from actfeed_storage.write.lock import machine, refusal

_BEAT_SECONDS = 2.0  # GCS allows one write a second to an object.
_LOOKS_A_BEAT = 4
_LEASE_SECONDS = 30.0
_CHECK_SECONDS = 30.0


class BucketLock:
    """Held from creation to `release`, or until a lease after the process dies."""

    def __init__(self, files: WritableObjects) -> None:
        self.token = uuid.uuid4().hex
        self._files = files
        # A beat that fails is soon followed by another, and must not keep `release` waiting.
        self._hasty = WritableObjects(files.location, _BEAT_SECONDS)
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="actfeed-lock", daemon=True)
        self._take()
        self._heart.start()

    def release(self) -> None:
        if not self._released.is_set():
            self._released.set()
            self._heart.join()
            self._remove()

    def _take(self) -> None:
        dead = self._dead_holders()

        def taken(found: bytes | None) -> bytes:
            if found not in (None, dead):
                raise refusal(self._files.location, lock_holder(found or b""))
            return self._contents()

        self._files.update(LOCK_FILE, taken)
        try:
            self._check_conditions()
        except BaseException:
            self._remove()
            raise

    def _dead_holders(self) -> bytes | None:
        """The lock's bytes, once its holder has died or they have changed, which `_take` sees."""
        found, seen = self._files.find(LOCK_FILE), self._files.read(LOCK_FILE)
        if found and seen and not _has_ended(lock_holder(seen)):
            # This host's clock may be wrong, so a holder always gets the time for a few beats.
            left = min(_LEASE_SECONDS, found.time + _LEASE_SECONDS - time.time())
            deadline = time.monotonic() + max(left, 3 * _BEAT_SECONDS)
            while time.monotonic() < deadline and self._files.read(LOCK_FILE) == seen:
                time.sleep(_BEAT_SECONDS / _LOOKS_A_BEAT)
        return seen

    def _check_conditions(self) -> None:
        """Some providers accept a conditional write and ignore its condition."""
        outdated = self._files.find(LOCK_FILE)
        self._files.update(LOCK_FILE, self._renewed)
        for version in (None, outdated):
            attempt = functools.partial(self._files.put_if, LOCK_FILE, self._contents(), version)
            with contextlib.suppress(Conflict):
                retrying(attempt, _CHECK_SECONDS)
                raise no_conditional_writes(self._files.location)

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with contextlib.suppress(Error, OSError):
                self._hasty.update(LOCK_FILE, self._renewed)

    def _renewed(self, found: bytes | None) -> bytes | None:
        return self._contents() if self._is_own(found) else None

    def _remove(self) -> None:
        with contextlib.suppress(Error, OSError):  # Its lease ends in any case.
            if self._is_own(self._hasty.read(LOCK_FILE)):
                self._hasty.delete(LOCK_FILE)

    def _is_own(self, found: bytes | None) -> bool:
        return lock_holder(found or b"").get("token") == self.token

    def _contents(self) -> bytes:
        """They differ each time, because S3 tells versions apart by their bytes alone."""
        holder = {"token": self.token, "pid": os.getpid(), "beat": uuid.uuid4().hex}
        return json.dumps({**holder, **_processes()}).encode()


def _processes() -> dict[str, Any]:
    """Among which a process id has one meaning. Containers may share a host's name and boot."""
    namespace = Path("/proc/self/ns/pid")
    return {**machine(), "namespace": namespace.stat().st_ino if namespace.exists() else 0}


def _has_ended(holder: dict[str, Any]) -> bool:
    is_here = _processes().items() <= holder.items() and isinstance(holder.get("pid"), int)
    return is_here and not psutil.pid_exists(holder["pid"])
