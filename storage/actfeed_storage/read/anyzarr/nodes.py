"""Finds the arrays in a Zarr hierarchy, v2 or v3, from consolidated metadata or by listing."""

import json
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from actfeed_proto.errors import (
    CorruptDataError,
    Error,
    InvalidArgumentError,
    LimitError,
    NotFoundError,
)
from actfeed_storage.base.arguments import listing
from actfeed_storage.format.manifest import METADATA
from actfeed_storage.io.files import MAX_METADATA_BYTES, Files
from actfeed_storage.read.anyzarr.faults import REWRITE

_MAX_NODES = 10_000
_MAX_DEPTH = 16
_V2_ARRAY, _V2_GROUP, _V2_ATTRIBUTES = ".zarray", ".zgroup", ".zattrs"

Document = dict[str, Any]


class Hierarchy(NamedTuple):
    attributes: Mapping[str, Any]
    arrays: Mapping[str, Document | Error]
    """Metadata by path, with the attributes inside as in v3. The path of a bare array is empty."""


def load_json(data: bytes, where: str) -> Document:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(where, error) from None
    if not isinstance(document, dict):
        raise damaged(where, ValueError("not a JSON object"))
    return document


def damaged(where: str, error: Exception) -> CorruptDataError:
    return CorruptDataError(
        f"{where} is not valid Zarr metadata ({type(error).__name__}: {str(error)[:200]}); "
        "restore it from a copy"
    )


def read_hierarchy(files: Files, v3_root: bytes | None) -> Hierarchy:
    """A migrated store has both kinds of metadata. As in zarr-python, v3 wins."""
    if v3_root is not None:
        root = load_json(v3_root, files.name(METADATA))
        attributes = _mapping(root.get("attributes"))
        if root.get("node_type") != "group":
            return Hierarchy(attributes, {"": root})
        _check_group(files, "", root)
        members = _mapping(_mapping(root.get("consolidated_metadata")).get("metadata"))
        listed = {p: d for p, d in members.items() if _mapping(d).get("node_type") == "array"}
        for path in members.keys() - listed.keys():
            try:
                _check_group(files, path, _mapping(members[path]))
            except Error as error:
                listed |= {inner: error for inner in listed if inner.startswith(f"{path}/")}
    else:
        attributes = _read(files, _V2_ATTRIBUTES) or {}
        if (bare := _read(files, _V2_ARRAY)) is not None:
            return Hierarchy(attributes, {"": bare | {"attributes": attributes}})
        members = _mapping((_read(files, ".zmetadata") or {}).get("metadata"))
        if not members and _read(files, _V2_GROUP) is None:
            folders = files.folders("")
            hint = f" (the folders in it are {listing(folders)})" if folders else ""
            raise NotFoundError(f"there is no store at {files.location}; check the path{hint}")
        suffix = f"/{_V2_ARRAY}"
        listed = {p.removesuffix(suffix): d for p, d in members.items() if p.endswith(suffix)}
        for path, document in listed.items():
            _mapping(document)["attributes"] = members.get(f"{path}/{_V2_ATTRIBUTES}")
    if not (members or files.can_list):
        raise InvalidArgumentError(
            f"the arrays of {files.location} cannot be found, since a web server gives no listing; "
            "give the URL of one array, or publish it after `zarr.consolidate_metadata`"
        )
    if not members:
        return Hierarchy(attributes, dict(_walk(files, v3=v3_root is not None)))
    _check_count(files, len(listed))
    arrays = {p: d if isinstance(d, Error) else _mapping(d) for p, d in listed.items()}
    return Hierarchy(attributes, {p: d for p, d in arrays.items() if _stays_inside(p)})


def unknown_fields(document: Document, known: Collection[str]) -> list[str]:
    """The fields of v3 metadata that a reader may not pass over."""
    return [
        key
        for key, value in document.items()
        if key not in known and _mapping(value).get("must_understand") is not False
    ]


def _check_group(files: Files, path: str, document: Document) -> None:
    # Writers leave stray fields in groups, so only one that claims to matter counts.
    for key, value in document.items():
        if key not in ("attributes", "consolidated_metadata") and _mapping(value).get(
            "must_understand"
        ):
            raise InvalidArgumentError(
                f"the group at {files.name(path)} needs the Zarr extension {key[:80]!r}, {REWRITE}"
            )


def _walk(files: Files, *, v3: bool) -> Iterator[tuple[str, Document | Error]]:
    groups, seen = deque([""]), 0
    while groups:
        group = groups.popleft()
        for folder in files.folders(group):
            path = f"{group}/{folder}" if group else folder
            seen += 1
            _check_count(files, seen)
            if not _stays_inside(path):
                continue
            try:
                document = _read(files, f"{path}/{METADATA if v3 else _V2_ARRAY}")
                if v3:
                    is_group = document is not None and document.get("node_type") == "group"
                else:
                    is_group = document is None and _read(files, f"{path}/{_V2_GROUP}") is not None
                if document is not None and is_group:
                    _check_group(files, path, document)
                elif document is not None and not v3:
                    document["attributes"] = _read(files, f"{path}/{_V2_ATTRIBUTES}")
            except (CorruptDataError, InvalidArgumentError) as error:
                yield path, error
                continue
            if is_group:
                groups.append(path)
            elif document is not None:
                yield path, document


def _stays_inside(path: str) -> bool:
    """Whether a path that metadata or a listing gave names a folder below the root."""
    names = path.split("/")
    return len(names) <= _MAX_DEPTH and path.isprintable() and not {"", ".", ".."} & {*names}


def _check_count(files: Files, count: int) -> None:
    if count > _MAX_NODES:
        raise LimitError(
            f"{files.location} has more than the limit of {_MAX_NODES:,} arrays and groups; "
            "serve one of the groups inside it"
        )


def _read(files: Files, key: str) -> Document | None:
    data = files.read(key, MAX_METADATA_BYTES)
    return None if data is None else load_json(data, files.name(key))


def _mapping(value: object) -> Document:
    return value if isinstance(value, dict) else {}
