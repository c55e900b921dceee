"""Writes the rows of appends, of which a quantised store's first must wait for its centres."""

from collections.abc import Mapping
from concurrent.futures import Future

from actfeed_storage.base.dtypes import Array
from actfeed_storage.write.centring import Batch, centre_rows, with_centres
from actfeed_storage.write.committer import Committer
from actfeed_storage.write.shards import Part, ShardWriter
from actfeed_storage.write.sink import Sink


class RowWriter:
    """For a store that is laid out. The rows' moments go into the committer's sums."""

    def __init__(self, sink: Sink, committer: Committer) -> None:
        self._sink = sink
        self._committer = committer
        self._shards: ShardWriter | None = None
        self._held: list[Batch] = []

    @property
    def is_waiting(self) -> bool:
        """If so, sealing would take the centres from fewer rows than they should have."""
        return bool(self._held)

    @property
    def has_rows(self) -> bool:
        return self.is_waiting or bool(self._shards and self._shards.has_rows)

    def write(self, start: int, arrays: Mapping[str, Array]) -> None:
        """Add checked rows, which are not needed afterwards."""
        if not (count := len(next(iter(arrays.values())))):
            return
        if not self._shards and start + count < centre_rows(self._committer.manifest):
            self._held.append({name: values.copy() for name, values in arrays.items()})
        else:
            self._started(arrays).write(start, arrays, self._committer.sums)

    def seal(self) -> Future[Part]:
        return self._started().seal()

    def close(self) -> None:
        if self._shards:
            self._shards.close()

    def _started(self, *coming: Batch) -> ShardWriter:
        if not self._shards:
            committer, held, row = self._committer, self._held, 0
            manifest = with_centres(self._sink, committer.manifest, [*held, *coming])
            committer.manifest, self._held = manifest, []
            self._shards = ShardWriter(self._sink, manifest, manifest.arrays.values())
            for batch in held:
                self._shards.write(row, batch, committer.sums)
                row += len(next(iter(batch.values())))
        return self._shards
