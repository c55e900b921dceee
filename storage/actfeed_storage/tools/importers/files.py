"""What the readers of all formats share: raw bytes, metadata, folders and faults."""

import functools
import json
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from actfeed_proto.errors import Error, InvalidArgumentError, StorageError
from actfeed_storage.base.dtypes import DTYPES, Array

Entries = Mapping[str, object]
"""A file's tensors, and whatever else it holds.

A tensor is `Deferred`, or else a view of the mapped file, whose pages stay resident until the last
view dies.
"""
LoadTorch = Callable[[Path], Entries]

UNNAMED = "activations"

_T = TypeVar("_T")


class Unusable(NamedTuple):
    """Stands for an entry that stops the import, unless other entries are chosen."""

    fault: str


def by_name(entries: Iterable[tuple[str, _T]], path: Path) -> dict[str, _T]:
    """The entries of a file as a dict, in which none has replaced another."""
    named: dict[str, _T] = {}
    for name, value in entries:
        if name in named:
            raise InvalidArgumentError(f"{path}: two entries would be named {name!r}; rename one")
        named[name] = value
    return named


def map_raw(path: Path, dtype: str, shape: tuple[int, ...], offset: int = 0) -> Array:
    """A C-order array that starts `offset` bytes into a file."""
    with reading(path):
        needed = offset + math.prod(shape) * DTYPES[dtype].itemsize
        if (size := path.stat().st_size) < needed:
            raise InvalidArgumentError(
                f"{path} has {size:,} bytes, but {dtype} values of shape {list(shape)} need "
                f"{needed:,}; it is cut short, so copy or write it again"
            )
        data = np.memmap(path, np.uint8, "r") if size else np.empty(0, np.uint8)
        return np.asarray(data)[offset:needed].view(DTYPES[dtype]).reshape(shape)


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())  # From bytes, json detects a BOM, UTF-16 and UTF-32.


def described(path: Path, *keys: str | int) -> Any:
    """A value in a JSON file that the rows do not depend on, or None if it cannot be had."""
    try:
        return functools.reduce(operator.getitem, keys, read_json(path))
    except (Error, LookupError, TypeError):
        return None


def listed_file(folder: Path, name: object, listing: Path) -> Path:
    """The file that a cache's metadata names, which must not lead out of the cache."""
    if not isinstance(name, str) or not name or not name.isprintable() or Path(name).name != name:
        raise InvalidArgumentError(
            f"{listing} lists {name!r}, which is not the name of a file in its folder; "
            "restore the cache's own copy of it"
        )
    return folder / name


def visible_entries(folder: Path) -> list[Path]:
    """A folder's entries in natural order, without the hidden ones and AppleDouble copies."""
    with reading(folder):
        return natural_order(
            entry
            for entry in folder.iterdir()
            if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "lost+found")
        )


def natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted so that `part-2` comes before `part-10`."""

    def key(path: Path) -> tuple[list[Any], str]:
        words = re.split(r"([0-9]+)", path.stem.casefold())
        return [int(word) if at % 2 else word for at, word in enumerate(words)], path.name

    return sorted(paths, key=key)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever a parser raises as a fault of this file."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise StorageError(
                f"cannot read {path}: {error.strerror}; check that it is there and readable"
            ) from error
        raise InvalidArgumentError(
            f"{path} is damaged, or not what its name says ({type(error).__name__}: {error}); "
            "copy or write it again"
        ) from error
