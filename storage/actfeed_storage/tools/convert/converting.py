"""Plans a conversion and carries it out."""

import dataclasses
import functools
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import float_name
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.io.locations import Location
from actfeed_storage.order import ORDER_VERSION
from actfeed_storage.read.opening import is_url, open_store
from actfeed_storage.tools.convert.carrying import carry_subsets, kept_item_ends, provenance_of
from actfeed_storage.tools.convert.joined import JoinedRows
from actfeed_storage.tools.convert.scratch import Scratch
from actfeed_storage.tools.convert.shuffle import Shuffler, shuffle_order
from actfeed_storage.tools.convert.sources import Conversion, Source
from actfeed_storage.tools.importers.joining import DOC, on_offsets, refuse_repeats
from actfeed_storage.tools.importers.task import Task
from actfeed_storage.write.bulk import Job, has_rows_to_write
from actfeed_storage.write.rows import with_layout
from actfeed_storage.write.team import together


def convert_store(conversion: Conversion, task: Task) -> None:
    """Write the new store, or the rest of it. Every rank makes the same call."""
    if conversion.view_as:
        float_name(conversion.view_as, "view_as")
    converters: list[_Converter] = []
    together(task.team, lambda: converters.append(_Converter(conversion, task)))
    converters[0].run()


class _Converter:
    """Creating one chooses the rows and refuses what cannot work, and writes nothing."""

    def __init__(self, conversion: Conversion, task: Task) -> None:
        self._conversion = conversion
        self._task = task
        beside = Path.cwd() if is_url(task.root) else Path(task.root).parent
        self._scratch = Scratch((conversion.scratch or beside) / f"{Path(task.root).name}.shuffle")
        self._sources = sources = self._open_sources()
        self._rows = rows = JoinedRows(
            sources,
            conversion.memory,
            origin=conversion.moves_rows,
            casts=task.options.dtype is not None,
        )
        # Bad layout options would otherwise come to light only after a shuffle's first passes.
        sample = {i.name: i.from_bytes(np.zeros(i.row_bytes, np.uint8)) for i in rows.arrays}
        with_layout(Manifest(), sample, task.options, rows.count)
        self._key, *further = (self._key_of(source) for source in sources)
        if further:
            self._key["joined"] = further
        if conversion.view_as:
            self._key["view_as"] = conversion.view_as
        for note in on_offsets([source.location for source in sources], rows.offsets):
            task.note(note)
        if further and DOC in sample and not sources[0].numbers_docs:
            task.note(f"{DOC!r} is not a number, so the sources' values are not kept distinct")
        self._item_ends = kept_item_ends(sources, task, conversion.seed is not None)
        self._provenance = provenance_of(sources, conversion, rows.offsets, task)

    def _open_sources(self) -> list[Source]:
        conversion, task = self._conversion, self._task
        stores = [open_store(location, conversion.reading) for location in conversion.sources]
        locations = [store.files.location for store in stores]
        refuse_repeats(each if is_url(each) else str(Path(each).resolve()) for each in locations)
        for location in locations:
            _check_apart(location, task.root)
        if conversion.seed is not None:
            for location in (*locations, str(task.root)):
                _check_apart(location, self._scratch.folder)
        sources = []
        for store, location in zip(stores, locations, strict=True):
            prefix = f"{location}: " * (len(stores) > 1)
            theirs = dataclasses.replace(task, note=functools.partial(self._note, prefix))
            sources.append(Source(store, conversion, theirs))
        if idle := [source for source in sources if not source.selection.count]:
            asked = listing(filter(None, [conversion.subset, conversion.where]))
            fault = (
                f"none of the {sum(source.store.rows for source in idle):,} rows of "
                f"{', '.join(source.location for source in idle)} are chosen by {asked}"
            )
            if len(idle) == len(sources):
                raise InvalidArgumentError(f"{fault}; widen the choice")
            task.note(fault)
        return sources

    def _note(self, prefix: str, message: str) -> None:
        self._task.note(prefix + message)

    def _key_of(self, source: Source) -> dict[str, Any]:
        conversion, store = self._conversion, source.store
        return {
            "source": sorted({store.array_identity(name, store.rows) for name in source.names}),
            "arrays": source.names,
            "selection": source.selection.digest if conversion.moves_rows else None,
            "seed": conversion.seed,
            "order_version": ORDER_VERSION,
            "missing_chunks": conversion.reading.missing_chunks,
        }

    def run(self) -> None:
        task, seed = self._task, self._conversion.seed
        job = Job(self._rows.count, self._key, self._rows.read, self._item_ends)
        order = None if seed is None else shuffle_order(job.rows, seed)
        with ExitStack() as stack:
            if order:
                stack.callback(self._scratch.release)
                shuffler = Shuffler(self._rows, order, self._scratch)
                job = dataclasses.replace(job, read=shuffler.read)
                if together(task.team, lambda: not task.team.rank and self._needs_rows(job))[0]:
                    with task.stage("Shuffling") as progress:
                        shuffler.prepare(self._key, task.team, progress)
            task.write(job, self._provenance, self._rows.names)

            def finish() -> None:
                if order:
                    self._scratch.remove(self._key)
                carry_subsets(self._sources, order, task)

            together(task.team, lambda: None if task.team.rank else finish())

    def _needs_rows(self, job: Job) -> bool:
        return self._task.overwrite or has_rows_to_write(self._task.root, job, self._task.options)


def _check_apart(store: str, folder: Location) -> None:
    """Neither may hold the other, by whatever links they are reached."""
    if is_url(store) != is_url(folder):
        return
    one, other = (Path(each) if is_url(each) else Path(each).resolve() for each in (store, folder))
    if one.is_relative_to(other) or other.is_relative_to(one):
        fault = "is" if one == other else "lies inside" if other.is_relative_to(one) else "holds"
        raise InvalidArgumentError(
            f"{folder} {fault} the store {store}, which writing there would change; "
            "choose a folder apart from it"
        )
