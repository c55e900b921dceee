"""The `Stream` call: one parcel of batches for each credit."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.engine.cursor import StreamParcel
from actfeed_server.engine.engine import Engine
from actfeed_server.metrics import Metrics
from actfeed_server.rpc.bulk import BulkServer
from actfeed_server.rpc.call import Call
from actfeed_server.rpc.messages import feed_spec, origin, stream_spec
from actfeed_server.rpc.rings import RingServer
from actfeed_server.rpc.transports import InBulk, InMessages, InRing, Outlet, Transport


@dataclass(frozen=True)
class Offers:
    """The transports that a daemon has besides messages."""

    rings: RingServer | None
    bulk: BulkServer | None


def serve_stream(
    metrics: Metrics,
    offers: Offers,
    engine: Engine,
    call: Call,
    requests: Iterator[pb.StreamRequest],
) -> None:
    start = next(requests).start
    if start.ring_slots and start.bulk_connections:
        raise InvalidArgumentError("a stream has a ring or bulk connections; ask for one of them")
    if start.ring_slots and not offers.rings:
        return call.reply(pb.Reply(ring=pb.Ring()))
    if start.bulk_connections and not offers.bulk:
        call.reply(pb.Reply(bulk=pb.Bulk()))
        start.bulk_connections = 0
    stream = _Stream(engine, metrics, offers, call, start)
    while True:
        call.resting_since = time.monotonic()
        request = next(requests, None)
        call.resting_since = math.inf
        if request is None:
            return None
        stream.spend(request.credit)


class _Stream:
    def __init__(
        self, engine: Engine, metrics: Metrics, offers: Offers, call: Call, start: pb.Start
    ) -> None:
        self._call = call
        feed = engine.open_feed(feed_spec(start.feed), call, origin(start.mark))
        self._cursor = cursor = engine.open_cursor(feed, stream_spec(start, feed), call)
        self._meter = call.stack.enter_context(metrics.stream(start))
        outlet = Outlet(engine, call, cursor, self._meter)
        self._transport: Transport
        if start.ring_slots and offers.rings:
            self._transport = InRing(outlet, offers.rings)
        elif start.bulk_connections and offers.bulk:
            self._transport = InBulk(outlet, offers.bulk)
        else:
            self._transport = InMessages(outlet)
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
            self._call.wait_sent(self._transport.ahead - 1)
            started = time.perf_counter()
            parcel = self._cursor.next_parcel(credit.batches)
            try:
                header = self._header(parcel, slot)
                if not self._warned and (warning := self._cursor.job.shortage.warning):
                    self._warned = True
                    self._call.reply(pb.Reply(warning=warning))
                self._transport.send(parcel, header, started)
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
            cache_hits=self._counted[0] - hits,
            cache_misses=self._counted[1] - misses,
        )
