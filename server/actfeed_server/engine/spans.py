"""One follower's view of its store: which rows each span has, and which of them it selects."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from actfeed_proto.errors import (
    DroppedRowsError,
    InvalidArgumentError,
    MismatchError,
    NotYetKnownError,
    UnavailableError,
)
from actfeed_server.engine.catalog import Snapshot
from actfeed_server.engine.pinned import PinnedStore, check_pin, pin_store
from actfeed_server.engine.spec import Caller, FeedSpec, FollowSpec
from actfeed_server.engine.watch import Watch
from actfeed_server.memory.results import Progress, ResultCache, T
from actfeed_storage.base.arguments import listing, whole_number
from actfeed_storage.base.dtypes import is_float
from actfeed_storage.derived.where import FilterPasses, quantile_labels, where_bytes, where_key
from actfeed_storage.format.manifest import MOST_ENDS, End, Manifest
from actfeed_storage.format.spans import (
    default_span_rows,
    epoch_end,
    first_overlap,
    last_growth,
    lead_rows,
)
from actfeed_storage.order.items import Items
from actfeed_storage.order.selection import Prefix, Selection
from actfeed_storage.order.spans import Mark, span_number
from actfeed_storage.read.native import NativeStore
from actfeed_storage.read.removed import dropped_error
from actfeed_storage.read.scan import Scan, ScanOptions

Scanning = Callable[[PinnedStore, FeedSpec, int], contextlib.AbstractContextManager[ScanOptions]]

_DIGEST_ROWS = 1 << 16
_COLUMN_BYTES = 8


class Pin(NamedTuple):
    rows: int = 0
    identity: str = ""


@dataclass(frozen=True)
class Span:
    number: int
    rows: range
    """Those that it needs. Its first item may begin in the span before."""
    items: range
    last: bool
    pin: Pin
    """Of all the rows on which its place in the sequence depends."""


class Selected(NamedTuple):
    """A span's rows and items, numbered from its first."""

    selection: Selection
    items: Items | None
    entries: int
    rows: int
    digest: str


class _Value(NamedTuple):
    value: object
    nbytes: int = 0


