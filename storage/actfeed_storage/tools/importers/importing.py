"""Imports a source into a store."""

from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import float_name
from actfeed_storage.tools.importers.detect import find_input
from actfeed_storage.tools.importers.files import LoadTorch
from actfeed_storage.tools.importers.inputs import Join, Settings
from actfeed_storage.tools.importers.rows import InputRows
from actfeed_storage.tools.importers.task import Task
from actfeed_storage.write.bulk import Job
from actfeed_storage.write.names import Names
from actfeed_storage.write.team import together


def import_store(location: str, task: Task, load_torch: LoadTorch, settings: Settings) -> None:
    """Write the rows at `location`, or the rest of them. Every rank makes the same call."""
    if "://" in location:
        raise InvalidArgumentError(f"cannot import {location}; download it to a folder first")
    if settings.pad_left and settings.pad_token is None:
        raise InvalidArgumentError(
            f"{option('pad_left=True')} needs the padding's id; give it with {option('pad_token=')}"
        )
    if settings.view_as:
        float_name(settings.view_as, "view_as")
    elif settings.raw_shape:
        raise InvalidArgumentError(
            f"a file with no header does not say its type; give it with {option('view_as=')}"
        )
    path = Path(location).expanduser().resolve()
    planned = []
    together(task.team, lambda: planned.append(_plan(path, task, load_torch, settings)))
    task.write(*planned[0])


def _plan(
    path: Path, task: Task, load_torch: LoadTorch, settings: Settings
) -> tuple[Job, dict[str, object], Names]:
    source = find_input(path, settings, load_torch)
    given = {
        "layers=True": settings.layers,
        "join=": settings.join,
        "raw_shape=": settings.raw_shape,
    }
    if source.axes_known and (idle := next((name for name in given if given[name]), None)):
        raise InvalidArgumentError(
            f"{path} is a cache of {source.format}'s, whose axes and hooks are known; "
            f"leave out {option(idle)}"
        )
    for note in source.notes:  # Before the scan, since they may explain why it fails.
        task.note(note)
    with task.stage("Scanning") as progress:
        rows = InputRows(source, settings, progress)
    if not rows.count:
        raise InvalidArgumentError(
            f"{path} holds no rows{', apart from masked ones' * bool(rows.masked)}; check the path"
        )
    if source.rows not in (None, rows.count):
        raise InvalidArgumentError(
            f"{path} holds {rows.count:,} rows, but its metadata counts {source.rows:,}; restore "
            "what is missing, or correct the count"
        )
    for note in rows.findings.notes(rows.masked):
        task.note(note)
    if too_many := rows.labels.too_many:
        task.note(f"left out, since the text has too many values for labels: {listing(too_many)}")
    task.note_renamed(rows.names)
    key = {"import": source.format, "source_files": rows.stamp, "layers": settings.layers}
    key |= {"arrays": rows.names, **source.key}
    if settings.join and settings.join is not Join.ALL:
        key["join"] = settings.join.value
    if settings.pad_token is not None:
        key |= {"pad_token": settings.pad_token, "pad_left": settings.pad_left}
    if settings.view_as:
        key["view_as"] = settings.view_as
    if settings.raw_shape:
        key["raw_shape"] = settings.raw_shape
    imported = {"format": source.format, "source": str(path), **source.facts}
    if model := rows.findings.model:
        imported["model"] = model
    provenance: dict[str, object] = {"imported": imported}
    if tokenizer := rows.findings.tokenizer:
        provenance["tokenizer"] = tokenizer
    names = {rows.names[column]: book.names for column, book in rows.labels.books.items()}
    return Job(rows.count, key, rows.read, rows.item_ends), provenance, names
