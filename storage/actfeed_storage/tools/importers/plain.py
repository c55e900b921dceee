"""A tensor file, or a folder of them."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.tools.importers import raw
from actfeed_storage.tools.importers.companions import (
    SHARED,
    Companion,
    Open,
    length,
    named_as_companions,
    paired,
    shaped_as_companions,
)
from actfeed_storage.tools.importers.files import UNNAMED, Entries, LoadTorch
from actfeed_storage.tools.importers.inputs import (
    SEQUENCES,
    FileSet,
    Input,
    Join,
    Sequences,
    Settings,
)
from actfeed_storage.tools.importers.merging import merged
from actfeed_storage.tools.importers.series import arrange, series_name
from actfeed_storage.tools.importers.tensor_files import CONTAINERS, SUFFIXES, map_file

FORMAT = "tensor files"


def find(entries: Sequence[Path], settings: Settings, load_torch: LoadTorch) -> Input | None:
    """The files among `entries`, in that order. `tokens_3.npy` goes with the other file 3."""
    join, raw_files = settings.join, raw.among(entries) if settings.raw_shape else {}

    def open_file(path: Path) -> Entries:
        return raw.map_rows(path, settings) if path in raw_files else map_file(path, load_torch)

    known = [p for p in entries if p.suffix.lower() in SUFFIXES and not p.is_dir()]
    companions = named_as_companions(known) if len(entries) > 1 else {}
    files = _without([*raw_files, *(p for p in known if p not in raw_files)], companions)
    notes = []
    continued = join in (None, Join.ALL)
    # Beside other tensor files, a container is taken for statistics and the like.
    simple = _simple(files)
    containers = [path for path in files if path.suffix.lower() in CONTAINERS]
    per_prompt = continued and bool(simple) and _is_vllm_file(simple[0], open_file)
    if per_prompt:
        notes.append("each file is read as one sequence, as vLLM saves a prompt")
    elif continued and len(set(map(series_name, files))) > 1:
        labels = shaped_as_companions(simple, containers, open_file)
        if labels and _without(files, labels):
            notes.append(f"the files named {listing(labels)} are taken to label the others' rows")
            companions |= labels
    files = list(raw_files) if settings.raw_shape else _without(simple, companions) or containers
    if not files:
        return None
    if files != containers and not settings.raw_shape:
        read = {name: _simple(paths) for name, paths in companions.items()}
        companions = {name: paths for name, paths in read.items() if paths}
    _refuse_copies(files)
    runs, doubts = arrange(files, Join.ALL if per_prompt else join)
    if join and len(files) == 1:
        notes.append(f"{option('join=')} has no effect on one file")
    firsts = [next(iter(run.values())) for run in runs]
    beside = [list(paired(name, paths, firsts, open_file)) for name, paths in companions.items()]
    file_sets = [
        FileSet(
            [*run.values(), *(companion.path for companion in theirs)],
            functools.partial(_map_prompt if per_prompt else _map, run, theirs, open_file),
        )
        for run, *theirs in zip(runs, *beside, strict=True)
    ]
    return Input(FORMAT, file_sets, notes=[*doubts, *notes], axes_known=False)


def _simple(files: Sequence[Path]) -> list[Path]:
    return [path for path in files if path.suffix.lower() not in CONTAINERS]


def _without(files: Sequence[Path], companions: Mapping[str, Sequence[Path]]) -> list[Path]:
    taken = {path for paths in companions.values() for path in paths}
    return [path for path in files if path not in taken]


def _refuse_copies(files: Sequence[Path]) -> None:
    stems: dict[str, Path] = {}
    for path in files:
        if stems.setdefault(path.stem, path) != path:
            raise InvalidArgumentError(
                f"{stems[path.stem]} and {path.name} look like the same rows in two formats; "
                "move one of them away"
            )


def _is_vllm_file(path: Path, open_file: Open) -> bool:
    """vLLM saves each prompt's `[tokens, layers, d]` in a file of its own."""
    if path.suffix != ".safetensors":
        return False
    axes = {name: v.ndim for name, v in open_file(path).items() if isinstance(v, np.ndarray)}
    return (axes.get("hidden_states"), axes.get("token_ids")) == (3, 1)


def _map_prompt(
    hooks: Mapping[str, Path], companions: Sequence[Companion], open_file: Open
) -> Entries:
    entries = _map(hooks, companions, open_file)
    return {**entries, SEQUENCES: Sequences(np.array([0, length(entries)]))}


def _map(hooks: Mapping[str, Path], companions: Sequence[Companion], open_file: Open) -> Entries:
    files = {path: _named(hook, open_file(path)) for hook, path in hooks.items()}
    (first, expected), *rest = ((path, length(entries)) for path, entries in files.items())
    for path, found in rest:
        if found != expected:
            raise InvalidArgumentError(
                f"{path} holds {found:,} rows or sequences and {first.name} holds {expected:,}, "
                "so they are not hooks of the same tokens; import them separately"
            )
    return merged(files | {each.path: each.entries(open_file) for each in companions})


def _named(hook: str, entries: Entries) -> Entries:
    """The entries under the name of their file's hook, but for those that all hooks share."""
    if not hook:
        return entries
    names = {key: key for key in SHARED} | {UNNAMED: hook}
    return {names.get(key, f"{hook}.{key}"): value for key, value in entries.items()}
