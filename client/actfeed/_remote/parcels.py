"""From a parcel's replies to its arrays."""

import math
from collections.abc import Sequence

import numpy as np

from actfeed._remote.buffers import Buffers
from actfeed._remote.link import Replies
from actfeed_proto.errors import UnavailableError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.base.dtypes import DTYPES, Array, Bytes, Ids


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
