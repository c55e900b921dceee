"""Imports sources into a store."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import float_name
from actfeed_storage.tools.importers.detect import find_inputs
from actfeed_storage.tools.importers.files import LoadTorch
from actfeed_storage.tools.importers.inputs import Input, Join, Settings
from actfeed_storage.tools.importers.joining import on_offsets, refuse_repeats
from actfeed_storage.tools.importers.rows import InputRows
from actfeed_storage.tools.importers.task import Task
from actfeed_storage.write.bulk import Job
from actfeed_storage.write.names import Names
from actfeed_storage.write.team import together


def import_store(
    locations: Sequence[str], task: Task, load_torch: LoadTorch, settings: Settings
) -> None:
    """Write the rows at `locations` in turn, or the rest of them. Every rank makes this call."""
    for location in locations:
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
    paths = [Path(location).expanduser() for location in locations]
    refuse_repeats(str(path.resolve()) for path in paths)
    # The Hub's cache links each file to a blob whose name has no suffix.
    paths = [
        path.resolve() if path.is_dir() or path.resolve().suffix else path.absolute()
        for path in paths
    ]
    planned = []
    together(task.team, lambda: planned.append(_plan(paths, task, load_torch, settings)))
    task.write(*planned[0])


def _plan(
    paths: Sequence[Path], task: Task, load_torch: LoadTorch, settings: Settings
) -> tuple[Job, dict[str, object], Names]:
    sources = find_inputs(paths, settings, load_torch)
    for path, source in sources.items():
        _check_settings(path, source, settings)
    # Before the scan, since they may explain why it fails.
    for note in dict.fromkeys(note for source in sources.values() for note in source.notes):
        task.note(note)
    with task.stage("Scanning") as progress:
        rows = InputRows(list(sources.values()), settings, progress)
    for (path, source), count in zip(sources.items(), rows.counts, strict=True):
        if source.rows not in (None, count):
            raise InvalidArgumentError(
                f"{path} holds {count:,} rows, but its metadata counts {source.rows:,}; restore "
                "what is missing, or correct the count"
            )
        if not count and rows.count:
            task.note(f"{path} holds no rows")
    if not rows.count:
        raise InvalidArgumentError(
            f"{paths[0]} holds no rows{', apart from masked ones' * bool(rows.masked)}; "
            "check the path"
        )
    for note in (
        *rows.findings.notes(rows.masked),
        *on_offsets([*map(str, sources)], rows.offsets),
    ):
        task.note(note)
    if too_many := rows.labels.too_many:
        task.note(f"left out, since the text has too many values for labels: {listing(too_many)}")
    task.note_renamed(rows.names)
    job = Job(rows.count, _key(list(sources.values()), rows, settings), rows.read, rows.item_ends)
    names = {rows.names[column]: book.names for column, book in rows.labels.books.items()}
    return job, _provenance(sources, rows), names


def _check_settings(path: Path, source: Input, settings: Settings) -> None:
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


def _key(sources: Sequence[Input], rows: InputRows, settings: Settings) -> dict[str, object]:
    """A setting that is not used has no entry, so a store from before it existed resumes."""
    key = {"import": sources[0].format, "source_files": rows.stamp, "layers": settings.layers}
    key["arrays"] = rows.names
    for source in sources:
        key |= source.key
    if sources[1:]:
        key["doc_offsets"] = rows.offsets
    if settings.join and settings.join is not Join.ALL:
        key["join"] = settings.join.value
    if settings.pad_token is not None:
        key |= {"pad_token": settings.pad_token, "pad_left": settings.pad_left}
    if settings.view_as:
        key["view_as"] = settings.view_as
    if settings.raw_shape:
        key["raw_shape"] = settings.raw_shape
    return key


def _provenance(sources: Mapping[Path, Input], rows: InputRows) -> dict[str, object]:
    imported, *more = each = [
        {"format": source.format, "source": str(path), **source.facts}
        for path, source in sources.items()
    ]
    if more:
        for facts, count, offset in zip(each, rows.counts, rows.offsets, strict=True):
            facts |= {"rows": count, "doc_offset": offset}
        imported = {"sources": each}
    if model := rows.findings.model:
        imported["model"] = model
    provenance: dict[str, object] = {"imported": imported}
    if tokenizer := rows.findings.tokenizer:
        provenance["tokenizer"] = tokenizer
    return provenance
