"""Views of arrays, such as `acts[3]` and `acts[*]`, and stores made of them.

Each bracket takes the next axis after the first: a number picks one index of it, and `*` folds
it into the rows.
"""

import hashlib
import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from actfeed_proto.errors import Error, InvalidArgumentError, NotFoundError
from actfeed_storage.advice import Chunking, layout_advice
from actfeed_storage.dtypes import Bytes, Ids
from actfeed_storage.files import Files
from actfeed_storage.store import (
    ROW_ID,
    ArrayInfo,
    ChunkReader,
    Store,
    check_chunk_bytes,
    default_shuffle,
    listing,
)

if TYPE_CHECKING:
    from actfeed_storage.anyzarr.packing import Packing

_MAX_PICKS = 3
_LAST_PICK = re.compile(r"(.*)\[(\*|-?\d{1,18})\]", re.S | re.A)
_MIN_WINDOW_BLOCKS = 64


@dataclass(frozen=True)
class View:
    array: str
    shape: tuple[int, ...]
    """The whole array's."""
    picks: tuple[int | None, ...] = ()
    """For axis 1 and on: an index, or None for `*`."""

    @cached_property
    def fan(self) -> int:
        """The view's rows for each index of the array's first axis."""
        sizes = zip(self.shape[1:], self.picks, strict=False)
        return math.prod(size for size, pick in sizes if pick is None)

    @property
    def rows(self) -> int:
        return self.shape[0] * self.fan

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[1 + len(self.picks) :]

    @property
    def is_layer(self) -> bool:
        return any(pick is not None for pick in self.picks)

    @property
    def name(self) -> str:
        return self.array + "".join(f"[{'*' if pick is None else pick}]" for pick in self.picks)


class Source(ABC):
    """Arrays of any lengths, to be viewed."""

    files: Files
    provenance: Mapping[str, Any]
    shapes: Mapping[str, tuple[int, ...]]
    unreadable: Mapping[str, Error] = MappingProxyType({})
    packings: Mapping[str, "Packing"] = MappingProxyType({})
    """For the arrays whose values are not the stored ones, which the methods here deal in."""
    caveats: Mapping[str, str] = MappingProxyType({})
    attributes: Mapping[str, Collection[str]] = MappingProxyType({})
    finished = True

    @abstractmethod
    def describe(self, name: str, view: View) -> ArrayInfo: ...

    @abstractmethod
    def open(self, view: View, info: ArrayInfo) -> ChunkReader: ...

    @abstractmethod
    def identity(self, view: View, rows: int) -> str: ...

    @abstractmethod
    def version(self, view: View) -> Hashable:
        """Changes when the array under the view is rewritten."""

    @abstractmethod
    def chunking(self, view: View) -> Chunking: ...


def resolve_views(source: Source, names: Sequence[str]) -> list[View]:
    """The view that each name means. All have the same rows: `tokens` may mean `tokens[*]`."""
    views = [_parse(source, name) for name in names]
    lead = max(views, key=lambda view: view.rows)
    for index, view in enumerate(views):
        if view.rows != lead.rows and not view.picks and len(view.shape) > 1:
            views[index] = View(view.array, view.shape, (None,))
            if views[index].rows == lead.rows and not _same_sequences(views[index], lead):
                raise InvalidArgumentError(
                    f"{view.name!r} has shape {list(view.shape)}, but {lead.name!r} is "
                    f"{lead.shape[0]:,} sequences of {lead.fan:,} rows; if its values are in that "
                    f"order all the same, name it as {views[index].name!r}"
                )
        if views[index].rows != lead.rows:
            raise InvalidArgumentError(
                f"{view.name!r} has {view.rows:,} rows and {lead.name!r} has {lead.rows:,}; "
                "the arrays of one feed need the same rows, so use a feed for each"
            )
    return views


