"""Sources mixed by weight in every batch: the source behind `actfeed.Mixture`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from actfeed._core import blend, members
from actfeed._core.arguments import DerivedSeed, no_effect
from actfeed._core.epochs import Epoch, OpenEpoch
from actfeed._core.factors import NumpyFactors, computed_factors
from actfeed._core.prefetch import Prefetcher
from actfeed._core.source import Source, Stream, closed_on_error
from actfeed._core.store import StoreSource
from actfeed._core.zip import ZipSource, open_zip
from actfeed._remote.receiver import Caller, item_lengths_at
from actfeed._remote.replicas import Stop
from actfeed_proto.errors import InvalidArgumentError, MismatchError
from actfeed_storage.base.arguments import whole_number
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.derived.moments import Moments
from actfeed_storage.order.permutation import derive_key
from actfeed_storage.order.rows import Position, Share
from actfeed_storage.order.spans import ENDLESS

SOURCE_ID = "source_id"

Mixable = StoreSource | ZipSource
Join = Callable[[list[Any]], Any]
"""Makes a batch's value from one value of each member."""


@dataclass(frozen=True, eq=False)
class MixSource(Source):
    """Step `t` joins step `t` of each member. Until it is mapped, its value is a list of theirs."""

    members: Sequence[Mixable]
    counts: tuple[int, ...]
    source_ids: Ids
    """The member that each row, or item, of this rank's slice comes from."""
    id_keys: tuple[str, ...]
    """The keys under which the caller wants those."""
    join: Join = list
    kind: str = "Mixture"
    """Saved states and fingerprints hold this: the name of the feed's class, or subclass."""

    def map(self, join: Join) -> Self:
        """The same batches, joined by the prefetcher's thread."""
        return dataclasses.replace(self, join=join)

    @property
    def stores(self) -> list[StoreSource]:
        return [store for member in self.members for store in member.stores]

    @functools.cached_property
    def epoch(self) -> Epoch:
        epochs, size = [member.epoch for member in self.members], sum(self.counts)
        if any(store.follower for store in self.stores):
            return _Shortest(epochs, size)
        return Epoch(min(epoch.steps for epoch in epochs) * size, size, epochs[0].unit)

    @property
    def fingerprint(self) -> str:
        return members.joint_fingerprint(self.kind, self.members)

    @property
    def summary(self) -> str:
        pairs = zip(self.counts, self.members, strict=True)
        return " + ".join(f"{count:,} of ({member.summary})" for count, member in pairs)

    def stream(self, start: Position, caller: Caller) -> Stream:
        epoch, depth = self.epoch, max(store.options.prefetch for store in self.stores)
        joined = functools.partial(
            members.JoinedStream, self.members, self._positions, self.join, epoch
        )
        return Prefetcher(joined, start, epoch, depth, caller) if depth else joined(start, caller)

    def state(self, position: Position) -> dict[str, Any]:
        step = self.epoch.step_at(position)
        return members.joint_state(
            self.kind,
            step=step,
            counts=list(self.counts),
            sources=[member.state(member.epoch.position_of(step)) for member in self.members],
        )

    def restored(self, state: Mapping[str, Any]) -> tuple[Self, Position]:
        step, counts, states = members.state_fields(self.kind, state, "step", "counts", "sources")
        step = whole_number("the state's step", step, 0)
        if counts != list(self.counts):
            raise MismatchError(
                f"the state was saved with counts {counts!r}, but this mixture has "
                f"{list(self.counts)}; give the same sources, weights and batch_size"
            )
        labelled = {f"source {index}": member for index, member in enumerate(self.members)}
        restored = [member for member, _ in members.each_restored(labelled, states)]
        source = dataclasses.replace(self, members=restored)
        return source, source.epoch.position_of(step)

    def close(self) -> None:
        for member in self.members:
            member.close()

    def row_ids(self, step: int) -> tuple[Ids, Ids]:
        """The source id and the row id of each row of a step, over all ranks."""
        stores = [member.stores[0] for member in self.members]
        row_ids = [store.row_ids(step) for store in stores]
        sources = blend.source_ids(self.counts)
        if self.epoch.unit == "items":
            lengths = [item_lengths_at(s.remote, *s.address_of(step)) for s in stores]
            sources = sources.repeat(blend.interleave(lengths, blend.places(sources, len(stores))))
        return sources, blend.interleave(row_ids, blend.places(sources, len(stores)))

    def _positions(self, position: Position, stop: Stop) -> list[Position]:
        step = self.epoch.step_at(position)
        return [member.epoch.batch_of(step, stop=stop) for member in self.members]


class _Shortest(OpenEpoch):
    """As many steps as the shortest of some epochs, of which some are still being written."""

    def __init__(self, epochs: Sequence[Epoch], batch_size: int) -> None:
        super().__init__(None, batch_size, epochs[0].unit)
        self._epochs = epochs

    def learn(self, batch: int, *, wait: bool = True, stop: Stop | None = None) -> None:
        if self._count is not None:
            return
        for epoch in sorted(self._epochs, key=lambda epoch: not epoch.ends_by(ENDLESS)):
            # Once one has ended, the others matter only if they end sooner.
            epoch.learn(batch, wait=wait, stop=stop)
            batch = min(batch, epoch.steps) if epoch.ends_by(batch) else batch
        if ended := [epoch.steps for epoch in self._epochs if epoch.ends_by(batch)]:
            self._count = min(ended) * self.batch_size


