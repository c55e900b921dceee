"""`actfeed.TensorBuffer`."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from actfeed._core.arrays import to_numpy
from actfeed._core.epochs import Epoch
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.arguments import whole_number
from actfeed_storage.order.selection import user_ids


class TensorBuffer:
    """Shuffled batches from a tensor that is already in RAM or on a GPU.

    It keeps no position. Each batch is one gather: neither `data` nor its subset is ever copied.

    Args:
        data: Rows on the first axis.
        batch_size: Rows in a batch.
        subset_indices: A boolean mask or integer row ids. A repeated id is served again.
        seed: With None, shuffles follow `torch.manual_seed`.
    """

    def __init__(
        self,
        data: torch.Tensor,
        batch_size: int = 4096,
        subset_indices: Any = None,
        *,
        seed: int | None = None,
    ) -> None:
        if not isinstance(data, torch.Tensor) or data.ndim == 0:
            raise InvalidArgumentError(
                "data must be a tensor with rows on its first axis; use torch.as_tensor"
            )
        self._data = data
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._ids = None
        if subset_indices is not None:
            ids = user_ids(to_numpy(subset_indices, "subset_indices"), len(data))
            self._ids = torch.from_numpy(ids).to(data.device)
        if not self.num_rows:
            raise InvalidArgumentError(
                "the selection is empty; give some rows, or widen the subset"
            )
        self._generator = None
        if seed is not None:
            seed = whole_number("seed", seed, -(1 << 63), (1 << 64) - 1)
            self._generator = torch.Generator().manual_seed(seed)

    @property
    def num_rows(self) -> int:
        """The selected rows."""
        return len(self._data if self._ids is None else self._ids)

    def __len__(self) -> int:
        """The batches in an epoch, with the partial one."""
        return -(-self.num_rows // self._batch_size)

    def __iter__(self) -> Iterator[torch.Tensor]:
        """A freshly shuffled epoch, with its partial batch."""
        return self._epoch(self.num_rows)

    def iter_steps(self, n_steps: int) -> Iterator[torch.Tensor]:
        """Exactly `n_steps` full batches from a fresh shuffle, reshuffled at each epoch."""
        Epoch(self.num_rows, self._batch_size).require_full_batch()
        rows = self.num_rows - self.num_rows % self._batch_size
        batches = itertools.chain.from_iterable(map(self._epoch, itertools.repeat(rows)))
        return itertools.islice(batches, whole_number("n_steps", n_steps, 0))

    def _epoch(self, rows: int) -> Iterator[torch.Tensor]:
        # An order made in inference mode could not index the data once the caller has left it.
        with torch.inference_mode(False):
            order = torch.randperm(self.num_rows, generator=self._generator, device="cpu")
            order = order[:rows].to(self._data.device)
        for start in range(0, rows, self._batch_size):
            places = order[start : start + self._batch_size]
            ids = places if self._ids is None else self._ids[places]
            # index_select is the faster, but copies all of a strided tensor first.
            yield self._data.index_select(0, ids) if self._data.is_contiguous() else self._data[ids]
