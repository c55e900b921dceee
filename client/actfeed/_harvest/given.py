"""Makes the arguments that can name a corpus into one."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from actfeed._harvest import corpus
from actfeed._harvest.media import MEDIA
from actfeed._harvest.settings import Settings
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option

_FILE = "path"


class Given(NamedTuple):
    """The records are those of `paths`, or if that is None those of `documents`."""

    paths: list[Path] | None
    documents: Any
    media_field: str | None = None
    media_files: list[Path] | None = None
    """Each document's, if that is all that it is."""

    @classmethod
    def of(
        cls, files: corpus.Paths | None, documents: Any, settings: Settings, media: Any
    ) -> "Given":
        """`media` is the value of `images` or `audio`. Beside records, it names their field."""
        paths = None if files is None else corpus.find_files(files)
        if not (medium := settings.medium):
            return cls(paths, documents)
        if files is not None or documents is not None:
            if not isinstance(media, str):
                raise InvalidArgumentError(
                    f"beside a corpus of records, {option(medium)} names one field of theirs, "
                    f"which {media!r:.60} does not"
                )
            if isinstance(documents, corpus.Dataset):
                documents = documents._replace(records=corpus.undecoded(documents.records, media))
            return cls(paths, corpus.undecoded(documents, media), media)
        if not _is_paths(media):
            return cls(None, media)
        found = corpus.find_media(media, MEDIA[medium].suffixes)
        records = {_FILE: found, "folder": [file.absolute().parent.name for file in found]}
        return cls(None, records, _FILE, found)

    @property
    def named(self) -> list[Path] | None:
        return self.media_files or self.paths

    def open(self, settings: Settings) -> corpus.Corpus:
        records = (
            corpus.ObjectRecords(self.documents)
            if self.paths is None
            else corpus.FileRecords(self.paths, settings.encoding)
        )
        if self.media_files:
            records.length = len(self.media_files)
        # A dot is in a field's own name, or else picks a part of the field.
        fields = settings.kept_fields.values()
        others = [name for field in fields for name in (field, field.partition(".")[0])]
        own = others if settings.target_field is None else []
        found = (
            corpus.MediaCorpus(records, settings.medium, self.media_field, own)
            if settings.medium
            else corpus.Corpus(records, settings.field, own)
        )
        if settings.target_field is None:
            return found
        return corpus.TargetCorpus(found, settings.target_field, others)


def _is_paths(value: object) -> bool:
    many = isinstance(value, list | tuple | set | frozenset)
    each: Iterable[object] = value if many else [value]  # type: ignore[assignment]
    return all(isinstance(path, str | os.PathLike) for path in each)
