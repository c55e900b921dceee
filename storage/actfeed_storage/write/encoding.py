"""Turns an array's rows into the bytes that its chunks store."""

from collections.abc import Callable

import numpy as np

from actfeed_storage.base.dtypes import Array, Bytes, as_bytes
from actfeed_storage.format.layout import Layout


class Encoder:
    def __init__(self, layout: Layout) -> None:
        self.compress = _compressor(layout)

    def encode(self, rows: Array) -> Bytes:
        """Contiguous rows of the type that the array is served as, as `[rows, stored bytes]`.

        Every new row passes through here once, after its checks and apart from its moments.
        """
        return as_bytes(rows)


def _compressor(layout: Layout) -> Callable[[Bytes], Bytes]:
    codec = layout.codec()
    if codec is None:
        return lambda chunk: chunk
    import numcodecs

    settings = codec["configuration"]
    if codec["name"] == "zstd":
        encoder, element = numcodecs.Zstd(settings["level"]), "u1"
    else:
        encoder = numcodecs.Blosc(settings["cname"], settings["clevel"], numcodecs.Blosc.SHUFFLE)
        element = f"u{settings['typesize']}"
    return lambda chunk: np.frombuffer(encoder.encode(chunk.view(element)), np.uint8)
