"""The rows that a feed uses: a sorted multiset, in whichever form is smallest.

The constructors here give equal selections the same form, and so the same digest.
"""

import hashlib
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import Array, Bytes, Ids, Words
from actfeed_storage.kernels import loops

_PIECE = 1 << 18


class Selection(ABC):
    count: int
    end: int
    """One more than the last selected row."""
    nbytes: int
    form: str

    @abstractmethod
    def rank(self, rows: Ids) -> Ids:
        """How many entries lie before each of `rows`."""

    @abstractmethod
    def select(self, ranks: Ids) -> Ids:
        """The rows at these places in the sorted multiset."""

    @abstractmethod
    def payload(self) -> Bytes:
        """With `form`, what `decode` needs."""

    def contains(self, rows: Ids) -> NDArray[np.bool_]:
        return self.rank(rows + 1) > self.rank(rows)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.form.encode())
        digest.update(self.payload().data)
        return digest.hexdigest()[:32]


class Prefix(Selection):
    """The first `count` rows, once each."""

    form = "prefix"
    nbytes = 0

    def __init__(self, count: int) -> None:
        self.count = self.end = count

    def rank(self, rows: Ids) -> Ids:
        return np.minimum(rows, self.count)

    def select(self, ranks: Ids) -> Ids:
        return ranks

    def payload(self) -> Bytes:
        return np.array([self.count], "<i8").view(np.uint8)


class _IdList(Selection):
    form = "ids"

    def __init__(self, ids: Ids) -> None:
        self.ids = ids
        self.count, self.end, self.nbytes = len(ids), int(ids[-1]) + 1, ids.nbytes

    def rank(self, rows: Ids) -> Ids:
        return np.searchsorted(self.ids, rows)

    def select(self, ranks: Ids) -> Ids:
        return self.ids[ranks]

    def payload(self) -> Bytes:
        return self.ids.view(np.uint8)


class _Bitmap(Selection):
    """Bit `r % 64` of word `r // 64` is row `r`. The last word is not zero."""

    form = "bits"

    def __init__(self, words: Words) -> None:
        self.words = words
        self._bits = loops.Bits.of(words)
        self.count = int(self._bits.before[-1])
        self.end = 64 * (len(words) - 1) + int(words[-1]).bit_length()
        self.nbytes = sum(array.nbytes for array in self._bits)

    def rank(self, rows: Ids) -> Ids:
        ranks = np.empty(len(rows), np.int64)
        loops.rank_bits(self._bits, rows, ranks)
        return ranks

    def select(self, ranks: Ids) -> Ids:
        rows = np.empty(len(ranks), np.int64)
        for start in range(0, len(ranks), _PIECE):  # The kernel copies its ranks.
            piece = slice(start, start + _PIECE)
            loops.select_bits(self._bits, ranks[piece], rows[piece])
        return rows

    def payload(self) -> Bytes:
        return self.words.view(np.uint8)


class Shifted(Selection):
    """Another selection, `by` rows further on. It is for ordering only, and never sent or kept."""

    form = "shifted"
    nbytes = 0

    def __init__(self, inner: Selection, by: int) -> None:
        self._inner, self._by = inner, by
        self.count, self.end = inner.count, inner.end + by

    def rank(self, rows: Ids) -> Ids:
        return self._inner.rank(np.maximum(rows - self._by, 0))

    def select(self, ranks: Ids) -> Ids:
        return self._inner.select(ranks) + self._by

    def payload(self) -> Bytes:
        return np.frombuffer(f"{self._by} {self._inner.digest}".encode(), np.uint8)


def from_bits(packed: Bytes) -> Selection:
    """From a mask packed as `np.packbits(mask, bitorder="little")` does."""
    if len(packed) % 8:
        packed = np.concatenate([packed, np.zeros(-len(packed) % 8, np.uint8)])
    words = packed.view(np.uint64)
    if not words.any():
        return Prefix(0)
    bitmap = _Bitmap(words[: len(words) - int((words != 0)[::-1].argmax())])
    if bitmap.count == bitmap.end:
        return Prefix(bitmap.count)
    if _is_sparse(bitmap.count, bitmap.end):
        return _IdList(bitmap.select(np.arange(bitmap.count)))
    return bitmap


