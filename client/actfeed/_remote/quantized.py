"""The outputs of a feed that can be sent as they are stored, for the client to expand."""

import math

import numpy as np

from actfeed._remote.buffers import Buffers
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.base.dtypes import DTYPES, Array
from actfeed_storage.kernels.loops import Coding, stored_bytes
from actfeed_storage.read.expanding import expand


class QuantizedOutputs:
    def __init__(self, info: pb.FeedInfo) -> None:
        self._outputs = info.outputs
        self.codings = list(map(_codings, info.outputs, info.spec.outputs))
        """For each output, one for each of its arrays, or none if it is sent as it is served."""
        self.sent = list(map(_as_sent, info.outputs, self.codings))

    def expanded(self, arrays: list[Array], buffers: Buffers | None = None) -> list[Array]:
        """From the outputs as they are `sent`."""
        served = list(arrays)
        for index, (info, codings) in enumerate(zip(self._outputs, self.codings, strict=True)):
            if codings:
                count, dtype = len(arrays[index]), DTYPES[info.dtype]
                width = math.prod(info.row_shape) * dtype.itemsize
                data = buffers.take(count * width) if buffers else np.empty(count * width, np.uint8)
                expand(codings, arrays[index], data.reshape(count, width))
                served[index] = data.view(dtype).reshape(count, *info.row_shape)
        return served


def _codings(info: pb.ArrayInfo, output: pb.Output) -> list[Coding]:
    if not info.HasField("quantization"):
        return []
    centres = np.frombuffer(info.quantization.centre, "<f4").reshape(len(output.arrays), -1)
    return [Coding(info.quantization.bits, info.dtype, centre) for centre in centres.copy()]


def _as_sent(info: pb.ArrayInfo, codings: list[Coding]) -> pb.ArrayInfo:
    size = sum(stored_bytes(coding.centre.size, coding.bits) for coding in codings)
    return pb.ArrayInfo(dtype="uint8", row_shape=[size]) if codings else info
