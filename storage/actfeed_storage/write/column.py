"""Adds arrays to a store that has its rows already, all at once or not at all."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from actfeed_proto.errors import (
    CorruptDataError,
    InvalidArgumentError,
    NotFoundError,
    StoreExistsError,
)
from actfeed_storage.base.dtypes import Array, as_bytes
from actfeed_storage.format.arrays import check_chunk_bytes
from actfeed_storage.format.manifest import Manifest, check_array_name
from actfeed_storage.read.native import NativeStore
from actfeed_storage.write.background import BackgroundWriter
from actfeed_storage.write.centring import centred_on_job
from actfeed_storage.write.committer import Committer
from actfeed_storage.write.destination import open_sink
from actfeed_storage.write.job import Job, JobReader, agreed, describe
from actfeed_storage.write.metadata import existing_manifest
from actfeed_storage.write.names import Codebook, Names, is_text, with_declared, with_found
from actfeed_storage.write.rounds import Rounds
from actfeed_storage.write.rows import WriteOptions, checked_rows, chunked, new_arrays
from actfeed_storage.write.schedule import Schedule
from actfeed_storage.write.shards import Part
from actfeed_storage.write.sums import new_sums
from actfeed_storage.write.team import ALONE, Team, on_rank_0, together

_STEP_ROWS = 1 << 20


def write_column(
    path: str | Path, name: str, values: Array, options: WriteOptions, *, overwrite: bool = False
) -> None:
    sink = open_sink(path)
    manifest = extensible(sink.files.location, existing_manifest(sink), [name], overwrite=overwrite)
    if values.shape != (manifest.head.rows,):
        raise InvalidArgumentError(
            f"column {name!r} has shape {list(values.shape)}; "
            f"give one value for each of the store's {manifest.head.rows:,} rows"
        )
    found = {}
    if is_text(values) and name not in options.names:
        book = Codebook(name)
        values, found = book.codes(values), {name: book.names}

    def read(start: int, stop: int) -> Iterator[Mapping[str, Array]]:
        for at in range(start, stop, _STEP_ROWS):
            yield checked_rows(
                {name: values[at : min(stop, at + _STEP_ROWS)]}, Manifest(), options, at
            )

    for _ in read(0, len(values)):  # A bad value is refused before the store is touched.
        pass
    job, store = Job(len(values), {}, read), NativeStore(sink.files, manifest)
    names = {**options.names, **found}.get(name)
    naming = None if names is None else tuple(names), name in found
    # A program that writes its column each time that it starts can still load its states.
    if naming != (store.names.get(name), name in store.open_names) or not _holds(store, name, job):
        add_arrays(path, manifest, job, options, found=found, overwrite=overwrite)


def _holds(store: NativeStore, name: str, job: Job) -> bool:
    """Whether that column is there, whole, with exactly the job's values."""
    if name not in store.arrays:
        return False
    reader, start = store.reader(name), 0
    for rows in job.read(0, job.rows):
        try:
            old = reader.read_rows(start, start + len(new := rows[name]))
        except CorruptDataError:
            return False
        if old.dtype != new.dtype or not np.array_equal(as_bytes(old), as_bytes(new)):
            return False
        start += len(new)
    return True


def extensible(
    root: str, manifest: Manifest | None, names: list[str], *, overwrite: bool = False
) -> Manifest:
    """The manifest of a store that can take arrays of these names, or an error."""
    if manifest is None or not manifest.head.rows:
        raise NotFoundError(f"there is no store with rows at {root}; check the path")
    if manifest.job and not manifest.finished:
        raise InvalidArgumentError(
            f"{root} is an unfinished harvest, import or conversion; run that again to "
            "finish it, then add to it"
        )
    for name in map(check_array_name, names):
        if (taken := manifest.arrays.get(name)) and (taken.row_shape or not overwrite):
            remedy = "choose another name"
            if overwrite:
                remedy += ", since only a column can be overwritten"
            elif len(names) == 1 and not taken.row_shape:
                remedy += ", or pass overwrite=True"
            raise StoreExistsError(f"{root} already has an array {name!r}; {remedy}")
    return manifest


