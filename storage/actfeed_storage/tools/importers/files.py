"""Maps the tensors of one file, and reads the metadata beside it. Nothing here unpickles."""

import functools
import json
import math
import operator
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from actfeed_proto.errors import Error, InvalidArgumentError, StorageError
from actfeed_storage.base.dtypes import DTYPES, Array

Entries = Mapping[str, object]
"""A file's tensors, and whatever else it holds.

The tensors are views of the mapped file, whose pages stay resident until the last view dies.
"""
LoadTorch = Callable[[Path], Entries]

UNNAMED = "activations"
SUFFIXES = (".npy", ".safetensors", ".pt", ".pth")

RAW_TYPES = {1: "float8_e4m3fn", 2: "bfloat16"}
"""By their size, the types that NumPy most often records as raw bytes."""

_T = TypeVar("_T")
_MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
_SAFETENSORS_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def map_file(path: Path, load_torch: LoadTorch) -> Entries:
    """The entries of a file with one of `SUFFIXES`. A bare tensor is named `UNNAMED`."""
    suffix = path.suffix.lower()
    with reading(path):
        if suffix == ".npy":
            return {UNNAMED: _map_npy(path)}
        return _map_safetensors(path) if suffix == ".safetensors" else load_torch(path)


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


def _map_npy(path: Path) -> Array:
    try:
        values = np.asarray(np.lib.format.open_memmap(path, "r"))
    except ValueError as error:
        if "'<f1'" in str(error):
            raise InvalidArgumentError(
                f"{path} holds float8_e5m2, which NumPy can save but not load; "
                "save the values as a tensor in a .pt or .safetensors file"
            ) from None
        if "Python objects" not in str(error):
            raise
        raise InvalidArgumentError(
            f"{path} holds pickled Python objects, which are never loaded; save an array of numbers"
        ) from None
    if values.dtype.kind == "V" and not values.dtype.names and values.itemsize in RAW_TYPES:
        likely = RAW_TYPES[values.itemsize]
        raise InvalidArgumentError(
            f"{path} holds raw bytes ({values.dtype.str}), as NumPy saves {likely} and its like. "
            "If that is their type, import the file that this writes: torch.save(torch.from_numpy("
            f"numpy.load({str(path)!r}).view('int{8 * values.itemsize}')).view(torch.{likely}), "
            f"{path.stem + '.pt'!r})"
        )
    return values


def _map_safetensors(path: Path) -> Entries:
    # The safetensors package cannot give float8 without torch, nor a view that is not a copy.
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        if length > _MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {length:,} bytes")
        header = json.loads(file.read(length))
    metadata = header.pop("__metadata__", None) or {}
    entries = sorted(header.items())
    end = max((entry["data_offsets"][1] for _, entry in entries), default=0)
    data = map_raw(path, "uint8", (end,), 8 + length)
    # Every file that torch writes has the key `format`, which says only that.
    tensors: dict[str, object] = {
        f"__metadata__.{key}": text for key, text in metadata.items() if key != "format"
    }
    for name, entry in entries:
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise InvalidArgumentError(
                f"{path}: {name!r} has type {entry['dtype']}; "
                f"save it as one of {', '.join(_SAFETENSORS_TYPES)}"
            )
        start, stop = entry["data_offsets"]
        if min(start, stop, *entry["shape"]) < 0:
            raise ValueError(f"{name!r} has a negative size or offset")
        dtype = DTYPES[_SAFETENSORS_TYPES[entry["dtype"]]]
        tensors[name] = data[start:stop].view(dtype).reshape(entry["shape"])
    return tensors
