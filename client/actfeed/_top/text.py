"""The text around a feed's rows, in the form in which it is shown."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from actfeed._core.mix import MixSource
from actfeed._core.store import StoreSource
from actfeed._core.zip import ZipSource
from actfeed._remote.private import PrivateDaemon
from actfeed._text import served_text
from actfeed_storage.base.dtypes import Ids

AnySource = StoreSource | ZipSource | MixSource

_ROWS_AT_ONCE = 1 << 16
# A feature can be about a line break or a control character, which would otherwise not be seen.
_VISIBLE: dict[int, int | str] = {code: 0x2400 + code for code in range(32)}
_VISIBLE |= str.maketrans("\n\t\x7f", "↵⇥␡")
# These have no symbol. They would break the line, or turn around the text that follows them.
_VISIBLE |= {
    code: f"⟨U+{code:04X}⟩"
    for code in (*range(0x80, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
}


class Line(NamedTuple):
    """One example. `where` names its row, and stands in for the token if the store has none."""

    before: str
    token: str
    after: str
    where: str


def lines_around(
    source: AnySource, source_ids: Ids, row_ids: Ids, before: int, after: int, tokenizer: Any
) -> list[Line]:
    members = source.members if isinstance(source, MixSource) else [source]
    places = [
        f"source {index}, row {row}" if isinstance(source, MixSource) else f"row {row}"
        for index, row in zip(source_ids.tolist(), row_ids.tolist(), strict=True)
    ]
    lines = [Line("", where, "", where) for where in places]
    with contextlib.ExitStack() as stack:
        # The feed may have been closed, and a private daemon with no claim has no memory.
        if any(store.daemon for store in source.stores):
            stack.callback(PrivateDaemon(None, None).release)
        for index, member in enumerate(members):
            own = np.flatnonzero(source_ids == index) if _has_tokens(member) else row_ids[:0]
            for start in range(0, len(own), _ROWS_AT_ONCE):
                some = own[start : start + _ROWS_AT_ONCE]
                found = served_text(member, row_ids[some], before, after, tokenizer)
                for at, excerpt in zip(some.tolist(), found, strict=True):
                    parts = (part.translate(_VISIBLE) for part in excerpt)
                    lines[at] = Line._make([*parts, places[at]])
    return lines


def _has_tokens(source: StoreSource | ZipSource) -> bool:
    arrays = (array for store in source.stores for array in store.opened.store.arrays)
    return any(array.name == "token" for array in arrays)
