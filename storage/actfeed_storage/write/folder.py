"""A store's folder, held for writing: its lock, its metadata and its commit point."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from actfeed_proto.errors import Error, InvalidArgumentError, StorageError, StoreExistsError
from actfeed_storage.io.durable import PARTIAL, make_folder, replace_json
from actfeed_storage.layout import Layout, array_salt
from actfeed_storage.local_files import LocalFiles
from actfeed_storage.manifest import (
    ATTRIBUTE,
    GROUP,
    ITEM_ENDS,
    METADATA,
    PRIVATE_GROUP,
    Manifest,
    parse_manifest,
)
from actfeed_storage.store import ArrayInfo
from actfeed_storage.write.gatherer import Sums, save_sums
from actfeed_storage.write.lock import LOCK_FILE, Fence, WriterLock


def existing_manifest(root: Path) -> Manifest | None:
    """The manifest at `root`, None if a store can be made there, and otherwise an error."""
    files = LocalFiles(root)
    manifest = parse_manifest(files.read(METADATA), files.name(METADATA))
    if manifest is None and root.exists() and not _is_empty_folder(root):
        raise StoreExistsError(
            f"{root} exists and is not a store that actfeed wrote; "
            "choose another path, or remove it yourself"
        )
    return manifest


def shared_fence(root: Path, token: str) -> Fence:
    """Rank 0's lock as another rank sees it, or an error if the two do not share the folder."""
    fence = Fence(root, token)
    if not fence.holds():
        raise StorageError(
            f"{root} is not the folder that rank 0 writes to; "
            "give every rank one path on a file system that they all share"
        )
    return fence


