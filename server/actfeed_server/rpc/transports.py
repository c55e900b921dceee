"""The three ways in which a parcel's bytes reach a client. Its header is always a gRPC reply."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.engine.cursor import Cursor, StreamParcel
from actfeed_server.engine.engine import Engine
from actfeed_server.metrics.meter import StreamMeter
from actfeed_server.rpc.bulk import BulkServer
from actfeed_server.rpc.call import Call
from actfeed_server.rpc.messages import frames
from actfeed_server.rpc.rings import RingServer
from actfeed_server.rpc.stripes import Stripes

_SMALL_BYTES = 1 << 20  # It is gathered in about the time that it takes to wake a thread.


@dataclass(frozen=True)
class Outlet:
    """The stream that a transport serves."""

    engine: Engine
    call: Call
    cursor: Cursor
    meter: StreamMeter


class Transport:
    """Each subclass takes what it needs on the call's stack, and tells the client of it."""

    ahead = 2
    """The most parcels that may be on their way: one is made ready while the other is sent."""

    def __init__(self, outlet: Outlet) -> None:
        self._call, self._meter, self._buffers = outlet.call, outlet.meter, outlet.cursor.buffers

    def send(self, parcel: StreamParcel, header: pb.Parcel, started: float) -> None:
        """Send `parcel`, now or soon, and then release it. It was asked for at `started`."""
        raise NotImplementedError

    def _metered(
        self, header: pb.Parcel, messages: Iterable[bytes], started: float, parcel: StreamParcel
    ) -> Iterator[bytes]:
        """`messages`, which may gather the rows of `parcel` as they go."""
        ready, gathered = time.perf_counter(), parcel.gather_seconds
        yield from messages
        parcel.release()
        gathering = parcel.gather_seconds - gathered
        self._meter.sent(header, ready - started, time.perf_counter() - ready, gathering)


class InMessages(Transport):
    """gRPC's thread gathers each frame just before it sends it, while it is still in cache."""

    def __init__(self, outlet: Outlet) -> None:
        super().__init__(outlet)
        self._scratch = np.zeros(self._buffers.piece_bytes, np.uint8)

    def send(self, parcel: StreamParcel, header: pb.Parcel, started: float) -> None:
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


class InRing(InMessages):
    """A batch of items that is larger than a slot goes in messages."""

    def __init__(self, outlet: Outlet, rings: RingServer) -> None:
        super().__init__(outlet)
        self.ahead = self._buffers.slots
        self._job, self._gatherers = outlet.cursor.job, outlet.engine.gatherers
        offer = rings.offer(self._buffers.slots, self._buffers.slot_bytes)
        ring, self._slots = self._call.stack.enter_context(offer)
        self._call.reply(pb.Reply(ring=ring))
        self._call.stack.callback(delattr, self, "_slots")  # Unmaps the ring as the call ends.

    def send(self, parcel: StreamParcel, header: pb.Parcel, started: float) -> None:
        if parcel.size > self._buffers.slot_bytes:
            return super().send(parcel, header, started)
        header.in_ring = True
        buffer = self._slots[header.slot]

        def fill() -> None:
            try:
                parcel.fill(buffer)
            finally:
                parcel.release()
            self._meter.gathered(parcel.gather_seconds)

        message = pb.Reply(parcel=header).SerializeToString()
        reply = self._metered(header, [message], started, parcel)
        # Reading is slow, so it stays off the threads that all streams share. And for a small
        # parcel, or with a stream for each core, handing it to another thread only adds wake-ups.
        if not parcel.reads_storage:
            self._meter.queued()
            if parcel.size > _SMALL_BYTES and self._job.streams <= self._gatherers.size:
                return self._call.send(reply, self._gatherers.submit(fill))
        fill()
        return self._call.send(reply)


class InBulk(Transport):
    """The stream's own thread writes the bytes, and the header follows once they have left."""

    def __init__(self, outlet: Outlet, server: BulkServer) -> None:
        super().__init__(outlet)
        offer, connections = self._call.stack.enter_context(server.offer(self._buffers.connections))
        self._call.reply(pb.Reply(bulk=offer))
        patience = outlet.engine.limits.stall_seconds
        self._stripes = Stripes(self._call, connections, server.senders, self._buffers, patience)

    def send(self, parcel: StreamParcel, header: pb.Parcel, started: float) -> None:
        header.in_bulk = True
        if not parcel.reads_storage:
            self._meter.gathered(0.0)
        ready = time.perf_counter()
        parcel.wait_outside()
        helped = self._stripes.send(parcel)
        parcel.release()
        if parcel.reads_storage:  # Until now its client has been waiting for the storage.
            self._meter.gathered(0.0)
        seconds = time.perf_counter() - ready + helped  # The gathering, too, is of all threads.
        self._meter.sent(header, ready - started, seconds, parcel.gather_seconds)
        self._call.reply(pb.Reply(parcel=header))
