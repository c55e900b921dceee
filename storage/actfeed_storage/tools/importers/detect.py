"""Recognises the format of a file or a folder."""

from dataclasses import replace
from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError, NotFoundError
from actfeed_storage.base.arguments import listing
from actfeed_storage.tools.importers import crosslayer, hooks, plain, saelens, saev
from actfeed_storage.tools.importers.files import LoadTorch, visible_entries
from actfeed_storage.tools.importers.inputs import Input, Join
from actfeed_storage.tools.importers.tensor_files import SUFFIXES

_KNOWN = (
    f"give a {', '.join(SUFFIXES)} file, a folder of them, or a cache of SAELens, saev, "
    "Llamascopium, Activault or crosslayer-coding"
)


def find_input(path: Path, join: Join | None, load_torch: LoadTorch) -> Input:
    if not path.exists():
        raise NotFoundError(f"there is nothing at {path}; {_KNOWN}")
    if not path.is_dir():
        if source := plain.find([path], join, load_torch):
            return source
        raise InvalidArgumentError(f"cannot import {path}; {_KNOWN}")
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
        or plain.find(entries, join, load_torch)
    ):
        if unread := _unread(path, source):
            note = f"left out, since they hold no rows that this import reads: {listing(unread)}"
            return replace(source, notes=[*source.notes, note])
        return source
    raise InvalidArgumentError(
        f"found nothing to import in {path}, which holds {listing(e.name for e in entries)}; "
        f"{_KNOWN}"
    )


def _unread(root: Path, source: Input) -> list[str]:
    """The entries of `root`, and of its hooks' folders, that the source makes no use of."""
    read = {path for file_set in source.file_sets for path in file_set.files}
    folders = {root, *(path.parent for path in read)}
    entries = {entry for folder in folders for entry in visible_entries(folder)}
    return [str(entry.relative_to(root)) for entry in entries - read - folders - {*source.metadata}]
