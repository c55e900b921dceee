"""Gives an image or a recording a stand-in for each of its rows, as a text has a token."""

from collections.abc import Iterator, Sequence

import numpy as np

from actfeed._core.arguments import warn
from actfeed._harvest.cutting import NO_TOKEN, Cutter, Frame, Tokenised
from actfeed._harvest.labels import field_label
from actfeed._harvest.media.batcher import MediaBatcher
from actfeed._harvest.media.medium import Medium
from actfeed._harvest.settings import Settings
from actfeed._harvest.tokens import Numbered

_WINDOW_START = "window_start"


class MediaEncoder:
    """So they are shuffled, filtered, shared among ranks and resumed as documents are."""

    special: Sequence[int] = ()

    def __init__(self, medium: Medium, batcher: MediaBatcher, settings: Settings) -> None:
        self._medium, self._batcher, self._fields = medium, batcher, settings.kept_fields
        self.makers: set[str | None] = set()
        self.columns = [_WINDOW_START] if medium.window_seconds else []
        self.facts = {"feature_axis": settings.feature_axis}
        self._warned = False

    def cutter(self) -> Cutter:
        return Cutter(self._batcher.context, (), pack=False)

    def encode(self, documents: Sequence[Numbered]) -> Iterator[Tokenised]:
        for number, document in documents:
            where, media = document.where, document.source
            sizes = self._medium.sizes(media) if media else []
            count = sum(self._batcher.rows(size, where) for size in sizes)
            if media and not count and not self._warned:
                self._warned = True
                warn(f"{where} is too short to give a row; so may later ones be")
            labels = {
                name: field_label(where, document.fields, field, count, slice(None))
                for name, field in self._fields.items()
            }
            if seconds := self._medium.window_seconds:
                labels[_WINDOW_START] = np.arange(count + 1) // self._batcher.context * seconds
            yield Tokenised(number, where, np.full(count, NO_TOKEN, np.int32), Frame(), labels)
