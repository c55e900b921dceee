"""A store that actfeed wrote."""

import bisect
import functools
from collections.abc import Hashable, Iterable, Iterator

from actfeed_storage.base.dtypes import Array, Bytes, Ids
from actfeed_storage.format.arrays import ArrayInfo, check_chunk_bytes
from actfeed_storage.format.centres import read_coding
from actfeed_storage.format.history import History
from actfeed_storage.format.layout import Layout
from actfeed_storage.format.manifest import ITEM_ENDS, Manifest
from actfeed_storage.format.revisions import revision_mark
from actfeed_storage.io.files import Files
from actfeed_storage.kernels.loops import Coding
from actfeed_storage.order.selection import Selection
from actfeed_storage.read.advice import Chunking
from actfeed_storage.read.chunks import ChunkReader, ConvertingReader
from actfeed_storage.read.expanding import expanding_reader
from actfeed_storage.read.removed import RemovableReader, require_held
from actfeed_storage.read.scan import SERIAL, Scan, ScanOptions
from actfeed_storage.read.store import Store
from actfeed_storage.read.tagged_reader import TaggedReader
from actfeed_storage.read.views import View


class NativeStore(Store):
    """Its rows, items, identity and shuffle are the manifest's, unless a `[*]` view folds it."""

    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files = files
        self.manifest = self._written = manifest
        self._history = History(files, manifest)
        self.rows, self.items, _ = manifest.head
        self.arrays = manifest.arrays
        self.block_rows = manifest.block_rows
        self.window_rows = manifest.window_rows
        self.provenance = manifest.provenance
        self.finished = manifest.finished
        self.names, self.open_names = manifest.names, manifest.open_names
        self._codings: dict[str, Coding | None] = {}
        self._shapes = {name: (self.rows, *info.row_shape) for name, info in self.arrays.items()}
        self._views = {name: View(name, shape) for name, shape in self._shapes.items()}

    def identity(self, rows: int) -> str:
        return self._commit_identity(rows) if self.manifest else super().identity(rows)

    def array_identity(self, name: str, rows: int) -> str:
        if not self.manifest:
            return super().array_identity(name, rows)
        return self.identity(rows) + revision_mark(self._written_array(name))

    def cache_key(self, name: str) -> Hashable:
        if self.manifest:  # An append leaves the full chunks as they were.
            return self.files.location, self.manifest.id, self.array(name)
        return super().cache_key(name)

    def coding(self, name: str) -> Coding | None:
        # A view of part of a row, or of several rows in one, is expanded as it is read.
        return self._coding(name) if self.array(name).quantization else None

    def stored_reader(self, name: str) -> ChunkReader:
        info = self.array(name)
        return self.open_reader(info) if info.quantization else self.reader(name)

    def items_at(self, rows: int) -> int:
        return self._history.find(rows)[1].items if self.manifest else super().items_at(rows)

    def item_ends(self, items: int, options: ScanOptions = SERIAL) -> Ids:
        if not self.manifest:
            return super().item_ends(items)
        with Scan.of_range(self.open_reader(ITEM_ENDS), range(items), options) as scan:
            ends = scan.take(range(items))
        options.confirm()
        return ends

    def item_bounds(self, items: range) -> tuple[int, Ids]:
        """The first row of these items, and the row after each."""
        before = max(0, items.start - 1)
        ends = self.open_reader(ITEM_ENDS).read_rows(before, items.stop)
        return (int(ends[0]), ends[1:]) if items.start else (0, ends)

    def items_before(self, row: int) -> int:
        """How many items lie wholly before `row`, of which an empty one at `row` is not one.

        That one may be committed later than the rows before it. Only a few ends are read.
        """

        def last_row(item: int) -> int:
            start, (end,) = self.item_bounds(range(item, item + 1))
            return max(start, int(end) - 1)

        return bisect.bisect_left(range(self.items), row, key=last_row)

    def file_stamps(self, name: str, rows: int) -> Iterator[tuple[str, str | None]]:
        # Later shards are passed over, so that a writer who is still appending changes nothing.
        view = self._view(name)
        layout = Layout.of(self._written, self._written.arrays[view.array])
        unseen = set(map(layout.key, range(-(-rows // (layout.shard_rows * view.fan)))))
        for key, stamp in self.files.stamps(layout.folder):
            if key in unseen:
                unseen.remove(key)
                yield key, stamp
        yield from ((key, None) for key in unseen)

    def open_reader(self, info: ArrayInfo) -> ChunkReader:
        """For a whole array, as it is stored. That may be `ITEM_ENDS`."""
        check_chunk_bytes(info.name, info.chunk_bytes)
        layout, head = Layout.of(self._written, info), self._written.head
        rows = head.items if info == ITEM_ENDS else head.rows
        by_index = functools.cache(functools.partial(_indexed_reader, self.files, layout, rows))
        reader = (
            by_index() if layout.compression else TaggedReader(self.files, layout, rows, by_index)
        )
        removable = info.is_activation or (not info.row_shape and info != ITEM_ENDS)
        return RemovableReader(reader, self.files, layout.store_id) if removable else reader

    def require_held(self, names: Iterable[str], selection: Selection) -> None:
        if self.manifest and any(self._written_array(name).is_activation for name in names):
            require_held(self.files.location, self.manifest, selection)

    def _written_array(self, name: str) -> ArrayInfo:
        return self._written.arrays[self._view(name).array]

    def _coding(self, array: str) -> Coding | None:
        if array not in self._codings:
            self._codings[array] = read_coding(self.files, self._written.arrays[array])
        return self._codings[array]

    def _commit_identity(self, rows: int) -> str:
        return f"{self._written.id}-{self._history.find(rows)[1].hash}"

    def _stored(self, name: str, view: View) -> ArrayInfo:
        whole = self._written.arrays[view.array]
        if name == whole.name and not view.picks:
            return whole
        chunk_rows = whole.chunk_rows * view.fan
        return ArrayInfo(name, whole.dtype, view.row_shape, chunk_rows, whole.digest)

    def _open(self, view: View, info: ArrayInfo) -> ChunkReader:
        whole = self.open_reader(written := self._written.arrays[view.array])
        if coding := self._coding(view.array):
            whole = expanding_reader(whole, written, coding)
        region = (slice(None), *(slice(None) if pick is None else pick for pick in view.picks))

        def pick_layer(rows: Array, chunk: Bytes) -> None:
            chunk.view(rows.dtype).reshape(rows[region].shape)[...] = rows[region]

        if info == whole.info:
            return whole
        return ConvertingReader(whole, info, pick_layer if view.is_layer else None)

    def _identity(self, view: View, rows: int) -> str:
        return f"{self._commit_identity(-(-rows // view.fan))}-{view.fan}"

    def _version(self, view: View) -> Hashable:
        return self._written.arrays[view.array], self._commit_identity(self._written.head.rows)

    def _chunking(self, view: View) -> Chunking:
        return Chunking(self._written.arrays[view.array].chunk_bytes)


def _indexed_reader(files: Files, layout: Layout, rows: int) -> ChunkReader:
    # Imported here so that serving uncompressed stores never loads the codecs.
    from actfeed_storage.read.anyzarr.native_array import open_native_array

    return open_native_array(files, layout, rows)