def add_arrays(
    path: str | Path,
    checked: Manifest,
    job: Job,
    options: WriteOptions,
    *,
    changes: Mapping[str, Any] | None = None,
    found: Names | None = None,
    overwrite: bool = False,
    team: Team = ALONE,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Add the arrays of `job` to the store that `checked` describes, with these `changes` to it.

    `found` has the names of any columns that take theirs from the rows. With `overwrite`, a column
    that is there gets a new revision.

    The commit chain and the default shuffle stay as they are, and so do feeds' orders.
    """
    sink = open_sink(path)
    root, schedule = sink.files.location, None
    agreed(team, lambda: describe(job, options))

    def prepare() -> tuple[Manifest, str]:
        nonlocal schedule
        reader.seek(0, job.rows)
        first = checked_rows(reader.peek(), Manifest(), options, 0)
        committer = Committer(sink, "a", lambda _: None, options.provenance)
        stack.callback(committer.close)
        manifest = extensible(root, committer.manifest, list(first), overwrite=overwrite)
        if (manifest.head, manifest.job) != (checked.head, checked.job):
            raise InvalidArgumentError(f"another writer has just changed {root}; run this again")
        new = {info.name: chunked(manifest, info) for info in new_arrays(first, options)}
        named = with_declared(with_found(Manifest(arrays=new), found or {}), options.names)
        stack.callback(committer.discard)  # After a commit, that removes any old revision.
        for name, info in new.items():
            check_chunk_bytes(name, info.chunk_bytes)
            if old := manifest.arrays.get(name):
                new[name] = dataclasses.replace(info, revision=old.revision + 1)
            else:
                committer.create(info)
        committer.change(**changes or {})
        committer.change(
            names={c: names for c, names in manifest.names.items() if c not in new}
            | {**named.names},
            open_names=(*(c for c in manifest.open_names if c not in new), *named.open_names),
        )
        manifest = dataclasses.replace(manifest, arrays=new, keep=0)
        manifest = centred_on_job(sink, manifest, job, reader, options)
        stack.callback(committer.warn_of_losses)
        schedule = stack.enter_context(closing(_AtOnce(committer, manifest)))
        return manifest, committer.token

    def report(done: int) -> None:
        if progress:
            progress(done, job.rows)

    with ExitStack() as stack:
        reader = stack.enter_context(closing(JobReader(job)))
        manifest, token = on_rank_0(team, prepare)
        together(team, lambda: sink.join(token))
        writer = stack.enter_context(closing(BackgroundWriter(sink, manifest, options)))
        report(Rounds(job, manifest, team, reader, writer, schedule, report).run(0))


class _AtOnce(Schedule):
    """Commits the arrays of `new` when they are whole."""

    def __init__(self, committer: Committer, new: Manifest) -> None:
        super().__init__()
        self._committer = committer
        self._arrays = new.arrays
        self._sums = new_sums(new)
        self._digests = {name: hashlib.sha256() for name in new.arrays}
        for name, info in new.arrays.items():
            if info.quantization:  # The same bytes are other values about another centre.
                self._digests[name].update(info.quantization.centre.encode())
        self._waiting: dict[int, Part] = {}
        self._rows = 0

    def _add(self, parts: list[Part]) -> None:
        self._waiting.update((part.start, part) for part in parts)
        while part := self._waiting.pop(self._rows, None):
            self._rows = part.stop
            self._committer.count_losses(part)
            for name, digest in self._digests.items():
                digest.update(part.checksums[name])
            for name, total in self._sums.items():
                total.merge(part.sums[name])

    def _end(self, finished: bool) -> None:
        if finished:
            committer, digests = self._committer, self._digests
            assert self._rows == committer.rows
            new = {
                name: dataclasses.replace(info, digest=digests[name].hexdigest()[:32])
                for name, info in self._arrays.items()
            }
            committer.sums.update(self._sums)
            committer.change(arrays={**committer.manifest.arrays, **new})
            committer.commit()
