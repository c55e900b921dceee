"""SAELens's cache: a saved Hugging Face dataset, with one sequence a record."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import Array
from actfeed_storage.base.extras import import_extra
from actfeed_storage.tools.importers.files import (
    Entries,
    described,
    listed_file,
    read_json,
    reading,
)
from actfeed_storage.tools.importers.inputs import FileSet, Input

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
    config = root / "cache_activations_runner_cfg.json"  # Only in a cache from the Hub.
    model, cut = described(config, "model_name"), described(config, "seqpos_slice")
    notes = []
    if isinstance(cut, list) and (any(cut[:1]) or cut[2:] not in ([], [None], [1])):
        notes.append(f"`position` counts only the tokens that SAELens kept (seqpos_slice {cut})")
    return Input(
        "SAELens",
        [file_set for file in files for file_set in _record_batches(file)],
        notes=notes,
        metadata=[path, config, root / "dataset_info.json", *files],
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
        return {name: _as_array(batch[name], name) for name in schema.names}


def _as_array(column: Any, name: str) -> Array:
    """Nested lists of equal lengths as one array over the same memory."""
    column = getattr(column, "storage", column)  # An extension type, once `datasets` is imported.
    shape = [len(column)]
    while not column.null_count and hasattr(column, "value_lengths"):
        lengths = column.value_lengths().to_numpy()
        if np.ptp(lengths):
            raise ValueError(f"the lists in {name!r} differ in length")
        shape.append(int(lengths[0]))
        column = column.flatten()
    if column.null_count:
        raise ValueError(f"{name!r} has missing values")
    return np.asarray(column.to_numpy(zero_copy_only=False)).reshape(shape)
