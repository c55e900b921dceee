"""Hands the Zarr v3 codecs that transform values to zarr-python, one chunk at a time."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import zarr
from zarr.buffer.cpu import Buffer
from zarr.registry import get_codec_class
from zarr.storage import MemoryStore, StorePath

from actfeed_storage.base.dtypes import Array, Bytes
from actfeed_storage.read.anyzarr.faults import Unsupported

# It is advice for whoever writes such an array.
warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3 specification")


def parse_metadata(document: dict[str, Any]) -> Any:
    """zarr-python's reading of an array's metadata. The codecs in it must have been checked."""
    return zarr.Array.from_dict(StorePath(MemoryStore()), document).metadata


def zarr_decoder(
    codecs: Sequence[Any], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Callable[[Bytes], Array]:
    """Decodes with `codecs`, which end in the one that makes bytes, as an array of one chunk."""
    for codec in codecs:
        name = codec if isinstance(codec, str) else codec["name"]
        try:
            get_codec_class(name)
        except KeyError:
            raise Unsupported(
                f"uses the codec {name!r}, which zarr-python {zarr.__version__} does not have; "
                "upgrade zarr, or write the array without it"
            ) from None
    metadata = parse_metadata(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(shape),
            "data_type": dtype.name,
            "fill_value": dtype.type(0).item(),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(shape)}},
            "chunk_key_encoding": {"name": "default"},
            "codecs": list(codecs),
        }
    )
    key = metadata.encode_chunk_key((0,) * len(shape))

    def decode(data: Bytes) -> Array:
        store = MemoryStore({key: Buffer.from_bytes(data.tobytes())})
        return np.asarray(zarr.Array(zarr.AsyncArray(metadata, StorePath(store)))[...])

    return decode
