"""What every source of a corpus gives: whole records, each with its place."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing

Choose = Callable[[Sequence[str], str], Sequence[str]]
"""Given a table's columns and a name for the table, it returns the columns to read."""


class Record(NamedTuple):
    where: str
    """Locates the record in an error message."""
    value: Any
    """A mapping of fields, or a bare value such as a line of text."""
    made_by: str | None = None
    """The tokenizer that made its ids, if its dataset records that."""
    file: Path | None = None
    cells: bool = False
    """It is a row of a CSV file, whose fields are all text, whatever they stand for."""

    def typed(self, name: str) -> Any:
        """A field that need not be text. A cell is read as JSON if it is that, so 007 is text."""
        value = self.value[name]
        if not self.cells:
            return plain(value)
        try:
            return json.loads(value.lower() if value.lower() in ("true", "false") else value)
        except (ValueError, RecursionError):
            return value or None


Unread = Callable[[], Record]
"""A record that has been found but not parsed, so that passing over it costs little."""


class Records(ABC):
    """The records of a corpus, numbered from 0. Each call reads from the start.

    Attributes:
        length: How many there are, if that is known without reading them.
        plain_bytes: The size of their files, if that tells roughly how much text they hold.
        indexed: Whether `read` goes straight to the records that it is asked for.
        used: Holds "encoding" once that setting has made a difference.
    """

    def __init__(self) -> None:
        self.length: int | None = None
        self.plain_bytes: int | None = None
        self.indexed = False
        self.used: set[str] = set()

    @abstractmethod
    def count(self, choose: Choose) -> int | None:
        """How many there are, which may take a pass. None for a stream, which may have no end."""

    @abstractmethod
    def _scan(self, choose: Choose) -> Iterator[Unread]: ...

    def read(self, choose: Choose, numbers: Iterable[int] | None = None) -> Iterator[Record]:
        """All the records, or those with these ascending numbers.

        A table's records have only the chosen fields. Other records have all of theirs.
        """
        scan = self._scan(choose)
        if numbers is None:
            yield from (read() for read in scan)
            return
        passed = 0
        for number in map(int, numbers):
            if (read := next(itertools.islice(scan, number - passed, None), None)) is None:
                raise InvalidArgumentError(
                    f"the corpus has no document {number:,} now, though it had when it was "
                    "counted; leave it unchanged during a harvest"
                )
            passed = number + 1
            yield read()


def first_field(
    present: Iterable[str], candidates: Sequence[str], where: str, setting: str = "field"
) -> str:
    """The first of `candidates` that a record or table has. `setting` is what names another."""
    names = list(present)
    for name in candidates:
        if name in names:
            return name
    raise InvalidArgumentError(
        f"{where} has no field {' or '.join(map(repr, candidates))}; it has "
        f"{listing(map(str, names))}; name the right one with {option(setting + '=')}"
    )


def plain(value: Any) -> Any:
    """Arrow's columns give scalars of their own, and pandas nests lists as arrays of objects."""
    if hasattr(value, "as_py"):
        return value.as_py()
    if getattr(value, "dtype", None) == "O" and hasattr(value, "tolist"):
        return value.tolist()
    return value
