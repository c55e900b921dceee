"""Subsets kept in a store by name.

`_actfeed/subsets` is an empty Zarr array, because Zarr never lists what an array's folder holds.
In its `files` folder each selection lies under its digest, so a name is never part of a path.
`index.json` maps the names to them, and replacing it is the only commit point.
"""

import dataclasses
import fcntl
import json
import re
from collections.abc import Callable, Iterator, Mapping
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
from actfeed_storage.io.durable import PARTIAL, make_folder, replace_file
from actfeed_storage.io.locations import Location, is_url
from actfeed_storage.io.object_writes import WritableObjects
from actfeed_storage.order.selection import Selection, decode
from actfeed_storage.read.opening import ReadOptions, open_store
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


_Index = dict[str, SubsetInfo]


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
        raise _taken(store, name)


def save_subset(
    path: Location,
    name: str,
    selection: Selection,
    *,
    where: str | None = None,
    overwrite: bool = False,
    source: Store | None = None,
) -> SubsetInfo:
    """Keep `selection` as `name`. `source` is the store as it stood when the rows were chosen."""
    store = open_store(path)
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

    def add(index: _Index) -> None:
        if not overwrite and name in index:
            raise _taken(store, name)
        index[name] = info

    _edit(store, add, {info.digest: selection.payload().tobytes()})
    return info


def delete_subset(path: Location, name: str) -> None:
    store = open_store(path)
    if name not in _read_index(store):
        raise _not_found(store, name)
    _edit(store, lambda index: index.pop(name, None), {})


def _root(store: Store) -> str:
    if not store.has_commits:
        raise InvalidArgumentError(
            f"another tool wrote {store.files.location}, and actfeed does not change it; "
            "give the filter to the feed as where="
        )
    if not store.files.is_writable:
        raise InvalidArgumentError(
            f"{store.files.location} can only be read; give the filter to the feed as where=, or "
            "make the subset in the store that it was published from"
        )
    return store.files.location


def _taken(store: Store, name: str) -> StoreExistsError:
    return StoreExistsError(
        f"{store.files.location} already has a subset {name!r}; "
        "choose another name, or replace it with --overwrite"
    )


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


def _read_index(store: Store) -> _Index:
    return _parsed(store, store.files.read(_INDEX, _INDEX_BYTES) if store.has_commits else None)


def _parsed(store: Store, document: bytes | None) -> _Index:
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


def _edit(store: Store, change: Callable[[_Index], object], payloads: Mapping[str, bytes]) -> None:
    """Store the selections, by digest, and `change` the index. Readers and writers never wait."""

    def changed(document: bytes | None) -> tuple[bytes, set[str]]:
        index = _parsed(store, document)
        change(index)
        entries = {"subsets": list(map(dataclasses.asdict, index.values()))}
        return _json(entries), {info.digest for info in index.values()}

    root = _root(store)
    holder = Layout(_HOLDER, store_id="", shard_rows=1, compression=None).metadata(0)
    nodes = {f"{PRIVATE_GROUP}/{METADATA}": GROUP, f"{_HOLDER.name}/{METADATA}": holder}
    absent = {key: _json(node) for key, node in nodes.items() if store.files.read(key) is None}
    selections = {f"{_FILES}/{digest}": data for digest, data in payloads.items()}
    if is_url(root):
        # With no lock, an unused selection cannot be removed: another editor may be naming it.
        files = WritableObjects(root, ReadOptions.retry_seconds)
        for key, data in (absent | selections).items():
            files.put(key, data)
        files.update(_INDEX, lambda document: changed(document)[0])
        return
    with _turn(Path(root), absent):
        document, wanted = changed(store.files.read(_INDEX, _INDEX_BYTES))
        for key, data in (selections | {_INDEX: document}).items():
            replace_file(Path(root, key), data)
        for file in Path(root, _FILES).iterdir():
            ours = file.suffix == PARTIAL or _DIGEST.fullmatch(file.name)
            if ours and file.name not in wanted:
                file.unlink()


@contextmanager
def _turn(root: Path, nodes: Mapping[str, bytes]) -> Iterator[None]:
    """A folder's editors take turns. The `nodes` go first, so Zarr never sees a bare folder."""
    try:
        for key, data in nodes.items():
            replace_file(root / key, data)
        make_folder(root / _FILES)
        with (root / _FILES / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise StorageError(
            f"cannot change the subsets of {root}: {error.strerror or error}; free some space or "
            "fix the permissions, or give the filter to the feed as where="
        ) from error


def _json(document: Mapping[str, object]) -> bytes:
    return json.dumps(document, indent=1).encode()
