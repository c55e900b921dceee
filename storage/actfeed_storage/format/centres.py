"""The file that holds a quantised array's centre: float32 values, named by their hash."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from actfeed_proto.errors import CorruptDataError
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.io.files import MAX_METADATA_BYTES, Files
from actfeed_storage.kernels.loops import Coding

Centre = NDArray[np.float32]


def centre_name(data: bytes) -> str:
    return f"centre-{hashlib.sha256(data).hexdigest()[:32]}"


def centre_key(info: ArrayInfo) -> str:
    assert info.quantization
    return f"{info.name}/{info.quantization.centre}"


def read_coding(files: Files, info: ArrayInfo) -> Coding | None:
    """None unless the array is quantised."""
    if not (quantization := info.quantization):
        return None
    bits, dtype, row_shape, name = quantization
    centre = np.zeros(row_shape, np.float32)
    if name:  # An array with no rows has none yet.
        data = files.read(centre_key(info), MAX_METADATA_BYTES + centre.nbytes)
        if data is None or centre_name(data) != name:
            raise CorruptDataError(
                f"{files.name(centre_key(info))} is {'missing' if data is None else 'damaged'}, "
                f"and no row of {info.name!r} can be read without it; restore it from a copy"
            )
        centre[...] = np.frombuffer(data, "<f4").reshape(row_shape)
    return Coding(bits, dtype, centre)
