"""The caches of Llamascopium and Activault: a folder for each hook, with files that pair up."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import Array
from actfeed_storage.tools.importers.files import (
    Entries,
    LoadTorch,
    by_name,
    described,
    visible_entries,
)
from actfeed_storage.tools.importers.inputs import MASK, PADDING_MASK, FileSet, Input
from actfeed_storage.tools.importers.merging import merged
from actfeed_storage.tools.importers.padding import with_bos
from actfeed_storage.tools.importers.tensor_files import map_file

_Key = tuple[int | str, ...]


@dataclass(frozen=True)
class _Format:
    name: str
    tensor: str
    """The key of the activations in each file."""
    pattern: re.Pattern[str]
    """Matches a file's name. Its groups pair the file with those of other hooks, and order it."""


_LLAMASCOPIUM = _Format(
    "Llamascopium",
    "activation",
    re.compile(r"(?:shard-([0-9]+)-)?chunk-([0-9]{8,})\.(?:safetensors|pt)"),
)
_ACTIVAULT = _Format("Activault", "states", re.compile(r"(.+)--[0-9]+_.*\.saved\.pt"))


def find(root: Path, entries: Sequence[Path], load_torch: LoadTorch) -> Input | None:
    """The cache in `root`, which holds the hooks' folders or is one of them."""
    folders = {entry: visible_entries(entry) for entry in entries if entry.is_dir()}
    for candidates in ({root: list(entries)}, folders):
        for kind in (_LLAMASCOPIUM, _ACTIVAULT):
            found = {folder.name: _keyed(kind, paths) for folder, paths in candidates.items()}
            if hooks := {hook: files for hook, files in found.items() if files}:
                first = next(iter(next(iter(hooks.values())).values()))
                if kind.tensor in (sample := map_file(first, load_torch)):
                    file_sets = _file_sets(kind, root, hooks, load_torch)
                    source = Input(kind.name, file_sets, {"hooks": list(hooks)})
                    if kind is _ACTIVAULT:
                        return _activault(source, first.parent.parent)
                    return _llamascopium(source, first, sample)
    return None


def _activault(source: Input, root: Path) -> Input:
    config = root / "cfg.json"
    model = described(config, "transformer_config", "model_name")
    own = [
        path.with_name(name)
        for path in source.file_sets[0].files
        for name in ("metadata.json", "statistics.json")
    ]
    return replace(source, metadata=[config, *own], model=model if isinstance(model, str) else None)


def _llamascopium(source: Input, first: Path, sample: Entries) -> Input:
    """A record for each sequence names the model: in a .pt file, or beside a .safetensors one."""
    record = sample.get("meta") or described(first.with_suffix(".meta.json"))
    while record and isinstance(record, list):
        record = record[0]
    model = record.get("model_name") if isinstance(record, dict) else None
    kept = _shared_mask(sample)
    counts_bos = kept is not None and not np.array_equal(with_bos(kept), kept)
    return replace(
        source,
        model=model if isinstance(model, str) else None,
        # Rows whose positions did not count the BOS must not be continued with ones that do.
        key={"position": "counts the BOS"} if counts_bos else {},
        pads=True,
    )


def _shared_mask(entries: Entries) -> Array | None:
    """Llamascopium's one mask of padding and BOS, unless the file tells them apart itself."""
    masks = [m for name in (MASK, PADDING_MASK) if isinstance(m := entries.get(name), np.ndarray)]
    if not masks or masks[0].ndim < 2 or not np.array_equal(masks[0], masks[-1]):
        return None
    return masks[0].astype(bool)


def _keyed(kind: _Format, paths: Sequence[Path]) -> dict[_Key, Path]:
    files: dict[_Key, Path] = {}
    for path in paths:
        if match := kind.pattern.fullmatch(path.name):
            words = match.groups("-1")
            key = words if kind is _ACTIVAULT else tuple(map(int, words))
            if files.setdefault(key, path) != path:
                raise InvalidArgumentError(
                    f"{files[key]} and {path.name} are two copies of one batch; move one away"
                )
    return files


def _file_sets(
    kind: _Format, root: Path, hooks: Mapping[str, Mapping[_Key, Path]], load_torch: LoadTorch
) -> list[FileSet]:
    every = {key: path for files in hooks.values() for key, path in files.items()}
    for hook, files in hooks.items():
        if missing := [every[key].name for key in every.keys() - files.keys()]:
            raise InvalidArgumentError(
                f"{root / hook} has no match for the other hooks' {listing(missing)}; restore "
                "what is missing, move those files away, or import each hook's folder by itself"
            )
    file_sets = []
    for key in sorted(every):
        paths = {hook: files[key] for hook, files in hooks.items()}
        file_sets.append(
            FileSet(list(paths.values()), functools.partial(_map, kind, paths, load_torch))
        )
    return file_sets


def _map(kind: _Format, paths: Mapping[str, Path], load_torch: LoadTorch) -> Entries:
    hooks: dict[str, Array] = {}
    rest: dict[Path, Entries] = {}
    first = next(iter(paths))
    for hook, path in paths.items():
        rest[path] = entries = dict(map_file(path, load_torch))
        if not isinstance(values := entries.pop(kind.tensor, None), np.ndarray):
            raise InvalidArgumentError(
                f"{path} holds {listing(entries)}, but a file of {kind.name}'s holds "
                f"{kind.tensor!r}; restore it, or move it away"
            )
        hooks[hook] = values
        axes = min(values.ndim, hooks[first].ndim, 3) - 1
        if values.shape[:axes] != hooks[first].shape[:axes]:
            raise InvalidArgumentError(
                f"{path} and {paths[first]} hold different tokens, so their rows do not line up; "
                "import each hook's folder by itself"
            )
    shared = merged(rest)
    if kind is _LLAMASCOPIUM and (kept := _shared_mask(shared)) is not None:
        shared |= {MASK: kept, PADDING_MASK: with_bos(kept)}
    return by_name([*hooks.items(), *shared.items()], paths[first])
