"""Loads the tensors of a file that `torch.save` wrote, and never the code in it."""

import functools
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from actfeed._core.arrays import to_numpy
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.tools.importers.files import UNNAMED, Entries, by_name

_ZIP_MAGIC = b"PK\x03\x04"


def load_torch_file(path: Path) -> Entries:
    """The file's entries, mapped where its format allows. Nested keys are joined by dots."""
    with path.open("rb") as file:
        mappable = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    return _load(path, mmap=True) if mappable else _load_whole(path, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=2)  # A file of activations, and perhaps its file of tokens.
def _load_whole(path: Path, version: int) -> Entries:
    """For the format of torch 1.5 and older, which would otherwise be read for each piece."""
    return _load(path, mmap=False)


def _load(path: Path, *, mmap: bool) -> Entries:
    import torch

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        fault = f"holds a pickled {found[1]}" if found else "is damaged or holds more than tensors"
        raise InvalidArgumentError(
            f"{path} {fault}, and loading arbitrary objects could run code; "
            "save a tensor, or a dict of tensors"
        ) from None
    return by_name(_entries(saved, "", path), path)


def _entries(saved: object, name: str, path: Path) -> Iterator[tuple[str, object]]:
    tensor = sys.modules["torch"].Tensor
    if isinstance(saved, tensor):
        yield name or UNNAMED, to_numpy(saved, f"{path}: {name or UNNAMED!r}")
    elif isinstance(saved, Mapping):
        for key, value in saved.items():
            yield from _entries(value, f"{name}.{key}" if name else str(key), path)
    elif isinstance(saved, list | tuple) and any(isinstance(value, tensor) for value in saved):
        raise InvalidArgumentError(
            f"{path} holds a list of tensors, which could be sequences, batches or layers; "
            "save them concatenated, or as a dict by name"
        )
    else:
        yield name or UNNAMED, saved
