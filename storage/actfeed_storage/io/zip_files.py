"""The files of a store in a .zip, which may itself lie wherever a store can."""

import contextlib
import io
import lzma
import os
import struct
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import IO, Any, cast

import cachetools
import numpy as np

from actfeed_proto.errors import CorruptDataError, Error, LimitError, StorageError
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.base.sizes import format_size
from actfeed_storage.io.files import File, FileChunks, FileReplacedError, Files, Stat

MOST_UNPACKED_BYTES = 4 << 30

_PIECE_BYTES = 256 << 10
_METADATA = ("zarr.json", ".zgroup", ".zarray")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_REMAKE = "make it again with `zip -0 -r`, which stores the files as they are"
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, struct.error)

_archives = cachetools.LRUCache[tuple[str, Stat, int], "_Archive"](16)
_archives_lock = threading.Lock()


class ZipFiles(Files):
    """The members of the archive `key` in `outer`. Raises `FileNotFoundError` if it is absent."""

    is_writable = False

    def __init__(self, outer: Files, key: str, location: str) -> None:
        self.location = location
        self.threads, self.concurrency = outer.threads, outer.concurrency
        self.gap_bytes, self.scratch_bytes = outer.gap_bytes, outer.scratch_bytes
        self.holds_descriptors = outer.holds_descriptors
        self._outer = outer
        # A store is opened again for every window, and its directory need not be read again.
        file = outer.open_anew(key)
        version = location, file.stat(), os.getpid()
        with _archives_lock:
            archive = _archives.get(version)
        if archive is None:
            archive = _Archive(file, location)
            with _archives_lock:
                archive = _archives.setdefault(version, archive)
        self._archive, self._file = archive, file

    def folders(self, key: str) -> list[str]:
        return sorted(self._archive.folders.get(key, ()))

    def stamps(self, key: str) -> Iterator[tuple[str, str | None]]:
        for inner, member in self._archive.members.items():
            if not key or inner.startswith(f"{key}/"):
                yield inner, repr(self._archive.stat_of(member))

    def open_anew(self, key: str) -> File:
        if (member := self._archive.members.get(key)) is None:
            raise FileNotFoundError(self.name(key))
        return _Member(self._archive, self._file, member, self.name(key))

    def read_together(self, files: Iterable[FileChunks], tail_bytes: int) -> bytes:
        def shifted() -> Iterator[FileChunks]:
            for file, chunks, stat in files:
                member = cast(_Member, file)
                end = int(chunks.offsets.max()) + len(chunks.buffers[0]) + tail_bytes
                if (
                    member.is_packed
                    or end > member.stat().size
                    or stat not in (None, member.stat())
                ):
                    return
                offsets = chunks.offsets + member.start()
                yield self._file, chunks._replace(offsets=offsets), self._archive.stat

        return self._outer.read_together(shifted(), tail_bytes)


