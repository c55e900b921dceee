"""The checks that stores have one order, and hold the same tokens in the same rows."""

import contextlib
import dataclasses
import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from actfeed._core.following import Follower
from actfeed._core.members import blaming
from actfeed._core.reader import Reader
from actfeed._core.request import Outputs, open_request
from actfeed._core.store import StoreSource
from actfeed._remote.replicas import Stop
from actfeed._remote.transports import StreamOptions
from actfeed_proto.errors import MismatchError
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.base.user_cache import user_cache_folder
from actfeed_storage.order.rows import WHOLE, Position
from actfeed_storage.order.spans import Mark

logger = logging.getLogger("actfeed")

_STEP_ROWS = 1 << 15
_PREFETCH = 4


def require_one_order(states: Mapping[str, Mapping[str, Any]]) -> None:
    (first_key, first), *others = states.items()
    for key, state in others:
        pair = f"stores {listing([first_key])} and {listing([key])}"
        if state["store_rows"] != first["store_rows"]:
            raise MismatchError(
                f"{pair} have {first['store_rows']:,} and {state['store_rows']:,} rows; "
                "give store_rows to read a prefix that they share"
            )
        if state["unit"] == "items" and state["store_items"] != first["store_items"]:
            raise MismatchError(
                f"{pair} have {first['store_items']:,} and {state['store_items']:,} items; "
                "write both with the same lengths, or read them by rows"
            )
        (rows, _, weights), (first_rows, _, first_weights) = (
            each["selection"].partition("*") for each in (state, first)
        )
        if rows != first_rows:
            raise MismatchError(
                f"{pair} select different rows ({first['selected']:,} and {state['selected']:,}); "
                "filter on columns that they share, or give one mask as subset"
            )
        if weights != first_weights:
            raise MismatchError(
                f"{pair} have different weights, and so would draw different rows; name a column "
                "that they share, or give one list of numbers as weights"
            )
        for name in ("order_version", "shuffle"):
            if state[name] != first[name]:
                raise MismatchError(
                    f"{pair} have {name} {first[name]} and {state[name]}; serve both with one "
                    "release of actfeed, and pass a state unchanged"
                )


def require_match(stores: Mapping[str, StoreSource], columns: Sequence[str]) -> None:
    """Compare `columns` over all the pinned rows of these stores, and their items if those count.

    A sample would miss one changed document. Rows outside the subset count too: they were the
    context of those inside.
    """
    sources = {}
    for key, store in stores.items():
        with blaming(f"store {key!r}, read for match={list(columns)!r}"):
            sources[key] = _in_stored_order(store, columns)
    note = _note_of(list(sources.values()))
    if note and os.path.exists(note):
        return
    first = next(iter(sources.values()))
    rows = first.remote.info.rows
    logger.info("comparing %r over %d rows of %r", list(columns), rows, list(stores))
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(contextlib.closing(Reader(s))) for s in sources.values()]
        row = 0
        for batch in range(first.epoch.batches):
            arrays, lengths = zip(*(r.batch_at(Position(0, batch)) for r in readers), strict=True)
            if first.request.by_item:
                _compare_items(
                    dict(zip(stores, lengths, strict=True)), batch * first.epoch.batch_size
                )
            for place, column in enumerate(first.request.outputs.keys or ()):
                _compare(
                    column, {key: a[place] for key, a in zip(stores, arrays, strict=True)}, row
                )
            row += len(arrays[0][0])
    if note:
        with contextlib.suppress(OSError):  # With nowhere to write, they are compared again.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


class SpanMatch:
    """Compares each span of followed stores, before any batch that comes after its start."""

    def __init__(self, followers: Mapping[str, Follower], columns: Sequence[str]) -> None:
        self._followers, self._columns = followers, columns
        self._until = 0
        self._last: Mark | None = None

    def require(self, position: Position, stop: Stop) -> None:
        (first_key, first), *others = self._followers.items()
        if (index := first.index(position)) < self._until:
            return
        for mark, span in first.spans_of(index, stop):
            self._until = (mark.entry + span.count) // first.batch_size
            if mark == self._last:
                continue
            ours = first.digest(mark, self._columns, stop)
            for key, other in others:
                # Its place must move on, or its writer might never reach that span.
                marks = [theirs for theirs, _ in other.spans_of(index, stop)]
                if (
                    mark not in marks
                    or other.digest(mark, self._columns, stop).digest != ours.digest
                ):
                    compared = f"{listing(self._columns)}, in " * bool(self._columns)
                    raise MismatchError(
                        f"the stores are not aligned: from row {span.start_row:,} to "
                        f"{span.stop_row:,}, {first_key!r} and {key!r} differ in {compared}their "
                        "items or in the rows selected; harvest both from the same text, with the "
                        "same tokenizer and settings, and filter on columns that they share"
                    )
            self._last = mark


def _in_stored_order(store: StoreSource, columns: Sequence[str]) -> StoreSource:
    pinned, size = store.remote.spec, min(store.remote.spec.store_rows, _STEP_ROWS)
    if pinned.by_item:
        size = max(1, size * pinned.store_items // max(1, pinned.store_rows))
    request = dataclasses.replace(
        store.request,
        outputs=Outputs.of(columns),
        batch_size=size,
        seed=0,
        shuffle=False,
        where="",
        store_rows=pinned.store_rows,
        span_rows=None,
        weights=None,
    )
    opened = open_request(store.remote.replicas, request, None, world_size=1)
    return StoreSource(
        request, opened, StreamOptions(WHOLE, _PREFETCH, store.options.transport, "")
    )


def _compare_items(lengths: Mapping[str, Ids], first_item: int) -> None:
    (first_key, first), *others = lengths.items()
    for key, other in others:
        if not np.array_equal(first, other):
            same = min(len(first), len(other))
            item = int(np.append(first[:same] != other[:same], True).argmax())
            raise MismatchError(
                f"the stores are not aligned: item {first_item + item:,} has other rows in {key!r} "
                f"than in {first_key!r}; write both with the same lengths, or read them by rows"
            )


def _compare(column: str, values: Mapping[str, Any], first_row: int) -> None:
    (first_key, first), *others = values.items()
    for key, other in others:
        row = 0
        if first.shape == other.shape:
            differs = (first != other) & ((first == first) | (other == other))  # NaN matches NaN.
            if not differs.any():
                continue
            row = int(np.nonzero(differs)[0][0])
        raise MismatchError(
            f"the stores are not aligned: in row {first_row + row:,}, {column!r} is {first[row]} "
            f"in {first_key!r} and {other[row]} in {key!r}; harvest both from the same text, "
            "with the same tokenizer and settings"
        )


def _note_of(sources: Sequence[StoreSource]) -> Path | None:
    """An empty file whose presence says that exactly these contents were found to match.

    Only a store that actfeed wrote has a fingerprint that covers every byte.
    """
    if not all(source.opened.store.commits for source in sources):
        return None
    name = hashlib.sha256(" ".join(sorted(source.fingerprint for source in sources)).encode())
    folder = user_cache_folder("matches")
    return folder / name.hexdigest()[:32] if folder else None
