"""The calls with which a follower finds its spans, and tells the writer where it is."""

import re

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import MOST_LEASE_SECONDS
from actfeed_server.engine.engine import Engine
from actfeed_server.limits import check_limit
from actfeed_server.metrics import Metrics
from actfeed_server.rpc.call import Call
from actfeed_server.rpc.messages import feed_spec, origin
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.format.places import PLACES, Place, record_place
from actfeed_storage.format.spans import lead_rows
from actfeed_storage.read.store import Store

_MOST_NAME = 100


def get_span(engine: Engine, call: Call, request: pb.SpanRequest) -> None:
    check_limit("arrays", len(request.columns), engine.limits.arrays, "arrays", "name fewer")
    if not request.feed.HasField("follow"):
        raise InvalidArgumentError("only a feed that follows its store has spans; set `follow`")
    spans, (mark, pin) = engine.spans(feed_spec(request.feed), call), origin(request.mark)
    span, pinned = spans.find(mark, pin, call, wait=request.wait != pb.SpanRequest.NOT_AT_ALL)
    if request.wait == pb.SpanRequest.UNTIL_HELD:
        pinned = spans.holding(mark, span.rows, call)
    selected, manifest = spans.selected(span, pinned, call), spans.manifest(pinned)
    values = request.columns and spans.digest(span, list(request.columns), pinned, call)
    answer = pb.Span(
        start_row=span.rows.start,
        stop_row=span.rows.stop,
        count=selected.entries,
        rows=selected.rows,
        last=span.last,
        store_rows=span.pin.rows,
        identity=span.pin.identity,
        digest=f"{selected.digest} {values or ''}",
        ended=spans.has_ended(pinned),
        held_from=manifest.dropped[-1].stop if manifest.dropped else 0,
        lead_rows=lead_rows(manifest) if manifest.keep else 0,
    )
    call.reply(pb.Reply(span=answer))


def set_place(metrics: Metrics, engine: Engine, call: Call, request: pb.Place) -> None:
    if not re.fullmatch("[0-9a-f]{32}", request.follower):
        raise InvalidArgumentError("a follower's id must be 32 hexadecimal digits")
    if not 0 < request.lease_seconds <= MOST_LEASE_SECONDS:
        raise InvalidArgumentError(f"a follower's lease must be up to {MOST_LEASE_SECONDS:g} s")
    store = engine.catalog.latest(request.store).store
    if not (manifest := store.manifest) or not manifest.arrays:
        raise InvalidArgumentError(f"store {request.store!r} has no commits to follow")
    metrics.followers.note(request, manifest)
    call.reply(pb.Reply(warning=_record(store, manifest, request) if manifest.keep else ""))


def _record(store: Store, manifest: Manifest, request: pb.Place) -> str:
    """Returns why that failed, if it did."""
    name = f"{request.run[:_MOST_NAME]!r} " * bool(request.run) + _plain(request.who)
    place = Place(manifest.id, name, request.row, request.lease_seconds, request.closed)
    try:
        if not store.files.is_writable:
            raise OSError("the store can only be read from there")
        record_place(store.files.location, request.follower, place)
    except OSError as error:
        return (
            f"this follower cannot record its place in {store.files.name(PLACES)} "
            f"({error.strerror or error}), so the writer will neither wait for it nor drop rows "
            "for it; let the daemon's user write in that folder"
        )
    return ""


def _plain(text: str) -> str:
    return "(" + "".join(filter(str.isprintable, text[:_MOST_NAME])) + ")"
