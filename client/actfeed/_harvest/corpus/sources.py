"""Documents that have a source: an image, a recording, or the text that an encoder reads."""

import copy
import hashlib
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from actfeed._core.arrays import to_numpy
from actfeed._harvest.corpus.documents import Corpus, Document, is_null
from actfeed._harvest.corpus.records import Record, Records, first_field, plain
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.extras import import_extra
from actfeed_storage.tools.importers import masks
from actfeed_storage.tools.importers.files import reading

_STAMPED_BYTES = 4096
_FILE_BYTES_FOR_A_CHARACTER = 64  # A file waits its turn on disk, so many are taken at a time.
_IGNORED_LABEL = -100  # transformers pads a target's ids with this.
_NO_TOKENS = np.empty(0, np.int64)


class Media(NamedTuple):
    """An image or a recording. One that is encoded stays so until the model needs it."""

    where: str
    data: Any
    """A `Path`, the bytes of a file, a PIL image, or an array."""
    rate: int | None
    """An array's samples a second, if it is audio."""
    stamp: bytes
    """Tells it from others without reading all of it."""
    length: int
    """Counts as a text's characters do, towards how many documents are held at a time."""

    @property
    def is_encoded(self) -> bool:
        return isinstance(self.data, Path | bytes)

    def open(self) -> IO[bytes]:
        return self.data.open("rb") if isinstance(self.data, Path) else io.BytesIO(self.data)


class MediaCorpus(Corpus):
    """Each record is an image or a recording, or has one in `field`. `medium` names the option."""

    def __init__(
        self, records: Records, medium: str, field: str | None, others: Sequence[str] = ()
    ) -> None:
        super().__init__(records, field, others)
        self._medium, self._field = medium, field

    def _choose(self, present: Sequence[str], where: str) -> list[str]:
        field = first_field(present, self._candidates, where, self._medium)
        return [name for name in dict.fromkeys((field, *self._others)) if name in present]

    def _document(self, record: Record) -> Document:
        value, fields = record.value, {}
        if self._field is not None:
            self.used.add("field")
            names = self._choose(list(value) if isinstance(value, Mapping) else [], record.where)
            fields = {name: record.typed(name) for name in self._others if name in names}
            value = plain(value[self._field])
        if is_null(value):
            return super()._document(record._replace(value=None))
        media = _media(record, value)
        return Document(media.where, _NO_TOKENS, fields, source=media)


class TargetCorpus(Corpus):
    """Each document is a record's `field`, and its source is what `sources` makes of that record.

    As in `translation.de`, a dot in either's field may pick a part of it.
    """

    def __init__(self, sources: Corpus, field: str, others: Sequence[str] = ()) -> None:
        super().__init__(sources.records, field, others)
        self._sources, self._field = sources, field

    def _choose(self, present: Sequence[str], where: str) -> list[str]:
        parts = [name for name in self._parts() if name.partition(".")[0] in present]
        names = [*present, *parts]
        first_field(names, self._candidates, where, "target_field")
        wanted = (*self._sources._choose(names, where), self._field, *self._others)
        found = (name if name in present else name.partition(".")[0] for name in wanted)
        return [name for name in dict.fromkeys(found) if name in present]

    def _document(self, record: Record) -> Document:
        value = dict(record.value) if isinstance(record.value, Mapping) else {}
        for name in self._parts():
            whole, _, part = name.partition(".")
            if isinstance(parts := plain(value.get(whole)), Mapping) and part in parts:
                value.setdefault(name, parts[part])
        first_field(value, self._candidates, record.where, "target_field")
        source = self._sources._document(record._replace(value=value))
        value.pop(masks.mask_name(list(value)), None)  # That is the source's.
        target = super()._document(record._replace(value=value))
        if source.source is None and not len(source.content):
            return source._replace(content=_NO_TOKENS)
        if isinstance(ids := target.content, np.ndarray) and (ids == _IGNORED_LABEL).any():
            target = target._replace(content=ids[ids != _IGNORED_LABEL], kept=ids != _IGNORED_LABEL)
        return target._replace(where=source.where, source=source.source or source)

    def _parts(self) -> list[str]:
        return [name for name in (self._field, *self._sources._candidates) if "." in name]


def undecoded(dataset: Any, field: str) -> Any:
    """A Hugging Face dataset that gives the field's files undecoded, as every rank reads all."""
    features = getattr(dataset, "features", None)
    feature = features.get(field) if isinstance(features, Mapping) else None
    if not getattr(feature, "decode", False):
        return dataset
    raw: Any = copy.copy(feature)
    raw.decode = False
    return dataset.cast_column(field, raw)


def _media(record: Record, value: Any) -> Media:
    where, rate = record.where, None
    if isinstance(value, Mapping) and {"array", "sampling_rate"} <= value.keys():
        value, rate = to_numpy(value["array"], where), value["sampling_rate"]
    elif isinstance(value, Mapping) and (value.get("bytes") or value.get("path")):
        value = value.get("bytes") or _dataset_file(value["path"], where)
    if isinstance(value, str | os.PathLike):
        path = (record.file.parent if record.file else Path()) / value
        with reading(path), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(size // 2)
            stamp = _stamp((path.name, size), file.read(_STAMPED_BYTES))
        return Media(str(path), path, None, stamp, size // _FILE_BYTES_FOR_A_CHARACTER)
    if isinstance(value, bytes):
        stamp = _stamp(len(value), value[len(value) // 2 :][:_STAMPED_BYTES])
        return Media(where, value, None, stamp, len(value))
    if not hasattr(value, "__array_interface__"):
        raise InvalidArgumentError(
            f"{where} holds {value!r:.60}; give a file's path or bytes, a PIL image, or a dict "
            f"with an array and its sampling_rate. Inputs that are ready go in {option('samples=')}"
        )
    values = np.asarray(value)
    some = values.flat[:: values.size // _STAMPED_BYTES | 1].tobytes()
    return Media(where, value, rate, _stamp((values.shape, rate), some), values.nbytes)


def _dataset_file(path: str, where: str) -> str | bytes:
    """A streamed dataset's file may lie in an archive, or on the hub."""
    if "://" not in path:
        return path
    files = import_extra("datasets.utils.file_utils", "datasets")
    with reading(Path(where)), files.xopen(path, "rb") as file:
        return bytes(file.read())


def _stamp(facts: object, some: bytes) -> bytes:
    return hashlib.sha256(ascii(facts).encode() + some).digest()
