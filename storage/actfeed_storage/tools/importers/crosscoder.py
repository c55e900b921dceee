"""crosscoder_learning's cache: a folder of headerless shards for each hook, and the tokens."""

import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import DTYPES, Array, Ids
from actfeed_storage.tools.importers.files import (
    UNNAMED,
    Entries,
    LoadTorch,
    map_raw,
    read_json,
    reading,
)
from actfeed_storage.tools.importers.inputs import SEQUENCES, TOKEN, FileSet, Input, Sequences
from actfeed_storage.tools.importers.tensor_files import map_file

_CONFIG = "config.json"
_STATISTICS = ("mean.pt", "std.pt", "count.pt", "M2.pt")


class _Shard(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]


def find(root: Path, entries: Sequence[Path], load_torch: LoadTorch) -> Input | None:
    """The cache in `root`, which holds the hooks' folders or is one of them."""
    folders = [root] if _is_hook(root) else list(filter(_is_hook, entries))
    if not folders:
        return None
    configs = {folder: _config(folder / _CONFIG) for folder in folders}
    hooks = {
        folder.name: [_shard(folder / f"shard_{n}.memmap") for n in range(config["shard_count"])]
        for folder, config in configs.items()
    }
    sizes, *others = ([shard.shape[0] for shard in shards] for shards in hooks.values())
    shuffled = any(config.get("shuffle_shards") for config in configs.values())
    if any(shuffled or theirs != sizes for theirs in others):
        fault = "were each shuffled in an order of their own" if shuffled else "differ in length"
        raise InvalidArgumentError(
            f"the shards of the hooks in {root} {fault}, so their rows do not line up; import "
            "each hook's folder by itself"
        )
    config, bounds = configs[folders[0]], np.cumsum([0, *sizes])
    tokens, ranges = (folders[0].parent / name for name in ("tokens.pt", "sequence_ranges.pt"))
    wanted = {tokens: "store_tokens", ranges: "store_sequence_ranges"}
    beside = [path for path, key in wanted.items() if config.get(key) and path.exists()]
    notes = [
        f"{path} is missing, so the store lacks what it held"
        for path, key in wanted.items()
        if config.get(key) and path not in beside
    ]
    if tokens in beside and (found := len(_ids(tokens, load_torch))) != bounds[-1]:
        raise _bad(tokens, f"it has {found:,} ids for {bounds[-1]:,} rows")
    starts = _starts(ranges, bounds, load_torch) if ranges in beside else None

    def map_shards(shards: Mapping[str, _Shard], start: int, stop: int) -> Entries:
        entries: dict[str, object] = {hook: map_raw(*shard) for hook, shard in shards.items()}
        if tokens in beside:
            entries[TOKEN] = _ids(tokens, load_torch)[start:stop]
        if starts is not None:
            # An empty sequence between two shards goes with the second.
            first, last = np.searchsorted(starts, [start, stop])
            entries[SEQUENCES] = Sequences(starts[first : last + 1] - start)
        return entries

    file_sets = []
    for number in range(len(sizes)):
        shards = {hook: theirs[number] for hook, theirs in hooks.items()}
        files = [shard.path for shard in shards.values()]
        files += [*(path.with_suffix(".meta") for path in files), *beside]
        mapper = functools.partial(map_shards, shards, *bounds[number : number + 2].tolist())
        file_sets.append(FileSet(files, mapper))
    return Input(
        "crosscoder_learning",
        file_sets,
        {"hooks": list(hooks)},
        notes,
        metadata=[folder / name for folder in folders for name in (_CONFIG, *_STATISTICS)],
        rows=config["total_size"],
    )


def _is_hook(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() and any(folder.glob("shard_*.meta"))


def _config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    for key in ("shard_count", "total_size"):
        if not isinstance(config, dict) or not _is_size(config.get(key)):
            raise _bad(path, f"it has no whole number under {key!r}")
    return dict(config)


def _shard(path: Path) -> _Shard:
    meta = read_json(described_in := path.with_suffix(".meta"))
    shape = meta.get("shape") if isinstance(meta, dict) else None
    if not isinstance(shape, list) or len(shape) != 2 or not all(map(_is_size, shape)):
        raise _bad(described_in, f"its shape ({shape!r}) is not [rows, d]")
    if (dtype := str(meta.get("dtype", "float32")).removeprefix("torch.")) not in DTYPES:
        raise _bad(described_in, f"its dtype ({meta['dtype']!r}) is unknown")
    # The shards have no header, so only their size can show that the shape is wrong.
    with reading(path):
        found, needed = path.stat().st_size, math.prod(shape) * DTYPES[dtype].itemsize
    if found != needed:
        raise InvalidArgumentError(
            f"{path} has {found:,} bytes, but {described_in.name} describes {needed:,}; restore "
            "whichever was changed or cut short"
        )
    return _Shard(path, dtype, tuple(shape))


def _ids(path: Path, load_torch: LoadTorch) -> Array:
    values = map_file(path, load_torch).get(UNNAMED)
    if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype.kind not in "iu":
        raise _bad(path, "it is not a tensor of integers with one axis")
    return values


def _starts(path: Path, bounds: Ids, load_torch: LoadTorch) -> Ids:
    """Shards are made of whole batches, so no sequence lies in two."""
    starts = _ids(path, load_torch).astype(np.int64)
    whole = np.isin(bounds, starts).all() and (starts[0], starts[-1]) == (0, bounds[-1])
    if not whole or (np.diff(starts) < 0).any():
        raise _bad(path, f"its sequences do not divide the shards' {bounds[-1]:,} rows")
    return starts


def _is_size(value: object) -> bool:
    return type(value) is int and value >= 0


def _bad(path: Path, fault: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{path} is not as crosscoder_learning writes it: {fault}; restore or correct it"
    )
