"""A tensor file, or a folder of them."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.tools.importers.deferred import Deferred
from actfeed_storage.tools.importers.files import UNNAMED, Entries, LoadTorch
from actfeed_storage.tools.importers.inputs import MASK_NAMES, TOKEN_NAMES, FileSet, Input, Join
from actfeed_storage.tools.importers.merging import merged
from actfeed_storage.tools.importers.series import arrange
from actfeed_storage.tools.importers.tensor_files import SUFFIXES, map_file

FORMAT = "tensor files"

_SHARED = TOKEN_NAMES + MASK_NAMES
_COMPANION = re.compile(f"({'|'.join(_SHARED)})[-_.0-9]*")


def is_tensor_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def find(entries: Sequence[Path], join: Join | None, load_torch: LoadTorch) -> Input | None:
    """The files among `entries`, in that order. `tokens_3.npy` goes with the other file 3."""
    files: dict[str, Path] = {}
    companions: dict[str, list[Path]] = {}
    for path in filter(is_tensor_file, entries):
        if len(entries) > 1 and (match := _COMPANION.fullmatch(path.stem.lower())):
            companions.setdefault(match[1], []).append(path)
        elif files.setdefault(path.stem, path) != path:
            raise InvalidArgumentError(
                f"{files[path.stem]} and {path.name} look like the same rows in two formats; "
                "move one of them away"
            )
    if not files:
        return None
    runs, notes = arrange(list(files.values()), join)
    if join and len(files) == 1:
        notes.append(f"{option('join=')} has no effect on one file")
    firsts = [next(iter(run.values())) for run in runs]
    for name, paths in companions.items():
        if len(paths) != len(runs) or not all(map(_same_number, paths, firsts)):
            raise InvalidArgumentError(
                f"the {len(paths):,} {name!r} files in {paths[0].parent} do not pair with its "
                f"{len(runs):,} other files; give one for each, under the same number"
            )
    file_sets = []
    for index, run in enumerate(runs):
        beside = {name: paths[index] for name, paths in companions.items()}
        mapper = functools.partial(_map, run, beside, load_torch)
        file_sets.append(FileSet([*run.values(), *beside.values()], mapper))
    return Input(FORMAT, file_sets, notes=notes, axes_known=False)


def _same_number(companion: Path, path: Path) -> bool:
    ours, theirs = (list(map(int, re.findall("[0-9]+", p.stem))) for p in (companion, path))
    return not ours or ours == theirs[-len(ours) :]


def _map(
    hooks: Mapping[str, Path], companions: Mapping[str, Path], load_torch: LoadTorch
) -> Entries:
    files = {path: _named(hook, map_file(path, load_torch)) for hook, path in hooks.items()}
    lengths = {path: _length(entries) for path, entries in files.items()}
    (first, expected), *rest = lengths.items()
    for path, length in rest:
        if length != expected:
            raise InvalidArgumentError(
                f"{path} holds {length:,} rows or sequences and {first.name} holds {expected:,}, "
                "so they are not hooks of the same tokens; import them separately"
            )
    for name, path in companions.items():
        entries = map_file(path, load_torch)
        files[path] = {name if key == UNNAMED else key: value for key, value in entries.items()}
    return merged(files)


def _named(hook: str, entries: Entries) -> Entries:
    """The entries under the name of their file's hook, but for those that all hooks share."""
    if not hook:
        return entries
    names = {key: key for key in _SHARED} | {UNNAMED: hook}
    return {names.get(key, f"{hook}.{key}"): value for key, value in entries.items()}


def _length(entries: Entries) -> int:
    tensors = [v for v in entries.values() if isinstance(v, np.ndarray | Deferred) and v.ndim]
    return max(tensors, key=lambda values: values.size).shape[0] if tensors else 0
