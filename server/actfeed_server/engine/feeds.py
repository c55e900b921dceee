"""From a `FeedSpec` to the rows that it selects and their order."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from actfeed_proto.errors import InvalidArgumentError, MismatchError
from actfeed_server.engine.pinned import PinnedStore, pin_identity
from actfeed_server.engine.spec import Caller, FeedSpec, OutputSpec
from actfeed_server.engine.uploads import Uploads
from actfeed_server.memory.results import Progress, ResultCache, T
from actfeed_storage.base.arguments import whole_number
from actfeed_storage.derived.subsets import load_subset, subset_info
from actfeed_storage.derived.weights import column_weights, column_weights_bytes, given_weights
from actfeed_storage.derived.where import (
    check_names,
    kept_where,
    where_bytes,
    where_columns,
    where_key,
)
from actfeed_storage.order import ORDER_VERSION
from actfeed_storage.order.items import ItemOrder, Items, Order
from actfeed_storage.order.rows import Listable, OrderSizes, Position, RowOrder
from actfeed_storage.order.selection import Prefix, Selection, intersect
from actfeed_storage.order.shuffle import Window, resolve_shuffle, shuffle_to_fields
from actfeed_storage.order.weights import Draws, Weights, weights_bytes
from actfeed_storage.read.scan import SERIAL, ScanOptions
from actfeed_storage.read.store import Store

Scanning = Callable[[int], contextlib.AbstractContextManager[ScanOptions]]
"""Lends the threads and the memory for a pass over about so many bytes of the store."""

_SHARED_ORDER_BYTES = 4096  # A smaller order is prepared for an epoch in a few milliseconds.


@dataclass(frozen=True)
class ResolvedFeed(ABC):
    spec: FeedSpec
    """With its outputs, shuffle and pin filled in."""
    pinned: PinnedStore
    selection: Selection
    """The selected rows; in a feed of items, those that may appear in an item."""
    rows: int
    """In an epoch."""
    digest: str
    """Of what the subset and the filter select together, and of any weights."""
    order_key: str
    """Equal for feeds that serve the same rows at every step, whatever their arrays."""
    order: OrderSizes

    @abstractmethod
    def listable_at(self, position: Position, caller: Caller) -> tuple[Listable, PinnedStore]:
        """The batches from `position` that can be listed together, and the store that has them.

        The caller's stack holds the memory.
        """

    @property
    def typical_rows(self) -> Selection:
        """The rows of an epoch, whatever the seed. With weights, one way to draw them."""
        return self.selection

    def is_bridge(self, position: Position) -> bool:
        """Whether that batch has rows of several spans, and so is a segment by itself."""
        return False

    def position(self, epoch: int, batch: int) -> Position:
        last = self.order.batch_count - 1
        return Position(whole_number("epoch", epoch, 0), whole_number("batch", batch, 0, last))

    def index(self, position: Position) -> int:
        """The batches before `position`, partial ones included."""
        return position.epoch * self.order.batch_count + position.batch

    def advice(self) -> list[str]:
        store, names = self.pinned.store, list(self.pinned.readers)
        layouts = map(store.layout_advice, names if self.spec.shuffle else ())
        return list(filter(None, [*map(store.caveat, names), *layouts]))


@dataclass(frozen=True)
class FixedFeed(ResolvedFeed):
    """A feed of the rows that its store had when it was opened."""

    order: Order
    new_order: Callable[[], Order]
    results: ResultCache
    weights: Weights | None

    @property
    def typical_rows(self) -> Selection:
        return Draws(self.weights, 0) if self.weights else self.selection

    def listable_at(self, position: Position, caller: Caller) -> tuple[Listable, PinnedStore]:
        key = self.order_key, position.epoch
        return prepared_order(
            self.new_order, position.epoch, key, self.results, caller
        ), self.pinned


def prepared_order(
    new_order: Callable[[], Order], epoch: int, key: Hashable, results: ResultCache, caller: Caller
) -> Order:
    """For a subset that takes a pass over every block, so all ranks and calls share the result."""
    order = new_order()

    def prepared(advance: Progress) -> Order:
        order.prepare(epoch, lambda: advance(0, 0))
        return order

    if order.nbytes < _SHARED_ORDER_BYTES:
        return order
    shared = results.use(
        ("order", key), "an epoch's order", order.nbytes, prepared, caller.progress
    )
    return caller.stack.enter_context(shared)


def resolve_feed(
    pinned: PinnedStore,
    spec: FeedSpec,
    results: ResultCache,
    uploads: Uploads,
    caller: Caller,
    scanning: Scanning = lambda nbytes: contextlib.nullcontext(SERIAL),
) -> FixedFeed:
    """The feed that `spec` describes. The caller's stack holds its subsets."""
    batch_size = whole_number("batch_size", spec.batch_size, 1, 1 << 40)
    store, store_items = pinned.store, spec.store_items
    selector = _Selector(pinned, spec, results, uploads, caller, scanning)
    selection = selector.rows()
    weights = selector.weights(selection)
    default = default_window(store)
    new_order: Callable[[], Order]
    if spec.by_item:
        items, chosen, rows = selector.items(selection)
        store_items, digest = items.count, f"{chosen.digest}/{selection.digest}"
        shuffle = resolve_shuffle(spec.shuffle, rows, default)
        new_order = functools.partial(
            ItemOrder, items, chosen, rows, spec.seed, shuffle, batch_size
        )
    else:
        rows, digest = selection.count, selection.digest + (f"*{weights.digest}" if weights else "")
        shuffle = resolve_shuffle(spec.shuffle, rows, default)
        new_order = functools.partial(
            RowOrder, selection, pinned.rows, spec.seed, shuffle, batch_size, weights=weights
        )
    spec = dataclasses.replace(spec, shuffle=shuffle, store_items=store_items)
    filled, order_key = filled_spec(pinned, spec, pinned.rows, digest)
    return FixedFeed(
        filled, pinned, selection, rows, digest, order_key, new_order(), new_order, results, weights
    )


