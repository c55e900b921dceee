"""A Zarr array or group that another program wrote."""

import hashlib
import json
import math
from collections.abc import Collection, Hashable, Iterator

import numpy as np

from actfeed_proto.errors import CorruptDataError, Error, LimitError, NotFoundError
from actfeed_storage.base.dtypes import as_bytes
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.format.manifest import ATTRIBUTE
from actfeed_storage.io.files import File, Files, Stat
from actfeed_storage.read.advice import Chunking
from actfeed_storage.read.anyzarr.bands import BandReader, Bands
from actfeed_storage.read.anyzarr.metadata import parse_array, reporting
from actfeed_storage.read.anyzarr.nodes import read_hierarchy
from actfeed_storage.read.anyzarr.packing import DECODED_KEYS, Packing, parse_packing
from actfeed_storage.read.anyzarr.stored import StoredArray
from actfeed_storage.read.chunks import ChunkReader
from actfeed_storage.read.store import Store
from actfeed_storage.read.views import View

BARE_ARRAY = "activations"

_SAMPLE_CHUNK_BYTES = 16 << 20
_SAMPLE_BYTES = 64 << 10


class ForeignStore(Store):
    """It opens with the rows of its largest activation array. `for_arrays` reaches the others."""

    def __init__(self, files: Files, v3_root: bytes | None, *, fill: bool) -> None:
        hierarchy = read_hierarchy(files, v3_root)
        self.files = files
        self.provenance = hierarchy.attributes
        self._fill = fill
        self._bare = "" in hierarchy.arrays
        self._arrays: dict[str, StoredArray] = {}
        self._digests: dict[str, bytes] = {}
        self._dense: set[str] = set()  # Arrays of actfeed's, opened apart from their store.
        self._stats: dict[str, Hashable] = {}
        self._identities: dict[tuple[View, int], str] = {}
        self._caveats: dict[str, str] = {}
        self._attributes: dict[str, list[str]] = {}
        unreadable: dict[str, Error] = {}
        packings: dict[str, Packing] = {}
        for path, document in sorted(hierarchy.arrays.items()):
            name = path or BARE_ARRAY
            try:
                if isinstance(document, Error):
                    raise document
                where = f"the metadata of {files.name(path).rstrip('/')}"
                with reporting(name, where):
                    array = parse_array(path, document)
                    packing, caveat = parse_packing(document, array.dtype)
                self._arrays[name] = array
                if packing:
                    packings[name] = packing
                if caveat:
                    self._caveats[name] = f"array {name!r} {caveat}"
                self._digests[name] = hashlib.sha256(json.dumps(document).encode()).digest()
                attributes = document.get("attributes")
                if isinstance(attributes, dict) and ATTRIBUTE in attributes:
                    self._dense.add(name)
                elif isinstance(attributes, dict):
                    self._attributes[name] = [key for key in attributes if key not in DECODED_KEYS]
            except Error as error:
                unreadable[name] = error
        self._unreadable, self._encodings = unreadable, packings
        self._shapes = {name: array.shape for name, array in self._arrays.items()}
        views = [View(name, shape) for name, shape in self._shapes.items()]
        if not views:
            for failure in unreadable.values():
                raise failure
            raise NotFoundError(f"the group at {files.location} has no arrays; check the path")
        main = max(views, key=lambda v: (self._stored("", v).is_activation, math.prod(v.shape)))
        self._adopt_rows([main])

    def caveat(self, name: str) -> str | None:
        return self._caveats.get(self._view(name).array)

    def attributes(self, name: str) -> Collection[str]:
        return self._attributes.get(self._view(name).array, ())

    def file_stamps(self, name: str, rows: int) -> Iterator[tuple[str, str | None]]:
        return self.files.stamps("" if self._bare else self._view(name).array)

    def _bands(self, view: View) -> Bands:
        return Bands(self._arrays[view.array], view)

    def _stored(self, name: str, view: View) -> ArrayInfo:
        bands = self._bands(view)
        return ArrayInfo(name, bands.array.dtype, view.row_shape, bands.chunk_rows)

    def _open(self, view: View, info: ArrayInfo) -> ChunkReader:
        served = self._served(info.name, view)
        fill = self._fill or not (served.is_activation or view.array in self._dense)
        return BandReader(self.files, self._bands(view), info, fill=fill)

    def _chunking(self, view: View) -> Chunking:
        return self._bands(view).chunking()

    def _version(self, view: View) -> Hashable:
        """Zarr records no versions, so this goes by the metadata and three of the files."""
        if view.array not in self._stats:
            whole = View(view.array, view.shape)
            stats = tuple(self._stat(whole, row) for row in _sample_rows(whole.rows, 3))
            self._stats[view.array] = stats
        return self._digests[view.array], self._stats[view.array], self._fill

    def _identity(self, view: View, rows: int) -> str:
        """From a few of the first `rows` rows, never from a path or a time."""
        if (view, rows) not in self._identities:
            info = self._stored(view.name, view)
            digest = hashlib.sha256(repr((view.name, info.dtype, info.row_shape, rows)).encode())
            for row in _sample_rows(min(rows, view.rows), 5):
                digest.update(self._sample(view, info, row))
            self._identities[view, rows] = digest.hexdigest()[:32]
        return self._identities[view, rows]

    def _sample(self, view: View, info: ArrayInfo, row: int) -> bytes:
        try:
            if self._chunking(view).touched_bytes <= _SAMPLE_CHUNK_BYTES:
                reader = BandReader(self.files, self._bands(view), info, fill=True)
                return as_bytes(reader.read_rows(row, row + 1)).tobytes()
            # Decoding would take memory that no budget counts, so sample the stored bytes.
            data = np.empty(_SAMPLE_BYTES, np.uint8)
            return data[: self._file(view, row).read_into(0, [data])].tobytes()
        except (FileNotFoundError, CorruptDataError, LimitError):
            return b"unreadable"  # Whoever reads those rows gets the error.

    def _file(self, view: View, row: int) -> File:
        bands = self._bands(view)
        shard, _ = bands.array.locate(bands.first_place(row // bands.rows))
        return self.files.open(bands.array.file_key(shard), None)

    def _stat(self, view: View, row: int) -> Stat | None:
        try:
            return self._file(view, row).stat()
        except FileNotFoundError:
            return None


def _sample_rows(rows: int, count: int) -> list[int]:
    """The first row, the last, and some evenly between."""
    return sorted({(rows - 1) * index // (count - 1) for index in range(count)}) if rows else []
