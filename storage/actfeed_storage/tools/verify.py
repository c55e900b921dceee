"""Reads every chunk of a store, and says which are bad."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from actfeed_proto.errors import CorruptDataError, DroppedRowsError, Error, StorageError
from actfeed_storage.derived.moments.packs import damaged_packs
from actfeed_storage.derived.subsets import list_subsets, load_subset
from actfeed_storage.format.history import read_page
from actfeed_storage.format.layout import Layout
from actfeed_storage.format.manifest import ITEM_ENDS, METADATA, Manifest
from actfeed_storage.format.spans import held_stretches
from actfeed_storage.io.files import MAX_METADATA_BYTES, Files
from actfeed_storage.io.local_files import LocalFiles
from actfeed_storage.read.chunks import BadChunkError, ChunkReader
from actfeed_storage.read.native import NativeStore
from actfeed_storage.read.removed import RemovableReader
from actfeed_storage.read.scan import in_order
from actfeed_storage.read.store import Store

_TASK_BYTES = 4 << 20
_TASK_CHUNKS = 1024
_MEMORY_BYTES = 256 << 20


@dataclass(frozen=True)
class Finding:
    """Something wrong or, with `harmless`, a note on an array that was not checked."""

    array: str
    """Empty for a fault in a stored subset or a page of commits."""
    file: str
    rows: range | None
    fault: str
    chunks: int = 0
    harmless: bool = False


def verify(
    store: Store, progress: Callable[[int, int], None] = lambda done, total: None
) -> Iterator[Finding]:
    """The faults in order, with neighbours that share a file and a fault joined.

    `progress` is given the chunks checked and their total. An error that is not the data's
    fault, such as a lost connection, is raised.
    """
    readers = []
    for name in dict.fromkeys([*store.arrays, *store.left_out]):
        try:
            own = store.for_arrays([name])
            readers.append(own.stored_reader(name))
            own.coding(name)
        except Error as error:
            harmless = not isinstance(error, CorruptDataError)
            yield Finding(name, store.files.location, None, str(error), harmless=harmless)
    if store.manifest and store.items:
        readers.append(NativeStore(store.files, store.manifest).open_reader(ITEM_ENDS))
    dropped = store.manifest.dropped if store.manifest else ()
    done, total = 0, sum(len(some) for reader in readers for some in _held(reader, dropped))
    for reader in readers:
        bad_files = set()
        last: Finding | None = None
        for count, findings in _check_array(store.files, reader, dropped):
            done += count
            progress(done, total)
            for finding in findings:
                bad_files.add(finding.file)
                joined = last and _join(last, finding)
                if last and not joined:
                    yield last
                last = joined or finding
        if last:
            yield last
        if store.manifest:
            layout = Layout.of(store.manifest, reader.info)
            yield from _check_for_zarr(store.files, layout, reader, bad_files, dropped)
    if store.manifest:
        yield from _check_history(store.files, store.manifest)
    yield from _check_subsets(store)


def _check_history(files: Files, manifest: Manifest) -> list[Finding]:
    findings = []
    for page in manifest.pages:
        try:
            read_page(files, page)
        except CorruptDataError as error:
            findings.append(Finding("", files.name(page.key), None, str(error)))
    # The packs are checked against the commits, so only when those can be read.
    fault = "holds damaged moments; restore it from a copy, or delete it to have them computed"
    return findings or [Finding(*place, None, fault) for place in damaged_packs(files, manifest)]


def _check_subsets(store: Store) -> Iterator[Finding]:
    try:
        subsets = list_subsets(store)
    except CorruptDataError as error:
        yield Finding("", store.files.location, None, str(error))
        return
    for subset in subsets:
        try:
            load_subset(store, subset.name)
        except CorruptDataError as error:
            yield Finding("", store.files.location, None, str(error))


def _held(reader: ChunkReader, dropped: Sequence[range]) -> list[range]:
    """The chunks that have not been dropped."""
    size, dropped = reader.info.chunk_rows, dropped if reader.info.is_activation else ()
    held = held_stretches(dropped, reader.rows)
    return [range(rows.start // size, -(-rows.stop // size)) for rows in held]


def _check_array(
    files: Files, reader: ChunkReader, dropped: Sequence[range]
) -> Iterator[tuple[int, list[Finding]]]:
    size = reader.info.chunk_bytes
    step = max(1, min(_TASK_CHUNKS, _TASK_BYTES // size))
    threads = max(1, min(files.concurrency, _MEMORY_BYTES // (step * size + reader.scratch_bytes)))

    def check(group: range) -> tuple[int, list[Finding]]:
        return len(group), _check(files, reader, group)

    groups = (
        some[at:][:step] for some in _held(reader, dropped) for at in range(0, len(some), step)
    )
    tasks = (functools.partial(check, group) for group in groups)
    with ThreadPoolExecutor(threads, "actfeed-verify") as pool:
        yield from in_order(tasks, pool, threads)


def _check(files: Files, reader: ChunkReader, chunks: range) -> list[Finding]:
    try:
        reader.read(chunks, list(np.empty((len(chunks), reader.info.chunk_bytes), np.uint8)))
    except DroppedRowsError:  # Its writer has dropped them since the store was opened.
        half = len(chunks) // 2
        halves = (chunks[:half], chunks[half:]) if half else ()
        return [finding for some in halves for finding in _check(files, reader, some)]
    except StorageError as error:
        if isinstance(error, BadChunkError):
            file, fault = error.file, error.fault
        elif isinstance(files, LocalFiles):  # Such as a bad sector.
            file, fault = files.location, str(error)
        else:
            raise
        if half := len(chunks) // 2:
            return _check(files, reader, chunks[:half]) + _check(files, reader, chunks[half:])
        return [Finding(reader.info.name, file, reader.rows_of(chunks[0]), fault, chunks=1)]
    return []


def _join(first: Finding, second: Finding) -> Finding | None:
    same = (first.file, first.fault) == (second.file, second.fault)
    if not (same and first.rows and second.rows and first.rows.stop == second.rows.start):
        return None
    rows = range(first.rows.start, second.rows.stop)
    return dataclasses.replace(first, rows=rows, chunks=first.chunks + second.chunks)


def _check_for_zarr(
    files: Files, layout: Layout, reader: ChunkReader, known: set[str], dropped: Sequence[range]
) -> Iterator[Finding]:
    """What actfeed does without, but other Zarr readers need: array metadata and indexes."""
    from actfeed_storage.read.anyzarr.native_array import open_native_array
    from actfeed_storage.read.anyzarr.nodes import load_json

    name = reader.info.name
    key = f"{name}/{METADATA}"
    try:
        found = load_json(files.read(key, MAX_METADATA_BYTES) or b"", files.name(key))
        sound = found["data_type"] == layout.metadata(0)["data_type"]
        sound = sound and found["shape"][0] >= reader.rows
    except (CorruptDataError, LookupError, TypeError):
        sound = False
    if not sound:
        yield Finding(name, files.name(key), None, "is missing, damaged or out of date")
    indexed = RemovableReader(open_native_array(files, layout, reader.rows), files, layout.store_id)
    for first in (
        first for some in _held(reader, dropped) for first in some[:: layout.shard_chunks]
    ):
        if files.name(layout.key(first // layout.shard_chunks)) not in known:
            start = first * reader.info.chunk_rows
            rows = range(start, min(reader.rows, start + layout.shard_rows))
            for finding in _check(files, indexed, range(first, first + 1)):
                yield Finding(name, finding.file, rows, "has a damaged or missing shard index")
