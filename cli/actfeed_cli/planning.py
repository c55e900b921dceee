"""The facts and the picture that `actfeed plan` shows."""

import dataclasses
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from actfeed_proto.errors import InvalidArgumentError, StorageError
from actfeed_server.engine.catalog import Lineage, Snapshot
from actfeed_server.engine.estimate import estimate
from actfeed_server.engine.feeds import resolve_feed
from actfeed_server.engine.pinned import pin_store
from actfeed_server.engine.spec import FeedSpec
from actfeed_server.engine.uploads import Uploads
from actfeed_server.memory.budget import Budget
from actfeed_server.memory.results import Progress, ResultCache
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.base.extras import import_extra
from actfeed_storage.order.mixing import Mixing, distinct_by_window, spread, stretch_mixing
from actfeed_storage.order.rows import RowOrder
from actfeed_storage.order.shuffle import Shuffle, shuffle_to_fields
from actfeed_storage.read.opening import open_store
from actfeed_storage.read.take import chunk_groups, take

_DOCUMENT_WINDOWS, _DOCUMENT_BATCHES = 8, 2  # Each row of these batches costs a small read.
_READ_BYTES = 4 << 20
_PLOT_STEPS, _PLOT_ROWS = 200, 100


@dataclasses.dataclass
class _Command:
    """The engine's caller. Nobody leaves it but by Ctrl-C."""

    stack: ExitStack
    show_progress: Progress

    def progress(self, *counts: Any) -> None:
        self.show_progress(*counts)

    def check_open(self) -> None:
        pass

    def miss_writer(self, who: str) -> None:
        pass


class Plan:
    """A feed opened as a daemon with `memory` bytes would open it, for the length of `stack`."""

    def __init__(self, spec: FeedSpec, memory: int, stack: ExitStack, progress: Progress) -> None:
        self._budget = budget = Budget(memory)
        results = ResultCache(budget, budget.reserve)
        pinned = pin_store(Snapshot(open_store(spec.store), Lineage()), spec)
        uploads, caller = Uploads(results, budget.reserve), _Command(stack, progress)
        self._feed = resolve_feed(pinned, spec, results, uploads, caller)
        self._order = self._order_under(self._feed.spec.shuffle)

    def facts(self, documents: str | None, ranks: int) -> dict[str, Any]:
        feed, order = self._feed, self._order
        mixing = {"stretches": stretch_mixing(order, feed.typical_rows)}
        if documents is not None:
            mixing["documents"] = self._document_mixing(documents)
        cost = estimate(feed, self._budget, ranks)
        fields = ("mode", "window_rows", "block_rows", "lanes")
        return {
            "arrays": [name for output in feed.spec.outputs for name in output.arrays],
            "store_rows": feed.pinned.rows,
            "rows": order.count,
            "batch_size": order.batch_size,
            "steps": order.count // order.batch_size,
            "shuffle": dict(zip(fields, shuffle_to_fields(feed.spec.shuffle), strict=True)),
            "ranks": ranks,
            "memory": self._budget.limit,
            **dataclasses.asdict(cost),
            "mixing": {unit: counts._asdict() for unit, counts in mixing.items()},
            "advice": feed.advice(),
        }

    def plot(self, path: Path) -> None:
        """Draw some rows of some steps, spread over the first epoch."""
        figures = import_extra("matplotlib.figure", "plot")
        order = self._order
        figure = figures.Figure(figsize=(8, 5), dpi=150, layout="constrained")
        kinds = figure.canvas.get_supported_filetypes()
        if path.suffix[1:].lower() not in kinds:
            raise InvalidArgumentError(
                f"cannot tell a picture's type from {path.name!r}; end it in .png, .svg or .pdf"
            )
        steps = spread(order.count // order.batch_size, _PLOT_STEPS)
        places = spread(order.batch_size, _PLOT_ROWS)
        ids = [order.batches(0, step, step + 1).ids[places] for step in steps.tolist()]
        axes = figure.add_subplot(xlabel="step", ylabel="row id")
        axes.plot(steps.repeat(len(places)), np.concatenate(ids), ".", markersize=1.5)
        axes.set_title(
            f"shuffle={self._feed.spec.shuffle!r}, {len(places)} rows of each step shown"
        )
        try:
            figure.savefig(path)
        except OSError as error:
            raise StorageError(f"cannot write {path} ({error}); choose another file") from error

    def _order_under(self, shuffle: Shuffle) -> RowOrder:
        feed, spec = self._feed, self._feed.spec
        if spec.batch_size > feed.order.count:
            raise InvalidArgumentError(
                f"--batch-size ({spec.batch_size}) is larger than the {feed.order.count:,} rows "
                "that are selected; lower it or widen the subset"
            )
        return RowOrder(
            feed.selection,
            feed.pinned.rows,
            spec.seed,
            shuffle,
            spec.batch_size,
            weights=feed.weights,
        )

    def _document_mixing(self, column: str) -> Mixing:
        reader = self._feed.pinned.store.reader(column)
        if reader.info.row_shape:
            raise InvalidArgumentError(
                f"--documents needs a column with one value a row, but {column!r} has rows of "
                f"shape {list(reader.info.row_shape)}; name one such as 'doc'"
            )
        info = reader.info
        most = max(1, _READ_BYTES // info.chunk_bytes)
        scratch = np.empty(most * info.chunk_bytes, np.uint8)

        def document_of(ids: Ids) -> Ids:
            values, places = np.empty((len(ids), info.row_bytes), np.uint8), np.argsort(ids)
            for part in chunk_groups(ids[places], info.chunk_rows, most):
                take(reader, ids[places[part]], values, places[part], scratch)
            return info.from_bytes(values)

        counts, exact = (
            distinct_by_window(order, document_of, _DOCUMENT_WINDOWS, _DOCUMENT_BATCHES)
            for order in (self._order, self._order_under("global"))
        )
        return Mixing(float(np.mean(counts)), min(counts), exact[0])
