"""Reads CSV, Parquet and Arrow files with pyarrow, a batch of rows at a time."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from csv import Error as CsvError
from csv import field_size_limit
from csv import reader as csv_reader
from pathlib import Path
from typing import Any, NamedTuple

from actfeed._core.arguments import warn
from actfeed._harvest.corpus.lines import open_bytes, read_lines
from actfeed._harvest.corpus.records import Choose
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.extras import import_extra
from actfeed_storage.tools.importers.arrow import arrow_batches

_CSV_BLOCK_BYTES = 16 << 20  # pyarrow cannot read a row that is longer than its block.
_MOST_TITLE_LINES = 10


def row_of(batch: Any, row: int) -> dict[str, Any]:
    return {name: batch.column(at)[row].as_py() for at, name in enumerate(batch.schema.names)}


def count_parquet(path: Path) -> int:
    with _reading(path, "Parquet"):
        return int(import_extra("pyarrow.parquet", "datasets").read_metadata(path).num_rows)


def read_parquet(path: Path, choose: Choose) -> Iterator[Any]:
    parquet = import_extra("pyarrow.parquet", "datasets")
    with _reading(path, "Parquet"), parquet.ParquetFile(path) as file:
        yield from file.iter_batches(256, columns=choose(file.schema_arrow.names, str(path)))


def read_arrow(path: Path, choose: Choose) -> Iterator[Any]:
    with _reading(path, "Arrow"):
        for batch in arrow_batches(path):
            yield batch.select(choose(batch.schema.names, str(path)))


def read_csv(
    path: Path, choose: Choose, tabs: bool, given: str | None, used: set[str]
) -> Iterator[Any]:
    """Every cell is read as text, so that a document such as "NA" or "007" stays as it is."""
    arrow, csv, compute = (
        import_extra(f"pyarrow{module}", "datasets") for module in ("", ".csv", ".compute")
    )
    header = _find_header(path, read_lines(path, given, used), choose, tabs)
    if header is None:
        return
    number, delimiter, names = header
    parsing = csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip().strip("\x1a") else "skip",
    )
    remedy = (
        "give each row the cells that the header names, and quote those that hold a "
        f"{delimiter!r}; name an encoding other than UTF-8 with {option('encoding=')}"
    )
    with _reading(path, "a table", remedy), open_bytes(path, given, used) as (binary, encoding):
        wanted = choose(names, str(path))
        if twice := [name for name in wanted if names.count(name) > 1]:
            raise InvalidArgumentError(f"{path} has two columns named {twice[0]!r}; rename one")
        reading = csv.ReadOptions(
            use_threads=False,
            block_size=_CSV_BLOCK_BYTES,
            skip_rows=number,
            column_names=names,
            encoding=encoding,
        )
        as_text = csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, arrow.string()), include_columns=wanted
        )
        # pyarrow lets a stray quote swallow rows, so a strict parser reads along with it.
        field_size_limit(max(field_size_limit(), _CSV_BLOCK_BYTES))
        lines = (line for at, line in read_lines(path, given, used) if at > number)
        strict, warned = csv_reader(lines, delimiter=delimiter, strict=True), False
        for batch in csv.open_csv(binary, reading, parsing, as_text):
            # Many programs write TSV without quoting, where two stray quotes can pass for a pair.
            paired = delimiter == "\t" and any(
                compute.any(compute.match_substring_regex(column, r"\n.*\t")).as_py()
                for column in batch.columns
            )
            if not warned and (warned := paired or not _parses(strict, len(batch))):
                warn(
                    f"a cell of {path} starts with a quote that does not end with it, and may "
                    "swallow rows; if the file's quotes are plain text, convert it to .jsonl"
                )
            yield batch


def _parses(rows: Iterator[list[str]], count: int) -> bool:
    try:
        for _ in itertools.islice(rows, count):
            pass
    except CsvError:
        return False
    return True


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _find_header(
    path: Path, lines: Iterator[tuple[int, str]], choose: Choose, tabs: bool
) -> _Header | None:
    """The first line, unless that is a title or a comment and a later one names the field."""
    first = None
    for number, line in itertools.islice(lines, _MOST_TITLE_LINES + 1):
        # Where a comma is the decimal mark, spreadsheets separate with semicolons.
        delimiter = "\t" if tabs and "\t" in line else max(",;\t|", key=line.count)
        try:
            cells = next(csv_reader([line], delimiter=delimiter))
        except CsvError:  # A cell too long to be a name.
            cells = [line[:80]]
        header = _Header(number, delimiter, [cell.strip() for cell in cells])
        if tabs and len(cells) == 1:
            header = header._replace(delimiter="\t")
        first = first or header
        named = [name for name in header.names if name]
        # A row of data can hold a field's name too, but seldom without a number beside it.
        could_be = header is first or (len(named) > 1 and not any(map(str.isdigit, named)))
        if could_be and _has_field(header.names, choose):
            if header is not first:
                warn(f"the header of {path} is on line {number}; the lines above it are skipped")
            if cells[1:] and all(cell.startswith(" ") for cell in cells[1:]):
                warn(f"{path} has a space after each {delimiter!r}, which stays part of the text")
            return header
        if len(named) > 1 and not line.startswith("#"):
            break
    return first


def _has_field(names: list[str], choose: Choose) -> bool:
    try:
        choose(names, "")
    except InvalidArgumentError:
        return False
    return True


@contextmanager
def _reading(path: Path, kind: str, remedy: str = "check the file") -> Iterator[None]:
    arrow = import_extra("pyarrow", "datasets")
    try:
        yield
    except (OSError, UnicodeError, arrow.ArrowException) as error:
        raise InvalidArgumentError(f"cannot read {path} as {kind} ({error}); {remedy}") from error
