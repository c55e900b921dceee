"""SAELens's cache: a saved Hugging Face dataset, with one sequence a record."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.extras import import_extra
from actfeed_storage.tools.importers.columns import entries_of
from actfeed_storage.tools.importers.files import (
    Entries,
    described,
    listed_file,
    read_json,
    reading,
)
from actfeed_storage.tools.importers.inputs import FileSet, Input

CONFIG = "cache_activations_runner_cfg.json"

_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"


def find(root: Path) -> Input | None:
    path = root / "state.json"
    if not path.is_file() or not any(root.glob("*.arrow")):
        return None
    state = read_json(path)
    listed = state.get("_data_files") if isinstance(state, dict) else None
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise InvalidArgumentError(
            f"{path} has no list of files under '_data_files'; restore the one that SAELens wrote"
        )
    files = [listed_file(root, entry.get("filename"), path) for entry in listed]
    if len(set(files)) < len(files):
        raise InvalidArgumentError(f"{path} lists a file twice; restore the one that SAELens wrote")
    source = Input(
        "SAELens",
        [file_set for file in files for file_set in _record_batches(file)],
        metadata=[path, root / "dataset_info.json", *files],
    )
    return with_config(source, root)


def with_config(source: Input, root: Path) -> Input:
    """`source` with what the settings say, which only a cache from the Hub has."""
    config = root / CONFIG
    model, cut = described(config, "model_name"), described(config, "seqpos_slice")
    notes = list(source.notes)
    if isinstance(cut, list) and (any(cut[:1]) or cut[2:] not in ([], [None], [1])):
        notes.append(f"`position` counts only the tokens that SAELens kept (seqpos_slice {cut})")
    return replace(
        source,
        format="SAELens",
        notes=notes,
        metadata=[*source.metadata, config],
        model=model if isinstance(model, str) else None,
    )


def _record_batches(path: Path) -> Iterator[FileSet]:
    arrow = import_extra("pyarrow", "import")
    with reading(path), arrow.memory_map(str(path)) as file:
        schema = arrow.ipc.read_schema(arrow.ipc.read_message(file))
        offset, end = file.tell(), file.size() - len(_END_OF_STREAM)
        # Without this mark, a file that was cut between two batches would look whole.
        if file.read_at(len(_END_OF_STREAM), end) != _END_OF_STREAM:
            raise ValueError("it is cut short")
        while offset < end:
            file.seek(offset)
            if arrow.ipc.read_record_batch(arrow.ipc.read_message(file), schema).num_rows:
                yield FileSet([path], functools.partial(_map, path, schema, offset))
            offset = file.tell()


def _map(path: Path, schema: Any, offset: int) -> Entries:
    arrow = import_extra("pyarrow", "import")
    with reading(path), arrow.memory_map(str(path)) as file:
        file.seek(offset)
        batch = arrow.ipc.read_record_batch(arrow.ipc.read_message(file), schema)
        return entries_of(batch)
