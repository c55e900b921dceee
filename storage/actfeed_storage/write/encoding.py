"""Turns an array's rows into the bytes that its chunks store."""

from collections.abc import Callable

import numpy as np

from actfeed_storage.base.dtypes import Array, Bytes, as_bytes
from actfeed_storage.format.layout import Layout
from actfeed_storage.kernels.loops import Coding, quantize
from actfeed_storage.write.losses import LossMeter
from actfeed_storage.write.threads import Workers, task_rows


class Encoder:
    def __init__(self, layout: Layout, coding: Coding | None) -> None:
        self.compress = _compressor(layout)
        self.coding = coding
        self.meter = LossMeter(coding) if coding else None
        self._row_bytes = layout.info.row_bytes

    def encode(self, start: int, rows: Array, workers: Workers) -> Array:
        """Contiguous rows of the type that the array is served as, as they are to be stored.

        Every new row passes through here once, after its checks.
        """
        if not (self.coding and self.meter):
            return rows
        stored = np.empty((len(rows), self._row_bytes), np.uint8)
        coding, values = self.coding, as_bytes(rows)
        if parts := task_rows(len(rows), values.shape[1]):
            list(workers.map(lambda part: quantize(coding, values[part], stored[part]), parts))
        else:
            quantize(coding, values, stored)
        self.meter.add(start, rows, stored)
        return stored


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
