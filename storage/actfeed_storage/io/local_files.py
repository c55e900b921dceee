"""The files of a store on a local or network file system."""

import contextlib
import errno
import functools
import itertools
import os
import resource
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from stat import S_ISDIR
from typing import TypeVar, cast

from actfeed_proto.errors import Error, StorageUnavailableError
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.base.stopwatch import decoding
from actfeed_storage.io import queues
from actfeed_storage.io.files import (
    SECTOR,
    File,
    FileChunks,
    FileReplacedError,
    Files,
    Stat,
    skip_bytes,
)
from actfeed_storage.io.retries import read_error, retrying
from actfeed_storage.kernels import loops
from actfeed_storage.kernels.loops import Chunks

T = TypeVar("T")

SETTLED_SECONDS = 2.0
"""Some file systems' clocks tick this slowly, so a newer file can change and keep its times."""

_PROBE_EVERY = 16
_MOST_FILES = 64
# The kernel takes up to 800 bytes for each chunk of a call, which no memory budget counts.
_MOST_CHUNKS = 256
_MOST_LEVELS = 64
# Longer would not help: the kernel has already waited for a network file system before it reports
# a fault, and a bad sector never mends.
_MOST_RETRY_SECONDS = 10.0


class LocalFiles(Files):
    """A folder on a local or network file system."""

    holds_descriptors = True

    def __init__(
        self, root: Path, *, direct: bool = False, retry_seconds: float = _MOST_RETRY_SECONDS
    ) -> None:
        self.root = root
        self.location = str(root)
        self._policy = _DirectPolicy(enabled=direct and hasattr(os, "O_DIRECT"))
        self._retry_seconds = min(retry_seconds, _MOST_RETRY_SECONDS)

    def folders(self, key: str) -> list[str]:
        return retrying(lambda: self._list(key), self._retry_seconds)

    def stamps(self, key: str) -> Iterator[tuple[str, str | None]]:
        try:
            with os.scandir(self.name(key)) as entries:
                for entry in entries:
                    inner = f"{key}/{entry.name}" if key else entry.name
                    # Links to folders are not followed, since they can form loops.
                    if entry.is_dir(follow_symlinks=False) and inner.count("/") < _MOST_LEVELS:
                        yield from self.stamps(inner)
                        continue
                    found = entry.stat()
                    settled = time.time() - found.st_ctime > SETTLED_SECONDS
                    yield inner, repr(_stat(found)) if settled and entry.is_file() else None
        except OSError:
            yield key, None

    def open_anew(self, key: str) -> File:
        opener = functools.partial(self._open, key)
        return _LocalFile(self.name(key), opener, self._policy, self._retry_seconds)

    def _list(self, key: str) -> list[str]:
        try:
            names = os.listdir(self.root / key)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise read_error(self.name(key), error) from error
        return sorted(name for name in names if S_ISDIR(file_mode(self.root / key / name)))

    def _open(self, key: str) -> "Descriptor":
        """Every opening of a path comes through here, the first and any after a fault."""
        path = self.name(key)
        try:
            descriptor = Descriptor(path)
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(descriptor.number, 0, 0, os.POSIX_FADV_RANDOM)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(path) from None
        except OSError as error:
            raise read_error(path, error) from error
        return descriptor

    def read_together(self, files: Iterable[FileChunks], tail_bytes: int) -> bytes:
        results: list[bytes] = []
        # If the queue fails, the result ends early, and so the caller reads the rest.
        with contextlib.suppress(BrokenPipeError), queues.borrowed_queue() as queue:
            # A call keeps its files open, and any number of threads may be without a queue.
            most = max(1, min(_MOST_FILES, self._most_kept() // queues.QUEUES)) if queue else 1
            for parts in _calls(files, most):
                results += _read_parts(parts, tail_bytes, queue)
                del parts
        return b"".join(results)

    def _most_kept(self) -> int:
        """Each takes up to two descriptors, and together at most a quarter of those allowed."""
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = super()._most_kept()
        return most if allowed < 0 else min(most, allowed // 8)


def file_mode(path: Path) -> int:
    """0 if nothing can be reached there. `os.path.exists` would say so of a passing fault too."""
    try:
        return os.stat(path).st_mode
    except OSError as error:
        if isinstance(failure := read_error(str(path), error), StorageUnavailableError):
            raise failure from error
        return 0


def _stat(found: os.stat_result) -> Stat:
    return Stat(found.st_size, f"{found.st_ino}-{found.st_mtime_ns}-{found.st_ctime_ns}")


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


class _Opened:
    """One opening of a path. Whoever reads from it holds it, which keeps its descriptors open."""

    def __init__(self, buffered: Descriptor, policy: _DirectPolicy) -> None:
        self._buffered = buffered
        self._policy = policy
        self._direct: list[Descriptor] = []

    def stat(self) -> Stat:
        return _stat(os.fstat(self._buffered.number))

    def descriptors(self, chunks: Chunks, tail_bytes: int) -> tuple[int, int]:
        """As `read_chunks` takes them."""
        offset, direct = int(chunks.offsets[0]), None
        # Chunks off the sectors always end up in the page cache. If the policy looked at those, it
        # would take the whole store to be there.
        if (offset | len(chunks.buffers[0]) | tail_bytes) % SECTOR == 0:
            direct = self._direct_descriptor(offset)
        return self._buffered.number, direct.number if direct else -1

    def is_version(self, stat: Stat) -> bool:
        try:
            return self.stat() == stat
        except OSError:
            return False

    def check_sectors(self, offset: int, buffer: Bytes) -> None:
        """Repeat a failed direct read, since `read_chunks` does not say why one fails."""
        if self._policy.enabled and (offset | len(buffer) | buffer.ctypes.data) % SECTOR == 0:
            try:
                os.preadv(self._direct[0].number, [buffer.data], offset)
            except OSError as error:
                if error.errno == errno.EINVAL:
                    self._policy.enabled = False  # The disk has larger sectors.

    def _direct_descriptor(self, offset: int) -> Descriptor | None:
        """One that bypasses the page cache, if a read at `offset` should and can."""
        if not self._policy.use_direct(self._buffered.number, offset):
            return None
        try:
            if not self._direct:  # If threads race here, all use the first one's descriptor.
                # Not opened by its path, which may by now name another file or a link.
                same_file = f"/proc/self/fd/{self._buffered.number}"
                self._direct.append(Descriptor(same_file, os.O_DIRECT))
                del self._direct[1:]
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOENT):
                self._policy.enabled = False  # No O_DIRECT here, or no /proc.
            return None  # If the file is at fault, the buffered read says so.
        return self._direct[0]

    def read(self, offset: int, buffers: Sequence[Bytes], aligned: bool) -> int:
        if aligned and (direct := self._direct_descriptor(offset)):
            try:
                return _read_fully(direct.number, offset, buffers)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                # Asking NumPy for a buffer's address is slow, so alignment is not checked earlier.
                if all(buffer.ctypes.data % SECTOR == 0 for buffer in buffers):
                    self._policy.enabled = False  # The disk has larger sectors.
        return _read_fully(self._buffered.number, offset, buffers)


class _LocalFile(File):
    """Opens its path again after a fault: on NFS, a file that another host replaces goes stale."""

    def __init__(
        self, path: str, opener: Callable[[], Descriptor], policy: _DirectPolicy, seconds: float
    ) -> None:
        self._path = path
        self._opener = opener
        self._policy = policy
        self._retry_seconds = seconds
        self._reopened = self._gave_up = False
        self.opened = _Opened(retrying(opener, seconds), policy)

    def stat(self) -> Stat:
        try:
            return self.opened.stat()
        except OSError as error:
            return self._recover(error, _Opened.stat)

    def read_into(self, offset: int, buffers: Sequence[Bytes], *, aligned: bool = False) -> int:
        try:
            return self.opened.read(offset, buffers, aligned)
        except OSError as error:
            return self._recover(error, lambda opened: opened.read(offset, buffers, aligned))

    def read_version(self, stat: Stat, offset: int, buffers: Sequence[Bytes]) -> int:
        count = self.read_into(offset, buffers)
        if self._reopened and self.stat() != stat:
            raise FileReplacedError(f"{self._path} was replaced while it was read; try again")
        return count

    def _recover(self, first: OSError, action: Callable[[_Opened], T]) -> T:
        failure = read_error(self._path, first)
        if not isinstance(failure, StorageUnavailableError):
            raise failure from first

        def attempt() -> T:
            try:
                opened = _Opened(self._opener(), self._policy)
                self._reopened = True
                self.opened = opened
                return action(opened)
            except FileNotFoundError:  # It was there, so this must not pass for an absent chunk.
                raise failure from first
            except Error:
                raise
            except OSError as error:
                raise read_error(self._path, error) from error

        try:
            # Once waiting has failed, later reads of the file fail at once. Otherwise `verify`
            # would wait again for each of its bad sectors.
            result = retrying(attempt, 0 if self._gave_up else self._retry_seconds)
        except StorageUnavailableError:
            self._gave_up = True
            raise
        self._gave_up = False
        return result


_Part = tuple[_Opened, Chunks, Stat | None]


def _calls(files: Iterable[FileChunks], most_files: int) -> Iterator[list[_Part]]:
    """What each call of the kernel reads. A file is let go once its last call has been made."""
    parts: list[_Part] = []
    room = _MOST_CHUNKS
    for file, (offsets, buffers, tags), stat in files:
        start = 0
        while start < len(offsets):
            cut = slice(start, min(start + room, len(offsets)))
            chunks = Chunks(offsets[cut], buffers[cut], tags[cut])
            parts.append((cast(_LocalFile, file).opened, chunks, stat))
            start, room = cut.stop, room - (cut.stop - start)
            if not room or len(parts) == most_files:
                yield parts
                parts, room = [], _MOST_CHUNKS
        del file
    if parts:
        yield parts


def _read_parts(parts: list[_Part], tail_bytes: int, queue: int) -> Iterator[bytes]:
    asked = [(*opened.descriptors(chunks, tail_bytes), chunks) for opened, chunks, _ in parts]
    good, seconds = loops.read_chunks(asked, tail_bytes, queue)
    decoding.add(seconds)
    start = 0
    for (opened, chunks, stat), (_, direct, _) in zip(parts, asked, strict=True):
        own = good[start : (start := start + len(chunks.offsets))]
        if direct >= 0 and (failed := own.find(0)) >= 0:
            opened.check_sectors(int(chunks.offsets[failed]), chunks.buffers[failed])
        # After a fault another thread may have opened the path again, and found another file.
        yield own if stat is None or opened.is_version(stat) else bytes(len(own))


def _read_fully(descriptor: int, offset: int, buffers: Sequence[Bytes]) -> int:
    total = count = os.preadv(descriptor, buffers, offset)  # type: ignore[arg-type]
    while count and count < sum(map(len, buffers)):
        buffers = skip_bytes(list(buffers), count)
        count = os.preadv(descriptor, buffers, offset + total)  # type: ignore[arg-type]
        total += count
    return total
