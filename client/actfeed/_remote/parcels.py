"""From a parcel's replies to its arrays."""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np

from actfeed._remote.link import Replies
from actfeed_proto.errors import UnavailableError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.base.dtypes import DTYPES, Array, Bytes, Ids


class Buffers:
    """Memory for parcels, used again once the caller has dropped every view of it.

    Fresh memory costs a page fault for each page, which is more than the copy into it.
    """

    def __init__(self, count: int) -> None:
        self._used: deque[tuple[Bytes, weakref.ref[Bytes]]] = deque(maxlen=count)

    def take(self, size: int) -> Bytes:
        for index, (memory, view) in enumerate(self._used):
            if view() is None and size <= len(memory) <= 2 * size:
                del self._used[index]
                break
        else:
            memory = np.empty(size, np.uint8)
        # Through a memoryview, so that views of `data` keep `data` alive, and not only `memory`.
        data = np.frombuffer(memory.data, np.uint8, size)
        self._used.appendleft((memory, weakref.ref(data)))
        return data


def receive_data(
    size: int, first: memoryview, replies: Replies, buffers: Buffers | None = None
) -> Bytes:
    """The `size` bytes of a parcel that begins with `first`."""
    data = buffers.take(size) if buffers else np.empty(size, np.uint8)
    filled, frame = 0, first
    while True:
        data[filled : filled + len(frame)] = np.frombuffer(frame, np.uint8)
        filled += len(frame)
        if filled == size:
            return data
        try:
            _, frame = next(replies)
        except StopIteration:
            raise UnavailableError("the call ended in the middle of a batch") from None


def output_arrays(parcel: pb.Parcel, data: Bytes, outputs: Sequence[pb.ArrayInfo]) -> list[Array]:
    """Views of `data`: the rows of each output, over all of the parcel's batches."""
    rows = sum(parcel.rows)
    arrays = []
    for info, offset in zip(outputs, parcel.offsets, strict=False):
        dtype, shape = DTYPES[info.dtype], (rows, *info.row_shape)
        arrays.append(data[offset:][: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape))
    return arrays


def item_lengths(parcel: pb.Parcel, data: Bytes) -> Ids:
    return data[parcel.offsets[-1] :][: 8 * sum(parcel.items)].view(np.int64)
