"""Rides out storage faults that can pass."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from actfeed_proto.errors import StorageError, StorageUnavailableError

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_jitter = random.Random()  # Its own, so that a retry leaves the caller's generator alone.

_PASSING = frozenset(
    {
        # What network and FUSE file systems say while their server is away.
        errno.ESTALE,
        errno.EIO,
        errno.ETIMEDOUT,
        errno.ENOTCONN,
        errno.ESHUTDOWN,
        errno.ECONNABORTED,
        errno.ECONNREFUSED,
        errno.ECONNRESET,
        errno.EHOSTDOWN,
        errno.EHOSTUNREACH,
        errno.ENETDOWN,
        errno.ENETRESET,
        errno.ENETUNREACH,
        getattr(errno, "EREMOTEIO", errno.EIO),
        # The process or the host is short of something that others will release.
        errno.EAGAIN,
        errno.EBUSY,
        errno.EMFILE,
        errno.ENFILE,
        errno.ENOBUFS,
        errno.ENOMEM,
    }
)


def read_error(path: str, error: OSError) -> StorageError:
    """A system call's failure, as a `StorageUnavailableError` if it can pass."""
    cause = f"cannot read {path}: {error.strerror}"
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return StorageUnavailableError(f"{cause}; raise the limit with `ulimit -n`")
    if error.errno in _PASSING:
        return StorageUnavailableError(f"{cause}; check the disk, or the server that it is on")
    return StorageError(f"{cause}; check the disk and its permissions")


def retrying(attempt: Callable[[], T], seconds: float) -> T:
    """Call `attempt` until storage is available, for up to `seconds` after its first failure."""
    deadline, pause = None, _FIRST_PAUSE
    while True:
        try:
            return attempt()
        except StorageUnavailableError:
            if deadline is None:
                deadline = time.monotonic() + seconds
            if (left := deadline - time.monotonic()) <= 0:
                raise
        time.sleep(min(left, pause * _jitter.uniform(0.5, 1)))
        pause = min(2 * pause, _LONGEST_PAUSE)
