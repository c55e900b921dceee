"""What a caller asked of a feed, checked once, and how that is opened on a daemon."""

import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actfeed._core import arguments, globs
from actfeed._core.arrays import to_numpy
from actfeed._remote.feed import RemoteFeed
from actfeed._remote.replicas import DEFAULT_TIMEOUT, Replicas
from actfeed_proto.errors import InvalidArgumentError, MismatchError, NotFoundError
from actfeed_proto.spelling import option
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import shuffle_message
from actfeed_storage.order.selection import (
    Prefix,
    Selection,
    from_user,
    intersect,
    refuse_integer_mask,
)
from actfeed_storage.order.shuffle import Shuffle, shuffle_to_fields
from actfeed_storage.order.weights import GivenWeights

Arrays = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None
COORDS = "coords"

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Outputs:
    """`keys` is None when a batch is a bare tensor."""

    keys: tuple[str, ...] | None
    specs: tuple[pb.Output, ...]
    listed: bool = False
    """The keys are the arrays' own names."""

    @classmethod
    def of(cls, arrays: Arrays) -> "Outputs":
        if arrays is None:
            return cls(None, ())
        if isinstance(arrays, str):
            return cls(None, (pb.Output(arrays=[arrays]),))
        try:
            named = dict(arrays) if isinstance(arrays, Mapping) else {name: name for name in arrays}
            specs = tuple(
                pb.Output(arrays=[names])
                if isinstance(names, str)
                else pb.Output(arrays=list(names), stacked=True)
                for names in named.values()
            )
        except TypeError:
            specs = ()
        if not specs:
            raise InvalidArgumentError(
                f"arrays ({arrays!r}) must be a name, a list of names, or a dict of either"
            )
        return cls(tuple(named), specs, listed=not isinstance(arrays, Mapping))

    @property
    def names(self) -> list[str]:
        return [name for spec in self.specs for name in spec.arrays]

    def expanded(self, stored: Collection[str]) -> "Outputs":
        """A glob in a list gives a key for each array. Elsewhere it gives a stack, even of one."""
        if self.listed:
            return self.of([found for name in self.names for found in globs.expand(name, stored)])
        specs = []
        for spec in self.specs:
            names = [found for name in spec.arrays for found in globs.expand(name, stored)]
            specs.append(pb.Output(arrays=names, stacked=spec.stacked or names != spec.arrays))
        return replace(self, specs=tuple(specs))


@dataclass(frozen=True)
class Request:
    store: str
    outputs: Outputs
    batch_size: int
    seed: int
    shuffle: Shuffle
    where: str
    by_item: bool
    store_rows: int | None
    span_rows: int | None = None
    """None unless it follows the store. Then 0 takes the store's default."""
    weights: str | GivenWeights | None = None

    @property
    def given_weights(self) -> GivenWeights | None:
        return self.weights if isinstance(self.weights, GivenWeights) else None

    @property
    def is_random(self) -> bool:
        return bool(self.shuffle or self.weights)

    def spec(self) -> pb.FeedSpec:
        return pb.FeedSpec(
            store=self.store,
            outputs=self.outputs.specs,
            batch_size=self.batch_size,
            seed=self.seed,
            shuffle=shuffle_message(*shuffle_to_fields(self.shuffle)),
            where=self.where,
            by_item=self.by_item,
            store_rows=self.store_rows,
            follow=None if self.span_rows is None else pb.Follow(span_rows=self.span_rows),
            weights_column=self.weights if isinstance(self.weights, str) else None,
            weights_digest=self.given_weights.digest if self.given_weights else None,
        )


@dataclass(frozen=True)
class Opened:
    remote: RemoteFeed
    store: pb.StoreInfo
    subset: Selection | None
    """The caller's whole subset. `remote` has only what lies within its pinned rows."""
    has_coords: bool
    """The last output is the voxels' coordinates, which the caller did not list."""


def store_location(source: str | os.PathLike[str]) -> str:
    """A path or URL as the private daemon, whose working directory may differ, must see it."""
    location = os.fspath(source)
    return location if "://" in location else os.path.abspath(os.path.expanduser(location))


def checked_weights(weights: Any) -> str | GivenWeights | None:
    if weights is None:
        return None
    if np.ma.is_masked(weights):
        raise InvalidArgumentError(
            "weights is a masked array, and the numbers under its mask would count; give "
            "weights.filled(0), or leave those rows out with subset="
        )
    if not isinstance(weights, str):
        return GivenWeights.from_user(to_numpy(weights, "weights"))
    if not weights:
        raise InvalidArgumentError(
            f"{option('weights')} is empty text; give a column's name, or leave it out"
        )
    return arguments.text("weights", weights)


def with_globs_expanded(replicas: Replicas, request: Request) -> Request:
    if not any(map(globs.is_glob, request.outputs.names)):
        return request
    stored = [array.name for array in _described(replicas, request).arrays]
    return replace(request, outputs=request.outputs.expanded(stored))


