"""How many chunks lie under a feed's rows, expected from a sample so that no store is too large."""

from functools import cached_property

import numpy as np

from actfeed_server.engine.choice import ROW_PLAN_BYTES, is_sparse
from actfeed_server.engine.feeds import ResolvedFeed
from actfeed_server.engine.segment import selection_wants
from actfeed_server.memory.pool import chunk_cost
from actfeed_storage.order.mixing import sample_rows
from actfeed_storage.order.selection import Prefix
from actfeed_storage.order.shuffle import Window, resolved_fields
from actfeed_storage.read.chunks import ChunkReader

_BLOCKS_IN_CHUNK = 64  # Of a chunk that holds more, this many stand for the rest.
_KEPT_ANSWERS = 64


class Coverage:
    """`rows` and `among` mean a random `rows` rows of a stretch of `among` rows of an epoch."""

    def __init__(self, feed: ResolvedFeed) -> None:
        self._feed = feed

    def selection_bytes(self, listed_rows: int) -> int | None:
        """What holding every selected row takes, if that is much less than their chunks do."""
        return self._packed_bytes and self._packed_bytes + listed_rows * ROW_PLAN_BYTES

    def cached_bytes(self, rows: float, among: float) -> float:
        """The memory that holds the chunks under them."""
        return sum(c.under(rows, among) * chunk_cost(reader.info) for reader, c in self._arrays)

    def read_bytes(self, rows: float, among: float) -> float:
        """What reading each of those chunks once takes from storage."""
        return sum(c.under(rows, among) * reader.read_bytes for reader, c in self._arrays)

    @cached_property
    def _arrays(self) -> list[tuple[ChunkReader, "_Chunks"]]:
        readers = self._feed.pinned.readers.values()
        sizes = {reader.info.chunk_rows for reader in readers}
        chunks = {size: _Chunks(self._feed, size) for size in sizes}
        return [(reader, chunks[reader.info.chunk_rows]) for reader in readers]

    @cached_property
    def _packed_bytes(self) -> int | None:
        selection = self._feed.selection
        if isinstance(selection, Prefix) or self._feed.spec.follow:
            return None
        packed = sum(want.nbytes for want in selection_wants(self._feed.pinned, selection))
        chunks = self.cached_bytes(selection.count, selection.count)
        return packed if is_sparse(packed, chunks) else None


class _Chunks:
    """The chunks of one size that hold selected rows."""

    def __init__(self, feed: ResolvedFeed, size: int) -> None:
        selection, shuffle = feed.selection, feed.spec.shuffle
        self._count, self._shuffled = selection.count, bool(shuffle)
        block = resolved_fields(shuffle)[1] if isinstance(shuffle, Window) else size
        sampled, hits = np.unique(sample_rows(selection) // size, return_counts=True)
        starts = sampled[:, None] * size
        spanned = (starts + size - 1) // block - starts // block + 1
        cuts = (starts // block + np.arange(min(spanned.max(), _BLOCKS_IN_CHUNK) + 1)) * block
        if spanned.max() > _BLOCKS_IN_CHUNK:
            cuts = starts + np.arange(_BLOCKS_IN_CHUNK + 1) * size // _BLOCKS_IN_CHUNK
        ranks = selection.rank(cuts.clip(starts, starts + size).ravel()).reshape(cuts.shape)
        self._repeats = np.maximum(1, spanned / _BLOCKS_IN_CHUNK)
        self._block_rows = np.diff(ranks) / self._repeats
        # The sample is of rows, so it finds a chunk in proportion to the rows that it holds.
        self._weights = self._count * hits / hits.sum() / (ranks[:, -1] - ranks[:, 0])
        self._answers: dict[tuple[float, float], float] = {}

    def under(self, rows: float, among: float) -> float:
        """Every segment asks one of the same few questions, so the answers are kept."""
        if (answer := self._answers.get((rows, among))) is None:
            if len(self._answers) >= _KEPT_ANSWERS:
                self._answers.clear()
            answer = self._answers[rows, among] = self._expected(rows, among)
        return answer

    def _expected(self, rows: float, among: float) -> float:
        if not self._shuffled:
            total = float(self._weights.sum())
            return min(total, rows, total * (rows - 1) / self._count + 1)
        # The stretch is a random choice of blocks, and the rows are a random choice of its rows.
        drawn = min(1, among / self._count) * (1 - max(0, 1 - rows / among) ** self._block_rows)
        missed = np.prod(1 - drawn, axis=1) ** self._repeats[:, 0]
        return float(((1 - missed) * self._weights).sum())
