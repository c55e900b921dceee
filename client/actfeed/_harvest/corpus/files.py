"""The records of a corpus's files. A file's suffix tells its format."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from actfeed._core.arguments import warn
from actfeed._harvest.corpus import tables
from actfeed._harvest.corpus.lines import DECOMPRESSORS, read_lines
from actfeed._harvest.corpus.records import Choose, Record, Records, Unread
from actfeed._harvest.vocabulary import tokenizer_beside
from actfeed_proto.errors import InvalidArgumentError

TEXT = (".txt", ".text")
JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".jl")
CSV = (".csv", ".tsv")
PARQUET = (".parquet", ".pq")
ARROW = (".arrow", ".feather")
SUFFIXES = (*TEXT, *JSON_LINES, ".json", *CSV, *PARQUET, *ARROW)

_Lines = Iterator[tuple[int, str]]


def format_of(path: Path) -> str:
    """Its suffix, or the one before that of its compression."""
    compressed = path.suffix.lower() in DECOMPRESSORS
    return (path.with_suffix("") if compressed else path).suffix.lower()


class FileRecords(Records):
    def __init__(self, paths: Sequence[Path], encoding: str | None) -> None:
        super().__init__()
        self._paths, self._encoding = paths, encoding
        if not any(path.suffix.lower() in (*DECOMPRESSORS, *PARQUET, *ARROW) for path in paths):
            self.plain_bytes = sum(path.stat().st_size for path in paths)

    def count(self, choose: Choose) -> int:
        return sum(
            tables.count_parquet(path)
            if format_of(path) in PARQUET
            else sum(1 for _ in self._scan_file(path, choose))
            for path in self._paths
        )

    def _scan(self, choose: Choose) -> Iterator[Unread]:
        for path in self._paths:
            yield from self._scan_file(path, choose)

    def _scan_file(self, path: Path, choose: Choose) -> Iterator[Unread]:
        kind = format_of(path)
        made_by = tokenizer_beside(path) if kind in SUFFIXES and kind not in TEXT else None

        def records(
            unit: str, found: Iterable[tuple[int, Any]], parse: Callable[[Any, int], Any]
        ) -> Iterator[Unread]:
            def read(number: int, raw: Any) -> Record:
                where = f"{path}, {unit} {number}"
                return Record(where, parse(raw, number), made_by, path, cells=kind in CSV)

            return (partial(read, number, raw) for number, raw in found)

        if kind in (*CSV, *PARQUET, *ARROW):
            if kind in CSV:
                batches = tables.read_csv(path, choose, kind == ".tsv", self._encoding, self.used)
            else:
                batches = (tables.read_parquet if kind in PARQUET else tables.read_arrow)(
                    path, choose
                )
            rows = ((batch, row) for batch in batches for row in range(batch.num_rows))
            return records("record", enumerate(rows, 1), lambda at, _: tables.row_of(*at))
        lines = read_lines(path, self._encoding, self.used)
        head = list(itertools.islice(lines, 2)) if kind not in (*TEXT, *JSON_LINES) else []
        lines = itertools.chain(head, lines)
        if kind == ".json" and head and not _has_record_lines([line for _, line in head]):
            return records("record", enumerate(_json_array(path, lines), 1), lambda raw, _: raw)
        if kind in (*JSON_LINES, ".json"):
            return records("line", lines, partial(_parse_json, path))
        if head and isinstance(_as_json(head[0][1]), dict):
            warn(f"{path} is read as plain text; to read its JSON records, name it .jsonl")
        return records("line", lines, lambda line, _: line)


def _as_json(line: str) -> Any:
    try:
        return json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return None


def _has_record_lines(head: Sequence[str]) -> bool:
    """Whether a .json file that starts with these two lines has a record on each."""
    first = _as_json(head[0])
    if isinstance(first, list) and len(head) == 1:
        return bool(first) and all(isinstance(token, int) for token in first)
    return first is not None


def _json_array(path: Path, lines: _Lines) -> list[Any]:
    # Blank lines are put back, so that an error's line is the file's.
    numbered = dict(lines)
    text = "\n".join(numbered.get(number, "") for number in range(1, max(numbered) + 1))
    whole = _parse_json(path, text, 1)
    return whole if isinstance(whole, list) else [whole]


def _parse_json(path: Path, text: str, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise InvalidArgumentError(
            f"{path}, line {line} is not valid JSON ({getattr(error, 'msg', error)}); put one "
            "whole record on each line, or one array of records in a .json file"
        ) from error
