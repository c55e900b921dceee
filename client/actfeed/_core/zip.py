"""The same rows of several stores, side by side: the source behind `actfeed.Aligned`."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from actfeed._core import members
from actfeed._core.epochs import Epoch, OpenEpoch
from actfeed._core.factors import NumpyFactors
from actfeed._core.following import Follower
from actfeed._core.matching import SpanMatch, require_match, require_one_order
from actfeed._core.source import Source, Stream, closed_on_error
from actfeed._core.store import Stats, StoreSource
from actfeed._remote.receiver import Caller
from actfeed._remote.replicas import Stop
from actfeed_proto.errors import InvalidArgumentError, MismatchError
from actfeed_storage.order.rows import Position, Share
from actfeed_storage.order.spans import ENDLESS

_WHOLE_ONLY = members.WHOLE_ONLY | {"seed", "shuffle", "store_rows", "follow", "span_rows"}


@dataclass(frozen=True, eq=False)
class ZipSource(Source):
    """A batch's value is a dict that holds each store's under its key."""

    by_key: Mapping[str, StoreSource]
    match: Sequence[str] = ()
    """The columns that followed stores are still to be compared in."""
    kind: str = "Aligned"
    """Saved states and fingerprints hold this: the name of the feed's class, or subclass."""

    @property
    def stores(self) -> list[StoreSource]:
        return list(self.by_key.values())

    @functools.cached_property
    def epoch(self) -> Epoch:
        followers = [store.follower for store in self.stores if store.follower]
        return _InStep(followers) if followers else self.stores[0].epoch

    @property
    def fingerprint(self) -> str:
        return members.joint_fingerprint(self.kind, self.stores)

    @property
    def factors(self) -> dict[str, Mapping[str, NumpyFactors]]:
        return {key: store.factors for key, store in self.by_key.items()}

    @property
    def form(self) -> str:
        return "{" + ", ".join(f"{key!r}: {s.form}" for key, s in self.by_key.items()) + "}"

    @property
    def summary(self) -> str:
        return ", ".join(f"{key}=({store.summary})" for key, store in self.by_key.items())

    def with_factors(self, factors: Iterator[Mapping[str, NumpyFactors]]) -> Self:
        scaled = {key: store.with_factors(factors) for key, store in self.by_key.items()}
        return replace(self, by_key=scaled)

    def stream(self, start: Position, caller: Caller) -> Stream:
        keys = list(self.by_key)
        followers = {key: s.follower for key, s in self.by_key.items() if s.follower}
        match = SpanMatch(followers, self.match) if followers else None

        def positions(position: Position, stop: Stop) -> list[Position]:
            if match:
                match.require(position, stop)
            return [position] * len(keys)

        return members.JoinedStream(
            self.stores,
            positions,
            lambda values: dict(zip(keys, values, strict=True)),
            self.epoch,
            start,
            caller,
        )

    def state(self, position: Position) -> dict[str, Any]:
        states = [store.state(position) for store in self.stores]
        return members.joint_state(self.kind, keys=list(self.by_key), stores=states)

    def restored(self, state: Mapping[str, Any]) -> tuple[Self, Position]:
        keys, states = members.state_fields(self.kind, state, "keys", "stores")
        if keys != list(self.by_key):
            raise MismatchError(
                f"the state was saved with stores {keys!r}, not {list(self.by_key)!r}; "
                "give the same keys in the same order"
            )
        labelled = {f"store {key!r}": store for key, store in self.by_key.items()}
        stores, positions = zip(*members.each_restored(labelled, states), strict=True)
        require_one_order(dict(zip(keys, states, strict=True)))
        return replace(self, by_key=dict(zip(keys, stores, strict=True))), positions[0]

    def close(self) -> None:
        for store in self.stores:
            store.close()

    def gather(self, row_ids: Any) -> dict[str, Any]:
        return {key: store.gather(row_ids) for key, store in self.by_key.items()}

    def stats(self) -> dict[str, Stats]:
        return {key: store.stats() for key, store in self.by_key.items()}


class _InStep(OpenEpoch):
    """Followers go on a span at a time together, since one may be holding back another's writer."""

    def __init__(self, followers: Sequence[Follower]) -> None:
        super().__init__(None, followers[0].batch_size, followers[0].unit)
        self._followers = followers

    def learn(self, batch: int, *, wait: bool = True, stop: Stop | None = None) -> None:
        first, reached = self._followers[0], -1
        while self._count is None and reached < batch:
            reached = first.next_unknown(batch) if wait else batch
            for follower in self._followers:
                follower.learn(reached, wait=wait, stop=stop)
            if first.ends_by(ENDLESS):
                for follower in self._followers:
                    follower.learn(ENDLESS, wait=wait, stop=stop)
                self._count = first.count


def open_zip(
    opener: members.Opener,
    share: Share,
    stores: Mapping[str, members.Member],
    shared: Mapping[str, Any],
    match: str | Sequence[str] | None = "token",
) -> ZipSource:
    """Check `actfeed.Aligned`'s arguments, and open `share` of each batch that they describe."""
    if not (isinstance(stores, Mapping) and stores and all(isinstance(k, str) for k in stores)):
        raise InvalidArgumentError(
            f"stores ({stores!r}) must be a dict such as {{'base': 'a.zarr', 'chat': 'b.zarr'}}"
        )
    columns = [match] if isinstance(match, str) else match
    if columns is not None and not (isinstance(columns, list | tuple) and columns):
        raise InvalidArgumentError(f"match ({match!r}) must name one column or more, or be None")
    opened: dict[str, StoreSource] = {}
    with closed_on_error() as stack:
        for key, store in stores.items():
            with members.blaming(f"store {key!r}"):
                own = members.member_arguments(store, _shared_by(key, stores, shared), _WHOLE_ONLY)
                if isinstance(own["source"], Mapping):
                    raise InvalidArgumentError("a dict names no store; give a name or a path")
                if opened:  # The default window differs with a store's width.
                    first = next(iter(opened.values()))
                    own["shuffle"] = first.shuffle
                    own["span_rows"] = first.remote.spec.follow.span_rows or own.get("span_rows")
                opened[key] = opener(own, share)
                stack.callback(opened[key].close)
        members.note_overridden(stores.values(), shared)
        require_one_order({key: store.state(Position(0, 0)) for key, store in opened.items()})
        if columns:  # Of followed stores, that covers the first span.
            require_match(opened, columns)
    return ZipSource(opened, tuple(columns or ()))


def _shared_by(key: str, stores: Mapping[str, Any], shared: Mapping[str, Any]) -> Mapping[str, Any]:
    """`normalize` may have an entry for each store, as `Aligned.factors` does."""
    normalize = shared.get("normalize")
    by_store = isinstance(normalize, Mapping) and normalize.keys() == stores.keys()
    if by_store and isinstance(own := shared["normalize"][key], str | Mapping | None):
        return {**shared, "normalize": own or None}  # A store that is not scaled has no factors.
    return shared
