"""An open feed as the daemons see it: a pinned spec, and what to upload when one asks for it."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from actfeed._remote.link import Link
from actfeed._remote.parcels import output_arrays, receive_data
from actfeed._remote.quantized import QuantizedOutputs
from actfeed._remote.replicas import Replicas, Stop
from actfeed_proto.errors import MismatchError, SubsetMissingError, UnavailableError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import FRAME_BYTES
from actfeed_storage.base.dtypes import DTYPES, Array, Ids
from actfeed_storage.derived.moments import Moments
from actfeed_storage.format.arrays import ROW_ID
from actfeed_storage.order.rows import Position
from actfeed_storage.order.selection import Prefix, Selection
from actfeed_storage.order.spans import ENDLESS
from actfeed_storage.order.weights import GivenWeights

T = TypeVar("T")

_UPLOADS = 3
_GATHER_ROWS = 1 << 14  # A request counts against the daemon's budget for as long as it is served.


@dataclass(frozen=True)
class RemoteFeed:
    replicas: Replicas
    info: pb.FeedInfo
    subset: Selection | None
    weights: GivenWeights | None = None

    @classmethod
    def open(
        cls,
        replicas: Replicas,
        spec: pb.FeedSpec,
        subset: Selection | None,
        weights: GivenWeights | None = None,
    ) -> "RemoteFeed":
        """Every rank asks the replicas in the same order, so that all pin the same data."""
        unopened = cls(replicas, pb.FeedInfo(spec=spec), subset, weights)
        if subset:
            unopened.spec.subset_digest = subset.digest
        info = unopened.run(lambda link: link.reply("OpenFeed", unopened.spec).feed)
        if info.spec.WhichOneof("weights") != spec.WhichOneof("weights"):
            raise MismatchError("the daemon is too old to weight rows; upgrade it")
        return cls(replicas, info, subset, weights)

    @property
    def spec(self) -> pb.FeedSpec:
        return self.info.spec

    @functools.cached_property
    def batch_count(self) -> int:
        """The batches in an epoch, with the partial one."""
        return -(-(ENDLESS if self.follows else self.info.count) // self.spec.batch_size)

    @functools.cached_property
    def quantized(self) -> QuantizedOutputs:
        return QuantizedOutputs(self.info)

    @property
    def follows(self) -> bool:
        return self.spec.HasField("follow")

    @functools.cached_property
    def row_bytes(self) -> int:
        outputs = self.info.outputs
        return sum(math.prod(info.row_shape) * DTYPES[info.dtype].itemsize for info in outputs)

    def names(self) -> dict[str, tuple[str, ...]]:
        """Of each column that has named values. A follower asks anew, since rows may bring more."""
        info = RemoteFeed.open(self.replicas, self.spec, None).info if self.follows else self.info
        if not info.HasField("names"):
            raise MismatchError("the daemon is too old to know of named values; upgrade it")
        return {column: tuple(each.names) for column, each in sorted(info.names.columns.items())}

    def of_rows(self) -> "RemoteFeed":
        """The same selection as a feed of rows, unless it leaves some items out.

        A follower gives its first span, whose moments may be known though its rows are dropped.
        """
        some_items = self.subset and self.subset.digest != Prefix(self.spec.store_items).digest
        if not (self.spec.by_item or self.follows) or some_items:
            return self
        spec = pb.FeedSpec()
        spec.CopyFrom(self.spec)
        spec.by_item, spec.fingerprint = False, ""
        spec.ClearField("store_items")
        if self.subset:
            spec.ClearField("subset_digest")
        if self.follows:
            spec.ClearField("follow")
            spec.ClearField("outputs")
            spec.outputs.add(arrays=[ROW_ID])
        return RemoteFeed.open(self.replicas, spec, None)

    def run(self, work: Callable[[Link], T], prefer: float = 0.0, stop: Stop | None = None) -> T:
        def with_uploads(link: Link) -> T:
            for _ in range(_UPLOADS):
                try:
                    return work(link)
                except SubsetMissingError:
                    # A daemon looks for the subset first, so ranks that wait for it find both.
                    for upload in (self.weights, self.subset):
                        if upload:
                            link.upload(self._pieces(upload))
            return work(link)

        return self.replicas.run(with_uploads, prefer=prefer, stop=stop)

    def is_commit(self, array: str, rows: int) -> bool:
        """Whether a commit held exactly this many rows of `array`, which is then not a view."""

        def describe(names: list[str]) -> pb.StoreInfo:
            request = pb.DescribeStoreRequest(store=self.spec.store, arrays=names, commit_at=rows)
            return self.run(lambda link: link.reply("DescribeStore", request).store)

        # The daemon lists the views that it is asked for among the arrays, so ask for none.
        names = [name for output in self.spec.outputs for name in output.arrays]
        return rows in describe(names).commits and array in (a.name for a in describe([]).arrays)

    def row_ids(self, position: Position, mark: pb.Mark | None) -> Ids:
        def ask(link: Link) -> Ids:
            request = pb.RowIdsRequest(feed=self.spec, **position._asdict(), mark=mark)
            replies = link.replies("GetRowIds", request)
            for reply, first in replies:
                return receive_data(reply.parcel.size, first, replies).view(np.int64)
            raise UnavailableError("the call ended without an answer")

        return self.run(ask)

    def gather(self, ids: Ids) -> list[Array]:
        outputs = self.info.outputs
        arrays = [np.empty((len(ids), *info.row_shape), DTYPES[info.dtype]) for info in outputs]
        done = 0

        def ask(link: Link) -> None:
            nonlocal done
            while done < len(ids):
                stop = min(len(ids), done + _GATHER_ROWS)
                request = pb.GatherRequest(
                    feed=self.spec,
                    row_ids=ids[done:stop].tobytes(),
                    quantized=True,
                    arrays_digest=self.info.arrays_digest,
                )
                replies = link.replies("Gather", request)
                for reply, first in replies:
                    data = receive_data(reply.parcel.size, first, replies)
                    parts = output_arrays(reply.parcel, data, self.quantized.sent)
                    for array, part in zip(arrays, self.quantized.expanded(parts), strict=True):
                        array[done : done + len(part)] = part
                    done += reply.parcel.rows[0]
                if done != stop:
                    raise UnavailableError("the call ended before all rows were gathered")

        self.run(ask)
        return arrays

    def moments(self, array: str, sample: int = 0, *, cached_only: bool = False) -> Moments | None:
        request = pb.MomentsRequest(
            feed=self.spec, array=array, sample=sample, cached_only=cached_only
        )
        reply = self.run(lambda link: link.reply("GetMoments", request))
        if not reply.HasField("moments"):
            return None
        found, shape = reply.moments, tuple(reply.moments.row_shape)

        def floats(data: bytes, shape: tuple[int, ...]) -> Array:
            return np.frombuffer(data, np.float64, math.prod(shape)).reshape(shape).copy()

        return Moments(
            rows=found.rows,
            mean=floats(found.mean, shape),
            variance=floats(found.variance, shape),
            mean_norm=floats(found.mean_norm, shape[:-1]),
            mean_squared_norm=floats(found.mean_squared_norm, shape[:-1]),
            sampled=found.sampled,
        )

    def _pieces(self, upload: Selection | GivenWeights) -> Iterator[pb.SubsetPiece]:
        payload = upload.payload()
        yield pb.SubsetPiece(store=self.spec.store, form=upload.form, size=len(payload))
        for start in range(0, len(payload), FRAME_BYTES):
            yield pb.SubsetPiece(data=payload[start : start + FRAME_BYTES].tobytes())
