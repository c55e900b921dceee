"""Reads NumPy's archives, whether or not they are compressed."""

import functools
import math
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from actfeed_storage.base.dtypes import Array
from actfeed_storage.tools.importers.deferred import deferred
from actfeed_storage.tools.importers.files import UNNAMED, Entries, Unusable, by_name, reading


def open_npz(path: Path) -> Entries:
    # The file stays open until the last of its members is collected.
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        names = [member.filename.removesuffix(".npy") for member in members]
        entries = [
            _entry(path, archive.open(member), member.file_size)
            if member.filename.endswith(".npy")
            else None
            for member in members
        ]
    return by_name(zip([UNNAMED] if names == ["arr_0"] else names, entries, strict=True), path)


def _entry(path: Path, file: IO[bytes], size: int) -> object:
    formats = np.lib.format
    first = formats.read_magic(file) == (1, 0)
    read_header = formats.read_array_header_1_0 if first else formats.read_array_header_2_0
    shape, by_column, dtype = read_header(file)
    if dtype.hasobject:
        return Unusable("holds pickled Python objects, which are never loaded")
    if file.tell() + math.prod(shape) * dtype.itemsize != size:
        raise ValueError(f"{file.name} has {size:,} bytes, which do not fit its shape")
    if not shape:
        value = np.frombuffer(file.read(), dtype).reshape(())
        return value.item() if dtype.kind == "U" else value
    read = functools.partial(_read, path, file, file.tell(), shape, dtype, by_column)
    # In Fortran order every row is spread over the whole member.
    return deferred(shape, dtype, read, max(1, shape[0]) if by_column else 1)


def _read(
    path: Path,
    file: IO[bytes],
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    by_column: bool,
    start: int,
    stop: int,
) -> Array:
    entry_bytes = math.prod(shape[1:]) * dtype.itemsize
    with reading(path):
        file.seek(offset + start * entry_bytes)
        values = np.frombuffer(file.read((stop - start) * entry_bytes), dtype)
        return values.reshape((stop - start, *shape[1:]), order="F" if by_column else "C")
