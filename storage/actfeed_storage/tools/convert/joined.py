"""The selected rows of one store after another's, in types and codes that suit them all."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import DTYPES, Array, is_float
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.tools.convert.rows import SelectedRows
from actfeed_storage.tools.convert.sources import SOURCE_STORE, Source
from actfeed_storage.tools.importers.joining import DOC, doc_offsets
from actfeed_storage.write.names import Codebook


class JoinedRows:
    """`origin` adds the columns that say where each row was. `casts` admits unlike float types."""

    def __init__(
        self, sources: Sequence[Source], memory: int, *, origin: bool, casts: bool
    ) -> None:
        held = sum(source.held_bytes for source in sources)
        self._parts = [
            SelectedRows(
                s.store, s.names, s.viewed, s.selection, memory=memory, held=held, origin=origin
            )
            for s in sources
        ]
        self._starts = [0, *itertools.accumulate(part.count for part in self._parts)]
        self._reading = 0
        self.count = self._starts[-1]
        self.piece_rows = min(part.piece_rows for part in self._parts)
        self.spare_bytes = min(part.spare_bytes for part in self._parts)
        self.names: dict[str, Sequence[str]] = {}
        """For each column with named values, the names of all the sources."""
        self._codes: dict[str, list[Array]] = {}
        self.offsets = [0] * len(sources)
        """What is added to each source's `doc`."""
        self._numbered = origin and len(sources) > 1
        infos = _common_arrays(sources, [part.arrays for part in self._parts], casts)
        for column in sources[0].value_names:
            theirs = [source.value_names[column] for source in sources]
            self.names[column] = theirs[0]
            if len(set(theirs)) > 1:
                book = Codebook(column)
                self._codes[column] = list(map(book.codes, theirs))
                self.names[column] = book.names
                infos[column] = replace(infos[column], dtype=self._codes[column][0].dtype.name)
        if sources[1:] and sources[0].numbers_docs:
            self.offsets = list(doc_offsets(source.doc_range() for source in sources))
            infos[DOC] = replace(infos[DOC], dtype="int64")
        self._types = {name: DTYPES[info.dtype] for name, info in infos.items()}
        self.arrays = [*infos.values(), *[ArrayInfo(SOURCE_STORE, "int32", (), 1)] * self._numbered]

    def read(self, start: int, stop: int) -> Iterator[dict[str, Array]]:
        for index, (first, end) in enumerate(itertools.pairwise(self._starts)):
            if max(start, first) < min(stop, end):
                if index != self._reading:
                    self._parts[self._reading].rest()
                    self._reading = index
                for rows in self._parts[index].read(
                    max(start, first) - first, min(stop, end) - first
                ):
                    yield self._adapted(index, rows)

    def _adapted(self, index: int, rows: Mapping[str, Array]) -> dict[str, Array]:
        rows = {**rows, **{name: codes[index][rows[name]] for name, codes in self._codes.items()}}
        rows = {name: rows[name].astype(dtype, copy=False) for name, dtype in self._types.items()}
        if self.offsets[index]:
            rows[DOC] = rows[DOC] + self.offsets[index]
        if self._numbered:
            rows[SOURCE_STORE] = np.full(len(next(iter(rows.values()))), index, np.int32)
        return rows


def _common_arrays(
    sources: Sequence[Source], arrays: Sequence[Sequence[ArrayInfo]], casts: bool
) -> dict[str, ArrayInfo]:
    first, *others = ({info.name: info for info in infos} for infos in arrays)
    common = dict(first)
    for source, theirs in zip(sources[1:], others, strict=True):
        for name in sorted(first.keys() | theirs.keys()):
            ours, info = common.get(name), theirs.get(name)
            remedy = f"choose the arrays that they share with {option('arrays=')}"
            alike = (name in source.value_names) == (name in sources[0].value_names)
            if ours and info and alike and ours.row_shape == info.row_shape:
                if dtype := _common_type(ours, info, casts):
                    common[name] = replace(ours, dtype=dtype)
                    continue
                if ours.is_activation and info.is_activation:
                    remedy = f"choose one type with {option('dtype=')}"
            raise InvalidArgumentError(
                f"{name!r} is {_described(info, source)} in {source.location}, but "
                f"{_described(first.get(name), sources[0])} in {sources[0].location}; {remedy}"
            )
    return common


def _common_type(one: ArrayInfo, other: ArrayInfo, casts: bool) -> str | None:
    """One that holds the values of both exactly."""
    types = {one.dtype, other.dtype}
    if len(types) == 1:
        return one.dtype
    if all(map(is_float, types)):
        wide = "float64" if "float64" in types else "float32"
        return wide if casts or not one.is_activation else None
    if any(DTYPES[name].kind not in "iu" for name in types):
        return None
    both = np.promote_types(one.dtype, other.dtype)
    return both.name if both.kind in "iu" else None


def _described(info: ArrayInfo | None, source: Source) -> str:
    if info is None:
        return "absent"
    return "named" if info.name in source.value_names else f"{info.dtype}{[*info.row_shape] or ''}"
