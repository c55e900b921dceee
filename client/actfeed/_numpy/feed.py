"""`actfeed.NumpyFeed`."""

import os
import sys
from typing import Any

from actfeed._core.factors import NumpyFactors
from actfeed._core.ranks import resolve_ranks
from actfeed._core.run import this_run
from actfeed._core.source import Ranks
from actfeed._core.steps import source_of
from actfeed._core.store import open_source, require_known
from actfeed._core.store_steps import StoreSteps
from actfeed._numpy.delivery import Delivery
from actfeed_storage.base.dtypes import Ids


class NumpyFeed(StoreSteps):
    """A `Feed` whose batches are NumPy arrays, for JAX or any program that does without torch.

    It gives the same rows as a `Feed` with the same arguments, and either loads the other's state.
    bfloat16 and float8 are the types of `ml_dtypes`, which JAX uses too. With `unit="items"`, a
    batch is a pair: the rows, and the length of each item.

    Args:
        source: The store's name on `server`; without one, its path or URL.
        rank: This process's place among those that share each batch.
        world_size: How many share it. Both come from `jax.distributed` or torch.distributed by
            default, whichever has been initialised.
        drop_last: Leave the partial batch out of `for x in feed`.
        restart: Make every `for x in feed` the whole first epoch, as validation wants.
        **options: `Feed`'s arguments, but for `device`, `group` and `neighbor_maps`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        restart: bool = False,
        **options: Any,
    ) -> None:
        require_known("NumpyFeed", options)
        jax = sys.modules.get("jax")
        if jax and jax.distributed.is_initialized() and rank is None:
            world_size = jax.process_count() if world_size is None else world_size
            rank = jax.process_index() if world_size == jax.process_count() else None
        rank, world_size = resolve_ranks(rank, world_size, None, "jax.distributed.initialize")
        ranks = Ranks(rank, world_size, this_run(world_size))
        opened = open_source(ranks, ranks.share, source, **options)
        super().__init__(opened.map(Delivery), ranks, drop_last, restart)

    @property
    def factors(self) -> dict[str, NumpyFactors]:
        """What `normalize` does to each array, to fold into an SAE or give to another feed."""
        return {name: NumpyFactors.of(each) for name, each in self._reader.source.factors.items()}

    def row_ids(self, step: int) -> Ids:
        """The row ids of a step, over all ranks. Nothing is read, and the feed does not move."""
        return source_of(self).row_ids(step)

    def gather(self, row_ids: Any) -> Any:
        """These rows of the store, in this order, in the form of a batch of rows."""
        return source_of(self).gather(row_ids)
