"""Sources mixed by weight in every batch: the source behind `actfeed.Mixture`."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from actfeed._core import blend, members
from actfeed._core.arguments import DerivedSeed, no_effect
from actfeed._core.factors import NumpyFactors, activation_arrays, default_moments
from actfeed._core.prefetch import Prefetcher
from actfeed._core.source import Epoch, Source, Stream, closed_on_error
from actfeed._core.store import StoreSource
from actfeed._core.zip import ZipSource, open_zip
from actfeed._remote.receiver import Caller, item_lengths_at
from actfeed_proto.errors import InvalidArgumentError, MismatchError
from actfeed_storage.base.arguments import whole_number
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.order.permutation import derive_key
from actfeed_storage.order.rows import Position, Share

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
        steps, size = min(member.epoch.steps for member in self.members), sum(self.counts)
        return Epoch(steps * size, size, self.members[0].epoch.unit)

    @property
    def fingerprint(self) -> str:
        return members.joint_fingerprint(self.kind, self.members)

    def stream(self, start: Position, caller: Caller) -> Stream:
        batches, depth = self.epoch.batches, max(store.options.prefetch for store in self.stores)
        joined = functools.partial(
            members.JoinedStream, self.members, self._positions, self.join, batches
        )
        return Prefetcher(joined, start, batches, depth, caller) if depth else joined(start, caller)

    def state(self, position: Position) -> dict[str, Any]:
        pairs = zip(self.members, self._positions(position), strict=True)
        return members.joint_state(
            self.kind,
            step=self.epoch.step_at(position),
            counts=list(self.counts),
            sources=[member.state(own) for member, own in pairs],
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
            lengths = [item_lengths_at(s.remote, s.epoch.position_of(step)) for s in stores]
            sources = sources.repeat(blend.interleave(lengths, blend.places(sources, len(stores))))
        return sources, blend.interleave(row_ids, blend.places(sources, len(stores)))

    def _positions(self, position: Position) -> list[Position]:
        step = self.epoch.step_at(position)
        return [member.epoch.position_of(step) for member in self.members]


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
                if not member.epoch.steps:
                    raise InvalidArgumentError(
                        f"it must give {count:,} {member.epoch.unit} to each batch, but selects "
                        f"{member.epoch.count:,}; lower its weight or batch_size"
                    )
        _require_one_form(opened)
        members.note_overridden(sources, {**shared, "seed": seed or None})
        if seed and not any(store.shuffle for member in opened for store in member.stores):
            no_effect("seed", "no source is shuffled")
        if isinstance(mode := shared.get("normalize"), str):
            opened = _normalized_together(opened, counts, mode)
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


def _normalized_together(opened: list[Mixable], counts: Sequence[int], mode: str) -> list[Mixable]:
    """Members may name their arrays differently, so arrays pair up by their places."""
    factors: dict[StoreSource, dict[str, NumpyFactors]] = collections.defaultdict(dict)
    for stores in zip(*(member.stores for member in opened), strict=True):
        # Moments are of rows, so a member with longer items weighs more.
        rows = np.multiply(counts, [s.remote.info.rows / s.epoch.count for s in stores])
        for names in zip(*(activation_arrays(s.remote.info) for s in stores), strict=True):
            pairs = list(zip(stores, names, strict=True))
            moments = [default_moments(s.remote, name) for s, name in pairs]
            together = NumpyFactors.from_moments(blend.pooled(moments, rows), mode)
            for store, name in pairs:
                factors[store][name] = together
    return [member.with_factors(factors[s] for s in member.stores) for member in opened]
