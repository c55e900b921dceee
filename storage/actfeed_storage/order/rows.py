"""The order of a feed that shuffles rows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from actfeed_storage.base.dtypes import Ids
from actfeed_storage.order import ORDER_VERSION
from actfeed_storage.order.blocks import BlockSequence, block_sequence, sequence_bytes
from actfeed_storage.order.permutation import Permutation, derive_key
from actfeed_storage.order.runs import expand_runs
from actfeed_storage.order.selection import Selection
from actfeed_storage.order.shuffle import Shuffle, Window, resolved_fields
from actfeed_storage.order.weights import Draws, Weights, visit_bytes, visit_sequence

_ROWS, _BLOCKS, _WINDOW, _DRAWS = range(4)  # What a key is for.


class Position(NamedTuple):
    """A batch of an epoch. The partial batch, if there is one, is the epoch's last."""

    epoch: int
    batch: int

    def advanced(self, batches: int, batch_count: int) -> "Position":
        epochs, batch = divmod(self.batch + batches, batch_count)
        return Position(self.epoch + epochs, batch)


class Share(NamedTuple):
    """Entries `start * m // parts` to `stop * m // parts` of each batch of `m`.

    Rank `r` of `W` is `Share(r, r + 1, W)`.
    """

    start: int = 0
    stop: int = 1
    parts: int = 1

    def of(self, size: int) -> range:
        return range(self.start * size // self.parts, self.stop * size // self.parts)


WHOLE = Share()


@dataclass(frozen=True)
class Batches:
    """Consecutive batches of one epoch. Batch `i` is `ids[ends[i] : ends[i + 1]]`."""

    ids: Ids
    ends: Ids
    item_rows: Ids | None = None
    """For a feed of items, the rows in each, batch after batch."""
    item_ends: Ids | None = None

    def __len__(self) -> int:
        return len(self.ends) - 1


class Listable(Protocol):
    """Batches up to `batch_count` that can be listed now."""

    @property
    def batch_count(self) -> int: ...

    def batch_rows(self, share: Share = WHOLE) -> int: ...

    def window_end(self, batch: int) -> int: ...

    def batches(
        self, epoch: int, first: int, stop: int, share: Share = WHOLE, max_rows: int | None = None
    ) -> Batches: ...


class OrderSizes(Protocol):
    """What is known of an order without listing any of it."""

    @property
    def count(self) -> int: ...

    @property
    def batch_size(self) -> int: ...

    @property
    def batch_count(self) -> int: ...

    @property
    def window_batches(self) -> int: ...

    def batch_rows(self, share: Share = WHOLE) -> int: ...

    def window_end(self, batch: int) -> int: ...

    def size_of(self, batch: int) -> int:
        """Its rows or items, over all ranks."""


class Windows(NamedTuple):
    """Batches dealt evenly to `number` windows. A global shuffle has one."""

    batch_count: int
    number: int

    @property
    def most_batches(self) -> int:
        return -(-self.batch_count // self.number)

    def start(self, window: int) -> int:
        return window * self.batch_count // self.number

    def of(self, batch: int) -> int:
        return ((batch + 1) * self.number - 1) // self.batch_count

    def end(self, batch: int) -> int:
        """The first batch of the next window."""
        return self.start(self.of(batch) + 1)


class RowOrder:
    """An epoch is cut into `batch_count` batches; the last is partial if the rows run out.

    `total` is the store's pinned row count, and `shuffle` is resolved. The first batch is short
    by `carried` rows, which an earlier span gives it. With `weights`, which are those of
    `selection`, each epoch draws its rows anew.
    """

    def __init__(
        self,
        selection: Selection,
        total: int,
        seed: int,
        shuffle: Shuffle,
        batch_size: int,
        carried: int = 0,
        weights: Weights | None = None,
    ) -> None:
        self.count = selection.count
        self.batch_size = batch_size
        self.batch_count = -(-(carried + self.count) // batch_size)
        self._carried = carried
        self._selection = selection
        self._weights = weights
        self._total = total
        self._shuffle = shuffle
        self._key = functools.partial(derive_key, ORDER_VERSION, seed)
        self._sequence: tuple[int, BlockSequence] | None = None
        self.nbytes = 0
        windows = 1 if shuffle else self.batch_count
        if isinstance(shuffle, Window):
            rows, block_rows, _ = resolved_fields(shuffle)
            # Windows end where batches do, so that no batch needs two of them in memory.
            windows = -(-self.batch_count // max(1, rows // batch_size))
            self.nbytes = (visit_bytes if weights else sequence_bytes)(selection, total, block_rows)
        self.windows = Windows(self.batch_count, windows)

    def batch_rows(self, share: Share = WHOLE) -> int:
        """The most rows in `share` of a batch. Rounding can give a partial batch the most."""
        return -(-min(self.batch_size, self.count) * (share.stop - share.start) // share.parts)

    @property
    def window_batches(self) -> int:
        return self.windows.most_batches

    def window_end(self, batch: int) -> int:
        return self.windows.end(batch)

    def size_of(self, batch: int) -> int:
        return min(self.batch_size, self.count - batch * self.batch_size)

    def rows_of(self, epoch: int) -> Selection:
        """The rows that an epoch holds."""
        return Draws(self._weights, self._key(epoch, _DRAWS)) if self._weights else self._selection

    def prepare(self, epoch: int, progress: Callable[[], None]) -> None:
        """Make now the pass over the subset that this epoch's first `batches` would make."""
        if isinstance(self._shuffle, Window):
            self._block_sequence(epoch, resolved_fields(self._shuffle)[1], progress)

    def batches(
        self, epoch: int, first: int, stop: int, share: Share = WHOLE, max_rows: int | None = None
    ) -> Batches:
        """`share` of batches `first` to `stop`, or of as many as fit `max_rows` (one at least)."""
        if max_rows is not None:
            stop = min(stop, first + max(1, max_rows // max(1, self.batch_rows(share))))
        edges = self._places(np.arange(first, stop + 1))
        starts, sizes = edges[:-1], np.diff(edges)
        full, last = share.of(int(sizes[0])), share.of(int(sizes[-1]))
        lows, counts = np.full(len(sizes), full.start), np.full(len(sizes), len(full))
        lows[-1], counts[-1] = last.start, len(last)
        ends = np.concatenate([[0], np.cumsum(counts)])
        if not isinstance(self._shuffle, Window):
            ranks = expand_runs(starts + lows, counts)
            if self._shuffle:
                ranks = Permutation(self.count, self._key(epoch, _ROWS))(ranks)
            return Batches(self.rows_of(epoch).select(ranks), ends)
        ids = np.empty(ends[-1], np.int64)
        windows = self.windows
        for window in range(windows.of(first), windows.of(stop - 1) + 1):
            some = slice(max(0, windows.start(window) - first), windows.start(window + 1) - first)
            cuts = _Cuts(starts[some], sizes[some], lows[some], counts[some], ends[:-1][some])
            self._fill_window(ids, self._shuffle, epoch, window, cuts)
        return Batches(ids, ends)

    def _fill_window(
        self, ids: Ids, shuffle: Window, epoch: int, window: int, cuts: "_Cuts"
    ) -> None:
        """Place `p` of the epoch is dealt to lane `p % lanes`; a batch lists its lanes in turn."""
        _, block_rows, lanes = resolved_fields(shuffle)
        sequence = self._block_sequence(epoch, block_rows)
        bounds = self._places(np.array([self.windows.start(window + n) for n in (0, 1)]))
        stretch = np.zeros_like(cuts.starts)  # Where the lane's rows begin in each batch.
        for lane in range(lanes):
            dealt = _dealt(cuts.starts, lane, lanes)
            length = _dealt(cuts.starts + cuts.sizes, lane, lanes) - dealt
            low = np.maximum(stretch, cuts.lows)
            wanted = np.maximum(0, np.minimum(stretch + length, cuts.lows + cuts.counts) - low)
            if len(some := np.flatnonzero(wanted)):
                begin, end = _dealt(bounds, lane, lanes).tolist()
                within = Permutation(end - begin, self._key(epoch, _WINDOW, window, lane))
                first = lane * (self.count // lanes) + min(lane, self.count % lanes) + begin
                starts, counts = (dealt - begin + low - stretch)[some], wanted[some]
                targets = (cuts.targets + low - cuts.lows)[some]
                if within.n <= 2 * counts.sum():  # Most of the lane is wanted: list all of it.
                    rows = sequence.stretch(first, first + within.n)
                    within.deal(rows, starts, counts, targets, ids)
                else:
                    places = within(expand_runs(starts, counts)) + first
                    ids[expand_runs(targets, counts)] = sequence.rows_at(places)
            stretch += length

    def _block_sequence(
        self, epoch: int, block_rows: int, progress: Callable[[], None] = lambda: None
    ) -> BlockSequence:
        cached = self._sequence
        if cached is None or cached[0] != epoch:
            rows = self.rows_of(epoch)
            settings = self._total, block_rows, self._key(epoch, _BLOCKS), progress
            if isinstance(rows, Draws):
                cached = epoch, visit_sequence(rows, *settings)
            else:
                cached = epoch, block_sequence(rows, *settings)
            self._sequence = cached
        return cached[1]

    def _places(self, batches: Ids) -> Ids:
        """Where in the epoch these batches begin."""
        return np.clip(batches * self.batch_size - self._carried, 0, self.count)


class _Cuts(NamedTuple):
    """For each batch: its place in the epoch and size, the part wanted, and where that goes."""

    starts: Ids
    sizes: Ids
    lows: Ids
    counts: Ids
    targets: Ids


def _dealt(places: Ids, lane: int, lanes: int) -> Ids:
    """How many places before each of these went to `lane`."""
    return (places - lane + lanes - 1) // lanes
