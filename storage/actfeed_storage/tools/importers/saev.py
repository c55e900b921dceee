"""saev's cache: headerless float32 shards of `[examples, layers, tokens, d]`."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.tools.importers.files import Entries, listed_file, map_raw, read_json, reading
from actfeed_storage.tools.importers.inputs import FileSet, Input

# Each size under its names in saev's successive versions.
_WIDTH = ("d_model", "d_vit")
_EXAMPLES = ("n_examples", "n_ex", "n_imgs")
_CONTENT_TOKENS = ("content_tokens_per_example", "patches_per_ex", "n_patches_per_img")
_SHARD_VECTORS = (
    "max_tokens_per_shard",
    "patches_per_shard",
    "max_patches_per_shard",
    "n_patches_per_shard",
)
_NO_LABEL = -1


@dataclass(frozen=True)
class _Cache:
    layers: Sequence[int]
    cls_tokens: int
    content_tokens: int
    width: int
    labels: Path | None

    @property
    def tokens(self) -> int:
        return self.cls_tokens + self.content_tokens

    def map(self, shard: Path, first: int, count: int) -> Entries:
        values = map_raw(shard, "float32", (count, len(self.layers), self.tokens, self.width))
        tensors = {f"layer_{layer}": values[:, at] for at, layer in enumerate(self.layers)}
        is_cls = np.arange(self.tokens) < self.cls_tokens
        tensors["special"] = np.broadcast_to(is_cls, (count, self.tokens))
        if self.labels:
            tensors["label"] = labels = np.full((count, self.tokens), _NO_LABEL, np.int16)
            shape = (count, self.content_tokens)
            labels[:, self.cls_tokens :] = map_raw(self.labels, "uint8", shape, first * shape[1])
        return tensors


def find(root: Path) -> Input | None:
    path = root / "metadata.json"
    if not path.is_file() or not any(root.glob("acts[0-9]*.bin")):
        return None
    metadata = read_json(path)  # Its key `data` is a pickle, which stays text.
    if not isinstance(metadata, dict):
        raise _bad(path, "it is not a JSON object")
    layers, cls_token = metadata.get("layers"), metadata.get("cls_token")
    if (
        not isinstance(layers, list)
        or not all(type(layer) is int for layer in layers)
        or not 0 < len(set(layers)) == len(layers)
    ):
        raise _bad(path, f"layers ({layers!r}) is not a list of different integers")
    if not isinstance(cls_token, bool):
        raise _bad(path, f"cls_token ({cls_token!r}) is not true or false")
    if metadata.get("dtype", "float32") != "float32":
        raise _bad(path, f"dtype ({metadata['dtype']!r}) is not 'float32'")
    size = functools.partial(_size, metadata, path)
    labels = root / "labels.bin"
    cache = _Cache(
        layers, cls_token, size(_CONTENT_TOKENS), size(_WIDTH), labels if labels.exists() else None
    )
    capacity = size(_SHARD_VECTORS) // (cache.tokens * len(layers))
    if not capacity:
        raise _bad(path, "a shard is smaller than one example")
    example_bytes = 4 * len(layers) * cache.tokens * cache.width
    file_sets, first = [], 0
    for shard, count in _shards(root, size(_EXAMPLES), capacity):
        files = [shard, *filter(None, [cache.labels])]
        file_sets.append(FileSet(files, functools.partial(cache.map, shard, first, count)))
        first += count
        # The shards have no header, so only their size can show that the shape is wrong.
        with reading(shard):
            found = shard.stat().st_size
        if found not in (capacity * example_bytes, count * example_bytes):
            raise InvalidArgumentError(
                f"{shard} has {found:,} bytes, but {path.name} describes shards of "
                f"{capacity * example_bytes:,}; restore whichever was changed or cut short"
            )
    model = metadata.get("ckpt", metadata.get("vit_ckpt"))
    notes = []
    if (protocol := str(metadata.get("protocol", 1))).split(".")[0] not in ("1", "2"):
        notes.append(f"saev's protocol {protocol!r} is unknown, and is read as protocol 2")
    return Input(
        "saev",
        file_sets,
        {"layers": layers},
        notes,
        metadata=[path, root / "shards.json"],
        model=model if isinstance(model, str) else None,
    )


def _shards(root: Path, examples: int, capacity: int) -> list[tuple[Path, int]]:
    """Each shard and its examples. The last is allocated at full size, whatever it holds."""
    path = root / "shards.json"
    if not path.exists():
        firsts = range(0, examples, capacity)
        if not (last := root / f"acts{len(firsts) - 1:06}.bin").exists():
            raise _unfinished(root, f"{examples:,} examples need shards up to {last.name}")
        return [
            (root / f"acts{n:06}.bin", min(capacity, examples - f)) for n, f in enumerate(firsts)
        ]
    entries = read_json(path)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise _bad(path, "it is not a list of shards")
    shards, left = [], examples
    for entry in entries:
        if count := min(left, _size(entry, path, _EXAMPLES, least=0)):
            shards.append((listed_file(root, entry.get("name"), path), count))
            left -= count
    if left:
        raise _unfinished(root, f"{path.name} lists {examples - left:,} of {examples:,} examples")
    if len(dict(shards)) < len(shards):
        raise _bad(path, "it lists a shard twice")
    return shards


def _size(fields: Mapping[str, Any], path: Path, names: Sequence[str], least: int = 1) -> int:
    name = next((name for name in names if name in fields), None)
    if name is None:
        raise _bad(path, f"it has no {' or '.join(names)}")
    value = fields[name]
    if type(value) not in (int, float) or not least <= value < 1 << 53 or value % 1:
        raise _bad(path, f"{name} ({value!r}) is not a whole number of {least} or more")
    return int(value)


def _bad(path: Path, fault: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{path} is not as saev writes it: {fault}; restore or correct it")


def _unfinished(root: Path, fault: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the saev cache {root} is incomplete: {fault}; finish it, or lower the count of "
        "examples in its metadata.json"
    )
