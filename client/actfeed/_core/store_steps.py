"""What `Feed` and `NumpyFeed` share: the steps of one store."""

from actfeed._core.steps import Steps, source_of
from actfeed._core.store import Stats, StoreSource
from actfeed_storage.derived.moments import Moments
from actfeed_storage.order.shuffle import Shuffle


class StoreSteps(Steps[StoreSource]):
    @property
    def num_rows(self) -> int:
        """The selected rows: those in one epoch, over all ranks."""
        return self._reader.source.rows

    @property
    def shuffle(self) -> Shuffle:
        """The shuffle in use: False, "global", or a `Window` with every field set."""
        return self._reader.source.shuffle

    def moments(self, array: str | None = None, *, sample: int | None = None) -> Moments:
        """The mean, variance and norms of an array's selected rows, as stored.

        Unless they are cached, this reads all those rows, or a fixed `sample` of that many.
        """
        return source_of(self).moments(array, sample)

    def stats(self) -> Stats:
        """What this rank has received, and how long it waited for it."""
        return self._reader.source.stats()
