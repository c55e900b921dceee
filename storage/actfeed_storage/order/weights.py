"""Rows that are served in proportion to weights.

The selected rows lie along a line, each as long as the number of times that it should be served in
an epoch. An epoch draws one random point from each unit of the line. So it is as long as without
weights, a row's count is less than two away from its due, and any draw is found without the others.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import Array, Bytes, Ids
from actfeed_storage.kernels.hashing import GOLDEN, mix
from actfeed_storage.order.blocks import CountedRuns, counted_bytes
from actfeed_storage.order.permutation import Permutation
from actfeed_storage.order.runs import Runs
from actfeed_storage.order.selection import Selection

PIECE = 1 << 16
WEIGHT_FORMS = ("float32", "float64")


class GivenWeights:
    """One number for each row of a store, which a client uploads as it does a subset."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self.form, self.nbytes = values.dtype.name, values.nbytes

    def __repr__(self) -> str:
        return f"<{len(self.values):,} numbers>"

    @classmethod
    def from_user(cls, values: Array) -> "GivenWeights":
        """A copy, since a daemon that restarts must be sent the same numbers again."""
        if values.ndim != 1 or not np.can_cast(values.dtype, np.float64):
            raise InvalidArgumentError(
                f"weights has shape {list(values.shape)} and type {values.dtype}; give a "
                "column's name, or one number for each row of the store"
            )
        return cls(values.astype("<f4" if np.can_cast(values.dtype, np.float32) else "<f8"))

    @classmethod
    def decode(cls, form: str, payload: Bytes) -> "GivenWeights":
        if len(payload) % np.dtype(form).itemsize:
            raise InvalidArgumentError(f"{len(payload):,} bytes are not a list of {form} weights")
        return cls(payload.view(form))

    def payload(self) -> Bytes:
        return self.values.view(np.uint8)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.form.encode())
        digest.update(self.payload().data)
        return digest.hexdigest()[:32]


class Weights:
    """Where each entry of `selection` lies on the line. `values` gives their weights, in pieces.

    Places are integers, with `bits` bits after the point. `what` names the weights in errors.
    """

    def __init__(self, selection: Selection, values: Iterable[Array], what: str) -> None:
        self.selection = selection
        self.bits = 62 - selection.count.bit_length()
        sums, done = np.zeros(selection.count + 1), 0
        for piece in values:
            part = sums[done : done + len(piece) + 1]
            part[1:] = piece
            self._check(part[1:], done, what)
            # One addition after another, so that every machine rounds alike, whatever the pieces.
            with np.errstate(over="ignore"):
                np.cumsum(part, out=part)
            done += len(piece)
        if not (total := float(sums[-1])):
            raise InvalidArgumentError(
                f"{what} gives 0 to all {selection.count:,} selected rows; give some of them "
                "a positive weight, or select others"
            )
        if total == np.inf:
            raise InvalidArgumentError(f"the sum of {what} overflows; scale the weights down")
        self.edges: Ids = sums.view(np.int64)
        """Entry `i` reaches from `edges[i]` to `edges[i + 1]`."""
        for start in range(0, len(sums), PIECE):
            some = slice(start, start + PIECE)
            self.edges[some] = sums[some] / total * float(selection.count << self.bits)
        self.nbytes = self.edges.nbytes
        self.digest = hashlib.sha256(self.edges.data).hexdigest()[:32]

    def _check(self, values: Array, first: int, what: str) -> None:
        if not (usable := (values >= 0) & (values < np.inf)).all():
            at = int(usable.argmin())
            row = int(self.selection.select(np.array([first + at]))[0])
            raise InvalidArgumentError(
                f"{what} is {values[at]:g} in row {row:,}, but a weight must be finite and not "
                "negative; correct it, or leave such rows out with where= or subset="
            )


def weights_bytes(selection: Selection) -> int:
    """The most memory that making `Weights` takes, from pieces of up to `PIECE` values."""
    return 8 * selection.count + 64 * min(selection.count, PIECE)


