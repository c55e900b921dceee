"""Columns with named values, in which code `i` stands for the column's `i`th name.

Names are only ever added at the end, so a code means the same at every commit.
"""

import dataclasses
import reprlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from actfeed_proto.errors import InvalidArgumentError, LimitError, MismatchError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import DTYPES, Array
from actfeed_storage.base.sizes import format_size
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.format.manifest import Manifest

# Every commit writes all the names, and every reader reads them.
MOST_NAMES = 1 << 15
MOST_NAME_BYTES = 1 << 20

_CODE_TYPE = "int16"

Names = Mapping[str, Sequence[str]]


class Codebook:
    """Gives each name of a column the next code when it first appears."""

    def __init__(self, column: str, known: Iterable[str] = ()) -> None:
        self.names: list[str] = []
        self._column = column
        self._codes: dict[str, int] = {}
        self._bytes = 0
        self.codes(known)

    def __len__(self) -> int:
        return len(self.names)

    def code(self, name: str) -> int:
        if not isinstance(name, str):
            raise _not_text(self._column, name)
        if name not in self._codes:
            self._add(str(name))
        return self._codes[name]

    def codes(self, names: Iterable[str]) -> Array:
        return np.fromiter(map(self.code, names), DTYPES[_CODE_TYPE])

    def _add(self, name: str) -> None:
        try:
            size = len(name.encode())
        except UnicodeError:
            raise _not_text(self._column, name) from None
        if len(self) == MOST_NAMES or self._bytes + size > MOST_NAME_BYTES:
            raise LimitError(
                f"with {name[:50]!r}, column {self._column!r} passes the limit of {MOST_NAMES:,} "
                f"names or {format_size(MOST_NAME_BYTES)} of text; names suit labels that many "
                "rows share, so store a number in its place, and keep the text elsewhere"
            )
        self._codes[name] = len(self.names)
        self.names.append(name)
        self._bytes += size


def checked_names(names: object) -> dict[str, tuple[str, ...]]:
    """A caller's `names=`."""
    if not isinstance(names, Mapping):
        raise InvalidArgumentError(
            f"{option('names')} is a {type(names).__name__}; give a dict such as "
            '{"role": ["user", "assistant"]}'
        )
    checked = {}
    for column, given in names.items():
        # A set has no order, and a dict's keys might be meant as the codes.
        if isinstance(given, str | set | frozenset | Mapping) or not isinstance(given, Iterable):
            raise InvalidArgumentError(
                f"the names of {column!r} are a {type(given).__name__}; list them in the order "
                "of their codes"
            )
        book = Codebook(column)
        for place, name in enumerate(given):
            if book.code(name) != place:
                raise InvalidArgumentError(
                    f"the names of {column!r} have {name[:50]!r} twice; give each code its own"
                )
        checked[column] = tuple(book.names)
    return checked


def with_declared(manifest: Manifest, declared: Names) -> Manifest:
    """`manifest`, which has its arrays, with these as all the names of their columns."""
    for column, names in declared.items():
        if (info := manifest.arrays.get(column)) is None:
            raise InvalidArgumentError(
                f"{option('names')} has {column!r}, but the arrays are {listing(manifest.arrays)}; "
                "name the values of one of those"
            )
        _check_holds(info, names)
    return _extended(manifest, declared, set(manifest.open_names) - declared.keys())


def with_found(manifest: Manifest, found: Names) -> Manifest:
    """`manifest` with the names that a writer has met so far, after which more may come."""
    longer = {c: max(names, manifest.names.get(c, ()), key=len) for c, names in found.items()}
    return _extended(manifest, longer, {*manifest.open_names, *found})


def with_names_in(manifest: Manifest, arrays: Mapping[str, Array], declared: Names) -> Manifest:
    """`manifest` with the names that an append of these rows needs."""
    if manifest.arrays:
        manifest = with_declared(manifest, declared)
    found = {}
    for column, values in arrays.items():
        if column in manifest.open_names and not is_text(values):
            raise InvalidArgumentError(
                f"column {column!r} takes its names from the rows, and these are {values.dtype}; "
                f"give text, or declare all of its names with {option('names=')}"
            )
        is_new = not manifest.arrays and column not in declared
        if is_text(values) and (is_new or column in manifest.open_names):
            book = Codebook(column, manifest.names.get(column, ()))
            book.codes(_texts(column, values))
            found[column] = book.names
    return with_found(manifest, found)


def is_text(values: Array) -> bool:
    kind = values.dtype.kind
    return kind in "UT" or (kind == "O" and any(isinstance(each, str) for each in values.flat))


def as_codes(
    column: str, values: Array, names: Sequence[str], stored: ArrayInfo | None, first_row: int
) -> Array:
    """The codes of `values`, which are text. Each must be one of `names`."""
    book = Codebook(column, names)
    codes = book.codes(_texts(column, values))
    if len(book) > len(names):
        row = int((codes >= len(names)).argmax())
        raise InvalidArgumentError(
            f"column {column!r}, row {first_row + row:,} is {book.names[len(names)][:50]!r}, and "
            f"its names are {listing(names)}; add that at the end of {option('names=')}"
        )
    return codes.astype(DTYPES[stored.dtype], copy=False) if stored else codes


def check_codes(column: str, codes: Array, names: Sequence[str], first_row: int) -> None:
    if codes.dtype.kind in "iu" and codes.size and not 0 <= codes.min() <= codes.max() < len(names):
        place = np.argwhere((codes < 0) | (codes >= len(names)))[0]
        raise InvalidArgumentError(
            f"column {column!r}, row {first_row + place[0]:,} is {codes[tuple(place)]}, but it has "
            f"{len(names):,} names; give codes from 0 to {len(names) - 1:,}, or more names"
        )


def _extended(manifest: Manifest, names: Names, still_open: set[str]) -> Manifest:
    for column, new in names.items():
        old = manifest.names.get(column)
        if old is None and manifest.commits and column in manifest.arrays:
            raise InvalidArgumentError(
                f"the store's column {column!r} holds plain numbers; to name them, write it "
                "again with add_column(names=, overwrite=True)"
            )
        if old and tuple(new[: len(old)]) != old:
            raise MismatchError(
                f"the store's column {column!r} has the names {reprlib.repr(list(old))}; give "
                "those first, in that order, and then any new ones"
            )
    joined = {**manifest.names, **{column: tuple(new) for column, new in names.items()}}
    return dataclasses.replace(manifest, names=joined, open_names=tuple(sorted(still_open)))


def _check_holds(info: ArrayInfo, names: Sequence[str]) -> None:
    dtype = DTYPES[info.dtype]
    if info.row_shape or dtype.kind not in "iu" or len(names) - 1 > np.iinfo(dtype).max:
        raise InvalidArgumentError(
            f"array {info.name!r} holds {info.dtype} rows of shape {list(info.row_shape)}, which "
            f"cannot be the codes of {len(names):,} names; give one name or integer a row"
        )


def _texts(column: str, values: Array) -> Iterable[str]:
    if values.ndim != 1:
        raise InvalidArgumentError(
            f"array {column!r} is text of shape {list(values.shape)}; give one name a row"
        )
    return map(values.item, range(len(values)))


def _not_text(column: str, value: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"column {column!r} has named values, and {value!r:.50} is not text; give every row a "
        'name, such as "" for a missing one'
    )
