"""Where moments are kept. A file's name and checksum both cover all that its moments depend on.

The writer's lie at `ARRAY/moments-KEY`, until their commit is paged and they join a pack at
`ARRAY/gathered/N`. Computed ones lie at `ARRAY/moments/KEY` in a store of ours that the user may
write, and otherwise in the user's cache folder. Zarr never lists an array's folder, so it sees
none of them.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from actfeed_storage.base.user_cache import user_cache_folder
from actfeed_storage.derived import kept
from actfeed_storage.derived.moments.accumulator import Accumulator
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.format.history import History
from actfeed_storage.format.manifest import PAGE_COMMITS, Manifest
from actfeed_storage.io.files import Files
from actfeed_storage.io.local_files import LocalFiles
from actfeed_storage.order.selection import Prefix, Selection
from actfeed_storage.read.native import NativeStore
from actfeed_storage.read.store import Store

_VERSION = 1
_COMPUTED = "moments"


def moments_key(
    store: Store, name: str, selection: Selection, sampling: tuple[int, int] | None = None
) -> str:
    """Rows past the selection play no part, so an append leaves the key as it was."""
    info = store.array(name)
    array = (name, info.dtype, info.row_shape, info.digest)
    identity = store.array_identity(name, selection.end)
    facts = (_VERSION, identity, array, selection.digest, sampling)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def moments_file(
    files: Files, manifest: Manifest, name: str, accumulator: Accumulator
) -> tuple[str, bytes]:
    """The place and the bytes for the moments of all the rows of `manifest`.

    Those of earlier commits stay, so that a feed pinned to one is normalised as it was then.
    """
    key = whole_key(files, manifest, name, manifest.head.rows)
    return gathered_place(name, key), kept.sealed(key, accumulator.to_bytes())


def load_accumulator(files: Files, manifest: Manifest, name: str) -> Accumulator | None:
    """The moments of all the rows of `manifest`, to carry on from, if they are known."""
    rows = manifest.head.rows
    return recall(NativeStore(files, manifest), name, whole_key(files, manifest, name, rows), rows)


def recall(store: Store, name: str, key: str, end: int) -> Accumulator | None:
    """The moments under `key`, of rows before `end`. A damaged file counts as absent."""
    info = store.array(name)
    for read in _reads(store, name, key, end):
        if (data := kept.recall(key, partial(read, sealed_size(info)))) is not None:
            return Accumulator.from_bytes(info, data.tobytes())
    return None


def remember(store: Store, name: str, key: str, accumulator: Accumulator) -> None:
    folders = _store_folder(store, name), user_cache_folder(_COMPUTED)
    kept.keep(folders, key, accumulator.to_bytes())


def whole_key(files: Files, manifest: Manifest, name: str, rows: int) -> str:
    return moments_key(NativeStore(files, manifest), name, Prefix(rows))


def gathered_place(name: str, key: str) -> str:
    return f"{name}/moments-{key}"


def pack_place(name: str, commit_number: int) -> str:
    return f"{name}/gathered/{commit_number // PAGE_COMMITS}"


def sealed_size(info: ArrayInfo) -> int:
    return kept.SEAL_BYTES + len(Accumulator(info).to_bytes())


def _reads(store: Store, name: str, key: str, end: int) -> Iterator[Callable[[int], bytes | None]]:
    """Where to look, in order. Each is given the size of the moments."""
    if manifest := store.manifest:
        yield partial(store.files.read, gathered_place(name, key))
        # A writer publishes a pack before it removes the files in it, so this order misses nothing.
        number, commit = History(store.files, manifest).find(end)
        if commit.rows == end and key == moments_key(store, name, Prefix(end)):
            yield partial(_read_packed, store.files, name, number)
        yield partial(store.files.read, f"{name}/{_COMPUTED}/{key}")
    if folder := user_cache_folder(_COMPUTED):
        yield partial(LocalFiles(folder).read, key)


def _read_packed(files: Files, name: str, commit_number: int, size: int) -> bytes:
    slot = np.empty(size, np.uint8)
    pack = files.open_anew(pack_place(name, commit_number))
    return slot[: pack.read_into(commit_number % PAGE_COMMITS * size, [slot])].tobytes()


def _store_folder(store: Store, name: str) -> Path | None:
    if store.has_commits and isinstance(store.files, LocalFiles):
        folder = store.files.root / name
        with contextlib.suppress(OSError):
            # Root could write anywhere, so go by what the owner and the mode say.
            statuses = (store.files.root.stat(), folder.stat())
            if all(s.st_uid == os.geteuid() and s.st_mode & stat.S_IWUSR for s in statuses):
                return folder / _COMPUTED
    return None
