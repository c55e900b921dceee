"""Gathers rows into a socket."""

import contextlib
import os
import select
import time
from collections.abc import Sequence

from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.kernels.reference.checks import check_indices
from actfeed_storage.kernels.reference.gather import Rows, gather

_MOST_SECONDS = 3600


def send(
    descriptor: int, parts: Sequence[Sequence[Rows]], skip: int, scratch: Bytes, seconds: float, /
) -> tuple[int, float]:
    """Write what `gather` makes of each part, one after another, less the first `skip` bytes.

    The socket must not block. It gets one try, and more for up to `seconds`. Returns the bytes
    that it took, and the seconds that went on gathering.
    """
    shapes = [_shape(layers, scratch) for layers in parts]
    size = sum(rows * width for rows, width in shapes)
    if not (0 <= skip <= size and 0 <= seconds <= _MOST_SECONDS):
        raise ValueError("the bytes to skip, or the seconds, are out of range")
    deadline, sent, gathering = time.monotonic() + seconds, 0, 0.0
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT)
    for layers, (rows, width) in zip(parts, shapes, strict=True):
        for row in range(0, rows, step := len(scratch) // width) if width else ():
            piece, began = scratch[: min(step, rows - row) * width], time.monotonic()
            own = [each._replace(sources=each.sources[row : row + step]) for each in layers]
            gather(own, piece.reshape(-1, width))
            gathering += time.monotonic() - began
            piece, skip = piece[skip:], max(0, skip - len(piece))
            while len(piece):
                with contextlib.suppress(BlockingIOError):
                    sent += (count := os.write(descriptor, piece.data))
                    piece = piece[count:]
                left = deadline - time.monotonic()
                if left <= 0 or (len(piece) and not poller.poll(1000 * left)):
                    return sent, gathering
    return sent, gathering


def _shape(layers: Sequence[Rows], scratch: Bytes) -> tuple[int, int]:
    for table, sources, _ in layers:
        check_indices(sources, len(table))
    if len({len(layer.sources) for layer in layers}) != 1:
        raise ValueError("a stack needs a layer, and its layers must not differ in length")
    if (width := sum(layer.width for layer in layers)) > len(scratch):
        raise ValueError("the scratch must hold any row")
    return len(layers[0].sources), width