def from_sorted_ids(ids: Ids) -> Selection:
    if not len(ids):
        return Prefix(0)
    end = int(ids[-1]) + 1
    if _is_sparse(len(ids), end) or (ids[1:] == ids[:-1]).any():
        return _IdList(np.ascontiguousarray(ids))
    words = np.zeros(-(-end // 64), np.uint64)
    for start in range(0, len(ids), _PIECE):
        piece = ids[start : start + _PIECE]
        np.bitwise_or.at(words, piece >> 6, np.uint64(1) << (piece & 63).view(np.uint64))
    return from_bits(words.view(np.uint8))


def from_user(subset: Array, total: int, unit: str = "row") -> Selection:
    """From a boolean mask or integer ids, checked against a store of `total` rows or items."""
    if subset.ndim != 1:
        raise InvalidArgumentError(
            f"subset has shape {list(subset.shape)}; give a 1-D mask or list of {unit} ids"
        )
    if subset.dtype == np.bool_:
        if len(subset) != total:
            raise InvalidArgumentError(
                f"the subset mask has {len(subset):,} entries, but the store has {total:,} "
                f"{unit}s; give one for each, or pass store_rows= if the store has grown since"
            )
        return from_bits(np.packbits(subset, bitorder="little"))
    ids = checked_ids(subset, total, f"subset's {unit} ids")
    if len(ids) == total:
        refuse_integer_mask(ids)
    return from_sorted_ids(np.sort(ids))


def refuse_integer_mask(subset: Array) -> None:
    """For a subset as long as the store."""
    if subset.dtype.kind in "iu" and subset.size > 2 and 0 <= subset.min() <= subset.max() <= 1:
        raise InvalidArgumentError(
            f"subset is ambiguous: {subset.size:,} integers, all 0 or 1, could be a mask or ids; "
            "cast it to bool if it is a mask"
        )


def user_ids(subset: Array, total: int) -> Ids:
    """The sorted ids that `from_user` selects."""
    selection = from_user(subset, total)
    return selection.select(np.arange(selection.count))


def checked_ids(ids: Array, total: int, what: str) -> Ids:
    """`ids` as int64, each from 0 to `total - 1`."""
    if ids.size and ids.dtype.kind not in "iu":
        raise InvalidArgumentError(
            f"{what} have type {ids.dtype}; give integers, which cannot be fractional"
        )
    if ids.size and not 0 <= int(ids.min()) <= int(ids.max()) < total:
        bad = int(ids.min()) if ids.min() < 0 else int(ids.max())
        raise InvalidArgumentError(
            f"{what} include {bad:,}, which is {'negative' if bad < 0 else 'out of range'}; "
            f"with {total:,} to choose from, use 0 to {total - 1:,}"
        )
    return ids.astype(np.int64, copy=False)


def decode(form: str, payload: Bytes) -> Selection:
    """The inverse of `form` and `payload`, for bytes that cannot be trusted."""
    if form == "bits":
        return from_bits(payload)
    if len(payload) % 8 == 0:
        ids = payload.view(np.int64)
        valid = not len(ids) or (0 <= ids[0] <= ids[-1] < 1 << 56 and (ids[1:] >= ids[:-1]).all())
        if valid and form == "ids":
            return from_sorted_ids(ids)
        if valid and form == "prefix" and len(ids) == 1:
            return Prefix(int(ids[0]))
    raise InvalidArgumentError(
        f"a subset of form {form!r} and {len(payload):,} bytes is malformed; "
        "send a packed mask, or ascending non-negative int64 ids"
    )


def intersect(selection: Selection, mask: Selection) -> Selection:
    """The entries of `selection`, repeats included, whose rows are in `mask`, which has none."""
    if isinstance(mask, Prefix) and selection.end <= mask.end:
        return selection
    if isinstance(selection, Prefix) and mask.end <= selection.end:
        return mask
    for listed, other in ((selection, mask), (mask, selection)):
        if isinstance(listed, _IdList):
            pieces = np.array_split(listed.ids, listed.count // _PIECE + 1)
            return from_sorted_ids(np.concatenate([ids[other.contains(ids)] for ids in pieces]))
    end = min(selection.end, mask.end)
    if isinstance(selection, Prefix) and isinstance(mask, Prefix):
        return Prefix(end)
    words = np.full(-(-end // 64), np.iinfo(np.uint64).max, np.uint64)
    if end % 64:
        words[-1] = (1 << end % 64) - 1
    for side in (selection, mask):
        if isinstance(side, _Bitmap):
            words &= side.words[: len(words)]
    return from_bits(words.view(np.uint8))


def _is_sparse(count: int, end: int) -> bool:
    return count * 64 < end
