"""Served folders. Whoever can write in one must not get the daemon to read outside it."""

import os
from pathlib import Path

from actfeed_proto.errors import AccessDeniedError
from actfeed_storage.files import MAX_METADATA_BYTES, File
from actfeed_storage.local_files import LocalFiles
from actfeed_storage.manifest import METADATA, parse_manifest
from actfeed_storage.native import NativeStore
from actfeed_storage.opening import ReadOptions
from actfeed_storage.store import Store

_SUFFIX = ".zarr"
_MARKS = (METADATA, ".zgroup", ".zarray", ".zmetadata")


def is_folder_of_stores(path: Path) -> bool:
    return os.path.isdir(path) and path.suffix != _SUFFIX and not _is_store(path)


def store_names(folder: Path) -> list[str]:
    """Raises `OSError` if the folder cannot be listed."""
    names = {entry.removesuffix(_SUFFIX) for entry in os.listdir(folder)}
    return [name for name in names if find_store(folder, name)]


def find_store(folder: Path, name: str) -> Path | None:
    """The real path of the store of that name. Hidden ones are copies under way."""
    if not name or name.startswith(".") or "/" in name or not name.isprintable():
        return None
    for entry in (name + _SUFFIX, name):
        if entry.removesuffix(_SUFFIX) == name and _is_store(folder / entry):
            path = Path(os.path.realpath(folder / entry))
            if Path(os.path.realpath(folder)) in path.parents:
                return path
    return None


def open_confined(root: Path, options: ReadOptions) -> Store:
    """As `open_store`, but no read follows a link out of the store, whose real path is `root`."""
    files = _ConfinedFiles(root, direct=options.direct_io)
    document = files.read(METADATA, MAX_METADATA_BYTES)
    if manifest := parse_manifest(document, files.name(METADATA)):
        return NativeStore(files, manifest)
    from actfeed_storage.anyzarr.foreign import open_foreign  # It loads zarr-python.

    return open_foreign(files, document, fill=options.missing_chunks == "fill")


class _ConfinedFiles(LocalFiles):
    def folders(self, key: str) -> list[str]:
        return [name for name in super().folders(key) if self._inside(os.path.join(key, name))]

    def open_anew(self, key: str) -> File:
        if not self._inside(key):
            raise AccessDeniedError(
                f"{self.name(key)} is a link that leaves its store, which a served folder does "
                "not follow; replace it with a copy, or serve this store by its own path"
            )
        return super().open_anew(key)

    def _inside(self, key: str) -> bool:
        return os.path.realpath(self.name(key)).startswith(self.location + os.sep)


def _is_store(path: Path) -> bool:
    return any(os.path.exists(path / mark) for mark in _MARKS)
