"""What every store offers its readers, whoever wrote it and wherever it lies."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol, Self

import numpy as np

from actfeed_proto.errors import Error, InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.format.arrays import (
    ArrayInfo,
    check_chunk_bytes,
    default_shuffle,
)
from actfeed_storage.format.history import History
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.io.files import Files
from actfeed_storage.kernels.loops import Coding
from actfeed_storage.order.selection import Selection
from actfeed_storage.read.advice import Chunking, layout_problem, rewrite_command
from actfeed_storage.read.chunks import ChunkReader
from actfeed_storage.read.scan import SERIAL, ScanOptions
from actfeed_storage.read.views import (
    Shapes,
    View,
    parse_view,
    same_sequences,
    views_with_rows,
    with_same_rows,
)

_MIN_WINDOW_BLOCKS = 64


class Encoding(Protocol):
    """How an array that is stored as one type is served as another. Identities cover its `repr`."""

    def describe(self, stored: ArrayInfo) -> ArrayInfo: ...

    def reader(self, stored: ChunkReader) -> ChunkReader: ...


class Store(ABC):
    """Arrays and views with the same rows, as they stood when the store was opened.

    Later commits need a new `open_store`. A subclass deals only in values as they are stored.
    """

    files: Files
    rows: int
    items: int
    arrays: Mapping[str, ArrayInfo]
    """As they are served."""
    block_rows: int
    window_rows: int
    provenance: Mapping[str, Any]
    manifest: Manifest | None = None
    """None for another program's store, and for a `[*]` view, whose rows are not the store's."""
    finished: bool = True
    """False while a writer has the store open, or after one died."""
    left_out: Mapping[str, str] = MappingProxyType({})
    """The arrays that are not in `arrays`, with the reason: another length, or unreadable."""
    names: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    """For each column that has named values, what its codes stand for."""
    open_names: Collection[str] = ()
    """Those columns to which later rows may bring more names."""

    _shapes: Shapes
    """Of every array that can be read, whatever its length."""
    _views: Mapping[str, View]
    """What each of `arrays` means."""
    _unreadable: Mapping[str, Error] = MappingProxyType({})
    _encodings: Mapping[str, Encoding] = MappingProxyType({})

    @abstractmethod
    def _stored(self, name: str, view: View) -> ArrayInfo: ...

    @abstractmethod
    def _open(self, view: View, info: ArrayInfo) -> ChunkReader: ...

    @abstractmethod
    def _identity(self, view: View, rows: int) -> str: ...

    @abstractmethod
    def _version(self, view: View) -> Hashable:
        """Changes when the array under the view is rewritten."""

    @abstractmethod
    def _chunking(self, view: View) -> Chunking: ...

    @abstractmethod
    def file_stamps(self, name: str, rows: int) -> Iterator[tuple[str, str | None]]:
        """`Files.stamps` for at least the files that hold that array's first `rows` rows."""

    def with_files_unopened(self) -> Self:
        """The same store, but it reads no file that was replaced before this call."""
        store = copy.copy(self)
        store.files = copy.copy(self.files)  # Files are kept open for each such object.
        return store

    @property
    def has_commits(self) -> bool:
        """If so, `identity` covers every row and not a sample, and there can be stored subsets."""
        return self.manifest is not None

    def commit_rows(self, most: int) -> list[int]:
        """How many rows the store held at each of its last `most` commits."""
        return History(self.files, self.manifest).row_counts(most) if self.manifest else []

    def commit_rows_at(self, rows: int) -> list[int]:
        """As `commit_rows`, but only the last, and `rows` if the store held that many at any."""
        last = self.commit_rows(1)
        if self.manifest and 0 < rows < self.rows:
            _, commit = History(self.files, self.manifest).find(rows)
            return [rows, *last] if commit.rows == rows else last
        return last

    def for_arrays(self, names: Sequence[str]) -> Self:
        """The store as a feed of these arrays or views sees it."""
        if not names or (self.manifest and all(name in self.arrays for name in names)):
            return self
        views = with_same_rows([parse_view(n, self._shapes, self._unreadable) for n in names])
        store = copy.copy(self)
        # Layers have the store's own rows, so its items, subsets and shuffle still apply to them.
        if not self.manifest or any(view.fan > 1 for view in views):
            store._adopt_rows(views)
        store._add(dict(zip(names, views, strict=True)))
        return store

    def array(self, name: str) -> ArrayInfo:
        info = self._served(name, self._view(name))
        check_chunk_bytes(name, info.chunk_bytes)
        return info

    def reader(self, name: str) -> ChunkReader:
        view = self._view(self.array(name).name)
        stored, encoding = self._open(view, self._stored(name, view)), self._encoding(view)
        return encoding.reader(stored) if encoding else stored

    def coding(self, name: str) -> Coding | None:
        """What expands the rows of `stored_reader`, if they are quantised."""
        return None

    def stored_reader(self, name: str) -> ChunkReader:
        """As `reader`, but an array that has a `coding` stays quantised."""
        return self.reader(name)

    def default_array(self) -> str:
        """The array meant when a feed names none."""
        arrays = [self._stored(name, View(name, shape)) for name, shape in self._shapes.items()]
        candidates = (
            # One that was added later must not make a program that named none ambiguous.
            [array.name for array in arrays if array.is_activation and not array.digest]
            or [array.name for array in arrays if array.row_shape]
            or list(self._shapes)
        )
        if len(candidates) > 1:
            raise InvalidArgumentError(
                f"the store has several arrays to choose from: {listing(candidates)}; "
                f"name one or more with {option('arrays=')}"
            )
        if not candidates:
            raise InvalidArgumentError(
                "the store has no rows yet; wait for its writer's first commit"
            )
        return candidates[0]

    def identity(self, rows: int) -> str:
        """Names the first `rows` rows: equal in a copy, and unchanged by later appends."""
        return self._identity(self._widest, rows) + self._encoded(self._fitting)

    def array_identity(self, name: str, rows: int) -> str:
        """As `identity`, but sure to cover this array, which a sample of the widest does not."""
        view = self._view(name)
        return self._identity(view, rows) + self._encoded([view])

    def is_pinned_by(self, identity: str, rows: int, names: Iterable[str]) -> bool:
        """Whether a feed of these arrays that saved `identity` was given the same values."""
        # An identity that names no encodings still holds for the arrays that have none.
        return identity == self.identity(rows) or (
            bool(self._encodings)
            and not self._encoded(map(self._view, names))
            and identity == self._identity(self._widest, rows)
        )

    def cache_key(self, name: str) -> Hashable:
        """Equal for two stores when that array's full chunks are the same bytes in one place."""
        view = self._view(name)
        return self.files.location, view, self._version(view)

    def items_at(self, rows: int) -> int:
        """How many items had been committed when the store first held `rows` rows."""
        return rows // self._widest.fan if self._widest.fan > 1 else 0

    def item_ends(self, items: int, options: ScanOptions = SERIAL) -> Ids:
        """The row after each of the first `items` items."""
        return np.arange(1, items + 1, dtype=np.int64) * self._widest.fan

    def require_held(self, names: Iterable[str], selection: Selection) -> None:  # noqa: B027
        """Refuse a selection with rows that these arrays have dropped."""

    def layout_advice(self, name: str) -> str | None:
        """Why shuffled reads of that array are slow, if they are, and the command that helps."""
        view = self._view(name)
        info = self._stored(name, view)
        if not (problem := layout_problem(info, self._chunking(view), self.rows, self.block_rows)):
            return None
        command = rewrite_command(self.files.location, name if view.is_layer else None, self.arrays)
        return f"array {name!r} {problem}; rewrite it with: {command}"

    def caveat(self, name: str) -> str | None:
        """What that array's metadata says about its values that reading them does not apply."""
        return None

    def attributes(self, name: str) -> Collection[str]:
        """The names of the attributes that another program gave that array."""
        return ()

    def _adopt_rows(self, asked: Sequence[View]) -> None:
        """Become every array or view that has the rows of the `asked` views.

        The shuffle, the identity and the items come from the widest of those, so that they do not
        depend on which were asked for.
        """
        self.manifest, self.rows = None, asked[0].rows
        fitting = {v: self._stored(v.name, v) for v in views_with_rows(self._shapes, self.rows)}
        self._fitting = list(fitting)
        self._widest = max(fitting, key=lambda v: (fitting[v].is_activation, fitting[v].row_bytes))
        self.block_rows, self.window_rows = _aligned_shuffle(fitting[self._widest])
        self.items = self.items_at(self.rows)
        self._views, self.arrays = {}, {}
        whole = [view for view in fitting if not view.is_layer]
        self._add({v.array: v for v in whole if any(same_sequences(v, other) for other in asked)})
        self.left_out = {name: str(error) for name, error in self._unreadable.items()} | {
            name: f"{name!r} has {shape[0]:,} rows, not {self.rows:,}"
            for name, shape in self._shapes.items()
            if name not in self.arrays
        }
        self._add({view.name: view for view in asked})

    def _add(self, views: Mapping[str, View]) -> None:
        self._views = {**self._views, **views}
        self.arrays = {**self.arrays, **{n: self._served(n, view) for n, view in views.items()}}

    def _view(self, name: str) -> View:
        view = self._views.get(name) or parse_view(name, self._shapes, self._unreadable)
        if view.rows != self.rows:
            raise InvalidArgumentError(
                f"{name!r} has {view.rows:,} rows, not the {self.rows:,} of the arrays being "
                f"read; those with the same rows are {listing(self.arrays)}"
            )
        return view

    def _encoding(self, view: View) -> Encoding | None:
        return self._encodings.get(view.array)

    def _served(self, name: str, view: View) -> ArrayInfo:
        stored, encoding = self._stored(name, view), self._encoding(view)
        return encoding.describe(stored) if encoding else stored

    def _encoded(self, views: Iterable[View]) -> str:
        """Names the encodings of these views. Empty if they have none."""
        used = [(view.array, encoding) for view in views if (encoding := self._encoding(view))]
        return f"-decoded-{hashlib.sha256(repr(used).encode()).hexdigest()[:16]}" if used else ""


def _aligned_shuffle(info: ArrayInfo) -> tuple[int, int]:
    """Blocks of whole chunks, unless a window would then hold too few of them to mix."""
    block_rows, window_rows = default_shuffle([info])
    if info.chunk_rows <= block_rows:
        return block_rows - block_rows % info.chunk_rows, window_rows
    blocks_in_chunk = -(-info.chunk_rows * _MIN_WINDOW_BLOCKS // window_rows)
    return -(-info.chunk_rows // blocks_in_chunk), window_rows
