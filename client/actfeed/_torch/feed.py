"""`actfeed.Feed`."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from actfeed._core.request import Arrays
from actfeed._core.steps import source_of
from actfeed._core.store import StoreSource
from actfeed._core.store_steps import StoreSteps
from actfeed._remote.credentials import TLS
from actfeed._torch.dataset import Dataset
from actfeed._torch.device import hand_over
from actfeed._torch.factors import Factors, tensor_factors
from actfeed._torch.opening import TensorOpener
from actfeed_storage.order.shuffle import Shuffle


class Feed(Dataset[StoreSource], StoreSteps):
    """A prefetched stream of shuffled batches from a store.

    The rows of a step depend only on the store, the selection, `weights`, `seed`, `shuffle`,
    `batch_size` and the step's number. Everything else changes only the speed. A batch belongs to
    the caller, who may keep it or change it in place. One thread at a time may use a feed.

    Args:
        source: The store's name on `server`; without one, its path or URL.
        server: A daemon's address, or a list of replicas. None starts a private daemon.
        memory: The private daemon's budget, in bytes or as text such as "2GiB".
        arrays: A name gives a tensor, a list gives a dict of tensors, and `{"x": [names]}` stacks
            arrays as `[B, L, d]`, as does a glob such as "h.*.mlp". None is the store's only
            activation array. "row_id" is always there.
        batch_size: Rows in a step, over all ranks.
        seed: Picks the order.
        shuffle: True, False, "global" or a `Window`.
        subset: A boolean mask, integer ids, or the name of a stored subset.
        where: A filter over the store's columns, such as "position > 0 and norm < 500".
        weights: A column's name, or one number for each row of the store. Each epoch then draws
            as many rows as are selected, in proportion to these.
        store_rows: Use only this prefix of the store.
        drop_last: Leave the partial batch out of `for x in feed`.
        restart: Make every `for x in feed` the whole first epoch, as validation wants.
        rank: This process's place among those that share each batch.
        world_size: How many share it. Both come from torch.distributed by default.
        group: The process group to take them from, such as the data-parallel one.
        prefetch: Batches to keep ready. 0 fetches each on demand.
        device: Where to put batches, ahead of time.
        dtype: The type to cast activations to.
        normalize: "unit_mean_squared_norm", "mean_norm_sqrt_d", "standardize", a dict with one
            of those or None for each key of the batch, or another feed's `factors`.
        transport: "shm" for shared memory, "tcp" for plain TCP, "grpc" for messages, or "auto".
        timeout: Seconds without progress, retries included, before an error. By default a daemon
            that is not there is an error at once, and one that goes away gets two minutes.
        unit: "items" shuffles whole sequences or voxel grids, and counts them in `batch_size`.
        neighbor_maps: For voxel grids, arguments of `sparse.neighbor_map` to run ahead of time.
        name: The run's label in the daemon's metrics.
        token: A bearer token for the daemon. By default, the variable ACTFEED_TOKEN.
        tls: True, or an `actfeed.TLS`, to connect over TLS.
        follow: Read the store while it is written, a span at a time.
        span_rows: Stored rows in a span. More mix better, and take longer to arrive.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        server: str | Sequence[str] | None = None,
        memory: int | str | None = None,
        arrays: Arrays = None,
        batch_size: int = 4096,
        seed: int = 0,
        shuffle: Shuffle = True,
        subset: Any = None,
        where: str | None = None,
        weights: Any = None,
        store_rows: int | None = None,
        drop_last: bool = False,
        restart: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        prefetch: int = 4,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | str | None = None,
        normalize: str | Mapping[str, str | None] | Mapping[str, Factors] | None = None,
        transport: Literal["auto", "shm", "tcp", "grpc"] = "auto",
        timeout: float | None = None,
        unit: Literal["rows", "items"] = "rows",
        neighbor_maps: Sequence[Mapping[str, Any]] = (),
        name: str | None = None,
        token: str | None = None,
        tls: bool | TLS | None = None,
        follow: bool = False,
        span_rows: int | None = None,
    ) -> None:
        given = locals()
        opener = TensorOpener({name: given[name] for name in inspect.signature(Feed).parameters})
        super().__init__(opener(opener.shared, opener.ranks.share), opener)

    @property
    def factors(self) -> dict[str, Factors]:
        """What `normalize` does to each array, to fold into an SAE or give to another feed."""
        return dict(tensor_factors(self._reader.source.factors))

    @torch.inference_mode(False)
    def row_ids(self, step: int) -> torch.Tensor:
        """The row ids of a step, over all ranks. Nothing is read, and the feed does not move."""
        return torch.from_numpy(source_of(self).row_ids(step))

    @torch.inference_mode(False)
    def gather(self, row_ids: Any) -> Any:
        """These rows of the store, in this order, in the form of a batch of rows."""
        return hand_over(self._device, source_of(self).gather(row_ids))
