"""The columns that documents bring with them: their records' own fields, and a chat's roles."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from actfeed._harvest.chats import PLAIN, ROLE, ROLES
from actfeed._harvest.corpus.documents import is_null
from actfeed._harvest.cutting import Tokenised
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.write.names import Codebook

_CODES = "int16"
_NUMBERS = ("bool", "int64", "float64")
"""Each holds the values of those before it."""
_FOR_ADDED_TOKENS = {"bool": False, "int64": -1, "float64": 0.0}


class Named(NamedTuple):
    """Text values, as places in a list of them."""

    names: Sequence[str]
    places: Array


Label = Named | Array | None
"""One value, or one for each token and a last for added tokens. None if the record has none."""


def field_label(
    where: str, record: Mapping[str, Any], field: str, tokens: int, real: Array | slice
) -> Label:
    """A list has a value for each of the record's `tokens`, of which `real` are not padding."""
    value: Any = record.get(field)
    if field not in record:
        value = record
        for part in field.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
    if is_null(value := _plain(value)):
        return None
    if isinstance(value, str):
        return _named(value)
    values = _values(f"the field {field!r} of {where}", value)
    if values.ndim and len(values) != tokens:
        raise InvalidArgumentError(
            f"the field {field!r} of {where} has {len(values):,} values for {tokens:,} tokens; "
            f"give one value, or one for each token id, with those ids as {option('field=')}"
        )
    if values.dtype.kind == "U":
        names, places = np.unique(np.append(values[real], ""), return_inverse=True)
        return Named(names.tolist(), places)
    if values.ndim:
        return np.append(values[real], _FOR_ADDED_TOKENS[values.dtype.name])
    return values


def _named(name: str) -> Named:
    return Named([name], np.array(0))


def _plain(value: Any) -> Any:
    """In Python's own types. As with token ids, a batch of one list stands for that list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(value) == 1:
        return only if isinstance(only := _plain(value[0]), list | tuple) else [only]
    return value


def _values(what: str, value: Any) -> Array:
    """As text, or in one of `_NUMBERS`."""
    kinds = set(map(type, value if isinstance(value, list | tuple) else [value]))
    if str in kinds and kinds <= {str, type(None)}:
        return np.array([each or "" for each in value])
    if kinds <= {bool, int, float}:
        dtype = "float64" if float in kinds else "int64" if int in kinds else "bool"
        try:
            return np.array(value, dtype)
        except OverflowError:
            pass
    raise InvalidArgumentError(
        f"{what} is {value!r:.60}; only text, booleans, numbers of 64 bits and lists of one of "
        "those can be kept, so name a part of it, as in meta.source"
    )


class Labels:
    """Gives all documents' labels one type for each column, and codes for their names.

    Every rank calls it with every document, in one order, so all give the same codes.

    Attributes:
        dtypes: Of each column, once they are settled.
    """

    def __init__(
        self, fields: Mapping[str, str], taken: Collection[str], stored: Manifest | None
    ) -> None:
        self._fields, self._taken, self._stored = fields, taken, stored
        self.dtypes: dict[str, str] = {}
        self.is_settled = False
        self._books: dict[str, Codebook] = {}

    def settle(self, first: Sequence[Tokenised]) -> None:
        """The columns are those that the store has, or else those that suit these documents."""
        self.is_settled = True
        names, first = list(self._fields), [each for each in first if len(each.ids)]
        if stored := self._stored:
            has_roles = ROLE in stored.open_names
        else:
            has_roles = any(ROLE in document.labels for document in first)
        for name in dict.fromkeys([*names, *[ROLE] * has_roles]):
            if name in self._taken:
                raise InvalidArgumentError(
                    f"two arrays would be named {name!r}; rename the hook, or the field with "
                    f"{option('keep_field=')} NAME=FIELD"
                )
            self.dtypes[name] = stored.arrays[name].dtype if stored else self._dtype(name, first)
            if self.dtypes[name] == _CODES:
                known = ROLES if self._is_for_chats(name) else ()
                self._books[name] = Codebook(name, stored.names.get(name, ()) if stored else known)

    def coded(self, document: Tokenised) -> Tokenised:
        """The document with an array of its column's type for each label."""
        if not (len(document.ids) and (self.dtypes or document.labels)):
            return document
        labels = dict(document.labels)
        if labels.get(ROLE) is None and self._is_for_chats(ROLE):
            labels[ROLE] = _named(PLAIN)
        if ROLE in document.labels and ROLE not in self.dtypes:
            raise InvalidArgumentError(
                f"{document.where} is a chat, but the corpus starts with none, so the store has no "
                f"{ROLE!r} column; harvest it anew with {option('keep_field=')} {ROLE}"
            )
        coded = {name: self._coded(document.where, name, labels[name]) for name in self.dtypes}
        return document._replace(labels=coded)

    def counts(self) -> dict[str, int]:
        return {name: len(book) for name, book in self._books.items()}

    def names(self, counts: Mapping[str, int] | None = None) -> dict[str, list[str]]:
        """All so far, or as they were at these `counts`."""
        return {name: self._books[name].names[:n] for name, n in (counts or self.counts()).items()}

    def _is_for_chats(self, name: str) -> bool:
        """Keeping the field "role" asks for that column before any chat has come."""
        return name == ROLE == self._fields.get(name, ROLE)

    def _dtype(self, name: str, first: Sequence[Tokenised]) -> str:
        found = [label for each in first if (label := each.labels.get(name)) is not None]
        if not found and first and not self._is_for_chats(name):
            raise InvalidArgumentError(
                f"none of the first {len(first):,} documents has a field {self._fields[name]!r}; "
                f"check {option('keep_field=')}"
            )
        if not found or isinstance(found[0], Named):
            return _CODES
        numbers = (label.dtype.name for label in found if not isinstance(label, Named))
        return _NUMBERS[max(map(_NUMBERS.index, numbers))]

    def _coded(self, where: str, name: str, label: Label) -> Array:
        dtype = self.dtypes[name]
        if name in self._books:
            label = _named("") if label is None else label
            if isinstance(label, Named):
                return np.asarray(self._books[name].codes(label.names)[label.places])
        elif label is None and dtype == "float64":
            return np.array(np.nan)
        elif isinstance(label, np.ndarray):
            with np.errstate(invalid="ignore"):
                values = label.astype(dtype)
            if dtype == "float64" or np.array_equal(values, label):
                if values.ndim:  # The list's own type may be another than the column's.
                    values[-1] = _FOR_ADDED_TOKENS[dtype]
                return values
        found = "text" if isinstance(label, Named) else "missing" if label is None else label.dtype
        raise InvalidArgumentError(
            f"the field {self._fields[name]!r} of {where} is {found}, but the first documents made "
            f"its column {'text' if name in self._books else dtype}; give every record a value "
            "of one type"
        )