def open_request(replicas: Replicas, request: Request, subset: Any, world_size: int) -> Opened:
    if request.span_rows is not None:
        return _open_follower(replicas, request)
    values = None
    if subset is not None and not isinstance(subset, str):
        values = to_numpy(sorted(subset) if isinstance(subset, set) else subset, "subset")
    size = 0 if values is None else values.size
    if (weights := request.given_weights) and (values is None or values.dtype != np.bool_):
        size = len(weights.values)
    store = _described(replicas, request, request.outputs.names, size)
    if weights and len(weights.values) not in (store.rows, request.store_rows):
        request = _pinned_to_weights(request, len(weights.values), store)
    spec = request.spec()
    if request.store_rows is None:
        if world_size > 1 and not store.finished:
            raise InvalidArgumentError(
                f"store {request.store!r} is still being written, so ranks could see different "
                f"row counts; give all of them one store_rows (it has {store.rows:,} now)"
            )
        spec.store_rows = store.rows
        if request.by_item:
            spec.store_items = store.items
    elif request.store_rows > store.rows:
        raise InvalidArgumentError(
            f"store_rows ({request.store_rows:,}) is more than the {store.rows:,} rows that the "
            "store has committed; lower it, or wait for the writer"
        )
    has_coords = request.by_item and any(_is_coords(array) for array in store.arrays)
    total = spec.store_rows
    if request.by_item:
        bare = RemoteFeed.open(replicas, spec, None).spec
        total = spec.store_items = bare.store_items
        del spec.outputs[:]
        spec.outputs.extend([*bare.outputs, *[pb.Output(arrays=[COORDS])] * has_coords])
    selection = None
    if isinstance(subset, str):
        if not subset:
            raise InvalidArgumentError(
                f"{option('subset')} is empty text; give a stored subset's name, or leave it out"
            )
        spec.subset_name = subset
    elif values is not None:
        length = values.size if values.dtype == np.bool_ else None
        if values.size in ((store.items,) if request.by_item else (store.rows, *store.commits)):
            refuse_integer_mask(values)
        if request.by_item:
            selection = from_user(values, total, "item")
        elif length and request.store_rows is None and length in store.commits:
            # A mask made before an append fits the store as it was then.
            spec.store_rows, selection = length, from_user(values, length)
        else:
            selection = from_user(values, store.rows if length == store.rows else total)
    return Opened(open_pinned(replicas, spec, selection, weights), store, selection, has_coords)


def _pinned_to_weights(request: Request, length: int, store: pb.StoreInfo) -> Request:
    """Weights that were made before an append fit the store as it was then."""
    if not (length and length in store.commits and (request.store_rows or 0) <= length):
        wanted = f"{request.store_rows:,} rows in use, or of the " if request.store_rows else ""
        raise InvalidArgumentError(
            f"weights has {length:,} entries; give one for each of the {wanted}{store.rows:,} "
            "rows of the store, whichever of them the feed selects"
        )
    return replace(request, store_rows=request.store_rows or length)


def _described(
    replicas: Replicas, request: Request, names: Sequence[str] = (), commit_at: int = 0
) -> pb.StoreInfo:
    """A follower waits for its store to appear."""
    describe = pb.DescribeStoreRequest(store=request.store, arrays=names, commit_at=commit_at)
    seconds = replicas.timeout or DEFAULT_TIMEOUT
    deadline = time.monotonic() + seconds
    while True:
        try:
            return replicas.run(
                lambda link: link.reply("DescribeStore", describe), first_contact=True
            ).store
        except NotFoundError as error:
            if request.span_rows is None:
                raise
            if time.monotonic() > deadline:
                raise NotFoundError(
                    f"the store did not appear within {seconds:g} s: {error}. Start its writer, "
                    f"or raise {option('timeout=')}"
                ) from None
            time.sleep(_POLL_SECONDS)


def _open_follower(replicas: Replicas, request: Request) -> Opened:
    _described(replicas, request)
    remote = RemoteFeed.open(replicas, request.spec(), None)
    if not remote.follows:
        raise MismatchError("the daemon is too old to follow a store; upgrade it")
    store = _described(replicas, request)
    if has_coords := request.by_item and any(_is_coords(array) for array in store.arrays):
        remote.spec.outputs.add(arrays=[COORDS])
        remote.spec.fingerprint = ""
        remote = RemoteFeed.open(replicas, remote.spec, None)
    return Opened(remote, store, None, has_coords)


def open_pinned(
    replicas: Replicas, spec: pb.FeedSpec, subset: Selection | None, weights: GivenWeights | None
) -> RemoteFeed:
    total = spec.store_items if spec.by_item else spec.store_rows
    return RemoteFeed.open(replicas, spec, subset and intersect(subset, Prefix(total)), weights)


def _is_coords(array: pb.ArrayInfo) -> bool:
    return array.name == COORDS and array.row_shape == [3] and "int" in array.dtype
