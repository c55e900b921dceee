"""Parquet files with activations in a column of lists, such as SAELens's caches on the Hub."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.extras import import_extra
from actfeed_storage.tools.importers import saelens
from actfeed_storage.tools.importers.columns import entries_of
from actfeed_storage.tools.importers.files import Entries, reading, visible_entries
from actfeed_storage.tools.importers.inputs import FileSet, Input, Join
from actfeed_storage.tools.importers.series import arrange

SUFFIXES = (".parquet", ".pq")

_BATCH_BYTES = 16 << 20
_BATCH_RECORDS = 4096
_NUMBERED = re.compile(r"(.*)-[0-9]+-of-([0-9]+)(?:-[0-9a-f]+)?")


def find(root: Path, entries: Sequence[Path], join: Join | None) -> Input | None:
    """The files among `entries`, or else in the folder where `datasets` uploads them."""
    files = _among(entries)
    if not files and (root / "data").is_dir():
        files = _among(visible_entries(root / "data"))
    if not files:
        return None
    if join not in (None, Join.ALL):
        raise InvalidArgumentError(
            f"Parquet files such as {files[0]} can only continue one another's rows; leave out "
            f"{option('join=')}"
        )
    file_sets = [file_set for path in files for file_set in _batches(path)]
    notes = _on_parts(files) if root.is_dir() else []
    # The names that `datasets` gives end in the number of parts, which says nothing of hooks.
    named = [p.with_stem(m[1]) if (m := _NUMBERED.fullmatch(p.stem)) else p for p in files]
    notes += arrange(named, join)[1]
    source = Input("Parquet", file_sets, notes=notes, metadata=files, axes_known=False)
    if (root / saelens.CONFIG).is_file():
        return saelens.with_config(replace(source, axes_known=True), root)
    return source


def _among(entries: Sequence[Path]) -> list[Path]:
    return [path for path in entries if path.suffix.lower() in SUFFIXES and not path.is_dir()]


def _on_parts(files: Sequence[Path]) -> list[str]:
    splits = [match.groups() for path in files if (match := _NUMBERED.fullmatch(path.stem))]
    return [
        f"{found:,} of the {int(parts):,} files of {name!r} are in {files[0].parent}"
        for name, parts in dict.fromkeys(splits)
        if (found := splits.count((name, parts))) != int(parts)
    ]


def _batches(path: Path) -> Iterator[FileSet]:
    """A row group can be larger than memory, so each is taken in batches."""
    with reading(path):
        metadata = import_extra("pyarrow.parquet", "import").read_metadata(path)
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        values = sum(group.column(at).num_values for at in range(group.num_columns))
        size = max(1, group.total_byte_size, 4 * values)
        records = min(_BATCH_RECORDS, max(1, _BATCH_BYTES * group.num_rows // size))
        for batch in range(-(-group.num_rows // records)):
            yield FileSet([path], functools.partial(_map, path, number, records, batch))


def _map(path: Path, group: int, records: int, batch: int) -> Entries:
    with reading(path):
        return _reader(path, path.stat().st_mtime_ns).entries(group, records, batch)


class _Reader:
    """Decodes a row group from its start, so it is quick only while batches are asked in order."""

    def __init__(self, path: Path, version: int) -> None:
        self._file = import_extra("pyarrow.parquet", "import").ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        self._at: tuple[int, int] | None = None
        self._batches: Iterator[Any] = iter(())
        self._entries: Entries = {}

    def entries(self, group: int, records: int, batch: int) -> Entries:
        if self._at == (group, batch):
            return self._entries
        at, self._at = self._at, None  # A read that fails cannot go on.
        if at is None or at[0] != group or at[1] > batch:
            self._batches = self._file.iter_batches(records, [group], use_threads=False)
            at = group, -1
        for number in range(at[1] + 1, batch + 1):
            found = next(self._batches)
            left = self._file.metadata.row_group(group).num_rows - number * records
            if found.num_rows != min(records, left):
                raise ValueError(f"row group {group} does not have the records that it claims")
        self._entries, self._at = entries_of(found), (group, batch)
        return self._entries


_reader = functools.lru_cache(maxsize=1)(_Reader)