def default_window(store: Store) -> Window:
    return Window(rows=store.window_rows or 1, block_rows=store.block_rows or 1)


def filled_spec(
    pinned: PinnedStore, spec: FeedSpec, rows: int, digest: str
) -> tuple[FeedSpec, str]:
    """`spec` with its outputs and a pin of `rows` rows, and the key of its order."""
    store, identity = pinned.store, pinned.store.identity(rows)
    order_key = _hash(
        [ORDER_VERSION, identity, rows, spec.by_item, spec.store_items or 0, digest],
        [spec.seed, shuffle_to_fields(spec.shuffle), spec.batch_size],
        *[spec.follow] * bool(spec.follow),
    )
    contents = [store.array_identity(name, rows) for name in pinned.readers]
    fingerprint = _hash(order_key, pinned.layout, contents)
    if spec.fingerprint and spec.fingerprint != fingerprint:
        raise MismatchError(
            f"store {spec.store!r} would give other batches than the feed was opened with: a "
            "stored subset or an array differs, or the daemon's order does; serve an exact copy"
        )
    filled = dataclasses.replace(
        spec,
        outputs=tuple(
            OutputSpec(tuple(info.name for info in output.arrays), output.stacked)
            for output in pinned.outputs
        ),
        store_rows=rows,
        identity=pin_identity(pinned, spec, rows),
        fingerprint=fingerprint,
    )
    return filled, order_key


class _Count(NamedTuple):
    rows: int
    nbytes: int = 0


