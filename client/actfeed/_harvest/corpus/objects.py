"""The records of Python objects: lists, iterators, datasets and tables."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from pathlib import Path
from typing import Any

from actfeed._core.arguments import warn
from actfeed._harvest.corpus.datasets import Dataset
from actfeed._harvest.corpus.records import Choose, Record, Records, Unread, plain
from actfeed._harvest.vocabulary import tokenizer_beside
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.arguments import listing


class ObjectRecords(Records):
    """Strings, rows of token ids or records, or columns: a table, or what a tokenizer returns."""

    def __init__(self, documents: Any) -> None:
        super().__init__()
        self._made_by, self._local = None, False
        if isinstance(documents, Dataset):
            documents, self._made_by, self._local = documents
        elif isinstance(files := getattr(documents, "cache_files", None), list) and files:
            self._made_by = tokenizer_beside(Path(files[0]["filename"]))
        self._documents = documents
        self._by_column = is_table(documents) or isinstance(documents, Mapping)
        if not self._by_column:
            _check_lists_documents(documents, "documents")
        if isinstance(documents, Sized) and not isinstance(documents, Mapping):
            self.length = len(documents)
        self.indexed = self._by_column or (
            self.length is not None and hasattr(documents, "__getitem__")
        )

    def count(self, choose: Choose) -> int | None:
        if self._by_column:
            return len(next(iter(self._columns(choose).values())))
        if self.length is None and self._local:
            return sum(1 for _ in self._documents)
        return self.length

    def read(self, choose: Choose, numbers: Iterable[int] | None = None) -> Iterator[Record]:
        if numbers is None or not self.indexed:
            return super().read(choose, numbers)
        if not self._by_column:
            return (self._record(n, _at(self._documents, n)) for n in map(int, numbers))
        columns = self._columns(choose).items()
        return (
            self._record(n, {name: _at(column, n) for name, column in columns})
            for n in map(int, numbers)
        )

    def _scan(self, choose: Choose) -> Iterator[Unread]:
        values = self._documents
        if self._by_column:
            columns = self._columns(choose)
            rows = zip(*columns.values(), strict=True)
            values = (dict(zip(columns, row, strict=True)) for row in rows)
        return (partial(self._record, number, value) for number, value in enumerate(values))

    def _record(self, number: int, value: Any) -> Record:
        return Record(f"document {number}", plain(value), self._made_by)

    def _columns(self, choose: Choose) -> dict[str, Any]:
        table = self._documents
        columns = {name: table[name] for name in choose(_column_names(table), "documents")}
        for name, column in columns.items():
            _check_lists_documents(column, f"documents[{name!r}]")
        if len({len(column) for column in columns.values()}) > 1:
            raise InvalidArgumentError(
                f"documents must hold a list under {listing(columns)}, with one entry a document"
            )
        return columns


def is_table(value: object) -> bool:
    """Whether it is a table of pandas, Polars or Arrow, which iterate over their columns."""
    names = {kind.__name__ for kind in type(value).__mro__}
    return bool(names & {"DataFrame", "Table", "RecordBatch"}) and hasattr(value, "columns")


def _at(values: Any, place: int) -> Any:
    return getattr(values, "iloc", values)[place]  # A pandas Series indexes by label.


def _column_names(table: Any) -> Sequence[str]:
    if is_table(table):
        return list(table.column_names if hasattr(type(table), "to_pylist") else table.columns)
    names = list(table)
    if names and all(hasattr(split, "column_names") for split in table.values()):
        raise InvalidArgumentError(
            f"documents holds the splits {listing(map(str, names))}; "
            f"give one, as in documents[{names[0]!r}]"
        )
    return names


def _check_lists_documents(value: Any, what: str) -> None:
    found = f"{what} is a {type(value).__name__}"
    if isinstance(value, set | frozenset):
        raise InvalidArgumentError(
            f"{found}, which has no order to number or resume by; give a list, such as sorted(...)"
        )
    wrong = (str, bytes, bytearray, Mapping, io.RawIOBase, io.BufferedIOBase)
    if isinstance(value, wrong) or is_table(value) or not isinstance(value, Iterable):
        raise InvalidArgumentError(f"{found}; give a list of documents, or name a file with files=")
    if isinstance(value, io.TextIOBase):
        warn(
            f"{what} is an open file, so each line is read as plain text, with its line ending; "
            "name the file with files= to read its records"
        )
