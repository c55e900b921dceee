"""Answers to single questions about a feed: a step's row ids, some rows, an array's moments."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from actfeed_proto.errors import InvalidArgumentError, MismatchError
from actfeed_server.engine.catalog import Snapshot
from actfeed_server.engine.choice import ROW_PLAN_BYTES
from actfeed_server.engine.engine import Engine
from actfeed_server.engine.following import START, Origin
from actfeed_server.engine.listing import Listing
from actfeed_server.engine.loader import Loader, ReadLimits
from actfeed_server.engine.parcels import Parcel, parcel_offsets
from actfeed_server.engine.pinned import Output, PinnedStore, pin_store
from actfeed_server.engine.segment import Contents, Filler
from actfeed_server.engine.spec import Caller, FeedSpec, OutputSpec
from actfeed_server.memory.budget import Budget, Tenant
from actfeed_server.memory.results import Progress
from actfeed_storage.base.dtypes import Bytes, Ids
from actfeed_storage.derived.moments import Moments, cached_moments, compute_moments, moments_bytes
from actfeed_storage.format.arrays import ROW_ID
from actfeed_storage.kernels import loops
from actfeed_storage.order.rows import Batches
from actfeed_storage.order.selection import checked_ids

_GATHER_BYTES = 16 << 20
_GATHER_SHARE = 128  # Within the headroom that feeds leave.


def row_ids(
    engine: Engine, spec: FeedSpec, epoch: int, batch: int, caller: Caller, origin: Origin = START
) -> Ids:
    if spec.follow:
        # Ids need no activations, so it does not wait for any that were dropped.
        spec = replace(spec, outputs=(OutputSpec((ROW_ID,)),), fingerprint="")
        feed = engine.open_feed(spec, caller, origin)
    else:
        feed = engine.on_open_store(spec, lambda snapshot: engine.resolve(snapshot, spec, caller))
    position = feed.position(epoch, batch)
    engine.reserve_for(caller, 2 * ROW_PLAN_BYTES * feed.order.batch_rows(), "a step's row ids")
    return feed.listable_at(position, caller)[0].batches(*position, position.batch + 1).ids


def gather(
    engine: Engine,
    spec: FeedSpec,
    ids: Ids,
    caller: Caller,
    *,
    quantized: bool = False,
    arrays_digest: str = "",
) -> Iterator[tuple[Parcel, Bytes]]:
    """These rows in order, as parcels and their bytes. Each overwrites the bytes of the last."""
    spec = replace(spec, where="", weights_column="")  # Their columns may have been overwritten.

    def holding(snapshot: Snapshot) -> tuple[PinnedStore, Ids]:
        pinned = pin_store(snapshot, spec)
        if arrays_digest and arrays_digest != pinned.arrays_digest:
            raise MismatchError(
                f"store {spec.store!r} holds other data than the feed was opened on, in an array "
                "that was added later; serve an exact copy"
            )
        return pinned, checked_ids(ids, pinned.rows, "the row ids")

    pinned, ids = engine.on_open_store(spec, holding)
    room = min(_GATHER_BYTES, engine.budget.limit // _GATHER_SHARE)
    outputs = pinned.sent(quantized=quantized)
    row_bytes = sum(output.row_bytes for output in outputs) + ROW_PLAN_BYTES
    step, reads = max(1, min(len(ids), room // row_bytes)), ReadLimits.within(pinned, room)
    nbytes = step * row_bytes + reads.nbytes
    engine.reserve_for(caller, nbytes, "a gathered row and its decoded chunk")
    loader = engine.loader(spec.store, pinned, reads)
    caller.stack.callback(loader.close)
    buffer: Bytes = np.zeros(parcel_offsets(outputs, step)[-1], np.uint8)
    for start in range(0, len(ids), step):
        part = ids[start : start + step]
        with _in_cache(engine.budget, pinned, loader, part, caller) as contents:
            parcel = _Gathered(pinned, outputs, part, contents, loader, caller)
            parcel.fill(buffer)
            engine.observer.hit(spec.store, contents.hits if contents else 0)
        engine.check_store(pinned, spec)
        yield parcel, buffer[: parcel.size]


def moments(
    engine: Engine, spec: FeedSpec, array: str, sample: int | None, caller: Caller, *, compute: bool
) -> Moments | None:
    """None if they are not cached and may not be computed."""
    if spec.by_item and spec.subset_digest:
        raise InvalidArgumentError(
            "moments are over rows, and this feed's subset is of items; take them from a feed of "
            'unit="rows" that selects the same rows, such as with where='
        )
    if spec.follow:
        raise InvalidArgumentError("moments are of fixed rows; ask for them without `follow`")
    feed = engine.resolve(engine.catalog.latest(spec.store), spec, caller)
    store, rows, selection = feed.pinned.store, feed.pinned.rows, feed.typical_rows
    question = store, array, rows, selection, sample
    if (known := cached_moments(*question)) or not compute:
        return known

    def computed_now(progress: Progress) -> _Computed:
        info, count = store.array(array), selection.count
        nbytes = min(rows * info.row_bytes, (sample or count) * info.chunk_bytes)
        with engine.scanning(feed.pinned, feed.spec, nbytes) as options:
            return _Computed(compute_moments(*question, progress=progress, options=options))

    # Ranks ask together, so one computes and the others share its answer.
    key = "moments", feed.spec.identity, store.cache_key(array), rows, selection.digest, sample
    with engine.results.use(
        (*key, array),
        "computing moments",
        moments_bytes(store, array),
        computed_now,
        caller.progress,
    ) as computed:
        return computed.moments


class _Computed(NamedTuple):
    moments: Moments

    @property
    def nbytes(self) -> int:
        return 4 * self.moments.mean.nbytes


class _Gathered(Parcel):
    def __init__(
        self,
        pinned: PinnedStore,
        outputs: Sequence[Output],
        ids: Ids,
        contents: Contents | None,
        loader: Loader,
        caller: Caller,
    ) -> None:
        super().__init__(outputs, ids)
        self._readers, self._contents = pinned.readers, contents
        self._loader, self._caller = loader, caller

    def take(self, name: str, rows: slice, out: Bytes, coding: loops.Coding | None) -> None:
        if self._contents:
            located = self._contents.arrays[name](range(rows.start, rows.stop))
            loops.gather([located._replace(coding=coding)], out)
        else:
            self._loader.read_rows(self._readers[name], self.ids[rows], out, coding, self._caller)


@contextlib.contextmanager
def _in_cache(
    budget: Budget, pinned: PinnedStore, loader: Loader, ids: Ids, caller: Caller
) -> Iterator[Contents | None]:
    """The rows' chunks, found in the cache or read into it, if spare memory holds them."""
    filler = Filler(pinned, budget, loader, Tenant(None, time.monotonic()), ahead=True)
    if not (filled := filler.in_chunks(Listing(pinned, Batches(ids, np.array([0, len(ids)]))))):
        yield None
        return
    lease = filled.lease
    with contextlib.ExitStack() as stack:
        stack.callback(budget.end, lease)
        loader.wait(filled.load, caller)
        if budget.enter(lease):
            stack.callback(budget.exit, lease)
        # Ending a lease stops its load, so an ended one's chunks may be incomplete.
        yield lease.contents if lease.ended_at is None else None
