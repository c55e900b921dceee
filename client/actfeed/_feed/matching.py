"""The check that stores hold the same tokens in the same rows."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from actfeed._feed.combined import blaming
from actfeed._feed.feed import Feed
from actfeed._tensors import to_numpy
from actfeed_proto.errors import MismatchError
from actfeed_storage.user_cache import user_cache_folder

logger = logging.getLogger("actfeed")

_STEP_ROWS = 1 << 15
_CONNECTION = ("source", "server", "memory", "transport", "timeout", "token", "tls")


def require_match(
    arguments: Mapping[str, Mapping[str, Any]], columns: Sequence[str], rows: int
) -> None:
    """Compare `columns` over the first `rows` rows of the stores that these arguments open.

    A sample would miss one changed document. Rows outside the subset count too: they were the
    context of those inside.
    """
    with contextlib.ExitStack() as stack:
        feeds = {}
        for key, given in arguments.items():
            with blaming(f"store {key!r}, read for match={list(columns)!r}"):
                feed = Feed(
                    **{name: given[name] for name in _CONNECTION if name in given},
                    arrays=columns,
                    batch_size=min(rows, _STEP_ROWS),
                    shuffle=False,
                    store_rows=rows,
                    world_size=1,
                )
            feeds[key] = stack.enter_context(feed)
        note = _note_of(list(feeds.values()))
        if note and os.path.exists(note):
            return
        logger.info("comparing %r over %d rows of %r", list(columns), rows, list(feeds))
        for step, batches in enumerate(zip(*feeds.values(), strict=True)):
            for column in columns:
                values = [to_numpy(batch[column], column) for batch in batches]
                _compare(column, dict(zip(feeds, values, strict=True)), step * _STEP_ROWS)
    if note:
        with contextlib.suppress(OSError):  # With nowhere to write, they are compared again.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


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


def _note_of(feeds: Sequence[Feed]) -> Path | None:
    """An empty file whose presence says that exactly these contents were found to match.

    Only a store that actfeed wrote has a fingerprint that covers every byte.
    """
    if not all(feed._opened.store.commits for feed in feeds):
        return None
    name = hashlib.sha256(" ".join(sorted(feed.fingerprint for feed in feeds)).encode())
    folder = user_cache_folder("matches")
    return folder / name.hexdigest()[:32] if folder else None
