"""Plans a conversion and carries it out."""

import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.arguments import listing
from actfeed_storage.derived.subsets import list_subsets, load_subset
from actfeed_storage.derived.where import evaluate_where
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.io.locations import Location
from actfeed_storage.order import ORDER_VERSION
from actfeed_storage.order.selection import Prefix, Selection, intersect
from actfeed_storage.read.advice import idle_fill
from actfeed_storage.read.opening import ReadOptions, is_url, open_store
from actfeed_storage.read.scan import ScanOptions, full_speed
from actfeed_storage.read.store import Store
from actfeed_storage.tools.convert.carrying import carry_subsets, kept_item_ends
from actfeed_storage.tools.convert.rows import SOURCE_ROW, SelectedRows
from actfeed_storage.tools.convert.scratch import Scratch
from actfeed_storage.tools.convert.shuffle import Shuffler, shuffle_order
from actfeed_storage.tools.importers.names import array_names
from actfeed_storage.tools.importers.task import Task
from actfeed_storage.write.bulk import Job, has_rows_to_write
from actfeed_storage.write.rows import with_layout
from actfeed_storage.write.team import together


@dataclass(frozen=True)
class Conversion:
    source: str
    arrays: Sequence[str] = ()
    """All of them if empty."""
    subset: str | None = None
    where: str | None = None
    seed: int | None = None
    """Shuffle the rows with this seed."""
    memory: int = 1 << 30
    """For each rank."""
    scratch: Path | None = None
    """Where the shuffle makes its folder. By default beside the new store, or for a URL here."""
    reading: ReadOptions = dataclasses.field(default_factory=ReadOptions)


def convert_store(conversion: Conversion, task: Task) -> None:
    """Write the new store, or the rest of it. Every rank makes the same call."""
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
        whole = open_store(conversion.source, conversion.reading)
        _check_apart(whole.files.location, task.root)
        if conversion.seed is not None:
            _check_apart(whole.files.location, self._scratch.folder)
            _check_apart(str(task.root), self._scratch.folder)
        if not whole.rows:
            raise InvalidArgumentError(f"{whole.files.location} holds no rows; check the path")
        if conversion.reading.missing_chunks == "fill" and whole.has_commits:
            task.note(idle_fill(whole.files.location))
        wanted = list(conversion.arrays or whole.arrays)
        self._store = store = whole.for_arrays(wanted)
        # Subsets and items count the store's own rows, which a view such as `acts[*]` does not.
        self._owner = whole if whole.rows == store.rows else store
        if self._owner is not whole and (whole.items or list_subsets(whole)):
            task.note("the view has other rows than the store, whose items and subsets are dropped")
        self._selection = _select(store, self._owner, conversion, task)
        moved = (conversion.subset, conversion.where, conversion.seed) != (None, None, None)
        names = array_names(wanted)
        if moved and SOURCE_ROW in names:
            del names[SOURCE_ROW]
            task.note(f"{SOURCE_ROW!r} now counts the rows of {store.files.location}")
        if not names:
            raise InvalidArgumentError(f"{SOURCE_ROW!r} is written anew; name another array too")
        store.require_held(names, self._selection)
        self._rows = SelectedRows(store, names, self._selection, conversion.memory, moved)
        # Bad layout options would otherwise come to light only after a shuffle's first passes.
        sample = {i.name: i.from_bytes(np.zeros(i.row_bytes, np.uint8)) for i in self._rows.arrays}
        with_layout(Manifest(), sample, task.options, self._rows.count)
        self._key: dict[str, Any] = {
            "source": sorted({store.array_identity(name, store.rows) for name in names}),
            "arrays": names,
            "selection": self._selection.digest if moved else None,
            "seed": conversion.seed,
            "order_version": ORDER_VERSION,
            "missing_chunks": conversion.reading.missing_chunks,
        }
        self._value_names = {ours: store.names[n] for n, ours in names.items() if n in store.names}
        task.note_renamed(names)
        for name in names:
            if caveat := store.caveat(name):
                task.note(caveat)
            if attributes := store.attributes(name):
                task.note(f"the attributes of {name!r} are left out: {listing(attributes)}")
        if not conversion.arrays:
            for name, reason in whole.left_out.items():
                task.note(f"{name!r} is left out: {reason}")
        if not store.finished:
            task.note(f"the source is unfinished; its {store.rows:,} committed rows are converted")
        self._item_ends = kept_item_ends(
            self._owner, self._selection, task, conversion.seed is not None
        )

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
            task.write(job, self._provenance(), self._value_names)

            def finish() -> None:
                if order:
                    self._scratch.remove(self._key)
                carry_subsets(self._owner, self._selection, order, task)

            together(task.team, lambda: None if task.team.rank else finish())

    def _needs_rows(self, job: Job) -> bool:
        return self._task.overwrite or has_rows_to_write(self._task.root, job, self._task.options)

    def _provenance(self) -> Mapping[str, Any]:
        conversion, theirs = self._conversion, self._store.provenance
        step = {
            "source": self._store.files.location,
            "subset": conversion.subset,
            "where": conversion.where,
            "shuffle_seed": conversion.seed,
        }
        earlier = theirs.get("converted")
        steps = earlier if isinstance(earlier, list) else []
        return {**theirs, "converted": [*steps, {k: v for k, v in step.items() if v is not None}]}


def _select(store: Store, owner: Store, conversion: Conversion, task: Task) -> Selection:
    selection: Selection = Prefix(store.rows)
    if conversion.subset is not None:
        selection = load_subset(owner, conversion.subset)
    if conversion.where is not None:
        depth, memory = full_speed(store.files)
        with task.stage("Filtering") as progress, ThreadPoolExecutor(depth) as threads:
            options = ScanOptions(threads, depth, min(memory, conversion.memory // 2))
            passed = evaluate_where(store, conversion.where, store.rows, progress, options)
        selection = intersect(selection, passed)
    if not selection.count:
        asked = listing(filter(None, [conversion.subset, conversion.where]))
        raise InvalidArgumentError(
            f"none of the {store.rows:,} rows of {store.files.location} are chosen by {asked}; "
            "widen the choice"
        )
    return selection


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
