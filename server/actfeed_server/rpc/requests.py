"""Reads a call's requests, each within a time limit, so that no client can hold a call open."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from actfeed_proto.errors import Error, InvalidArgumentError, UnavailableError
from actfeed_proto.status import IdleError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import SPARE_SLOTS
from actfeed_server.engine.engine import Engine
from actfeed_server.limits import check_limit
from actfeed_server.rpc.call import Call

M = TypeVar("M", bound=Message)

_SLOWEST_UPLOAD = 256 << 10  # Bytes a second.
_FREE_BYTES = 4096  # A smaller request takes less than the call that carries it.


def parsed(kind: type[M], data: bytes | None) -> M:
    if data is None:
        raise InvalidArgumentError(f"the call ended before its {kind.__name__}; send one")
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeError):
        raise InvalidArgumentError(
            f"the request is not a valid {kind.__name__}; encode it as actfeed.proto says"
        ) from None


class Requests:
    """The requests of one call. The first, and the latest of the rest, count against the budget."""

    def __init__(self, call: Call, engine: Engine) -> None:
        self._call = call
        self._engine = engine
        self._limits = engine.limits
        self._latest = call.stack.enter_context(ExitStack())

    def first(self, kind: type[M]) -> M:
        seconds = self._limits.stall_seconds
        late = UnavailableError(f"no request came within {seconds:g} s")
        return parsed(kind, self._receive(seconds, late, self._call.stack))

    def credits(self, first: pb.StreamRequest) -> Iterator[pb.StreamRequest]:
        """They are read one at a time, once the last is spent, so the largest bounds the depth."""
        limits = self._limits

        def check_depth(depth: int) -> None:
            check_limit("prefetch depth", depth, limits.prefetch, "batches ahead", "lower prefetch")

        check_depth(first.start.ring_slots - SPARE_SLOTS)
        yield first
        idle = IdleError(f"the stream asked for nothing in {limits.idle_seconds:g} s")
        while (data := self._receive(limits.idle_seconds, idle, self._latest)) is not None:
            request = parsed(pb.StreamRequest, data)
            if not request.HasField("credit"):
                raise InvalidArgumentError("after its start, a stream takes only credits")
            check_depth(request.credit.parcels + len(request.credit.slots))
            yield request

    def subset_pieces(self, first: pb.SubsetPiece) -> Iterator[pb.SubsetPiece]:
        """An upload holds memory, so it earns time only by its bytes: a trickle runs out."""
        yield first
        left = most = self._limits.stall_seconds
        late = UnavailableError(f"the subset's upload stalled for {most:g} s")
        while True:
            began = time.monotonic()
            if (data := self._receive(left, late, self._latest)) is None:
                return
            piece = parsed(pb.SubsetPiece, data)
            left += began - time.monotonic() + len(piece.data) / _SLOWEST_UPLOAD
            if (left := min(left, most)) < 0:
                raise late
            yield piece

    def _receive(self, seconds: float, late: Error, holder: ExitStack) -> bytes | None:
        self._latest.close()
        data = self._call.receive(seconds, late)
        if data and len(data) > _FREE_BYTES:
            # As it came, and as it is parsed.
            holder.callback(self._engine.reserve(2 * len(data), "the request").release)
        return data
