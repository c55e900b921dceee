"""`actfeed.Aligned`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from actfeed._core.members import Member
from actfeed._core.steps import source_of
from actfeed._core.store import Stats
from actfeed._core.zip import ZipSource, open_zip
from actfeed._torch.dataset import Dataset
from actfeed._torch.device import hand_over
from actfeed._torch.factors import Factors, tensor_factors
from actfeed._torch.opening import TensorOpener
from actfeed_storage.order.shuffle import Shuffle


class Aligned(Dataset[ZipSource]):
    """Stores whose rows belong to the same tokens, read together under one order.

    A batch is a dict that holds each store's batch under its key. It iterates, seeks and saves
    as a `Feed` does.

    Args:
        stores: For each key, a feed's `source`, or a dict of `Feed`'s arguments for that store.
        match: The column, or columns, that must be equal in every row of all the stores. They
            are compared in full on opening, as are the lengths of items if those are the unit.
            None takes the alignment on trust.
        batch_size: Rows, or items, in a step, over all ranks.
        **options: `Feed`'s arguments, for every store.
    """

    def __init__(
        self,
        stores: Mapping[str, Member],
        *,
        match: str | Sequence[str] | None = "token",
        batch_size: int = 4096,
        **options: Any,
    ) -> None:
        opener = TensorOpener({**options, "batch_size": batch_size})
        source = open_zip(opener, opener.ranks.share, stores, opener.shared, match)
        super().__init__(replace(source, kind=type(self).__name__), opener)

    @property
    def num_rows(self) -> int:
        """The selected rows: those in one epoch, over all ranks."""
        return self._reader.source.stores[0].rows

    @property
    def shuffle(self) -> Shuffle:
        """The shuffle in use, which the first store resolves."""
        return self._reader.source.stores[0].shuffle

    @property
    def factors(self) -> dict[str, dict[str, Factors]]:
        """Each store's `Feed.factors`."""
        return dict(tensor_factors(self._reader.source.factors))

    @torch.inference_mode(False)
    def row_ids(self, step: int) -> torch.Tensor:
        """The row ids of a step, over all ranks, which are the same in every store."""
        return torch.from_numpy(source_of(self).stores[0].row_ids(step))

    @torch.inference_mode(False)
    def gather(self, row_ids: Any) -> dict[str, Any]:
        """These rows of every store, in the form of a batch."""
        return dict(hand_over(self._device, source_of(self).gather(row_ids)))

    def stats(self) -> dict[str, Stats]:
        """Each store's `Feed.stats`."""
        return self._reader.source.stats()
