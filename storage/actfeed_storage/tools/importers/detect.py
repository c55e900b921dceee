"""Recognises the format of a file or a folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError, NotFoundError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.tools.importers import (
    crosscoder,
    crosslayer,
    hooks,
    parquet,
    plain,
    raw,
    saelens,
    saev,
)
from actfeed_storage.tools.importers.files import LoadTorch, visible_entries
from actfeed_storage.tools.importers.inputs import Input, Join, Settings
from actfeed_storage.tools.importers.series import different_hooks
from actfeed_storage.tools.importers.tensor_files import SUFFIXES

_JOIN_ALL = 'join="all"'
_KNOWN = (
    f"give a {', '.join((*SUFFIXES, *parquet.SUFFIXES))} file, a folder of them, or a cache of "
    "SAELens, saev, Llamascopium, Activault, crosslayer-coding or crosscoder_learning"
)


def find_inputs(
    paths: Sequence[Path], settings: Settings, load_torch: LoadTorch
) -> dict[Path, Input]:
    """Each of `paths` holds the rows after the last one's."""
    if paths[1:] and settings.join not in (None, Join.ALL) and not all(map(Path.is_dir, paths)):
        raise InvalidArgumentError(
            f"several sources continue one another's rows, and {option('join=')} sets the files "
            "of a folder side by side; put the files in one folder, and import that"
        )
    sources = {path: _find_input(path, settings, load_torch) for path in paths}
    # Other formats name their arrays after the hook, so those of different hooks do not match.
    unnamed = [path for path, source in sources.items() if not source.axes_known]
    if unnamed[1:] and not settings.join and (hooks := different_hooks(unnamed)):
        raise InvalidArgumentError(
            f"the sources seem to hold different hooks, as {hooks} do, and each one's rows would "
            f"follow the last one's; if that is meant, pass {option(_JOIN_ALL)}"
        )
    return sources


def _find_input(path: Path, settings: Settings, load_torch: LoadTorch) -> Input:
    if not path.exists():
        raise NotFoundError(f"there is nothing at {path}; {_KNOWN}")
    if not path.is_dir():
        if source := _files(path, [path], settings, load_torch):
            return source
        raise InvalidArgumentError(f"cannot import {path}; {_remedy([path], settings)}")
    if any((path / name).exists() for name in ("zarr.json", ".zarray", ".zgroup")):
        raise InvalidArgumentError(
            f"{path} is a Zarr store; serve it as it is, or copy it with `actfeed convert`"
        )
    entries = visible_entries(path)
    if source := (
        saelens.find(path)
        or saev.find(path)
        or crosslayer.find(path, entries, load_torch)
        or hooks.find(path, entries, load_torch)
        or crosscoder.find(path, entries, load_torch)
        or _files(path, entries, settings, load_torch)
    ):
        if unread := _unread(path, source):
            note = f"left out, since they hold no rows that this import reads: {listing(unread)}"
            return replace(source, notes=[*source.notes, note])
        return source
    raise InvalidArgumentError(
        f"found nothing to import in {path}, which holds {listing(e.name for e in entries)}; "
        + _remedy(entries, settings)
    )


def _files(
    root: Path, entries: Sequence[Path], settings: Settings, load_torch: LoadTorch
) -> Input | None:
    found = plain.find(entries, settings, load_torch)
    return found or (None if settings.raw_shape else parquet.find(root, entries, settings.join))


def _remedy(entries: Sequence[Path], settings: Settings) -> str:
    if settings.raw_shape:
        return f"{option('raw_shape=')} reads one file, or a folder's {', '.join(raw.SUFFIXES)}"
    if any(entry.suffix.lower() in raw.SUFFIXES for entry in entries):
        return (
            f"for a file with no header, give its type with {option('view_as=')} and the shape of "
            f"a row with {option('raw_shape=')}"
        )
    return _KNOWN


def _unread(root: Path, source: Input) -> list[str]:
    """The entries of `root`, and of its hooks' folders, that the source makes no use of."""
    read = {path for file_set in source.file_sets for path in file_set.files}
    folders = {root, *(path.parent for path in read if path.is_relative_to(root))}
    entries = {entry for folder in folders for entry in visible_entries(folder)}
    return [str(entry.relative_to(root)) for entry in entries - read - folders - {*source.metadata}]
