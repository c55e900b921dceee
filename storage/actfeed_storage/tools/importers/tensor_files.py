"""Opens one file of tensors, by its suffix. Nothing here unpickles."""

import json
import struct
from pathlib import Path

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import DTYPES, Array
from actfeed_storage.tools.importers.files import UNNAMED, Entries, LoadTorch, map_raw, reading
from actfeed_storage.tools.importers.hdf5 import open_hdf5
from actfeed_storage.tools.importers.npz import open_npz

_HDF5 = (".h5", ".hdf5", ".hdf")
CONTAINERS = (".npz", *_HDF5)
SUFFIXES = (".npy", ".safetensors", ".pt", ".pth", *CONTAINERS)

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
        if suffix == ".npz":
            return open_npz(path)
        if suffix in _HDF5:
            return open_hdf5(path)
        return _map_safetensors(path) if suffix == ".safetensors" else load_torch(path)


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
