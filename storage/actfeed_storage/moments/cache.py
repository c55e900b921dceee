"""Where moments are kept. A file's name and checksum both cover all that its moments depend on.

The writer's lie at `ARRAY/moments-KEY`. Computed ones lie at `ARRAY/moments/KEY` in a store of
ours that the user may write, and otherwise in the user's cache folder. Zarr never lists an
array's folder, so it sees none of them.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from actfeed_proto.errors import Error
from actfeed_storage.files import Files
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.io.durable import replace_file
from actfeed_storage.local_files import LocalFiles
from actfeed_storage.manifest import Manifest
from actfeed_storage.moments.accumulator import Accumulator
from actfeed_storage.native import NativeStore
from actfeed_storage.selection import Prefix, Selection
from actfeed_storage.store import Store
from actfeed_storage.user_cache import user_cache_folder

_VERSION = 1
_GATHERED = "moments-"
_COMPUTED = "moments"
_KEPT = 1024  # Files in one cache folder. Clients choose subsets, so there must be a bound.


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
    key = _whole_key(files, manifest, name)
    return f"{name}/{_GATHERED}{key}", _sealed(key, accumulator.to_bytes())


def load_accumulator(files: Files, manifest: Manifest, name: str) -> Accumulator | None:
    """The moments of all the rows of `manifest`, to carry on from, if they are known."""
    return recall(NativeStore(files, manifest), name, _whole_key(files, manifest, name))


def recall(store: Store, name: str, key: str) -> Accumulator | None:
    """A file that is damaged or cannot be read counts as absent."""
    info = store.array(name)
    size = len(_sealed(key, Accumulator(info).to_bytes()))
    for files, place in _places(store, name, key):
        with contextlib.suppress(OSError, Error):
            if found := _unsealed(info, key, files.read(place, size)):
                return found
    return None


def remember(store: Store, name: str, key: str, accumulator: Accumulator) -> None:
    """With nowhere to write, the moments are simply computed again next time."""
    for folder in filter(None, (_store_folder(store, name), user_cache_folder(_COMPUTED))):
        with contextlib.suppress(OSError):
            replace_file(folder / key, _sealed(key, accumulator.to_bytes()))
            for path in sorted(folder.iterdir(), key=os.path.getmtime)[:-_KEPT]:
                path.unlink(missing_ok=True)
            return


def _whole_key(files: Files, manifest: Manifest, name: str) -> str:
    return moments_key(NativeStore(files, manifest), name, Prefix(manifest.head.rows))


def _places(store: Store, name: str, key: str) -> Iterator[tuple[Files, str]]:
    if store.has_commits:
        yield store.files, f"{name}/{_GATHERED}{key}"
        yield store.files, f"{name}/{_COMPUTED}/{key}"
    if folder := user_cache_folder(_COMPUTED):
        yield LocalFiles(folder), key


def _store_folder(store: Store, name: str) -> Path | None:
    if store.has_commits and isinstance(store.files, LocalFiles):
        folder = store.files.root / name
        with contextlib.suppress(OSError):
            # Root could write anywhere, so go by what the owner and the mode say.
            statuses = (store.files.root.stat(), folder.stat())
            if all(s.st_uid == os.geteuid() and s.st_mode & stat.S_IWUSR for s in statuses):
                return folder / _COMPUTED
    return None


def _sealed(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest() + payload


def _unsealed(info: ArrayInfo, key: str, data: bytes | None) -> Accumulator | None:
    if data is None or data != _sealed(key, payload := data[hashlib.sha256().digest_size :]):
        return None
    return Accumulator.from_bytes(info, payload)
