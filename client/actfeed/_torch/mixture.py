"""`actfeed.Mixture`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from actfeed._core.members import Member
from actfeed._core.mix import MixSource, open_mix
from actfeed._core.source import closed_on_error
from actfeed._core.steps import source_of
from actfeed._torch.dataset import Dataset
from actfeed._torch.factors import tensor_factors
from actfeed._torch.joining import Joiner
from actfeed._torch.opening import TensorOpener


class Mixture(Dataset[MixSource]):
    """Stores or subsets mixed by weight, with the same number of rows from each in every batch.

    Step `t` holds step `t` of each source, which goes through its own epochs at its own pace. An
    epoch of the mixture is as long as the shortest of those, and has no partial batch. It
    iterates, seeks and saves as a `Feed` does.

    Args:
        sources: For each, a feed's `source`, or a dict of `Feed`'s arguments for that source.
            A dict whose "source" is itself a dict opens those stores as `Aligned`, and may have
            its `match`.
        weights: Each source's share of a batch. Only the ratios matter.
        batch_size: Rows, or items, in a step, over all sources and ranks.
        seed: Picks the order. Each source gets a seed of its own from it.
        **options: `Feed`'s arguments, for every source. `arrays` may list "source_id", the place in
            `sources` of each row, or of each item. `normalize` scales all sources alike, by the
            mixture's moments.

    Attributes:
        counts: The rows, or items, from each source in a step, over all ranks.
    """

    def __init__(
        self,
        sources: Sequence[Member],
        *,
        weights: Sequence[float],
        batch_size: int = 4096,
        seed: int = 0,
        **options: Any,
    ) -> None:
        opener = TensorOpener(options, defer_maps=True)
        share = opener.ranks.share
        source = open_mix(opener, share, sources, opener.shared, weights, batch_size, seed)
        with closed_on_error() as stack:
            stack.callback(source.close)
            joiner = Joiner(source, opener.device, opener.deferred_maps)
        super().__init__(replace(source.map(joiner), kind=type(self).__name__), opener)
        self.counts = source.counts

    @property
    def factors(self) -> Mapping[str, Any]:
        """What `normalize` does to every source, under the first one's array names."""
        return dict(tensor_factors(self._reader.source.members[0].factors))

    @torch.inference_mode(False)
    def row_ids(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The source id and the row id of each row of a step, over all ranks."""
        sources, rows = source_of(self).row_ids(step)
        return torch.from_numpy(sources), torch.from_numpy(rows)

    def stats(self) -> list[Any]:
        """Each source's `stats`."""
        return [member.stats() for member in self._reader.source.members]
