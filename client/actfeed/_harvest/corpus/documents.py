"""Picks the document out of each record: its text, its token ids or its chat."""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from actfeed._core.arguments import warn
from actfeed._core.arrays import to_numpy
from actfeed._harvest.corpus.records import Record, Records, first_field, plain
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import Array
from actfeed_storage.tools.importers import masks

_CHATS = ("messages", "conversations", "conversation")
_FIELDS = ("text", "input_ids", "tokens", *_CHATS)
_LIST_AS_TEXT = re.compile(r"""\[[][\d,\s]+\]$|\[\s*\{\s*["'](role|content|from|value)["']""")


class Document(NamedTuple):
    where: str
    """Locates the document in an error message."""
    content: Any
    """Text, an array of token ids, or a chat as a list of dicts."""
    fields: Mapping[str, Any]
    """Those of the record's other fields that were asked for, and a chat's "tools"."""
    made_by: str | None = None
    """The tokenizer that made the ids, if their dataset records it."""
    kept: Array | None = None
    """If a mask has already removed the padding, which of the record's ids are left."""
    unclear_mask: tuple[str, Array] | None = None
    """The name and the values of a mask that may or may not mark padding."""
    source: Any = None
    """What the model reads besides the content: a `Media`, or a target's source `Document`."""


class Corpus:
    """A document for each record. It is in `field`, or by default in one of the usual fields."""

    def __init__(self, records: Records, field: str | None, others: Sequence[str] = ()) -> None:
        self.records = records
        self.used = records.used
        """The settings that have made a difference so far, of "field" and "encoding"."""
        self._candidates = _FIELDS if field is None else (field,)
        self._others = others
        self._warned: set[str] = set()

    def __iter__(self) -> Iterator[Document]:
        return map(self._document, self.records.read(self._choose))

    def count(self) -> int | None:
        """As `Records.count`."""
        return self.records.count(self._choose)

    def take(self, numbers: Iterable[int]) -> Iterator[Document]:
        """The documents with these ascending numbers."""
        return map(self._document, self.records.read(self._choose, numbers))

    def _choose(self, present: Sequence[str], where: str) -> list[str]:
        fields = self._content_fields(present, where)
        wanted = (*fields, masks.mask_name(present), "tools", "system", *self._others)
        return [name for name in dict.fromkeys(wanted) if name is not None and name in present]

    def _content_fields(self, present: Sequence[str], where: str) -> list[str]:
        """A table of both texts and chats has both columns, and each record fills one."""
        chats = [name for name in self._candidates if name in _CHATS and name in present]
        return [first_field(present, self._candidates, where), *chats]

    def _warn_once(self, where: str, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(f"{where} {message}")

    def _document(self, record: Record) -> Document:
        where, value, names = record.where, record.value, []
        if isinstance(value, Mapping):
            self.used.add("field")
            names = list(value)
            found = self._content_fields(names, where)
            filled = (name for name in found if _is_filled(record, name))
            field = next(filled, found[0]) if found[1:] else found[0]
            value = _typed(record, field) if field in _FIELDS[1:] else plain(value[field])
            if field in _CHATS and self._candidates is _FIELDS:
                value = _parsed_chat(value)
            if field != "text" and isinstance(value, str) and _LIST_AS_TEXT.match(value):
                self._warn_once(
                    where,
                    f"has a list written as text in {field!r}, and it is tokenised as text; if it "
                    "is token ids or a chat, save it as a list, or in CSV name its column "
                    "input_ids or messages",
                )
        fields = {name: record.typed(name) for name in self._others if name in names}
        document = Document(where, value, fields, record.made_by)
        if isinstance(value, str):
            _check_text(value, where)
            return document
        if is_null(value):
            self._warn_once(where, "is null, so it gives no rows; nor will any other that is null")
            return document._replace(content=np.empty(0, np.int64))
        if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
            tools = {"tools": record.typed("tools")} if "tools" in names else {}
            system = plain(record.value["system"]) if "system" in names else None
            return document._replace(content=_with_system(value, system), fields=fields | tools)
        ids = _sequence(value, where)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InvalidArgumentError(
                f"{where} holds {value!r:.60}, which is neither text nor a list of token ids "
                "nor a chat; mend or remove the record"
            )
        document = document._replace(content=ids)
        name = masks.mask_name(names)
        if name is None or is_null(mask := record.typed(name)):
            return document
        return _with_mask(document, name, _sequence(mask, where))


def _typed(record: Record, field: str) -> Any:
    """Ids and chats are lists, which must not reach the tokenizer as the text of a cell."""
    value = record.typed(field)
    if record.cells and isinstance(value, str):
        raise InvalidArgumentError(
            f"{record.where} has {value!r:.60} as its {field}; write that cell as a JSON list"
        )
    return value


def _parsed_chat(value: Any) -> Any:
    """Datasets whose messages differ in their keys often keep each chat as JSON."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if isinstance(chat := json.loads(value), list) and all(isinstance(m, dict) for m in chat):
            return chat
    return value


def _with_system(chat: Sequence[Any], prompt: Any) -> list[Any]:
    """ShareGPT's records may keep the system prompt beside the messages."""
    has_own = "system" in (chat[0].get("role"), chat[0].get("from"))
    if has_own or not (isinstance(prompt, str) and prompt.strip()):
        return list(chat)
    return [{"role": "system", "content": prompt}, *chat]


def _is_filled(record: Record, field: str) -> bool:
    value = record.value[field]
    return bool(value) if record.cells else not is_null(plain(value))


def is_null(value: Any) -> bool:
    """pandas has two spellings of its own: NaN and NA."""
    nan = isinstance(value, float) and math.isnan(value)
    return value is None or nan or type(value).__name__ == "NAType"


def _sequence(value: Any, where: str) -> Array:
    """A tokenizer that returns tensors makes one text into a batch of one."""
    array = to_numpy(value, where)
    return array[0] if array.ndim == 2 and len(array) == 1 else array


def _check_text(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(
            f"{where} holds half of a surrogate pair, at character {error.start + 1}; "
            "mend or remove the record"
        ) from error


def _with_mask(document: Document, name: str, mask: Array) -> Document:
    if not masks.is_clear(name):
        return document._replace(unclear_mask=(name, mask))
    ids, keep = document.content, masks.kept(name, mask)
    if keep is None or keep.shape != ids.shape:
        raise InvalidArgumentError(
            f"{document.where} has {len(ids):,} token ids, so its {name} must be as many zeros "
            "and ones"
        )
    return document._replace(content=ids[keep], kept=keep)
