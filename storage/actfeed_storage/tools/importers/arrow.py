"""Reads Arrow files, and the folders in which Hugging Face's `datasets` saves them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from actfeed_storage.base.extras import import_extra
from actfeed_storage.tools.importers.files import listed_file, read_json, reading


def arrow_batches(path: Path) -> Iterator[Any]:
    """The mapped batches of a file in either of Arrow's formats. `datasets` writes streams."""
    arrow = import_extra("pyarrow", "import")
    mapped = arrow.memory_map(str(path))
    if mapped.read_at(6, 0) == b"ARROW1":
        file = arrow.ipc.open_file(mapped)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        yield from arrow.ipc.open_stream(mapped)


def saved_files(folder: Path) -> list[Path]:
    """Those that `save_to_disk` wrote, in order. Others beside them are caches of `map`."""
    state = folder / "state.json"
    with reading(state):
        names = [entry["filename"] for entry in read_json(state)["_data_files"]]
    return [listed_file(folder, name, state) for name in names]
