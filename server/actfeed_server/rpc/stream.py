"""The `Stream` call: one parcel of batches for each credit."""

import math
import time
from collections.abc import Iterable, Iterator

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.engine.cursor import StreamParcel
from actfeed_server.engine.engine import Engine
from actfeed_server.metrics import Metrics
from actfeed_server.rpc.call import Call
from actfeed_server.rpc.messages import feed_spec, frames, stream_spec
from actfeed_server.rpc.rings import RingServer

_FRAMED_AHEAD = 2  # One parcel is made ready while the other is sent.


def serve_stream(
    metrics: Metrics,
    rings: RingServer | None,
    engine: Engine,
    call: Call,
    requests: Iterator[pb.StreamRequest],
) -> None:
    start = next(requests).start
    if start.ring_slots and not rings:
        return call.reply(pb.Reply(ring=pb.Ring()))
    stream = _Stream(engine, metrics, rings if start.ring_slots else None, call, start)
    while True:
        call.resting_since = time.monotonic()
        request = next(requests, None)
        call.resting_since = math.inf
        if request is None:
            return None
        stream.spend(request.credit)


class _Stream:
    def __init__(
        self,
        engine: Engine,
        metrics: Metrics,
        rings: RingServer | None,
        call: Call,
        start: pb.Start,
    ) -> None:
        self._engine = engine
        self._call = call
        feed = engine.open_feed(feed_spec(start.feed), call)
        self._cursor = cursor = engine.open_cursor(feed, stream_spec(start, feed), call)
        self._meter = call.stack.enter_context(metrics.stream(start, shared=bool(rings)))
        if rings:
            offer = rings.offer(cursor.buffers.slots, cursor.buffers.slot_bytes)
            ring, self._slots = call.stack.enter_context(offer)
            call.reply(pb.Reply(ring=ring))
            call.stack.callback(delattr, self, "_slots")  # Unmaps the ring as the call ends.
        self._scratch = np.zeros(cursor.buffers.piece_bytes, np.uint8)
        self._counted = 0, cursor.job.loader.chunks_read
        self._warned = False

    def spend(self, credit: pb.Credit) -> None:
        self._meter.reported(credit)
        slots = self._cursor.buffers.slots
        if (credit.parcels and slots) or any(slot >= slots for slot in credit.slots):
            raise InvalidArgumentError(
                f"credit a ring with its slots, of which it has {slots}, and others with parcels"
            )
        for slot in [*credit.slots, *[None] * credit.parcels]:
            self._call.wait_sent((slots or _FRAMED_AHEAD) - 1)
            started = time.perf_counter()
            parcel = self._cursor.next_parcel(credit.batches)
            try:
                header = self._header(parcel, slot)
                if not self._warned and (warning := self._cursor.job.shortage.warning):
                    self._warned = True
                    self._call.reply(pb.Reply(warning=warning))
                send = self._send_in_ring if header.in_ring else self._send_in_frames
                send(parcel, header, started)
            except BaseException:
                parcel.release()  # A lease that is entered can never be revoked.
                raise

    def _header(self, parcel: StreamParcel, slot: int | None) -> pb.Parcel:
        cursor, (hits, misses) = self._cursor, self._counted
        self._counted = cursor.hits, cursor.job.loader.chunks_read
        return pb.Parcel(
            epoch=parcel.start.epoch,
            batch=parcel.start.batch,
            rows=parcel.sizes,
            items=parcel.item_counts,
            offsets=parcel.offsets,
            size=parcel.size,
            slot=slot,
            in_ring=slot is not None and parcel.size <= cursor.buffers.slot_bytes,
            cache_hits=self._counted[0] - hits,
            cache_misses=self._counted[1] - misses,
        )

    def _send_in_ring(self, parcel: StreamParcel, header: pb.Parcel, started: float) -> None:
        buffer = self._slots[header.slot]

        def fill() -> None:
            try:
                parcel.fill(buffer)
            finally:
                parcel.release()
            self._meter.gathered(parcel.gather_seconds)

        reply = self._metered(header, [pb.Reply(parcel=header).SerializeToString()], started)
        if parcel.reads_storage:  # Slow: keep it off the threads that all streams share.
            fill()
            self._call.send(reply)
            return
        self._meter.queued()
        # With a stream for each core, handing the parcel to another thread only adds wake-ups.
        if self._cursor.job.streams > self._engine.gatherers.size:
            fill()
            self._call.send(reply)
        else:
            self._call.send(reply, self._engine.gatherers.submit(fill))

    def _send_in_frames(self, parcel: StreamParcel, header: pb.Parcel, started: float) -> None:
        """gRPC's thread gathers each frame just before it sends it, while it is still in cache."""
        pieces = frames(header, parcel.pieces(self._scratch))
        messages = self._metered(header, pieces, started, parcel)
        self._meter.gathered(0.0)
        if parcel.reads_storage:  # Slow: that thread must stay free to send heartbeats.
            self._call.wait_sent()
            for message in messages:
                self._call.send([message])
                self._call.wait_sent()
        else:
            parcel.wait_outside()
            self._call.send(messages)

    def _metered(
        self,
        header: pb.Parcel,
        messages: Iterable[bytes],
        started: float,
        parcel: StreamParcel | None = None,
    ) -> Iterator[bytes]:
        """`messages`, which gather the rows of `parcel` as they go if there is one."""
        ready = time.perf_counter()
        yield from messages
        if parcel:
            parcel.release()
        gathering = parcel.gather_seconds if parcel else 0.0
        self._meter.sent(header, ready - started, time.perf_counter() - ready, gathering)