def _same_sequences(one: View, other: View) -> bool:
    """For views with equal rows: false for `[tokens, batch]` beside `[batch, tokens]`."""
    return 1 in (one.fan, other.fan) or one.fan == other.fan


def _parse(source: Source, name: str) -> View:
    array, picks = name, list[str]()
    while array not in source.shapes:
        if error := source.unreadable.get(array):
            raise type(error)(str(error))
        match = _LAST_PICK.fullmatch(array)
        if not match or len(picks) == _MAX_PICKS:
            raise NotFoundError(
                f"the store has no array {name!r}; it has {listing([*source.shapes, ROW_ID])}"
            )
        array, picks = match[1], [match[2], *picks]
    shape = source.shapes[array]
    sizes = list(zip(picks, shape[1:], strict=False))
    if len(sizes) < len(picks) or any(p != "*" and not -n <= int(p) < n for p, n in sizes):
        raise InvalidArgumentError(
            f"{name!r} does not fit {array!r}, whose shape is {list(shape)}; each bracket takes "
            "an index, or *, for the next axis after the first"
        )
    return View(array, shape, tuple(None if p == "*" else int(p) % n for p, n in sizes))


def _views_with_rows(source: Source, rows: int) -> Iterator[View]:
    """For each array, the simplest view that has so many rows, if any has."""
    for array, shape in sorted(source.shapes.items()):
        for depth in range(min(_MAX_PICKS + 1, len(shape))):
            views = (View(array, shape, p) for p in itertools.product((None, 0), repeat=depth))
            if view := next((view for view in views if view.rows == rows), None):
                yield view
                break


class ViewedStore(Store):
    """Every array or view of a source that has the rows of the `asked` views.

    Its shuffle, identity and items come from the widest of them as it is stored, whichever were
    asked for.
    """

    def __init__(self, source: Source, asked: Sequence[View]) -> None:
        self._source = source
        self.files = source.files
        self.provenance = source.provenance
        self.finished = source.finished
        self.rows = asked[0].rows
        fitting = {v: source.describe(v.name, v) for v in _views_with_rows(source, self.rows)}
        self._widest = max(fitting, key=lambda v: (fitting[v].is_activation, fitting[v].row_bytes))
        self.block_rows, self.window_rows = _aligned_shuffle(fitting[self._widest])
        self.items = self.items_at(self.rows)
        self._fitting = list(fitting)
        self._views = {
            view.array: view
            for view in fitting
            if not view.is_layer and any(_same_sequences(view, other) for other in asked)
        }
        self.arrays = {name: self._describe(name, view) for name, view in self._views.items()}
        self.left_out = {
            **{name: str(error) for name, error in source.unreadable.items()},
            **{
                name: f"{name!r} has {shape[0]:,} rows, not {self.rows:,}"
                for name, shape in source.shapes.items()
                if name not in self.arrays
            },
        }
        self._add({view.name: view for view in asked})

    def _describe(self, name: str, view: View) -> ArrayInfo:
        stored, packing = self._source.describe(name, view), self._source.packings.get(view.array)
        return packing.describe(stored) if packing else stored

    def _add(self, views: Mapping[str, View]) -> None:
        self._views.update(views)
        described = {name: self._describe(name, view) for name, view in views.items()}
        self.arrays = {**self.arrays, **described}

    def for_arrays(self, names: Sequence[str]) -> Store:
        if not names:
            return self
        views = resolve_views(self._source, names)
        store = ViewedStore(self._source, views)
        store._add(dict(zip(names, views, strict=True)))
        return store

    def _view(self, name: str) -> View:
        if view := self._views.get(name):
            return view
        view = _parse(self._source, name)
        if view.rows != self.rows:
            raise InvalidArgumentError(
                f"{name!r} has {view.rows:,} rows, not the {self.rows:,} of the arrays being "
                f"read; those with the same rows are {listing(self.arrays)}"
            )
        return view

    def array(self, name: str) -> ArrayInfo:
        info = self._describe(name, self._view(name))
        check_chunk_bytes(name, info.chunk_bytes)
        return info

    def default_array(self) -> str:
        source = self._source
        return self._only(source.describe(n, View(n, s)) for n, s in source.shapes.items())

    def open_reader(self, info: ArrayInfo) -> ChunkReader:
        view = self._view(info.name)
        stored = self._source.open(view, self._source.describe(info.name, view))
        packing = self._source.packings.get(view.array)
        return packing.reader(stored) if packing else stored

    def identity(self, rows: int) -> str:
        return self._source.identity(self._widest, rows) + self._decoding(self._fitting)

    def is_pinned_by(self, identity: str, rows: int, names: Iterable[str]) -> bool:
        # A state that knows only the stored values still holds for arrays that need no decoding.
        as_stored = not self._decoding(self._view(name) for name in names)
        return identity == self.identity(rows) or (
            as_stored and identity == self._source.identity(self._widest, rows)
        )

    def array_identity(self, name: str, rows: int) -> str:
        view = self._view(name)
        return self._source.identity(view, rows) + self._decoding([view])

    def _decoding(self, views: Iterable[View]) -> str:
        """Names the way in which these views' values are decoded. Empty if none is."""
        packings = self._source.packings
        used = [(view.array, packings[view.array]) for view in views if view.array in packings]
        return f"-decoded-{hashlib.sha256(repr(used).encode()).hexdigest()[:16]}" if used else ""

    def caveat(self, name: str) -> str | None:
        return self._source.caveats.get(self._view(name).array)

    def attributes(self, name: str) -> Collection[str]:
        return self._source.attributes.get(self._view(name).array, ())

    def cache_key(self, name: str) -> Hashable:
        view = self._view(name)
        return self.files.location, view, self._source.version(view)

    def layout_advice(self, name: str) -> str | None:
        view = self._view(name)
        info = self._source.describe(name, view)
        return layout_advice(self, info, self._source.chunking(view), alone=view.is_layer)

    def items_at(self, rows: int) -> int:
        return rows // self._widest.fan if self._widest.fan > 1 else 0

    def item_ends(self, items: int) -> Ids:
        return np.arange(1, items + 1, dtype=np.int64) * self._widest.fan


