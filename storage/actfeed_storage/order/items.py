"""The order of a feed that shuffles items: a row order over items, opened out into their rows."""

import numpy as np

from actfeed_storage.base.dtypes import Ids
from actfeed_storage.order.rows import WHOLE, Batches, RowOrder, Share
from actfeed_storage.order.runs import expand_runs
from actfeed_storage.order.selection import Selection
from actfeed_storage.order.shuffle import Shuffle, Window, resolved_fields

_PIECE = 1 << 18


class Items:
    """Item `i` is rows `ends[i - 1]` to `ends[i]`, less those that are not in `kept`."""

    def __init__(self, ends: Ids, kept: Selection) -> None:
        self._ends = ends
        self._kept = kept
        self.count = len(ends)
        self.stored_rows = int(ends[-1])

    def runs(self, items: Ids) -> tuple[Ids, Ids]:
        """Each item's first rank among the kept rows, and its number of them."""
        first = self._kept.rank(np.where(items > 0, self._ends[items - 1], 0))
        return first, self._kept.rank(self._ends[items]) - first

    def rows(self, first: Ids, lengths: Ids) -> Ids:
        return self._kept.select(expand_runs(first, lengths))

    def count_rows(self, selection: Selection) -> int:
        """The rows in an epoch of these items."""
        pieces = (
            np.arange(start, min(selection.count, start + _PIECE))
            for start in range(0, selection.count, _PIECE)
        )
        return sum(int(self.runs(selection.select(ranks))[1].sum()) for ranks in pieces)


class ItemOrder:
    """As `RowOrder`, but `selection` and `batch_size` count items. A `Window` still counts rows."""

    def __init__(
        self,
        items: Items,
        selection: Selection,
        selected_rows: int,
        seed: int,
        shuffle: Shuffle,
        batch_size: int,
        carried: int = 0,
    ) -> None:
        self._items = items
        self._selected_rows = selected_rows
        if isinstance(shuffle, Window):
            rows, block_rows, lanes = resolved_fields(shuffle)
            shuffle = Window(
                rows=max(1, rows * selection.count // max(1, selected_rows)),
                block_rows=max(1, block_rows * items.count // max(1, items.stored_rows)),
                lanes=lanes,
            )
        self._order = order = RowOrder(selection, items.count, seed, shuffle, batch_size, carried)
        self.count, self.batch_size = order.count, order.batch_size
        self.batch_count, self.nbytes = order.batch_count, order.nbytes
        self.windows, self.window_batches = order.windows, order.window_batches
        self.prepare = order.prepare

    def window_end(self, batch: int) -> int:
        return self._order.window_end(batch)

    def size_of(self, batch: int) -> int:
        return self._order.size_of(batch)

    def batch_rows(self, share: Share = WHOLE) -> int:
        return -(-self._order.batch_rows(share) * self._selected_rows // self.count)

    def batches(
        self, epoch: int, first: int, stop: int, share: Share = WHOLE, max_rows: int | None = None
    ) -> Batches:
        chosen = self._order.batches(epoch, first, stop, share, max_rows)
        starts, lengths = self._items.runs(chosen.ids)
        ends = np.concatenate([[0], np.cumsum(lengths)])[chosen.ends]
        count = len(chosen)
        if max_rows is not None:
            count = max(1, int(np.searchsorted(ends, max_rows, "right")) - 1)
        taken = chosen.ends[count]
        return Batches(
            self._items.rows(starts[:taken], lengths[:taken]),
            ends[: count + 1],
            lengths[:taken],
            chosen.ends[: count + 1],
        )


Order = RowOrder | ItemOrder
