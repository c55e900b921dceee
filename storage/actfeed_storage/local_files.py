"""The files of a store on a local or network file system."""

import errno
import itertools
import os
import resource
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

from actfeed_proto.errors import StorageError
from actfeed_storage import aio
from actfeed_storage.dtypes import Bytes
from actfeed_storage.files import SECTOR, File, Files, Read, Stat, skip_bytes

_PROBE_EVERY = 64


class LocalFiles(Files):
    """A folder on a local or network file system."""

    holds_descriptors = True

    def __init__(self, root: Path, *, direct: bool = False) -> None:
        self.root = root
        self.location = str(root)
        self._policy = _DirectPolicy(enabled=direct and hasattr(os, "O_DIRECT"))

    def folders(self, key: str) -> list[str]:
        try:
            with os.scandir(self.root / key) as entries:
                return sorted(entry.name for entry in entries if os.path.isdir(entry))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise _read_error(self.name(key), error) from error

    def open_anew(self, key: str) -> File:
        return _LocalFile(self.name(key), self._policy)

    def read_each(self, reads: Iterable[Read], *, aligned: bool = False) -> Iterator[int]:
        if not (aligned and self._policy.enabled):
            yield from super().read_each(reads, aligned=aligned)
            return
        # A read under way keeps its file open, so few descriptors allow few reads at once.
        rest = cast(Iterator[_LocalRead], iter(reads))
        depth = max(1, min(aio.DEPTH, self._most_kept() // aio.QUEUES))
        while counts := _read_some(rest, depth):
            yield from counts

    def _most_kept(self) -> int:
        """Each takes up to two descriptors, and together at most a quarter of those allowed."""
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = super()._most_kept()
        return most if allowed < 0 else min(most, allowed // 8)


class _DirectPolicy:
    """Chooses O_DIRECT, at a fifth of the CPU time, unless the page cache holds the store."""

    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled
        self._reads = itertools.count()
        self._cached = False

    def use_direct(self, descriptor: int, offset: int) -> bool:
        if self.enabled and next(self._reads) % _PROBE_EVERY == 0:
            try:
                self._cached = os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) > 0
            except OSError as error:
                # A file system that cannot tell, such as NFS or tmpfs, keeps its own cache.
                self._cached = error.errno != errno.EAGAIN
        return self.enabled and not self._cached


class Descriptor:
    """Closes with its last reference, so a file evicted in the middle of a read stays open."""

    number = -1
    _close = staticmethod(os.close)  # At exit, a kept file may outlive this module's names.

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.number = os.open(path, os.O_NONBLOCK | flags, 0o600)

    def __del__(self) -> None:
        if self.number >= 0:
            self._close(self.number)


class _LocalFile(File):
    def __init__(self, path: str, policy: _DirectPolicy) -> None:
        self._path = path
        self._policy = policy
        self._direct: list[Descriptor] = []
        try:
            self._buffered = Descriptor(path)
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._buffered.number, 0, 0, os.POSIX_FADV_RANDOM)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(path) from None
        except OSError as error:
            raise _read_error(path, error) from error

    def stat(self) -> Stat:
        try:
            found = os.fstat(self._buffered.number)
        except OSError as error:
            raise _read_error(self._path, error) from error
        return Stat(found.st_size, f"{found.st_ino}-{found.st_mtime_ns}-{found.st_ctime_ns}")

    def direct_descriptor(self, offset: int) -> int | None:
        """One that bypasses the page cache, if a read at `offset` should and can."""
        if not self._policy.use_direct(self._buffered.number, offset):
            return None
        try:
            if not self._direct:  # Threads may race here. The first is used, and so stays open.
                # By now its path may name another file, or a link out of the store.
                same_file = f"/proc/self/fd/{self._buffered.number}"
                self._direct.append(Descriptor(same_file, os.O_DIRECT))
                del self._direct[1:]
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOENT):
                raise _read_error(self._path, error) from error
            self._policy.enabled = False  # No O_DIRECT here, or no /proc.
            return None
        return self._direct[0].number

    def read_into(self, offset: int, buffers: Sequence[Bytes], *, aligned: bool = False) -> int:
        try:
            if aligned and (direct := self.direct_descriptor(offset)) is not None:
                try:
                    return _read_fully(direct, offset, buffers)
                except OSError as error:
                    if error.errno != errno.EINVAL:
                        raise
                    # Addresses are slow to get, so they are looked at only after a refusal.
                    if all(buffer.ctypes.data % SECTOR == 0 for buffer in buffers):
                        self._policy.enabled = False  # The disk has larger sectors.
            return _read_fully(self._buffered.number, offset, buffers)
        except OSError as error:
            raise _read_error(self._path, error) from error


_LocalRead = tuple[_LocalFile, int, Sequence[Bytes]]


def _read_some(reads: Iterator[_LocalRead], most: int) -> list[int]:
    """Do the next reads: up to `most` together if a queue is free, and otherwise one."""
    with aio.borrowed_queue() as queue:
        batch = list(itertools.islice(reads, most if queue else 1))
        direct = {
            index: (descriptor, offset, into)
            for index, (file, offset, into) in enumerate(batch)
            if (descriptor := file.direct_descriptor(offset)) is not None
        }
        filled = set(itertools.compress(direct, queue.read([*direct.values()]) if queue else ()))
        return [
            sum(map(len, into))
            if index in filled
            else file.read_into(offset, into, aligned=index in direct)
            for index, (file, offset, into) in enumerate(batch)
        ]


def _read_fully(descriptor: int, offset: int, buffers: Sequence[Bytes]) -> int:
    total = count = os.preadv(descriptor, buffers, offset)  # type: ignore[arg-type]
    while count and count < sum(map(len, buffers)):
        buffers = skip_bytes(list(buffers), count)
        count = os.preadv(descriptor, buffers, offset + total)  # type: ignore[arg-type]
        total += count
    return total


def _read_error(path: str, error: OSError) -> StorageError:
    return StorageError(f"cannot read {path}: {error.strerror}; check the disk and its permissions")
