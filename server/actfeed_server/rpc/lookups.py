"""The calls that answer one question each."""

import itertools
from collections.abc import Iterator

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.engine import lookups
from actfeed_server.engine.engine import Engine
from actfeed_server.engine.pinned import store_for
from actfeed_server.limits import check_limit
from actfeed_server.rpc.call import Call
from actfeed_server.rpc.messages import (
    feed_info,
    feed_spec,
    frames,
    moments_message,
    origin,
    store_info,
)
from actfeed_storage.order.weights import WEIGHT_FORMS


def describe_store(engine: Engine, call: Call, request: pb.DescribeStoreRequest) -> None:
    check_limit("arrays", len(request.arrays), engine.limits.arrays, "arrays", "name fewer")
    store = store_for(engine.catalog.latest(request.store).store, request.arrays)
    commit_at = request.commit_at if request.HasField("commit_at") else None
    call.reply(pb.Reply(store=store_info(store, commit_at)))


def open_feed(engine: Engine, call: Call, spec: pb.FeedSpec) -> None:
    call.reply(pb.Reply(feed=feed_info(engine.open_feed(feed_spec(spec), call))))


def put_subset(engine: Engine, call: Call, pieces: Iterator[pb.SubsetPiece]) -> None:
    first = next(pieces)
    remedy = "keep it in the store with `actfeed subset`, or select the rows with where="
    if first.form in WEIGHT_FORMS:
        remedy = "keep the weights in the store with actfeed.add_column, and give the column's name"
    check_limit("subset size", first.size, engine.limits.subset_bytes, "bytes", remedy)
    data = (piece.data for piece in itertools.chain([first], pieces))
    digest = engine.uploads.put(first.store, first.form, first.size, data)
    call.send([pb.PutSubsetResponse(digest=digest).SerializeToString()])


def get_row_ids(engine: Engine, call: Call, request: pb.RowIdsRequest) -> None:
    epoch, batch = request.epoch, request.batch
    ids = lookups.row_ids(engine, feed_spec(request.feed), epoch, batch, call, origin(request.mark))
    header = pb.Parcel(epoch=epoch, batch=batch, rows=[len(ids)], offsets=[0], size=ids.nbytes)
    call.send(frames(header, [ids.view(np.uint8)]))


def gather(engine: Engine, call: Call, request: pb.GatherRequest) -> None:
    data = request.row_ids
    remedy = "split the row ids among several requests"
    check_limit("gather size", len(data) // 8, engine.limits.gather_rows, "rows", remedy)
    if len(data) % 8:
        raise InvalidArgumentError(f"{len(data):,} bytes are not a list of int64 row ids")
    ids = np.frombuffer(data, np.int64)
    spec = feed_spec(request.feed)
    for parcel, rows in lookups.gather(
        engine, spec, ids, call, quantized=request.quantized, arrays_digest=request.arrays_digest
    ):
        header = pb.Parcel(rows=[len(parcel.ids)], offsets=parcel.offsets, size=parcel.size)
        call.send(frames(header, [rows]))
        call.wait_sent()


def get_moments(engine: Engine, call: Call, request: pb.MomentsRequest) -> None:
    question = feed_spec(request.feed), request.array, request.sample or None
    if found := lookups.moments(engine, *question, call, compute=not request.cached_only):
        call.reply(pb.Reply(moments=moments_message(found)))
