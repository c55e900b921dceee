"""Numbers the rows of a source, and reads any range of them."""

import hashlib
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from actfeed_proto.errors import ActfeedWarning, InvalidArgumentError
from actfeed_storage.base.dtypes import DTYPES, Array, Ids, is_float
from actfeed_storage.tools.importers.deferred import rows_at, whole
from actfeed_storage.tools.importers.files import reading
from actfeed_storage.tools.importers.inputs import (
    PADDING_MASK,
    Contents,
    FileSet,
    Input,
    Settings,
    contents_of,
    is_text,
)
from actfeed_storage.tools.importers.joining import DOC, DocRange, doc_offsets, widened
from actfeed_storage.tools.importers.labels import Labels
from actfeed_storage.tools.importers.names import array_names
from actfeed_storage.tools.importers.notes import Findings

_PIECE_BYTES = 16 << 20
_PIECE_ROWS = 1 << 16
_SCAN_TOKENS = 1 << 20


class InputRows:
    """Creating one reads every file set's header and masks, and checks that they agree."""

    def __init__(
        self, sources: Sequence[Input], settings: Settings, progress: Callable[[int, int], None]
    ) -> None:
        self._file_sets = [file_set for source in sources for file_set in source.file_sets]
        self._owners = [n for n, source in enumerate(sources) for _ in source.file_sets]
        self._settings = settings
        self._held: tuple[int, Contents] | None = None
        self._shifts_docs = False
        self.findings = Findings(sources, settings)
        self.labels = Labels()
        self.names: dict[str, str] = {}
        """The store's name for each of the source's tensors."""
        self.masked = 0
        """Rows of the source that are dropped as padding."""
        first: tuple[FileSet, dict[str, str]] | None = None
        lengths, counts, sequences = [np.empty(0, np.int64)], [0], [0]
        docs: list[DocRange | None] = [None] * len(sources)
        stamp = hashlib.sha256()
        for done, (file_set, owner) in enumerate(
            zip(self._file_sets, self._owners, strict=True), 1
        ):
            contents = contents_of(file_set, settings)
            lengths.append(_kept_in_spans(contents))
            counts.append(int(lengths[-1].sum()))
            sequences.append(len(lengths[-1]))
            self.masked += math.prod(contents.lead) - counts[-1]
            stamp.update(_stamp(file_set))
            progress(done, len(self._file_sets))
            if contents.starts is not None and contents.lead == (0,):
                continue  # Empty sequences keep their numbers, but show no row's shape.
            if first is None:
                first = file_set, contents.describe()
                self._lay_out(contents)
                own = contents.arrays.get(DOC)
                self._shifts_docs = len(sources) > 1 and own is not None and own.dtype.kind in "iu"
            _check_alike(file_set, contents.describe(), *first)
            self.findings.add(contents, sources[owner])
            self.labels.add(contents)
            if self._shifts_docs:
                docs[owner] = widened(docs[owner], whole(contents.arrays[DOC]))
        self.count = sum(counts)
        self.names = {n: ours for n, ours in self.names.items() if n not in self.labels.too_many}
        self.stamp = stamp.hexdigest()[:32]
        """Changes when any file does."""
        self._set_rows, self._set_spans = np.cumsum(counts), np.cumsum(sequences)
        self._span_rows = np.cumsum(np.concatenate([[0], *lengths]), dtype=np.int64)
        firsts = np.cumsum([0, *(len(source.file_sets) for source in sources)])
        self.counts: list[int] = np.diff(self._set_rows[firsts]).tolist()
        """The rows of each source."""
        self.offsets: list[int] = list(doc_offsets(docs))
        """What each source's `doc` has over the number that it would have alone."""
        if self.count and self._has_sequences and DOC not in self.names:
            self.offsets = self._set_spans[firsts[:-1]].tolist()

    @property
    def item_ends(self) -> Ids | None:
        """A sequence that is all padding keeps its `doc` number, but makes no item."""
        ends = self._span_rows[1:]
        return ends[ends > self._span_rows[:-1]] if self._has_sequences else None

    def read(self, start: int, stop: int) -> Iterator[Mapping[str, Array]]:
        while start < stop:
            file_set = int(np.searchsorted(self._set_rows, start, "right")) - 1
            end = min(stop, start + self._piece_rows, int(self._set_rows[file_set + 1]))
            yield self._piece(file_set, start, end)
            start = end

    def _lay_out(self, contents: Contents) -> None:
        axes = len(contents.lead)
        self._has_sequences = contents.has_sequences
        self.names = array_names(contents.arrays)
        activations = [
            self.names[name]
            for name, values in contents.arrays.items()
            if values.ndim > axes and is_float(values.dtype.name)
        ]
        self._norms = {f"{n}_norm" if activations[1:] else "norm": n for n in activations}
        row_bytes = sum(
            math.prod(v.shape[axes:]) * v.dtype.itemsize for v in contents.arrays.values()
        )
        self._piece_rows = max(1, min(_PIECE_ROWS, _PIECE_BYTES // max(1, row_bytes)))

    def _contents(self, file_set: int) -> Contents:
        """Mapped files are mapped afresh, which releases their pages. Others are kept open."""
        if self._held and self._held[0] == file_set:
            return self._held[1]
        self._held = None
        contents = contents_of(self._file_sets[file_set], self._settings)
        if not contents.mapped:
            self._held = file_set, contents
        return contents

    def _piece(self, file_set: int, start: int, stop: int) -> dict[str, Array]:
        """Rows of one file set. They are copies, so its files are unmapped when this returns."""
        contents = self._contents(file_set)
        first, last = np.searchsorted(self._span_rows, [start, stop - 1], "right") - 1
        spans = np.arange(first, last + 1)
        if contents.masks:
            # Spans that are all padding are passed over, however many there are.
            spans = spans[self._span_rows[spans + 1] > self._span_rows[spans]]
            masks = _span_masks(contents, spans - self._set_spans[file_set])
            padding = masks.get(PADDING_MASK, next(iter(masks.values())))
            skipped = start - self._span_rows[first]
            kept = np.flatnonzero(np.logical_and.reduce(list(masks.values())))
            which, within = np.divmod(kept[skipped:][: stop - start], padding.shape[1])
            positions = np.cumsum(padding, axis=1)[which, within] - 1
        else:
            wanted, firsts = np.arange(start, stop), self._span_rows[spans]
            which = np.searchsorted(firsts, wanted, "right") - 1
            positions = within = wanted - firsts[which]
        docs = spans[which]
        places = _span_starts(contents, docs - self._set_spans[file_set]) + within
        at = np.unravel_index(places, contents.lead)
        rows = {ours: _native(rows_at(contents.arrays[n], at)) for n, ours in self.names.items()}
        if self._shifts_docs:
            rows[DOC] = rows[DOC].astype(np.int64) + self.offsets[self._owners[file_set]]
        derived = {n: _norms(name, rows[name]) for n, name in self._norms.items() if n not in rows}
        if contents.has_sequences:
            derived |= {DOC: docs, "position": positions.astype(np.int32)}
        # A column of the source's own wins over a derived one of the same name.
        return rows | {name: values for name, values in derived.items() if name not in rows}


def _native(rows: Array) -> Array:
    return rows if is_text(rows) else rows.astype(DTYPES[rows.dtype.name], copy=False)


def _span_starts(contents: Contents, spans: Ids) -> Ids:
    """A span is a sequence, or else a stretch of rows: the unit in which masks are counted."""
    if contents.starts is not None:
        return contents.starts[spans]
    return np.minimum(spans * _span_tokens(contents), math.prod(contents.lead))


def _span_tokens(contents: Contents) -> int:
    """In the longest span."""
    if contents.starts is not None:
        return int(np.diff(contents.starts).max(initial=1))
    return max(1, contents.lead[-1]) if contents.has_sequences else _PIECE_ROWS


def _span_masks(contents: Contents, spans: Ids) -> dict[str, Array]:
    """Each mask as booleans of shape `[spans, tokens]`."""
    if len(contents.lead) > 1:
        at = np.unravel_index(spans, contents.lead[:-1])
        return {name: mask[at] != 0 for name, mask in contents.masks.items()}
    starts, stops = (_span_starts(contents, spans + by)[:, None] for by in (0, 1))
    rows = starts + np.arange((stops - starts).max())
    inside = rows < stops
    return {name: inside & (mask[rows * inside] != 0) for name, mask in contents.masks.items()}


def _kept_in_spans(contents: Contents) -> Ids:
    total, width = math.prod(contents.lead), _span_tokens(contents)
    count = -(-total // width) if contents.starts is None else len(contents.starts) - 1
    kept = np.diff(_span_starts(contents, np.arange(count + 1)))
    if contents.masks:
        step = max(1, _SCAN_TOKENS // width)
        for start in range(0, len(kept), step):
            masks = _span_masks(contents, np.arange(start, min(len(kept), start + step)))
            kept[start : start + step] = np.logical_and.reduce(list(masks.values())).sum(axis=1)
    return kept


def _norms(name: str, rows: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        wide = rows.reshape(len(rows), -1).astype(np.float32, copy=False)
        norms: Array = np.sqrt(np.einsum("ij,ij->i", wide, wide))
        huge = np.isinf(norms)  # Squares overflow long before values do.
        exact = rows.reshape(wide.shape)[huge].astype(np.float64)
        norms[huge] = np.linalg.norm(exact, axis=1)
    if (np.isinf(norms[huge]) & np.isfinite(exact).all(axis=1)).any():
        warnings.warn(
            f"a row of {name!r} is finite, but its norm overflows the float32 norm column, "
            "and becomes infinity",
            ActfeedWarning,
            stacklevel=1,
        )
    return norms


def _stamp(file_set: FileSet) -> bytes:
    stamps = []
    for path in file_set.files:
        with reading(path):
            status = path.stat()
        stamps.append(os.fsencode(f"{path.name}/{status.st_size}/{status.st_mtime_ns}/"))
    return b"".join(stamps)


def _check_alike(
    file_set: FileSet, found: dict[str, str], first: FileSet, expected: dict[str, str]
) -> None:
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name):
            raise InvalidArgumentError(
                f"{name!r} is {found.get(name, 'absent')} in {file_set.files[0]}, but "
                f"{expected.get(name, 'absent')} in {first.files[0]}; "
                "move one of them away, or import them separately"
            )
