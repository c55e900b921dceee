"""Served folders. Whoever can write in one must not get the daemon to read outside it."""

import os
from collections.abc import Iterator
from pathlib import Path

from actfeed_proto.errors import AccessDeniedError, StorageUnavailableError
from actfeed_storage.format.manifest import METADATA
from actfeed_storage.io.local_files import Descriptor, LocalFiles, file_mode
from actfeed_storage.io.retries import read_error
from actfeed_storage.read.opening import ReadOptions, store_in
from actfeed_storage.read.store import Store

_SUFFIX = ".zarr"
_MARKS = (METADATA, ".zgroup", ".zarray", ".zmetadata")


def is_folder_of_stores(path: Path) -> bool:
    return os.path.isdir(path) and path.suffix != _SUFFIX and not is_store(path)


def store_names(folder: Path) -> list[str]:
    """Raises `OSError` if the folder cannot be listed."""
    names = {entry.removesuffix(_SUFFIX) for entry in os.listdir(folder)}
    return [name for name in names if find_store(folder, name)]


def find_store(folder: Path, name: str) -> Path | None:
    """The real path of the store of that name. Hidden ones are copies under way."""
    if not name or name.startswith(".") or "/" in name or not name.isprintable():
        return None
    for entry in (name + _SUFFIX, name):
        if entry.removesuffix(_SUFFIX) == name and is_store(folder / entry):
            path = Path(_real_path(str(folder / entry)))
            if Path(_real_path(str(folder))) in path.parents:
                return path
    return None


def open_confined(root: Path, options: ReadOptions) -> Store:
    """As `open_store`, but no read follows a link out of the store, whose real path is `root`."""
    files = _ConfinedFiles(root, direct=options.direct_io, retry_seconds=options.retry_seconds)
    return store_in(files, options)


class _ConfinedFiles(LocalFiles):
    def _list(self, key: str) -> list[str]:
        return [name for name in super()._list(key) if self._inside(os.path.join(key, name))]

    def stamps(self, key: str) -> Iterator[tuple[str, str | None]]:
        return super().stamps(key) if not key or self._inside(key) else iter([(key, None)])

    def _open(self, key: str) -> Descriptor:
        if not self._inside(key):
            raise AccessDeniedError(
                f"{self.name(key)} is a link that leaves its store, which a served folder does "
                "not follow; replace it with a copy, or serve this store by its own path"
            )
        return super()._open(key)

    def _inside(self, key: str) -> bool:
        return _real_path(self.name(key)).startswith(self.location + os.sep)


def is_store(path: Path) -> bool:
    return any(file_mode(path / mark) for mark in _MARKS)


def _real_path(path: str) -> str:
    """Unless it is strict, `realpath` takes a link that it fails to look at for a plain file."""
    try:
        return os.path.realpath(path, strict=True)
    except OSError as error:
        if isinstance(failure := read_error(path, error), StorageUnavailableError):
            raise failure from error
        return os.path.realpath(path)
