"""Subsets kept in a store by name.

`_actfeed/subsets` is an empty Zarr array, because Zarr never lists what an array's folder holds.
In its `files` folder each selection lies under its digest, so a name is never part of a path.
`index.json` maps the names to them, and replacing it is the only commit point.
"""

import dataclasses
import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from actfeed_proto.errors import (
    CorruptDataError,
    Error,
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    StorageError,
    StoreExistsError,
)
from actfeed_storage.base.arguments import listing
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.format.layout import Layout
from actfeed_storage.format.manifest import GROUP, METADATA, PRIVATE_GROUP
from actfeed_storage.io.durable import PARTIAL, local_root, make_folder, replace_file, replace_json
from actfeed_storage.order.selection import Selection, decode
from actfeed_storage.read.opening import open_store
from actfeed_storage.read.scan import SERIAL, ScanOptions, scan_file
from actfeed_storage.read.store import Store

_HOLDER = ArrayInfo(f"{PRIVATE_GROUP}/subsets", "uint8", (), chunk_rows=1)
_FILES = f"{_HOLDER.name}/files"
_INDEX = f"{_FILES}/index.json"
_INDEX_BYTES = 64 << 20
_DIGEST = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class SubsetInfo:
    name: str
    count: int
    store_rows: int
    """How many rows the store held when the subset was made."""
    where: str | None
    digest: str
    nbytes: int
    """The memory that the selection takes."""
    form: str
    identity: str
    """Of those `store_rows` rows."""


def list_subsets(store: Store) -> list[SubsetInfo]:
    """By name. Those made from other rows than the store's own are left out."""
    return [info for _, info in sorted(_read_index(store).items()) if _fits(store, info)]


def subset_info(store: Store, name: str) -> SubsetInfo:
    """Reads only the index."""
    info = _read_index(store).get(name)
    if info is None:
        raise _not_found(store, name)
    if not _fits(store, info):
        raise MismatchError(
            f"subset {name!r} was made from {info.store_rows:,} rows that are not the first of "
            f"this store's {store.rows:,}; make it again with `actfeed subset --overwrite`"
        )
    return info


def load_subset(store: Store, name: str, options: ScanOptions = SERIAL) -> Selection:
    info = subset_info(store, name)
    while (selection := _read_selection(store, info, options)) is None:
        tried, info = info, subset_info(store, name)
        if info == tried:  # Otherwise it was replaced between the two reads.
            raise CorruptDataError(
                f"{store.files.name(f'{_FILES}/{info.digest}')}, which holds subset {name!r}, is "
                "damaged or missing; make it again with `actfeed subset --overwrite`"
            )
    options.confirm()
    return selection


def check_new_subset(store: Store, name: str, *, overwrite: bool = False) -> None:
    """Raise what `save_subset` would, before any time is spent on choosing rows."""
    _root(store)
    if not (name.isprintable() and name == name.strip() and 0 < len(name.encode()) <= 200):
        raise InvalidArgumentError(
            f"{name!r} cannot name a subset; use 1 to 200 bytes of printable text without outer "
            "spaces"
        )
    if not overwrite and name in _read_index(store):
        raise StoreExistsError(
            f"{store.files.location} already has a subset {name!r}; "
            "choose another name, or replace it with --overwrite"
        )


def save_subset(
    path: str | os.PathLike[str],
    name: str,
    selection: Selection,
    *,
    where: str | None = None,
    overwrite: bool = False,
    source: Store | None = None,
) -> SubsetInfo:
    """Keep `selection` as `name`. `source` is the store as it stood when the rows were chosen."""
    store = open_store(local_root(os.fspath(path)))
    source = source or store
    check_new_subset(store, name, overwrite=overwrite)
    if not selection.count or selection.end > source.rows:
        fault = f"includes row {selection.end - 1:,}" if selection.count else "selects no rows"
        raise InvalidArgumentError(
            f"subset {name!r} {fault}, so it was not saved; "
            f"choose some of the store's {source.rows:,} rows"
        )
    info = SubsetInfo(
        name=name,
        count=selection.count,
        store_rows=source.rows,
        where=where,
        digest=selection.digest,
        nbytes=selection.nbytes,
        form=selection.form,
        identity=source.identity(source.rows),
    )
    if not _fits(store, info):
        raise MismatchError(f"{path} was overwritten while its rows were being chosen; try again")
    with _editing(store) as index:
        check_new_subset(store, name, overwrite=overwrite)
        replace_file(_root(store) / _FILES / info.digest, selection.payload().tobytes())
        index[name] = info
    return info


