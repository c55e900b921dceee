"""Opens a store by path or URL."""

import contextlib
import os
import urllib.parse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.format.manifest import METADATA, parse_manifest
from actfeed_storage.io.disk_cache import CachedFiles
from actfeed_storage.io.files import MAX_METADATA_BYTES, Files
from actfeed_storage.io.local_files import LocalFiles
from actfeed_storage.io.locations import (
    BUCKET_SCHEMES,
    WEB_SCHEMES,
    Location,
    is_url,
    is_zip,
    resolved,
    url_scheme,
)
from actfeed_storage.io.object_store import ObjectFiles
from actfeed_storage.io.zip_files import ZipFiles
from actfeed_storage.read.native import NativeStore
from actfeed_storage.read.store import Store

__all__ = ["ReadOptions", "is_url", "open_store", "store_in"]


@dataclass(frozen=True)
class ReadOptions:
    missing_chunks: Literal["error", "fill"] = "error"
    """What an absent chunk of an activation array means, in a store that another tool wrote."""
    direct_io: bool = False
    """Bypass the page cache where it does not hold the store already."""
    disk_cache: Path | None = None
    """A folder that keeps up to `disk_cache_bytes` of what is read from URLs."""
    disk_cache_bytes: int = 0
    retry_seconds: float = 60
    """How long a read is retried after a fault that can pass."""

    def __post_init__(self) -> None:
        if self.missing_chunks not in ("error", "fill"):
            raise InvalidArgumentError(
                f"{option('missing_chunks')} ({self.missing_chunks!r}) must be 'error' or 'fill'"
            )

    def for_daemon(self) -> "ReadOptions":
        """A daemon soon reports a fault, since its client knows the timeout and the replicas."""
        return replace(self, retry_seconds=min(self.retry_seconds, 1))


def open_store(location: Location, options: ReadOptions | None = None) -> Store:
    """The store at `location` as of its last commit. Reads only metadata."""
    options = options or ReadOptions()
    return store_in(_open_files(resolved(location), options), options)


def store_in(files: Files, options: ReadOptions) -> Store:
    document = files.read(METADATA, MAX_METADATA_BYTES)
    if manifest := parse_manifest(document, files.name(METADATA)):
        return NativeStore(files, manifest)
    # Imported here so that serving actfeed's own stores never loads zarr-python.
    from actfeed_storage.read.anyzarr.foreign import ForeignStore

    return ForeignStore(files, document, fill=options.missing_chunks == "fill")


def _open_files(location: str, options: ReadOptions) -> Files:
    folder, _, name = location.rpartition("/")
    if is_zip(name) and not (folder.endswith(":/") or os.path.isdir(location)):
        outer = _open_folder(folder or "/", options)
        key = urllib.parse.unquote(name) if url_scheme(location) in ("http", "https") else name
        with contextlib.suppress(FileNotFoundError):  # A folder may have such a name too.
            return ZipFiles(outer, key, f"{outer.location.rstrip('/')}/{name}")
    return _open_folder(location, options)


def _open_folder(location: str, options: ReadOptions) -> Files:
    scheme, seconds = url_scheme(location), options.retry_seconds
    if not scheme:
        return LocalFiles(Path(location), direct=options.direct_io, retry_seconds=seconds)
    if scheme in BUCKET_SCHEMES:
        files: Files = ObjectFiles(location, seconds)
    elif scheme in WEB_SCHEMES:
        # Imported here so that serving other stores never loads urllib3.
        from actfeed_storage.io.web_files import WebFiles

        files = WebFiles(location, seconds)
    else:
        known = ", ".join(f"{each}://" for each in (*BUCKET_SCHEMES, *WEB_SCHEMES))
        raise InvalidArgumentError(  # The URL is left out, since it may hold a secret.
            f"actfeed does not read {scheme}:// URLs; give a path, or one of {known}"
        )
    if options.disk_cache is None:
        return files
    return CachedFiles(files, options.disk_cache, options.disk_cache_bytes)