def _aligned_shuffle(info: ArrayInfo) -> tuple[int, int]:
    """Blocks of whole chunks, unless a window would then hold too few of them to mix."""
    block_rows, window_rows = default_shuffle([info])
    if info.chunk_rows <= block_rows:
        return block_rows - block_rows % info.chunk_rows, window_rows
    blocks_in_chunk = -(-info.chunk_rows * _MIN_WINDOW_BLOCKS // window_rows)
    return -(-info.chunk_rows // blocks_in_chunk), window_rows


class ViewReader(ChunkReader):
    """Reads a view through a reader of the whole array, chunk for chunk."""

    def __init__(self, whole: ChunkReader, view: View, info: ArrayInfo) -> None:
        self.info = info
        self.rows = view.rows
        self._whole = whole
        self._same_bytes = info.chunk_bytes == whole.info.chunk_bytes
        self._region = (slice(None), *(slice(None) if p is None else p for p in view.picks))
        self.scratch_bytes = whole.scratch_bytes + (not self._same_bytes) * whole.info.chunk_bytes

    @property
    def read_bytes(self) -> int:
        return self._whole.read_bytes

    def read(self, chunks: Sequence[int], buffers: Sequence[Bytes]) -> int:
        if self._same_bytes:
            return self._whole.read(chunks, buffers)
        data = np.empty(self._whole.info.chunk_bytes, np.uint8)
        values = self._whole.info.from_bytes(data)[self._region]
        total = 0
        for chunk, buffer in zip(chunks, buffers, strict=True):
            total += self._whole.read([chunk], [data])
            buffer.view(values.dtype).reshape(values.shape)[...] = values
        return total