class _Archive:
    """One version of a zip. A compressed member can only be read from its start, so it is unpacked
    once, into a temporary file with no name."""

    def __init__(self, file: File, name: str) -> None:
        self.stat = file.stat()
        self._name = name
        self._starts: dict[zipfile.ZipInfo, int] = {}
        self._lock = threading.Lock()
        self._unpacked: IO[bytes] | None = None
        with self._reporting():
            stream = io.BufferedReader(_Stream(file, self.stat), _PIECE_BYTES)
            self._zip = zipfile.ZipFile(stream)
        self.members = _by_key(self._zip.infolist())
        self.folders: dict[str, set[str]] = {}
        for key in {key.rpartition("/")[0] for key in self.members}:
            while key:
                key, _, folder = key.rpartition("/")
                self.folders.setdefault(key, set()).add(folder)
        if any(member.flag_bits & 1 for member in self.members.values()):
            raise StorageError(f"{name} is encrypted; {_REMAKE}")
        packed = sum(member.file_size for member in self.members.values() if member.compress_type)
        if packed > MOST_UNPACKED_BYTES:
            raise LimitError(
                f"{name} has {format_size(packed)} in compressed members, which cannot be read in "
                f"place, and the limit is {format_size(MOST_UNPACKED_BYTES)}; unzip it, or "
                f"{_REMAKE}"
            )

    def stat_of(self, member: zipfile.ZipInfo) -> Stat:
        return Stat(member.file_size, f"{self.stat.stamp} {member.CRC}")

    def start(self, file: File, member: zipfile.ZipInfo) -> int:
        """Where the member's bytes begin: in the archive, or if it is compressed, once unpacked."""
        if member not in self._starts and member.compress_type:
            with self._lock, self._reporting():
                if member not in self._starts:
                    self._starts[member] = self._unpack(member)
        elif member not in self._starts:
            header = np.zeros(_LOCAL_HEADER.size, np.uint8)
            file.read_version(self.stat, max(0, member.header_offset), [header])
            magic, *lengths = _LOCAL_HEADER.unpack(header.data)
            if magic != b"PK\3\4":
                raise self._damaged(f"{member.filename!r} is not where its directory says")
            self._starts[member] = member.header_offset + len(header) + sum(lengths)
        return self._starts[member]

    def read_unpacked(self, offset: int, buffers: Sequence[Bytes]) -> int:
        assert self._unpacked
        with self._reporting():
            return os.preadv(self._unpacked.fileno(), buffers, offset)  # type: ignore[arg-type]

    def _unpack(self, member: zipfile.ZipInfo) -> int:
        target = self._unpacked = self._unpacked or tempfile.TemporaryFile(prefix="actfeed-")  # noqa: SIM115
        start = target.tell()
        try:
            with self._zip.open(member) as source:
                target.writelines(iter(lambda: source.read(_PIECE_BYTES), b""))
            target.flush()
            if target.tell() - start != member.file_size:
                raise EOFError(f"{member.filename!r} is cut short")
        except BaseException:
            target.seek(start)  # The next attempt takes no more room.
            raise
        return start

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except NotImplementedError as error:
            raise StorageError(f"cannot unpack {self._name}: {error}; {_REMAKE}") from error
        except _DAMAGE as error:
            if isinstance(error.__context__, Error):  # zipfile takes a failed read for damage.
                raise error.__context__ from None
            raise self._damaged(str(error)) from error
        except OSError as error:
            raise StorageError(
                f"cannot unpack {self._name} into {tempfile.gettempdir()}: {error}; set TMPDIR to "
                f"a folder with more room, or {_REMAKE}"
            ) from error

    def _damaged(self, why: str) -> CorruptDataError:
        return CorruptDataError(
            f"{self._name} is damaged, or not a zip ({why}); download it or make it again"
        )


def _by_key(members: Iterable[zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
    """Those in the folder that holds all the metadata. Of two with one name, the last counts."""
    files = (member for member in members if not member.is_dir())
    paths = {PurePosixPath("/", each.filename.replace("\\", "/")): each for each in files}
    nodes = [str(path.parent) for path in paths if path.name in _METADATA]
    root = os.path.commonpath(nodes or ["/"]).rstrip("/") + "/"
    return {str(at)[len(root) :]: each for at, each in paths.items() if str(at).startswith(root)}


class _Member(File):
    def __init__(self, archive: _Archive, file: File, member: zipfile.ZipInfo, name: str) -> None:
        self._archive = archive
        self._file = file
        self._member = member
        self._name = name
        self.is_packed = bool(member.compress_type)

    def stat(self) -> Stat:
        return self._archive.stat_of(self._member)

    def start(self) -> int:
        return self._archive.start(self._file, self._member)

    def read_into(self, offset: int, buffers: Sequence[Bytes], *, aligned: bool = False) -> int:
        left, within = self._member.file_size - offset, []
        for buffer in buffers:
            if left > 0:
                within.append(buffer[:left])
                left -= len(buffer)
        if not within:
            return 0
        if self.is_packed:
            return self._archive.read_unpacked(self.start() + offset, within)
        return self._file.read_version(self._archive.stat, self.start() + offset, within)

    def read_version(self, stat: Stat, offset: int, buffers: Sequence[Bytes]) -> int:
        if stat != self.stat():
            raise FileReplacedError(f"{self._name} was replaced while it was read; try again")
        return self.read_into(offset, buffers)


class _Stream(io.RawIOBase):
    """A version of a file, as `zipfile` wants it."""

    def __init__(self, file: File, stat: Stat) -> None:
        self._file = file
        self._stat = stat
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._stat.size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        into = np.frombuffer(buffer, np.uint8)[: max(0, self._stat.size - self._at)]
        count = self._file.read_version(self._stat, self._at, [into])
        self._at += count
        return count

    def readall(self) -> bytes:
        data = bytearray(max(0, self._stat.size - self._at))
        return bytes(data[: self.readinto(data)])