class StoreSpans:
    """Creating one waits for the first span, and fills in the defaults of `spec.follow`."""

    def __init__(
        self, spec: FeedSpec, watch: Watch, results: ResultCache, scanning: Scanning, caller: Caller
    ) -> None:
        self.results = results
        self._watch, self._scanning = watch, scanning
        asked = spec.follow or FollowSpec()
        if spec.subset_digest or spec.subset_name:
            raise InvalidArgumentError("a follower takes no subset; select its rows with where=")

        def first_span(snapshot: Snapshot) -> Snapshot | None:
            manifest = _manifest(snapshot.store, spec.store)
            if not manifest.head.rows:
                return snapshot if manifest.finished else None
            size = _checked_span_rows(manifest, asked.span_rows, by_item=spec.by_item)
            after = last_growth(manifest) if asked.after_rows is None else asked.after_rows
            self.follow = asked._replace(span_rows=size, after_rows=after)
            whole = manifest.head.rows >= size or self._end(manifest) is not None
            return snapshot if whole else None

        self.spec = spec
        snapshot = watch.until(spec.store, first_span, caller)
        if not snapshot.store.rows:
            raise InvalidArgumentError(
                f"store {spec.store!r} was finished with no rows; write some"
            )
        self.pinned = pin_store(snapshot, spec)
        self.spec = dataclasses.replace(spec, follow=self.follow)
        if spec.by_item and not self.pinned.store.items:
            raise InvalidArgumentError(
                f"store {spec.store!r} has no items in its first {self.pinned.rows:,} rows; "
                'write it with lengths=, or use unit="rows"'
            )
        self.first = self._span(self.pinned, Mark())
        assert self.first
        if spec.where:
            self.follow = self.follow._replace(medians=self._medians(caller))
            self.spec = dataclasses.replace(spec, follow=self.follow)

    def find(self, mark: Mark, pin: Pin, caller: Caller, *, wait: bool) -> tuple[Span, PinnedStore]:
        """The span at `mark`, in a store that `pin` holds for."""

        def committed(snapshot: Snapshot) -> tuple[Span, PinnedStore] | None:
            pinned = self._pinned(snapshot)
            if self._holds(pin, pinned) and (span := self._span(pinned, mark)):
                return span, pinned
            if not wait:
                raise NotYetKnownError(
                    f"store {self.spec.store!r} is still being written, at row {pinned.rows:,}"
                )
            return None

        return self._watch.until(self.spec.store, committed, caller)

    def check(self, pin: Pin, caller: Caller) -> None:
        if not self._holds(pin, self.pinned):
            self.find(Mark(), pin, caller, wait=True)

    def holding(self, mark: Mark, rows: range, caller: Caller) -> PinnedStore:
        """The store once it has these committed rows on disk."""

        def held(snapshot: Snapshot) -> PinnedStore | None:
            pinned = self._pinned(snapshot)
            manifest, location = self.manifest(pinned), pinned.store.files.location
            if not any(reader.info.is_activation for reader in pinned.readers.values()):
                return pinned
            if mark.epoch and manifest.dropped:
                raise DroppedRowsError(
                    f"the first epoch of {location} is over, and a later one needs the rows that "
                    "its disk limit dropped; stop at its end, or harvest more rows"
                )
            if (dropped := first_overlap(manifest.dropped, rows)) and not manifest.job:
                raise dropped_error(location, manifest, dropped)
            return None if dropped or pinned.rows < rows.stop else pinned

        return self._watch.until(self.spec.store, held, caller)

    def manifest(self, pinned: PinnedStore) -> Manifest:
        return _manifest(pinned.store, self.spec.store)

    def has_ended(self, pinned: PinnedStore) -> bool:
        return self._end(self.manifest(pinned)) is not None

    def selected(self, span: Span, pinned: PinnedStore, caller: Caller) -> Selected:
        """The caller's stack holds it."""
        selection: Selection = Prefix(len(span.rows))
        if (where := self.spec.where) and span.rows:
            store, medians = pinned.store, dict(self.follow.medians)

            def passing(progress: Progress, how: ScanOptions) -> Selection:
                return FilterPasses(store, where, span.rows, progress, how).passing(medians)

            key = "where", where_key(store, where), repr(medians)
            peak = where_bytes(len(span.rows), store, where)
            selection = self._shared(span, key, "the filter", peak, pinned, passing, caller)
        if not (self.spec.by_item and span.items):
            count = 0 if self.spec.by_item else selection.count
            return Selected(selection, None, count, count, selection.digest)

        def read_ends(*_: object) -> np.ndarray:
            return _native(pinned).item_bounds(span.items)[1] - span.rows.start

        peak = 16 * len(span.items)
        ends = self._shared(span, "items", "the item boundaries", peak, pinned, read_ends, caller)
        digest = f"{hashlib.sha256(ends.data).hexdigest()[:32]}/{selection.digest}"
        return Selected(selection, Items(ends, selection), len(ends), selection.count, digest)

    def digest(
        self, span: Span, columns: Sequence[str], pinned: PinnedStore, caller: Caller
    ) -> str:
        """Of the span's values in these columns, whatever the width of their types."""

        def hashed(progress: Progress, how: ScanOptions) -> _Value:
            digest = hashlib.sha256()
            for reader in map(pinned.store.for_arrays(columns).reader, columns):
                step = max(1, _DIGEST_ROWS // reader.info.row_bytes)
                with Scan.of_range(reader, span.rows, how) as scan:
                    for start in range(0, len(span.rows), step):
                        values = scan.take(span.rows[start : start + step])
                        if is_float(reader.info.dtype):  # All NaNs are alike, and so are zeros.
                            values = np.where(values == values, values.astype("<f8") + 0, np.nan)
                        wide = values.astype("<f8" if values.dtype.kind == "f" else "<i8")
                        digest.update(wide.data)
                        progress(0, 0)
            how.confirm()
            return _Value(digest.hexdigest()[:32])

        key = "digest", *map(pinned.store.for_arrays(columns).cache_key, columns)
        return str(
            self._shared(span, key, "comparing stores", 4 << 20, pinned, hashed, caller).value
        )

    def _medians(self, caller: Caller) -> tuple[tuple[str, int | float], ...]:
        store, where, given = self.pinned.store, self.spec.where, dict(self.follow.medians)
        if not given and quantile_labels(store, where) and (span := self.first):
            rows = range(span.pin.rows)

            def found(progress: Progress, how: ScanOptions) -> _Value:
                return _Value(FilterPasses(store, where, rows, progress, how).quantiles())

            key, peak = ("medians", where_key(store, where)), where_bytes(0, store, where)
            given = self._shared(span, key, "the filter", peak, self.pinned, found, caller).value  # type: ignore[assignment]
        if sorted(given) != quantile_labels(store, where):
            raise MismatchError(
                f"the state has the medians or quantiles of {listing(given)}; "
                "give the same where as it had"
            )
        return tuple(sorted(given.items()))

    def _shared(
        self,
        span: Span,
        key: Hashable,
        what: str,
        peak: int,
        pinned: PinnedStore,
        work: Callable[[Progress, ScanOptions], T],
        caller: Caller,
    ) -> T:
        def build(progress: Progress) -> T:
            with self._scanning(pinned, self.spec, _COLUMN_BYTES * len(span.rows)) as how:
                return work(progress, how)

        key = "span", pinned.store.identity(span.rows.stop), span.rows, span.items, key
        return caller.stack.enter_context(self.results.use(key, what, peak, build, caller.progress))

    def _holds(self, pin: Pin, pinned: PinnedStore) -> bool:
        """False while this host has yet to see a commit that another has seen."""
        if pin.rows > pinned.rows and not pinned.store.finished:
            return False
        spec = dataclasses.replace(self.spec, identity=pin.identity)
        check_pin(pinned.store, spec, pin.rows, list(pinned.readers))
        return True

    def _pinned(self, snapshot: Snapshot) -> PinnedStore:
        pinned = pin_store(snapshot, self.spec)
        require_lineage(snapshot, self.pinned)
        return pinned

    def _end(self, manifest: Manifest) -> End | None:
        after, ends = self.follow.after_rows or 0, manifest.earlier_ends
        if len(ends) == MOST_ENDS and after < ends[0].rows:
            raise MismatchError(
                f"store {self.spec.store!r} has been finished and extended over {MOST_ENDS} times "
                "since this follower began; open a new one and seek to its step"
            )
        return epoch_end(manifest, after)

    def _span(self, pinned: PinnedStore, mark: Mark) -> Span | None:
        """None if it is not committed yet."""
        store, size = _native(pinned), self.follow.span_rows
        end, all_items = self._end(self.manifest(pinned)) or (None, 0)
        number = mark.slot
        if end is None and (mark.epoch or store.rows < (number + 1) * size):
            return None
        spans = None if end is None else end // size + 1
        if spans is not None and number >= spans:
            raise MismatchError(
                f"store {self.spec.store!r} was finished at {end:,} rows, before the place that "
                "this follower has reached; serve the store that it followed"
            )
        if spans and mark.epoch and self.spec.shuffle:
            number = span_number(mark, spans, self.spec.seed)
        stop = (number + 1) * size
        rows, items = range(number * size, stop if end is None else min(stop, end)), range(0)
        pinned_rows = end if end and mark.epoch else rows.stop
        if self.spec.by_item:
            last = all_items if len(rows) < size else store.items_before(stop)
            items = range(store.items_before(rows.start), last)
            ends = (store.item_bounds(range(at, at + 1)) for at in (*items[:1], *items[-1:]))
            edges = [edge for start, (after,) in ends for edge in (start, int(after))]
            rows = range(min(edges, default=rows.stop), max(edges, default=rows.stop))
        pin = Pin(pinned_rows, store.identity(pinned_rows))
        return Span(number, rows, items, mark.slot + 1 == spans, pin)


def require_lineage(snapshot: Snapshot, pinned: PinnedStore) -> None:
    """The client then opens its stream again, with the pin of the last span that it had."""
    if snapshot.lineage is not pinned.lineage:
        raise UnavailableError(f"{pinned.store.files.location} changed while it was followed")


def _native(pinned: PinnedStore) -> NativeStore:
    assert isinstance(pinned.store, NativeStore)
    return pinned.store


def _manifest(store: object, name: str) -> Manifest:
    if not (isinstance(store, NativeStore) and store.manifest):
        raise InvalidArgumentError(
            f"store {name!r} cannot be followed: only one that actfeed writes has commits, and a "
            "[*] view has none; leave out follow=True"
        )
    return store.manifest


def _checked_span_rows(manifest: Manifest, asked: int, *, by_item: bool) -> int:
    """A batch may need two spans at once, and an item may begin in a third."""
    size = whole_number("span_rows", asked or default_span_rows(manifest), 1, 1 << 40)
    if manifest.keep and size > (most := lead_rows(manifest) // (2 + by_item)):
        raise InvalidArgumentError(
            f"span_rows ({size:,}) does not fit the store's disk limit, under which its writer "
            f"runs at most {lead_rows(manifest):,} rows ahead; give {most:,} or fewer"
        )
    return size
