"""crosslayer-coding's cache: HDF5 or .npz chunks, with each layer's inputs and targets."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.tools.importers.bits import viewed
from actfeed_storage.tools.importers.deferred import Deferred
from actfeed_storage.tools.importers.files import Entries, LoadTorch, read_json
from actfeed_storage.tools.importers.inputs import FileSet, Input
from actfeed_storage.tools.importers.tensor_files import map_file

_CHUNK = re.compile(r"chunk_[0-9]+\.(?:h5|hdf5|npz)")


def find(root: Path, entries: Sequence[Path], load_torch: LoadTorch) -> Input | None:
    path = root / "metadata.json"
    chunks = [entry for entry in entries if _CHUNK.fullmatch(entry.name)]
    if not chunks or not path.is_file():
        return None
    metadata = read_json(path)
    if not isinstance(metadata, dict) or not {"num_layers", "d_model"} <= metadata.keys():
        return None
    for number, chunk in enumerate(chunks):
        if chunk.stem != f"chunk_{number}":
            raise InvalidArgumentError(
                f"{root} has {chunk.name} where chunk_{number} should come; restore the missing "
                f"chunk or move the extra one away, or move {path.name} away to import them as "
                "they are"
            )
    view_as = "bfloat16" if str(metadata.get("dtype")).endswith("bfloat16") else None
    model, rows = metadata.get("model_name"), metadata.get("total_tokens")
    return Input(
        "crosslayer-coding",
        [FileSet([c], functools.partial(_map, c, view_as, load_torch)) for c in chunks],
        metadata=[path, root / "index.bin", root / "norm_stats.json"],
        model=model if isinstance(model, str) else None,
        rows=rows if isinstance(rows, int) else None,
    )


def _map(path: Path, view_as: str | None, load_torch: LoadTorch) -> Entries:
    return {
        name: viewed(value, view_as) if isinstance(value, Deferred) else value
        for name, value in map_file(path, load_torch).items()
    }