@dataclass(frozen=True)
class _Selector:
    pinned: PinnedStore
    spec: FeedSpec
    results: ResultCache
    uploads: Uploads
    caller: Caller
    scanning: Scanning

    def rows(self) -> Selection:
        store, rows, spec = self.pinned.store, self.pinned.rows, self.spec
        selection: Selection = Prefix(rows)
        if spec.subset_name:
            stored = subset_info(store, spec.subset_name)
            selection = self._both(
                self._shared(
                    ("stored", stored.digest),
                    f"subset {spec.subset_name!r}",
                    3 * stored.nbytes,
                    self._scan(
                        stored.nbytes, lambda _, how: load_subset(store, spec.subset_name, how)
                    ),
                ),
                selection,
            )
        elif spec.subset_digest and not spec.by_item:
            selection = self._upload(rows, "row")
        if spec.where and rows:
            if not spec.identity:  # A follower asks for its first span with its own pin and filter.
                check_names(store, spec.where)
            # Another program's stores can share an identity, so name the columns' own files too.
            names = where_columns(store, spec.where)
            columns = map(store.cache_key, names)
            nbytes = rows * sum(store.array(name).row_bytes for name in names)
            matching = self._shared(
                ("where", store.identity(rows), rows, where_key(store, spec.where), *columns),
                "the filter",
                where_bytes(rows, store, spec.where),
                self._scan(nbytes, functools.partial(kept_where, store, spec.where, rows)),
            )
            selection = self._both(selection, matching)
        if not selection.count:
            self._refuse_empty(rows, "row")
        return selection

    def weights(self, selection: Selection) -> Weights | None:
        store, spec = self.pinned.store, self.spec
        if name := spec.weights_column:
            peak = column_weights_bytes(store, name, selection)
            source: Hashable = store.identity(self.pinned.rows), store.cache_key(name)
            build = self._scan(
                selection.end * store.array(name).row_bytes,
                functools.partial(column_weights, store, name, selection),
            )
        elif source := spec.weights_digest:
            given = self.uploads.weights(spec.store, spec.weights_digest, self.caller)
            peak = weights_bytes(selection)
            build = functools.partial(given_weights, given, selection)
        else:
            return None
        key = "weights", source, selection.digest
        return self._shared(key, "the running sum of the weights", peak, build)

    def items(self, kept: Selection) -> tuple[Items, Selection, int]:
        """The pinned items, those of them that are selected, and the rows in these."""
        store, rows, spec = self.pinned.store, self.pinned.rows, self.spec
        if (count := spec.store_items) is None:
            count = store.items if spec.store_rows is None else store.items_at(rows)
        key = "items", store.identity(rows), count
        read_ends = self._scan(8 * count, lambda _, how: store.item_ends(count, how))
        ends = self._shared(key, "the item boundaries", 8 * count, read_ends)
        ends = ends[: ends.searchsorted(rows, "right")]
        if not len(ends):
            raise InvalidArgumentError(
                f"store {spec.store!r} has no items in its first {rows:,} rows; "
                'write it with lengths=, or use unit="rows"'
            )
        chosen = self._upload(len(ends), "item") if spec.subset_digest else Prefix(len(ends))
        if not chosen.count:
            self._refuse_empty(len(ends), "item")
        items = Items(ends, kept)
        counted = self._shared(
            (*key, kept.digest, chosen.digest),
            "counting the items' rows",
            0,
            lambda _: _Count(items.count_rows(chosen)),
        )
        return items, chosen, counted.rows

    def _upload(self, total: int, unit: str) -> Selection:
        selection = self.uploads.subset(self.spec.store, self.spec.subset_digest, self.caller)
        if selection.end > total:
            raise InvalidArgumentError(
                f"the subset includes {unit} {selection.end - 1:,}, which is out of range; "
                f"with {total:,} to choose from, use 0 to {total - 1:,}"
            )
        return selection

    def _both(self, selection: Selection, mask: Selection) -> Selection:
        if isinstance(mask, Prefix) and selection.end <= mask.end:
            return selection
        if isinstance(selection, Prefix) and mask.end <= selection.end:
            return mask
        return self._shared(
            ("both", selection.digest, mask.digest),
            "the filtered subset",
            2 * (selection.nbytes + mask.nbytes),
            lambda _: intersect(selection, mask),
        )

    def _scan(
        self, nbytes: int, work: Callable[[Progress, ScanOptions], T]
    ) -> Callable[[Progress], T]:
        def build(progress: Progress) -> T:
            with self.scanning(nbytes) as options:
                return work(progress, options)

        return build

    def _shared(self, key: Hashable, what: str, peak: int, build: Callable[[Progress], T]) -> T:
        result = self.results.use(key, what, peak, build, self.caller.progress)
        return self.caller.stack.enter_context(result)

    def _refuse_empty(self, total: int, unit: str) -> NoReturn:
        if not total:
            raise InvalidArgumentError(
                f"store {self.spec.store!r} has no rows yet; wait for its writer's first commit"
            )
        raise InvalidArgumentError(
            f"the selection is empty: it holds none of the store's {total:,} {unit}s; "
            "widen the subset or the filter"
        )


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