def open_mix(
    opener: members.Opener,
    share: Share,
    sources: Sequence[members.Member],
    shared: Mapping[str, Any],
    weights: Sequence[float],
    batch_size: int,
    seed: int,
) -> MixSource:
    """Check `actfeed.Mixture`'s arguments, and open `share` of each batch that they describe."""
    if not (isinstance(sources, list | tuple) and sources):
        raise InvalidArgumentError(
            f"sources ({sources!r}) must be a list such as ['chat.zarr', 'web.zarr']"
        )
    batch_size = whole_number("batch_size", batch_size, 1)
    seed = whole_number("seed", seed, -(1 << 63), (1 << 64) - 1)
    counts = blend.counts(weights, len(sources), batch_size)
    ids, mine = blend.source_ids(counts), share.of(batch_size)
    opened: list[Mixable] = []
    id_keys: dict[str, None] = {}
    with closed_on_error() as stack:
        for index, (given, count) in enumerate(zip(sources, counts, strict=True)):
            with members.blaming(f"source {index}"):
                defaults = {"seed": DerivedSeed(derive_key(seed, index)), **shared}
                own = members.member_arguments(given, defaults, members.WHOLE_ONLY | {"normalize"})
                own.update(batch_size=count, arrays=_without_source_id(own.get("arrays"), id_keys))
                start, stop = (int((ids[:end] == index).sum()) for end in (mine.start, mine.stop))
                member = _open_member(opener, Share(start, stop, count), own)
                stack.callback(member.close)
                opened.append(member)
                if member.epoch.ends_by(0):
                    raise InvalidArgumentError(
                        f"it must give {count:,} {member.epoch.unit} to each batch, but selects "
                        f"{member.epoch.count:,}; lower its weight or batch_size"
                    )
        _require_one_form(opened)
        _refuse_holding_itself([store for member in opened for store in member.stores[:1]])
        members.note_overridden(sources, {**shared, "seed": seed or None})
        if seed and not any(
            store.request.is_random for member in opened for store in member.stores
        ):
            no_effect("seed", "no source is shuffled")
        opened = _normalized_together(opened, counts)
    return MixSource(opened, counts, ids[mine.start : mine.stop], tuple(id_keys))


def _open_member(opener: members.Opener, share: Share, own: dict[str, Any]) -> Mixable:
    if not isinstance(own["source"], Mapping):
        return opener(own, share)
    stores, match = own.pop("source"), own.pop("match", "token")
    return open_zip(opener, share, stores, own, match)


def _without_source_id(arrays: Any, id_keys: dict[str, None]) -> Any:
    """`arrays` for a member. The keys that ask for the source id are added to `id_keys`."""
    if isinstance(arrays, list | tuple) and SOURCE_ID in arrays:
        id_keys[SOURCE_ID] = None
        return [name for name in arrays if name != SOURCE_ID]
    if isinstance(arrays, Mapping):
        id_keys.update({key: None for key in arrays if arrays[key] == SOURCE_ID})
        return {key: names for key, names in arrays.items() if names != SOURCE_ID}
    return arrays


def _require_one_form(opened: Sequence[Mixable]) -> None:
    first, *others = (member.form for member in opened)
    for index, form in enumerate(others, 1):
        if form != first:
            raise MismatchError(
                f"source 0 gives {first}, but source {index} gives {form}; give each an "
                "`arrays` dict with the same keys in the same order, or cast with dtype="
            )


def _refuse_holding_itself(stores: Sequence[StoreSource]) -> None:
    limited = [store.remote.spec.identity.partition("-")[0] for store in stores if store.is_limited]
    if len(set(limited)) < len(limited):
        raise InvalidArgumentError(
            "two sources follow one store that has a disk limit. They would drift apart, until the "
            "faster waited for the writer and the writer for the slower; follow it once, with a "
            "filter that selects the rows of both"
        )


def _normalized_together(opened: list[Mixable], counts: Sequence[int]) -> list[Mixable]:
    """Members may name their arrays differently, so arrays pair up by their places."""
    if not any(store.modes for member in opened for store in member.stores):
        return opened
    factors: dict[StoreSource, Mapping[str, NumpyFactors]] = {}
    for stores in zip(*(member.stores for member in opened), strict=True):
        pooled = functools.cache(functools.partial(_pooled_moments, stores, counts))
        for store in stores:
            factors[store] = computed_factors(store.modes, pooled) or store.factors
    return [member.with_factors(factors[s] for s in member.stores) for member in opened]


def _pooled_moments(
    stores: Sequence[StoreSource], counts: Sequence[int], wait: bool
) -> list[Moments]:
    # Moments are of rows, so a member with longer items weighs more.
    rows = np.multiply(counts, [store.rows_each for store in stores])
    by_array = zip(*(store.default_moments(wait) for store in stores), strict=True)
    return [blend.pooled(list(each), rows) for each in by_array]