class StoreFolder:
    """Locks `root` and leaves in it exactly the committed rows.

    `mode` is "x" to create a store, "a" to append to one or create it, and "w" to replace one.
    `vet` may refuse a store with commits before it is appended to.

    An old store is replaced only at the first `create_array` or `commit`, so a writer that fails
    before it has rows costs nothing. A new store that never gets any is removed by `close`.
    """

    def __init__(
        self, root: Path, mode: str, vet: Callable[[Manifest], None] | None = None
    ) -> None:
        if mode not in ("x", "a", "w"):
            raise InvalidArgumentError(
                f'unknown mode {mode!r}; use "x" to create, "a" to append or "w" to overwrite'
            )
        self.root = root
        existing_manifest(root)  # Refuse someone else's folder before putting a lock in it.
        self._made_root = not root.exists()
        self._replacing = False
        self.manifest = Manifest()
        make_folder(root)
        self._lock = WriterLock(root)
        self.fence = self._lock.fence
        try:
            # First, so that a stalled writer whose lock was taken can publish nothing more.
            self._remove_partials()
            existing = existing_manifest(root)
            if existing and existing.commits and mode == "x":
                raise StoreExistsError(
                    f"{root} already holds {existing.head.rows:,} rows; "
                    'pass mode="a" to append to it or mode="w" to overwrite it'
                )
            if existing is None:
                self._write_manifest(self.manifest)
            elif existing.commits and mode == "a":
                if vet:
                    vet(existing)
                self.manifest = existing
                self._discard_uncommitted()
            else:
                self._replacing = True
        except BaseException:
            self.close()
            raise

    def create_array(self, manifest: Manifest, info: ArrayInfo) -> None:
        """Make an empty folder for an array that the next commit will name."""
        self._replace_old()
        folder = self.root / info.name
        if folder.exists() and any(folder.iterdir()):
            raise StoreExistsError(f"{folder} is in the way of a new array; move it elsewhere")
        if info == ITEM_ENDS and not (self.root / PRIVATE_GROUP / METADATA).exists():
            replace_json(self.root / PRIVATE_GROUP / METADATA, GROUP)
        self._write_array(Layout.of(manifest, info), 0)

    def commit(self, manifest: Manifest, sums: Sums | None = None) -> None:
        """Publish `manifest`, whose chunks are all durable, and whose moments are `sums`."""
        self._replace_old()
        if manifest.head != self.manifest.head or manifest.arrays != self.manifest.arrays:
            self.fence.check()
            for layout, rows in _layouts(manifest):
                self._write_array(layout, rows)
            save_sums(self.root, manifest, sums or {})
        if manifest != self.manifest:
            self._write_manifest(manifest)

    def close(self) -> None:
        try:
            # The failure that left the store empty is the one to report.
            with contextlib.suppress(OSError, Error):
                self._remove_if_empty()
        finally:
            self._lock.release()
        if self._made_root:
            with contextlib.suppress(OSError):  # It holds a store.
                self.root.rmdir()

    def _replace_old(self) -> None:
        if self._replacing:
            self._write_manifest(self.manifest)
            self._discard_uncommitted()
            self._replacing = False

    def _remove_if_empty(self) -> None:
        # The disk is asked, because a commit can take effect and then fail.
        found = existing_manifest(self.root) if self.fence.holds() else None
        if found and found.id == self.manifest.id and not (found.commits or found.finished):
            self._remove_partials()
            self._discard_uncommitted()
            # Beside a user's files the manifest stays, or the next writer would refuse the folder.
            if _is_empty_folder(self.root, METADATA):
                (self.root / METADATA).unlink()

    def _remove_partials(self) -> None:
        for pattern in ("", "*/", f"{ITEM_ENDS.name}/"):
            for partial in self.root.glob(f"{pattern}.*{PARTIAL}"):
                partial.unlink(missing_ok=True)

    def _write_manifest(self, manifest: Manifest) -> None:
        self._write_metadata(
            self.root, {**GROUP, "attributes": {ATTRIBUTE: manifest.to_attribute()}}
        )
        self.manifest = manifest

    def _write_array(self, layout: Layout, rows: int) -> None:
        self._write_metadata(self.root / layout.info.name, layout.metadata(rows))

    def _write_metadata(self, folder: Path, document: dict[str, Any]) -> None:
        """Attributes that the user set through Zarr stay."""
        old = _read_metadata(folder)
        new = {**document, "attributes": {**old["attributes"], **document["attributes"]}}
        if new != old:
            replace_json(folder / METADATA, new, self.fence.check)

    def _discard_uncommitted(self) -> None:
        manifest = self.manifest
        unwanted = [entry for entry in self.root.iterdir() if _is_leftover(entry, manifest)]
        if not manifest.head.items:
            unwanted.append(self.root / (ITEM_ENDS.name if manifest.commits else PRIVATE_GROUP))
        for folder in filter(Path.exists, unwanted):
            _remove_array(folder)
        for layout, rows in _layouts(manifest):
            folder = self.root / layout.info.name
            for shard in folder.glob("c/*"):
                if shard.name.isdigit() and int(shard.name) * layout.shard_rows >= rows:
                    _remove(shard)
            self._write_array(layout, rows)


def _is_empty_folder(root: Path, *apart_from: str) -> bool:
    return root.is_dir() and all(
        entry.name in (LOCK_FILE, "lost+found", *apart_from) or entry.suffix == PARTIAL
        for entry in root.iterdir()
    )


def _layouts(manifest: Manifest) -> list[tuple[Layout, int]]:
    rows, items, _ = manifest.head
    sizes = [(info, rows) for info in manifest.arrays.values()]
    sizes += [(ITEM_ENDS, items)] if items else []
    return [(Layout.of(manifest, info), size) for info, size in sizes]


def _read_metadata(folder: Path) -> dict[str, Any]:
    try:
        document = json.loads((folder / METADATA).read_bytes())
        return {**document, "attributes": {**document.get("attributes", {})}}
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, AttributeError):
        return {"attributes": {}}


def _is_leftover(folder: Path, manifest: Manifest) -> bool:
    """Whether this array was never committed, or belongs to a store that was overwritten.

    Whatever else a user keeps in the store is left alone, copies of arrays included.
    """
    if folder.name in manifest.arrays or folder.is_symlink() or not os.access(folder, os.R_OK):
        return False
    ours = _read_metadata(folder)["attributes"].get(ATTRIBUTE)
    if not isinstance(ours, dict) or "dtype" not in ours:
        return False
    return not manifest.commits or ours.get("salt") == array_salt(manifest.id, folder.name)


def _remove_array(folder: Path) -> None:
    """The metadata goes last, so that an array half removed is still known to be ours."""
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == METADATA):
        _remove(entry)
    folder.rmdir()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