def delete_subset(path: str | os.PathLike[str], name: str) -> None:
    store = open_store(local_root(os.fspath(path)))
    if name not in _read_index(store):
        raise _not_found(store, name)
    with _editing(store) as index:
        index.pop(name, None)


def _root(store: Store) -> Path:
    if not store.has_commits:
        raise InvalidArgumentError(
            f"another tool wrote {store.files.location}, and actfeed does not change it; "
            "give the filter to the feed as where="
        )
    return local_root(store.files.location)


def _fits(store: Store, info: SubsetInfo) -> bool:
    return info.store_rows <= store.rows and store.identity(info.store_rows) == info.identity


def _not_found(store: Store, name: str) -> NotFoundError:
    if not store.has_commits:
        return NotFoundError(
            f"there is no subset {name[:200]!r} of these rows: neither a [*] view nor another "
            "program's store has stored subsets; use a filter instead"
        )
    names = listing(info.name for info in list_subsets(store))
    return NotFoundError(
        f"the store has no subset {name[:200]!r}; it has {names}. Make one with `actfeed subset`"
    )


def _read_index(store: Store) -> dict[str, SubsetInfo]:
    document = store.files.read(_INDEX, _INDEX_BYTES) if store.has_commits else None
    if document is None:
        return {}
    try:
        infos = [SubsetInfo(**entry) for entry in json.loads(document)["subsets"]]
        for info in infos:
            if not (
                all(type(n) is int and n >= 0 for n in (info.count, info.store_rows, info.nbytes))
                and all(isinstance(text, str) for text in (info.name, info.form, info.where or ""))
                and _DIGEST.fullmatch(info.digest)
            ):
                raise ValueError("an entry has an impossible value")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CorruptDataError(
            f"{store.files.name(_INDEX)} is damaged ({type(error).__name__}: {error}); "
            "restore it from a copy, or delete it and make the subsets again"
        ) from error
    return {info.name: info for info in infos}


def _read_selection(store: Store, info: SubsetInfo, options: ScanOptions) -> Selection | None:
    try:
        # The daemon reserves memory by `nbytes`, so a longer file is not read.
        payload = scan_file(store.files, f"{_FILES}/{info.digest}", max(8, info.nbytes), options)
        if payload is None:
            return None
        selection = decode(info.form, payload)
    except (FileNotFoundError, InvalidArgumentError):
        return None
    whole = (selection.digest, selection.count) == (info.digest, info.count)
    return selection if whole and selection.end <= info.store_rows else None


@contextmanager
def _editing(store: Store) -> Iterator[dict[str, SubsetInfo]]:
    """The index, to change in place. Editors take turns; readers and the writer never wait."""
    root = _root(store)
    try:
        holder = Layout(_HOLDER, store_id="", shard_rows=1, compression=None).metadata(0)
        for folder, metadata in ((PRIVATE_GROUP, GROUP), (_HOLDER.name, holder)):
            if not (root / folder / METADATA).exists():
                replace_json(root / folder / METADATA, metadata)
        make_folder(root / _FILES)
        with (root / _FILES / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            index = _read_index(store)
            yield index
            replace_json(root / _INDEX, {"subsets": list(map(dataclasses.asdict, index.values()))})
            wanted = {info.digest for info in index.values()}
            for file in (root / _FILES).iterdir():
                ours = file.suffix == PARTIAL or _DIGEST.fullmatch(file.name)
                if ours and file.name not in wanted:
                    file.unlink()
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise StorageError(
            f"cannot change the subsets of {root}: {error.strerror or error}; free some space or "
            "fix the permissions, or give the filter to the feed as where="
        ) from error