class Draws(Selection):
    """The rows that are drawn under one key. Its payload only names it."""

    form = "draws"
    nbytes = 0

    def __init__(self, weights: Weights, key: int) -> None:
        self.weights, self._key = weights, key
        self.count, self.end = weights.selection.count, weights.selection.end

    def rank(self, rows: Ids) -> Ids:
        return self.before(self.weights.edges[self.weights.selection.rank(rows)])

    def select(self, ranks: Ids) -> Ids:
        entries = np.empty(len(ranks), np.int64)
        for start in range(0, len(ranks), PIECE):
            # A search in order finds the edges in the processor's cache, which repays the sort.
            order = start + ranks[start : start + PIECE].argsort()
            entries[order] = (
                self.weights.edges.searchsorted(self._points(ranks[order]), "right") - 1
            )
        return self.weights.selection.select(entries)

    def payload(self) -> Bytes:
        facts = f"{self._key} {self.weights.selection.digest} {self.weights.digest}"
        return np.frombuffer(facts.encode(), np.uint8)

    def before(self, places: Ids) -> Ids:
        """How many draws fall before each of these places on the line."""
        units = places >> self.weights.bits
        return units + (self._points(units) < places)

    def _points(self, draws: Ids) -> Ids:
        bits = self.weights.bits
        words = draws.view(np.uint64) * GOLDEN
        words += np.uint64(self._key)
        mix(words)
        words >>= np.uint64(64 - bits)
        points: Ids = (draws << bits) + words.view(np.int64)
        return points


def visit_sequence(
    draws: Draws, total: int, block_rows: int, key: int, progress: Callable[[], None]
) -> CountedRuns:
    """As `block_sequence`, but a block of `k` times the mean weight comes `k` times.

    Each visit takes every `k`th of the block's draws, so that the repeats of a heavy row are
    spread over the epoch, and no window fills up with a few blocks. There are at most twice as
    many visits as blocks.
    """
    edges = _block_edges(draws.weights, total, block_rows, progress)
    mean = int(edges[-1]) / (len(edges) - 1)
    firsts = np.zeros_like(edges)  # The number of each block's first visit.
    np.cumsum(np.maximum(1, np.rint(np.diff(edges) / mean).astype(np.int64)), out=firsts[1:])
    visits = Permutation(int(firsts[-1]), key)

    def runs_at(slots: Ids) -> Runs:
        numbers = visits(slots)
        blocks = firsts.searchsorted(numbers, "right") - 1
        steps = firsts[blocks + 1] - firsts[blocks]
        starts = draws.before(edges[blocks]) + numbers - firsts[blocks]
        return Runs(starts, -((starts - draws.before(edges[blocks + 1])) // steps), steps)

    return CountedRuns(draws, visits.n, runs_at, progress)


def visit_bytes(selection: Selection, total: int, block_rows: int) -> int:
    """The most memory that `visit_sequence` takes in proportion to the data."""
    blocks = min(selection.count, -(-total // block_rows))
    return 32 * blocks + counted_bytes(2 * blocks)


def _block_edges(
    weights: Weights, total: int, block_rows: int, progress: Callable[[], None]
) -> Ids:
    """The places on the line between the blocks that have any weight, with its two ends."""
    selection, blocks = weights.selection, -(-total // block_rows)
    pieces = [np.zeros(1, np.int64)]
    fewer = min(blocks, selection.count)
    for start, stop in itertools.pairwise([*range(0, fewer, PIECE), fewer]):
        some = np.arange(start, stop)
        if fewer < blocks:  # Most blocks are empty, so go by the selected rows.
            some = selection.select(some) // block_rows
        ends = weights.edges[selection.rank((some + 1) * block_rows)]
        if len(ends := ends[np.diff(ends, prepend=pieces[-1][-1]) > 0]):
            pieces.append(ends)
        progress()
    return np.concatenate(pieces)
