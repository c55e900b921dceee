"""Reads the datasets of an HDF5 file. Nested names are joined by dots."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from actfeed_storage.base.dtypes import Array
from actfeed_storage.base.extras import import_extra
from actfeed_storage.tools.importers.deferred import deferred
from actfeed_storage.tools.importers.files import Entries, Unusable, by_name, reading


def open_hdf5(path: Path) -> Entries:
    h5py = import_extra("h5py", "import")
    # Whole chunks are read once each, so HDF5's cache of them would only take memory.
    # The file stays open until the last of its datasets is collected.
    file = h5py.File(path, "r", rdcc_nbytes=0)
    names: list[str] = []
    file.visit_links(names.append)
    entries = [(f"attrs.{name}", value) for name, value in file.attrs.items()]
    entries = [(name, value if isinstance(value, str) else None) for name, value in entries]
    for name in names:
        if not isinstance(file.get(name, getlink=True), h5py.HardLink):
            entries.append((name, None))
        elif isinstance(dataset := file[name], h5py.Dataset):
            entries.append((name, _entry(path, dataset, h5py)))
    return by_name(((name.replace("/", "."), value) for name, value in entries), path)


def _entry(path: Path, dataset: Any, h5py: Any) -> object:
    is_text = h5py.check_string_dtype(dataset.dtype) is not None
    if not dataset.shape:
        return dataset.asstr("utf-8")[()] if is_text and dataset.size else None
    if fault := _fault(dataset, h5py):
        return Unusable(fault)
    if is_text:
        read = functools.partial(_read, path, dataset.asstr("utf-8"))
        return deferred(dataset.shape, np.dtype(object), read)
    if dataset.dtype.hasobject:
        return Unusable("has entries of varying length")
    read = functools.partial(_read, path, dataset)
    return deferred(dataset.shape, dataset.dtype, read, dataset.chunks[0] if dataset.chunks else 1)


def _fault(dataset: Any, h5py: Any) -> str | None:
    """Where a dataset has no values, HDF5 gives zeros and says nothing."""
    if dataset.is_virtual or dataset.external:
        return "keeps its values in other files"
    if dataset.chunks:
        needed = math.prod(-(-n // c) for n, c in zip(dataset.shape, dataset.chunks, strict=True))
        if (found := dataset.id.get_num_chunks()) < needed:
            return f"was not all written: it has {found:,} of its {needed:,} chunks"
    elif dataset.size and not dataset.id.get_storage_size():
        return "was never written"
    settings = dataset.id.get_create_plist()
    for code, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            return f"needs HDF5's filter {code}, which is not in HDF5_PLUGIN_PATH"
    return None


def _read(path: Path, dataset: Any, start: int, stop: int) -> Array:
    with reading(path):
        return np.asarray(dataset[start:stop])
