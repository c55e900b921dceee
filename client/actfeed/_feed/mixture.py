"""`actfeed.Mixture`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from actfeed._feed import blend
from actfeed._feed.aligned import Aligned
from actfeed._feed.arguments import DerivedSeed, no_effect
from actfeed._feed.combined import (
    WHOLE_ONLY,
    Combined,
    Member,
    blaming,
    feeds_of,
    member_arguments,
)
from actfeed._feed.feed import Feed
from actfeed._feed.normalize import Factors, activation_arrays, default_moments
from actfeed_proto.errors import InvalidArgumentError, MismatchError
from actfeed_storage.order.permutation import derive_key
from actfeed_storage.order.rows import Position, Share
from actfeed_storage.order.shuffle import whole_number

SOURCE_ID = "source_id"


class Mixture(Combined):
    """Stores or subsets mixed by weight, with the same number of rows from each in every batch.

    Step `t` holds step `t` of each source, which goes through its own epochs at its own pace. An
    epoch of the mixture is as long as the shortest of those, and has no partial batch. It
    iterates, seeks and saves as a `Feed` does.

    Args:
        sources: For each, a feed's `source`, or a dict of `Feed`'s arguments for that source.
            A dict whose "source" is itself a dict opens those stores as `Aligned`, and may have
            its `match`.
        weights: Each source's part of a batch. Only the ratios matter.
        batch_size: Rows in a step, over all sources and ranks.
        seed: Picks the order. Each source gets a seed of its own from it.
        **options: `Feed`'s arguments, for every source. `arrays` may list "source_id", each row's
            place in `sources`. `normalize` scales all sources alike, by the mixture's moments.

    Attributes:
        counts: The rows from each source in a step, over all ranks.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        sources: Sequence[Member],
        *,
        weights: Sequence[float],
        batch_size: int = 4096,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(batch_size, options)
        if not (isinstance(sources, list | tuple) and sources):
            raise InvalidArgumentError(
                f"sources ({sources!r}) must be a list such as ['chat.zarr', 'web.zarr']"
            )
        seed = whole_number("seed", seed, -(1 << 63), (1 << 64) - 1)
        self.counts = blend.row_counts(weights, len(sources), self._batch_size)
        self._layout = blend.source_ids(self.counts)
        self._sources: list[Feed | Aligned] = []
        self._id_keys: dict[str, None] = {}
        mine = Share(self.rank, self.rank + 1, self.world_size).of(self._batch_size)
        try:
            for index, source in enumerate(sources):
                with blaming(f"source {index}"):
                    self._open(index, source, DerivedSeed(derive_key(seed, index)), mine)
            self._require_one_form()
            self._note_overridden(sources, {**options, "seed": seed or None})
            if seed and not any(feed.shuffle for feed in self._feeds):
                no_effect("seed", "no source is shuffled")
            if isinstance(mode := options.get("normalize"), str):
                self._normalize_together(mode)
        except BaseException:
            self.close()
            raise
        device, ids = self._feeds[0]._finish.device or "cpu", self._layout[mine.start : mine.stop]
        self._ids = torch.tensor(ids, device=device)
        self._places = [
            torch.tensor(np.flatnonzero(ids == index), device=device)
            for index in range(len(sources))
        ]

    @property
    def factors(self) -> Mapping[str, Any]:
        """What `normalize` does to every source, under the first one's array names."""
        return self._sources[0].factors

    @torch.inference_mode(False)
    def row_ids(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The source id and the row id of each row of a step, over all ranks."""
        layout = torch.tensor(self._layout, device="cpu")
        ids = layout.clone()
        for index, source in enumerate(self._sources):
            ids[layout == index] = source.row_ids(step)
        return layout, ids

    def stats(self) -> list[Any]:
        """Each source's `stats`."""
        return [source.stats() for source in self._sources]

    @property
    def _members(self) -> list[Feed | Aligned]:
        return self._sources

    @property
    def _count(self) -> int:
        return min(source._full_batches for source in self._sources) * self._batch_size

    def _open(self, index: int, member: Member, seed: int, mine: range) -> None:
        count = self.counts[index]
        match = {}
        if isinstance(member, Mapping) and isinstance(member.get("source"), Mapping):
            member = dict(member)
            match = {"match": member.pop("match")} if "match" in member else {}
        own = member_arguments(member, {"seed": seed, **self._shared}, WHOLE_ONLY | {"normalize"})
        own.update(match, batch_size=count, arrays=self._without_source_id(own.get("arrays")))
        store = own.pop("source")
        source = Aligned(store, **own) if isinstance(store, Mapping) else Feed(store, **own)
        self._sources.append(source)
        if count > source.num_rows:
            raise InvalidArgumentError(
                f"it must give {count:,} rows to each batch, but selects {source.num_rows:,}; "
                "lower its weight or batch_size"
            )
        before = (int((self._layout[:end] == index).sum()) for end in (mine.start, mine.stop))
        share = Share(*before, parts=count)  # type: ignore[misc]
        for feed in feeds_of(source):
            feed._stream.read_only(share)

    def _without_source_id(self, arrays: Any) -> Any:
        """`arrays` for a source's feed. The keys that ask for the source id are noted."""
        if isinstance(arrays, list | tuple) and SOURCE_ID in arrays:
            self._id_keys[SOURCE_ID] = None
            return [name for name in arrays if name != SOURCE_ID]
        if isinstance(arrays, Mapping):
            self._id_keys.update({key: None for key in arrays if arrays[key] == SOURCE_ID})
            return {key: names for key, names in arrays.items() if names != SOURCE_ID}
        return arrays

    def _require_one_form(self) -> None:
        first, *others = (_form(source.gather([])) for source in self._sources)
        for index, form in enumerate(others, 1):
            if form != first:
                raise MismatchError(
                    f"source 0 gives {first}, but source {index} gives {form}; give each an "
                    "`arrays` dict with the same keys in the same order, or cast with dtype="
                )

    def _normalize_together(self, mode: str) -> None:
        """Sources may name their arrays differently, so arrays pair up by their places."""
        for feeds in zip(*map(feeds_of, self._sources), strict=True):
            factors: list[dict[str, Factors]] = [{} for _ in feeds]
            arrays = [activation_arrays(feed._source.info) for feed in feeds]
            for names in zip(*arrays, strict=True):
                parts = [
                    default_moments(feed._source, feed._opened.store, name)
                    for feed, name in zip(feeds, names, strict=True)
                ]
                together = Factors.from_moments(blend.pooled(parts, self.counts), mode)
                for own, name in zip(factors, names, strict=True):
                    own[name] = together
            for feed, own in zip(feeds, factors, strict=True):
                feed._use(feed._source, own)

    @torch.inference_mode(False)
    def _batch_at(self, position: Position) -> Any:
        step = self._step_at(position)
        batch = self._joined([s._batch_at(s._position_of(step)) for s in self._sources])
        for key in self._id_keys:
            batch[key] = self._ids.clone()
        return batch

    def _joined(self, parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], dict):
            return {key: self._joined([part[key] for part in parts]) for key in parts[0]}
        return blend.interleave(parts, self._places)

    def _saved_at(self, position: Position) -> dict[str, Any]:
        step = self._step_at(position)
        states = [source._saved_at(source._position_of(step)) for source in self._sources]
        return {**self._header(), "step": step, "counts": list(self.counts), "sources": states}

    def _restorer(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        step, counts, states = self._read_state(state_dict, "step", "counts", "sources")
        step = whole_number("the state's step", step, 0)
        if counts != list(self.counts):
            raise MismatchError(
                f"the state was saved with counts {counts!r}, but this mixture has "
                f"{list(self.counts)}; give the same sources, weights and batch_size"
            )
        restore_sources = self._members_restorer(
            [f"source {i}" for i in range(len(counts))], states
        )

        def restore() -> None:
            restore_sources()
            self._position = self._position_of(step)

        return restore


def _form(batch: Any) -> str:
    """The keys, types and row shapes of a batch."""
    if isinstance(batch, dict):
        return "{" + ", ".join(f"{key!r}: {_form(value)}" for key, value in batch.items()) + "}"
    return f"{str(batch.dtype).removeprefix('torch.')} {list(batch.shape[1:])}"
