"""File operations that survive a crash."""

import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from actfeed_proto.errors import Error, StorageError

PARTIAL = ".partial"
"""The suffix of a file that is still being written. Readers never open one."""


def partial_path(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create `folder` and its parents, and sync each new entry."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def replace_file(path: Path, data: bytes, check: Callable[[], None] | None = None) -> None:
    """Put `data` at `path` so that a crash leaves either the old file or the new one.

    `check` may raise at the last moment to keep the old one.
    """
    make_folder(path.parent)
    partial = partial_path(path)
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if check:
            check()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def replace_json(
    path: Path, document: Mapping[str, Any], check: Callable[[], None] | None = None
) -> None:
    replace_file(path, json.dumps(document, indent=1).encode(), check)


@contextmanager
def writing(root: Path | str) -> Iterator[None]:
    """Report the operating system's errors as failures to write the store at `root`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        failure = StorageError(
            f"cannot write {root}: {error.strerror or error}. Its committed rows are safe; "
            "free some space or fix the permissions, then run it again, or append, to carry on"
        )
        failure.errno = error.errno
        raise failure from error
