"""A feed that follows its store. To a job it is one endless epoch, listed a span at a time."""

import contextlib
import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple

from actfeed_proto.errors import InvalidArgumentError
from actfeed_server.engine.feeds import ResolvedFeed, default_window, filled_spec, prepared_order
from actfeed_server.engine.pinned import PinnedStore
from actfeed_server.engine.spans import Pin, Selected, Span, StoreSpans
from actfeed_server.engine.spec import Caller, FeedSpec, OnBehalf
from actfeed_storage.base.arguments import whole_number
from actfeed_storage.derived.where import unmet_name
from actfeed_storage.io.files import close_idle_files
from actfeed_storage.order.items import ItemOrder, Order
from actfeed_storage.order.rows import WHOLE, Listable, Position, RowOrder, Share, Windows
from actfeed_storage.order.selection import Prefix, Shifted
from actfeed_storage.order.shuffle import Window, resolve_shuffle
from actfeed_storage.order.spans import (
    ENDLESS,
    Bridge,
    Chain,
    Inside,
    Mark,
    PlacedOrder,
    span_epoch,
)


class Origin(NamedTuple):
    """Where a client says that it is."""

    mark: Mark
    pin: Pin


START = Origin(Mark(), Pin())


@dataclass(frozen=True)
class _Counted:
    span: Span
    count: int
    windows: Windows

    @property
    def last(self) -> bool:
        return self.span.last


@dataclass(frozen=True)
class _Sizes:
    """The sizes of the whole sequence, for which the first span stands."""

    chain: Chain[_Counted]
    batch_size: int
    window_batches: int
    entries: int
    rows: int
    count: int = ENDLESS

    @property
    def batch_count(self) -> int:
        return ENDLESS // self.batch_size

    def batch_rows(self, share: Share = WHOLE) -> int:
        entries = -(-self.batch_size * (share.stop - share.start) // share.parts)
        return -(-entries * self.rows // self.entries)

    def size_of(self, batch: int) -> int:
        return self.chain.short_batches.get(batch, self.batch_size)

    def window_end(self, batch: int) -> int:
        """A batch that crosses spans ends the window that it begins in."""
        if not (spans := self.chain.of_batch(batch)):
            return self.batch_count
        mark, counted = spans[0]
        first = mark.entry // self.batch_size
        return first + counted.windows.end(batch - first)


@dataclass(frozen=True)
class FollowedFeed(ResolvedFeed):
    """Its selection, rows and digest are those of the first span, unless that selects nothing."""

    first_count: int
    chain: Chain[_Counted]
    _spans: StoreSpans

    def position(self, epoch: int, batch: int) -> Position:
        first = -(-self.chain.origin.entry // self.order.batch_size)
        last = self.order.batch_count - 1
        return Position(
            whole_number("epoch", epoch, 0, 0), whole_number("batch", batch, first, last)
        )

    def advice(self) -> list[str]:
        """An error for a name that is yet to come would depend on when the follower was opened."""
        unmet = self.spec.where and unmet_name(self.pinned.store, self.spec.where)
        later = [f"{unmet}. The filter matches that name only if later rows bring it"]
        return super().advice() + (later if unmet else [])

    def is_bridge(self, position: Position) -> bool:
        return self._inside_until(position.batch) <= position.batch

    def listable_at(self, position: Position, caller: Caller) -> tuple[Listable, PinnedStore]:
        batch = position.batch
        while not self.chain.has_batch(batch):
            self._count_next(caller)
        spans = self.chain.of_batch(batch)
        starts, stops = zip(*((c.span.rows.start, c.span.rows.stop) for _, c in spans), strict=True)
        pinned = self._spans.holding(spans[0][0], range(min(starts), max(stops)), caller)
        placed = [self._placed(mark, counted.span, pinned, caller) for mark, counted in spans]
        if (stop := self._inside_until(batch)) > batch:
            return Inside(placed[0], stop), pinned
        return Bridge(placed, batch), pinned

    def _inside_until(self, batch: int) -> int:
        """The end of the whole batches of the span in which `batch` begins."""
        mark, counted = self.chain.of_batch(batch)[0]
        return (mark.entry + counted.count) // self.order.batch_size

    def _count_next(self, caller: Caller) -> None:
        mark = self.chain.next
        span, pinned = self._spans.find(mark, Pin(), caller, wait=True)
        with contextlib.ExitStack() as stack:
            selected = self._spans.selected(span, pinned, OnBehalf(stack, caller))
        if span.last and not mark.entry + selected.entries:
            raise InvalidArgumentError(
                f"the selection is empty: it holds none of the store's {span.pin.rows:,} rows; "
                "widen the filter"
            )
        windows = _new_order(self.spec, mark, span, selected).windows
        self.chain.add(mark, _Counted(span, selected.entries, windows))
        if self._spans.manifest(pinned).keep:
            close_idle_files()  # An open file would keep a dropped shard's space.

    def _placed(self, mark: Mark, span: Span, pinned: PinnedStore, caller: Caller) -> PlacedOrder:
        selected, epoch = self._spans.selected(span, pinned, caller), span_epoch(mark, span.number)
        new_order = functools.partial(_new_order, self.spec, mark, span, selected)
        key = self.order_key, mark, span.pin
        order = prepared_order(new_order, epoch, key, self._spans.results, caller)
        return PlacedOrder(
            order, epoch, mark.entry // order.batch_size, _first_row(self.spec, span)
        )


def follow_feed(spans: StoreSpans, origin: Origin, caller: Caller) -> FollowedFeed:
    spec, pinned, first = spans.spec, spans.pinned, spans.first
    assert first
    spans.check(origin.pin, caller)
    batch_size = whole_number("batch_size", spec.batch_size, 1, 1 << 40)
    selected = typical = spans.selected(first, pinned, caller)
    if not selected.rows:
        count = spans.follow.span_rows
        typical = Selected(Prefix(count), None, count, count, "")
    # A filter may select far fewer rows of the first span than of the others.
    most = typical.rows if first.last else spans.follow.span_rows
    shuffle = resolve_shuffle(spec.shuffle, most, default_window(pinned.store))
    spec = dataclasses.replace(spec, shuffle=shuffle)
    spec, order_key = filled_spec(pinned, spec, first.pin.rows, selected.digest)
    chain = Chain[_Counted](origin.mark, batch_size)
    window_batches = _new_order(spec, Mark(), first, typical).window_batches
    sizes = _Sizes(chain, batch_size, window_batches, typical.entries, typical.rows)
    known = typical.selection, typical.rows, selected.digest, order_key, sizes
    return FollowedFeed(spec, pinned, *known, selected.entries, chain, spans)


def _new_order(spec: FeedSpec, mark: Mark, span: Span, selected: Selected) -> Order:
    settings = spec.seed, spec.shuffle, spec.batch_size, mark.entry % spec.batch_size
    if selected.items:
        return ItemOrder(selected.items, Prefix(selected.entries), selected.rows, *settings)
    before = span.rows.start - _first_row(spec, span)
    selection = Shifted(selected.selection, before) if before else selected.selection
    return RowOrder(selection, max(1, before + len(span.rows)), *settings)


def _first_row(spec: FeedSpec, span: Span) -> int:
    """Row 0 of its order. Blocks lie where the store's do, so that none needs two chunks."""
    block_rows = spec.shuffle.block_rows if isinstance(spec.shuffle, Window) else None
    return span.rows.start - span.rows.start % (1 if spec.by_item else block_rows or 1)
