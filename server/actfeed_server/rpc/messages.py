"""Between the protocol's messages and the engine's own types."""

import json
from collections.abc import Iterable, Iterator

from actfeed_proto.bulk import MOST_CONNECTIONS
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import FRAME_BYTES, encode_reply, shuffle_fields, shuffle_message
from actfeed_server.engine.feeds import ResolvedFeed
from actfeed_server.engine.following import FollowedFeed, Origin
from actfeed_server.engine.pinned import Output
from actfeed_server.engine.spans import Pin
from actfeed_server.engine.spec import FeedSpec, FollowSpec, OutputSpec, StreamSpec
from actfeed_storage.base.arguments import whole_number
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.derived.moments import Moments
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.order import ORDER_VERSION
from actfeed_storage.order.rows import WHOLE, Share
from actfeed_storage.order.shuffle import shuffle_from_fields, shuffle_to_fields
from actfeed_storage.order.spans import Mark
from actfeed_storage.read.store import Store


def feed_spec(message: pb.FeedSpec) -> FeedSpec:
    return FeedSpec(
        store=message.store,
        outputs=tuple(OutputSpec(tuple(each.arrays), each.stacked) for each in message.outputs),
        batch_size=message.batch_size,
        seed=message.seed,
        shuffle=shuffle_from_fields(*shuffle_fields(message.shuffle)),
        subset_digest=message.subset_digest,
        subset_name=message.subset_name,
        where=message.where,
        by_item=message.by_item,
        store_rows=message.store_rows if message.HasField("store_rows") else None,
        store_items=message.store_items if message.HasField("store_items") else None,
        identity=message.identity,
        fingerprint=message.fingerprint,
        follow=_follow_spec(message.follow) if message.HasField("follow") else None,
        weights_column=message.weights_column,
        weights_digest=message.weights_digest,
    )


def origin(mark: pb.Mark) -> Origin:
    numbers = (whole_number(f"the mark's {name}", getattr(mark, name), 0) for name in Mark._fields)
    return Origin(Mark(*numbers), Pin(mark.store_rows, mark.identity))


def _follow_spec(message: pb.Follow) -> FollowSpec:
    try:
        numbers = {name: json.loads(text) for name, text in message.medians.items()}
    except (ValueError, RecursionError):
        numbers = {"": None}
    if not all(type(number) in (int, float) for number in numbers.values()):
        raise InvalidArgumentError("a follower's medians must be numbers; pass them back unchanged")
    after_rows = message.after_rows if message.HasField("after_rows") else None
    return FollowSpec(message.span_rows, after_rows, tuple(sorted(numbers.items())))


def stream_spec(start: pb.Start, feed: ResolvedFeed) -> StreamSpec:
    share = WHOLE
    if start.HasField("share"):
        share = Share(start.share.start, start.share.stop, start.share.parts)
    if not share.start <= share.stop <= share.parts or not share.parts:
        raise InvalidArgumentError(
            f"share {share.start} to {share.stop} of {share.parts} lies outside the batch; "
            "rank r of W is (r, r + 1, W)"
        )
    position = feed.position(start.epoch, start.batch)
    connections = min(start.bulk_connections, MOST_CONNECTIONS)
    return StreamSpec(
        position, share, start.parcel_batches, start.ring_slots, connections, start.quantized
    )


def store_info(store: Store, commit_at: int | None) -> pb.StoreInfo:
    return pb.StoreInfo(
        rows=store.rows,
        items=store.items,
        finished=store.finished,
        arrays=map(_array_info, store.arrays.values()),
        commits=store.commit_rows(1 << 16)
        if commit_at is None
        else store.commit_rows_at(commit_at),
        provenance=json.dumps(dict(store.provenance)),
        names=_names(store),
    )


def feed_info(feed: ResolvedFeed) -> pb.FeedInfo:
    spec = feed.spec
    pinned = pb.FeedSpec(
        store=spec.store,
        outputs=[pb.Output(arrays=each.arrays, stacked=each.stacked) for each in spec.outputs],
        batch_size=spec.batch_size,
        seed=spec.seed,
        shuffle=shuffle_message(*shuffle_to_fields(spec.shuffle)),
        subset_digest=spec.subset_digest or None,
        subset_name=spec.subset_name or None,
        where=spec.where,
        by_item=spec.by_item,
        store_rows=spec.store_rows,
        store_items=spec.store_items,
        identity=spec.identity,
        fingerprint=spec.fingerprint,
        weights_column=spec.weights_column or None,
        weights_digest=spec.weights_digest or None,
    )
    if follow := spec.follow:
        medians = {name: json.dumps(number) for name, number in follow.medians}
        pinned.follow.CopyFrom(pb.Follow(**{**follow._asdict(), "medians": medians}))
    return pb.FeedInfo(
        spec=pinned,
        outputs=map(_output_info, feed.pinned.outputs, feed.pinned.sendable_bits),
        count=feed.first_count if isinstance(feed, FollowedFeed) else feed.order.count,
        rows=feed.rows,
        selection=feed.digest,
        order_version=ORDER_VERSION,
        advice=feed.advice(),
        names=_names(feed.pinned.store),
        arrays_digest=feed.pinned.arrays_digest,
    )


def moments_message(moments: Moments) -> pb.Moments:
    return pb.Moments(
        rows=moments.rows,
        sampled=moments.sampled,
        row_shape=moments.mean.shape,
        mean=moments.mean.tobytes(),
        variance=moments.variance.tobytes(),
        mean_norm=moments.mean_norm.tobytes(),
        mean_squared_norm=moments.mean_squared_norm.tobytes(),
    )


def frames(header: pb.Parcel, pieces: Iterable[Bytes]) -> Iterator[bytes]:
    """The replies of a parcel whose bytes travel in them."""
    first: pb.Reply | None = pb.Reply(parcel=header)
    for piece in pieces:
        for start in range(0, max(1, len(piece)), FRAME_BYTES):
            yield encode_reply(piece[start : start + FRAME_BYTES].data, first)
            first = None


def _names(store: Store) -> pb.Names:
    return pb.Names(columns={c: pb.Names.List(names=names) for c, names in store.names.items()})


def _array_info(info: ArrayInfo) -> pb.ArrayInfo:
    return pb.ArrayInfo(
        name=info.name, dtype=info.dtype, row_shape=info.row_shape, activation=info.is_activation
    )


def _output_info(output: Output, bits: int) -> pb.ArrayInfo:
    info = _array_info(output.arrays[0])
    if output.stacked:
        info.row_shape.insert(0, len(output.arrays))
    if bits:
        centres = (coding.centre.tobytes() for coding in output.codings if coding)
        info.quantization.CopyFrom(pb.Quantization(bits=bits, centre=b"".join(centres)))
    return info
