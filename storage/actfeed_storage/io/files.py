"""Byte-range reads from the files of a store."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from actfeed_proto.errors import LimitError, StorageError
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.base.sizes import format_size
from actfeed_storage.kernels.loops import Chunks

SECTOR = 512
"""Reads whose offset, lengths and addresses are multiples of this can bypass the page cache."""

MAX_METADATA_BYTES = 64 << 20

_MOST_KEPT = 4096
_ATTEMPTS = 4

# A shuffle reads all files equally often, so nothing is gained by tracking which was used last.
# The oldest is closed first, and so finding a file changes nothing and needs no lock.
_open_local: OrderedDict[Hashable, "File"] = OrderedDict()
_open_remote: OrderedDict[Hashable, "File"] = OrderedDict()
_open_files_lock = threading.Lock()


class Stat(NamedTuple):
    """A version of a file. `stamp` changes whenever the contents may have."""

    size: int
    stamp: str


class FileReplacedError(StorageError):
    """A file changed between two reads that had to see one version of it."""


class File(ABC):
    """One file. Safe to share by threads."""

    @abstractmethod
    def stat(self) -> Stat:
        """The version that reads last saw. It costs no request after a read."""

    @abstractmethod
    def read_into(self, offset: int, buffers: Sequence[Bytes], *, aligned: bool = False) -> int:
        """Fill `buffers` in turn from `offset`. Returns the bytes read, fewer only at the end.

        `aligned` promises an offset and lengths that are multiples of `SECTOR`, and that hold in
        every later version. Buffers that also start on a sector may then bypass the page cache.
        """

    @abstractmethod
    def read_version(self, stat: Stat, offset: int, buffers: Sequence[Bytes]) -> int:
        """As `read_into`, but from that version of the file, or `FileReplacedError`."""

    def read_all(self, limit: int) -> Bytes | None:
        """The whole file, or None if it is longer than `limit`."""
        stat = self.stat()
        if stat.size > limit:
            return None
        data = np.empty(stat.size, np.uint8)
        return data[: self.read_version(stat, 0, [data])]


FileChunks = tuple[File, Chunks, Stat | None]
"""Chunks to read from a file, and the version that they must come from, if that matters."""


class Files(ABC):
    """The files under a store's root, by keys such as `resid/c/0/0`."""

    location: str
    threads: int = 16
    """For all of a daemon's reads together."""
    concurrency: int = 16
    """How many reads are worth keeping in flight."""
    gap_bytes: int = 4 << 10
    """Reading this much in vain is cheaper than another read."""
    scratch_bytes: int = 0
    """The memory that a read takes besides its buffers."""
    is_writable = True
    """Whether a writer could be given `location`."""
    can_list = True
    """If not, `folders` finds none."""
    holds_descriptors = False
    """Such files are kept apart from others, since fewer of them may be."""

    @property
    def _kept(self) -> OrderedDict[Hashable, File]:
        return _open_local if self.holds_descriptors else _open_remote

    def name(self, key: str) -> str:
        """The file's path or URL, for messages."""
        return f"{self.location}/{key}"

    def read(self, key: str, limit: int = 1 << 62) -> bytes | None:
        """The whole file as it is now, or None if there is none."""
        try:
            data = self._read_all(key, limit)
        except FileNotFoundError:
            return None
        if data is None:
            raise LimitError(
                f"{self.name(key)} is larger than the limit of {format_size(limit)} for such a "
                "file; check that it is what its name says"
            )
        return data.tobytes()

    def _read_all(self, key: str, limit: int) -> Bytes | None:
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(FileReplacedError):
                return self.open_anew(key).read_all(limit)
        return self.open_anew(key).read_all(limit)

    def read_together(self, files: Iterable[FileChunks], tail_bytes: int) -> bytes:
        """Read uncompressed chunks in few calls, as the kernel `read_chunks` does.

        The result has a byte for each chunk from the first, which is 1 if it arrived intact. It
        may end early. Read any others from their `File`, which retries, and says what is wrong.
        """
        return b""  # Only local files have descriptors for the kernel.

    @abstractmethod
    def folders(self, key: str) -> list[str]:
        """The names of the folders in a folder, where "" is the root."""

    @abstractmethod
    def stamps(self, key: str) -> Iterator[tuple[str, str | None]]:
        """The key and the stamp of every file below a folder, with no request for each.

        None stands for files that might change and keep their stamps, or that cannot be listed.
        """

    @abstractmethod
    def open_anew(self, key: str) -> File:
        """The file as it is now, through no cache."""

    def open(self, key: str, version: Hashable) -> File:
        """The file, perhaps as an earlier call with the same `version` found it.

        Either this or the first read raises `FileNotFoundError` if there is none.
        """
        # Keyed by this object, not its location: a store opened again may have been replaced.
        entry = (self, key, version)
        file = self._kept.get(entry)
        if file is None:
            file, most = self.open_anew(key), self._most_kept()
            with _open_files_lock:
                self._kept[entry] = file
                # Dropping the last reference closes a file, which can be slow and so must
                # happen outside the lock.
                dropped = [self._kept.popitem(last=False) for _ in range(len(self._kept) - most)]
            dropped.clear()
        return file

    def _most_kept(self) -> int:
        """A remote file is only a size and a stamp, and keeping it saves a request."""
        return _MOST_KEPT

    def forget(self, key: str, version: Hashable) -> None:
        """Drop what is kept of a file that proved damaged, so that a repair is seen."""
        with _open_files_lock:
            self._kept.pop((self, key, version), None)


def close_idle_files() -> None:
    """Close the descriptors kept for later reads. Those being read close when the read ends."""
    with _open_files_lock:
        _open_local.clear()


def places_left(good: bytes, count: int) -> list[int]:
    """Those of `count` chunks that `Files.read_together` did not deliver."""
    failed = [at for at, arrived in enumerate(good) if not arrived] if 0 in good else []
    return [*failed, *range(len(good), count)]


def sector_aligned(count: int, size: int) -> Bytes:
    """`count` buffers of `size` bytes, side by side from the start of a sector."""
    if size % SECTOR:
        return np.empty((count, size), np.uint8)
    memory = np.empty(count * size + SECTOR, np.uint8)
    return memory[-memory.ctypes.data % SECTOR :][: count * size].reshape(count, size)


def skip_bytes(buffers: list[Bytes], count: int) -> list[Bytes]:
    """What is left of flat `buffers` after a vectored read or write of `count` bytes."""
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [buffer[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []


def copy_into(buffers: list[Bytes], data: Bytes) -> list[Bytes]:
    """Copy as much of `data` as fits to the front of flat `buffers`. Returns what is left."""
    # NumPy would release the GIL for each buffer, and taking it back costs more than a small copy.
    source, at = data.data, 0
    for index, buffer in enumerate(buffers):
        if (stop := at + len(buffer)) > len(source):
            buffer.data[: len(source) - at] = source[at:]
            return [buffer[len(source) - at :], *buffers[index + 1 :]]
        buffer.data[:], at = source[at:stop], stop
    return []
