"""A store's `zarr.json` files, and the clearing away of what they do not name."""

import json
from typing import Any

from actfeed_proto.errors import StoreExistsError
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.format.layout import Layout, array_salt
from actfeed_storage.format.manifest import (
    ATTRIBUTE,
    GROUP,
    ITEM_ENDS,
    METADATA,
    PRIVATE_GROUP,
    Manifest,
    parse_manifest,
)
from actfeed_storage.write.sink import Sink


def existing_manifest(sink: Sink) -> Manifest | None:
    """The store's manifest, None if a store can be made there, and otherwise an error."""
    manifest = parse_manifest(sink.files.read(METADATA), sink.files.name(METADATA))
    if manifest is None and not sink.is_empty():
        raise StoreExistsError(
            f"{sink.files.location} exists and is not a store that actfeed wrote; "
            "choose another path, or remove it yourself"
        )
    return manifest


def write_metadata(sink: Sink, key: str, document: dict[str, Any]) -> None:
    """Attributes that the user set through Zarr stay."""
    old = _read_metadata(sink, key)
    new = {**document, "attributes": {**old["attributes"], **document["attributes"]}}
    if new != old:
        sink.put(key, json.dumps(new, indent=1).encode())


def write_private_group(sink: Sink) -> None:
    if sink.files.read(key := f"{PRIVATE_GROUP}/{METADATA}") is None:
        sink.put(key, json.dumps(GROUP, indent=1).encode())


def write_shapes(sink: Sink, manifest: Manifest) -> None:
    for layout, rows in _layouts(manifest):
        write_metadata(sink, f"{layout.info.name}/{METADATA}", layout.metadata(rows))


def discard_uncommitted(sink: Sink, manifest: Manifest) -> None:
    """Remove the arrays and shards that `manifest` does not cover, and reset the shapes."""
    unwanted = [name for name in sink.own_folders() if _is_leftover(sink, name, manifest)]
    if not manifest.head.items:
        unwanted.append(ITEM_ENDS.name if manifest.commits else PRIVATE_GROUP)
    for folder in unwanted:
        # The metadata goes last, so that an array half removed is still known to be ours.
        sink.remove(*(f"{folder}/{name}" for name in sink.names(folder) if name != METADATA))
        sink.remove(folder)
    for layout, rows in _layouts(manifest):
        dropped = manifest.dropped if layout.info.is_activation else ()
        spare = []
        for separator, shard in _shards(sink, layout.info):
            start = int(shard) * layout.shard_rows
            is_held = start < rows and not any(start in each for each in dropped)
            if not (is_held and separator == layout.separator):
                spare.append(f"{layout.info.name}/c{separator}{shard}")
        sink.remove(*spare)
    write_shapes(sink, manifest)


def _shards(sink: Sink, info: ArrayInfo) -> list[tuple[str, str]]:
    """The separator and the number in each shard's key. A column may have some of each kind."""
    found = [("/", name) for name in sink.names(f"{info.name}/c")]
    if not info.row_shape:
        found += [(".", name[2:]) for name in sink.names(info.name) if name.startswith("c.")]
    return [(separator, number) for separator, number in found if number.isdigit()]


def _layouts(manifest: Manifest) -> list[tuple[Layout, int]]:
    rows, items, _ = manifest.head
    sizes = [(info, rows) for info in manifest.arrays.values()]
    sizes += [(ITEM_ENDS, items)] if items else []
    return [(Layout.of(manifest, info), size) for info, size in sizes]


def _read_metadata(sink: Sink, key: str) -> dict[str, Any]:
    data = sink.files.read(key)
    try:
        document = json.loads(data or b"")
        return {**document, "attributes": {**document.get("attributes", {})}}
    except (ValueError, TypeError, AttributeError):
        return {"attributes": {}}


def _is_leftover(sink: Sink, name: str, manifest: Manifest) -> bool:
    """Whether this array was never committed, or belongs to a store that was overwritten.

    Whatever else a user keeps in the store is left alone, copies of arrays included.
    """
    if name in manifest.arrays:
        return False
    ours = _read_metadata(sink, f"{name}/{METADATA}")["attributes"].get(ATTRIBUTE)
    if not isinstance(ours, dict) or "dtype" not in ours:
        return False
    return not manifest.commits or ours.get("salt") == array_salt(manifest.id, name)
