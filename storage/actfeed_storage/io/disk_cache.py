"""Keeps pages of remote files in one local file of fixed size.

The file is a hash table of sets, each a header and a few pages. A page's key covers the remote
file's name and version, and its checksum covers the key. So a page is either right or a miss,
whoever wrote or half wrote it: processes share the file with no locks, and a crash needs no repair.
"""

import contextlib
import hashlib
import os
import random
import struct
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import google_crc32c
import numpy as np

from actfeed_proto.errors import InvalidArgumentError, StorageError
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.io.files import File, FileReplacedError, Files, Stat, copy_into
from actfeed_storage.io.local_files import Descriptor

FILE_NAME = "actfeed-pages-v1"

_PAGE_BYTES = 64 << 10
_WAYS = 15
_ENTRY = struct.Struct("<16sI")  # A page's key and checksum.
_EMPTY = bytes(16)
_HEADER_BYTES = 4096
_SET_BYTES = _HEADER_BYTES + _WAYS * _PAGE_BYTES
_FETCH_PAGES = 16
_ATTEMPTS = 4


class _Pages:
    def __init__(self, folder: Path, limit: int) -> None:
        self._sets = limit // _SET_BYTES
        if self._sets < 1:
            raise InvalidArgumentError(
                f"the disk cache's size ({limit:,} bytes) is too small; give it at least 1MiB"
            )
        self._random = random.Random()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            self._file = Descriptor(str(folder / FILE_NAME), flags)
            found = os.fstat(self._file.number)
            if found.st_uid != os.geteuid():
                raise PermissionError(0, "another user owns it")
            if found.st_size > limit:
                os.ftruncate(self._file.number, self._sets * _SET_BYTES)
        except OSError as error:
            raise StorageError(
                f"cannot use the disk cache {folder / FILE_NAME}: {error.strerror}; "
                "choose a folder of your own on a local disk"
            ) from error

    def get(self, key: bytes, page: Bytes) -> bool:
        """Fill `page`, if the cache holds it."""
        with contextlib.suppress(OSError):
            start, entries = self._set(key)
            for way, (held, checksum) in enumerate(entries):
                if held == key:
                    offset = start + _HEADER_BYTES + way * _PAGE_BYTES
                    count = os.preadv(self._file.number, [page.data], offset)
                    if count == len(page) and _checksum(key, page) == checksum:
                        return True
        return False

    def put(self, key: bytes, page: Bytes) -> None:
        with contextlib.suppress(OSError):  # A full disk makes reads slower, not wrong.
            start, entries = self._set(key)
            keys = [held for held, _ in entries]
            free = [way for way, held in enumerate(keys) if held == _EMPTY]
            # An epoch reads each page once, so evicting the oldest would never leave a hit.
            way = keys.index(key) if key in keys else self._random.choice(free or range(_WAYS))
            os.pwrite(self._file.number, page.data, start + _HEADER_BYTES + way * _PAGE_BYTES)
            entry = _ENTRY.pack(key, _checksum(key, page))
            os.pwrite(self._file.number, entry, start + way * _ENTRY.size)

    def _set(self, key: bytes) -> tuple[int, list[tuple[bytes, int]]]:
        start = int.from_bytes(key[:8], "little") % self._sets * _SET_BYTES
        size = _WAYS * _ENTRY.size
        header = os.pread(self._file.number, size, start).ljust(size, b"\0")
        return start, list(_ENTRY.iter_unpack(header))


def _checksum(key: bytes, page: Bytes) -> int:
    return int(google_crc32c.extend(google_crc32c.value(key), page))


class CachedFiles(Files):
    """`remote`, with chunks read through the cache in `folder`. Metadata is never cached."""

    def __init__(self, remote: Files, folder: Path, limit: int) -> None:
        self.location = remote.location
        self.threads, self.concurrency = remote.threads, remote.concurrency
        self.gap_bytes, self.is_writable = remote.gap_bytes, remote.is_writable
        self.can_list = remote.can_list
        self.scratch_bytes = remote.scratch_bytes + _FETCH_PAGES * _PAGE_BYTES
        self._remote = remote
        self._pages = _shared_pages(Path(folder).expanduser().absolute(), limit)

    def read(self, key: str, limit: int = 1 << 62) -> bytes | None:
        return self._remote.read(key, limit)

    def folders(self, key: str) -> list[str]:
        return self._remote.folders(key)

    def stamps(self, key: str) -> Iterator[tuple[str, str | None]]:
        return self._remote.stamps(key)

    def open_anew(self, key: str) -> File:
        return _CachedFile(self._remote.open_anew(key), self.name(key), self._pages)


class _CachedFile(File):
    """Asks the remote file for its version before it trusts any page."""

    def __init__(self, remote: File, name: str, pages: _Pages) -> None:
        self._remote = remote
        self._name = name
        self._pages = pages

    def stat(self) -> Stat:
        return self._remote.stat()

    def read_into(self, offset: int, buffers: Sequence[Bytes], *, aligned: bool = False) -> int:
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(FileReplacedError):
                return self.read_version(self.stat(), offset, buffers)
        return self.read_version(self.stat(), offset, buffers)

    def read_version(self, stat: Stat, offset: int, buffers: Sequence[Bytes]) -> int:
        stop = min(stat.size, offset + sum(map(len, buffers)))
        if stop <= offset:
            return 0
        rest, step = list(buffers), _FETCH_PAGES * _PAGE_BYTES
        end = min(stat.size, stop + -stop % _PAGE_BYTES)
        for start in range(offset - offset % _PAGE_BYTES, end, step):
            data = self._load(stat, start, min(end, start + step))
            rest = copy_into(rest, data[max(0, offset - start) :])
        return stop - offset

    def _load(self, stat: Stat, start: int, stop: int) -> Bytes:
        """Whole pages, with one request for all that are missing."""
        data = np.empty(stop - start, np.uint8)
        missing = {}
        for at in range(0, len(data), _PAGE_BYTES):
            label = repr((self._name, *stat, start + at)).encode()
            key = hashlib.blake2b(label, digest_size=len(_EMPTY)).digest()
            if not self._pages.get(key, data[at : at + _PAGE_BYTES]):
                missing[at] = key
        if missing:
            wanted = data[min(missing) : max(missing) + _PAGE_BYTES]
            if self._remote.read_version(stat, start + min(missing), [wanted]) < len(wanted):
                raise StorageError(f"{self._name} is shorter than its size says; try again")
            for at, key in missing.items():
                self._pages.put(key, data[at : at + _PAGE_BYTES])
        return data


def _shared_pages(folder: Path, limit: int) -> _Pages:
    """One descriptor for all the stores that use a cache, for as long as any does."""
    pages = _in_use.get((folder, limit))
    if pages is None:
        pages = _in_use[folder, limit] = _Pages(folder, limit)
    return pages


_in_use: weakref.WeakValueDictionary[tuple[Path, int], _Pages] = weakref.WeakValueDictionary()
