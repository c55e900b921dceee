"""An exact shuffle of more rows than memory holds, as an external merge sort.

Each row's place in the new store is a keyed permutation of its place in the old one. Stretches of
the source that fit in memory are sorted by that place into runs. Runs are merged, `fan_in` at a
time, until `fan_in` are left, and the last merge feeds the writer. The permutation alone fixes the
result, so memory and ranks change only the number of passes.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from actfeed_storage.base.dtypes import Array, Words
from actfeed_storage.order import ORDER_VERSION
from actfeed_storage.order.permutation import Permutation, derive_key
from actfeed_storage.tools.convert.joined import JoinedRows
from actfeed_storage.tools.convert.runs import Records, SortedRun, merge
from actfeed_storage.tools.convert.scratch import RUN, Plan, Scratch
from actfeed_storage.tools.importers.task import Progress
from actfeed_storage.write.team import Team, together

_PURPOSE = 0xC0  # Sets this order apart from those of a feed with the same seed.
_INDEX_BYTES = 48  # For each row in the buffer: its place, and the temporaries of sorting by it.
_READ_BYTES = 512 << 10  # What a merge aims to take from a run at once.
_LEAST_FAN_IN = 16
_MOST_FAN_IN = 1024


def shuffle_order(count: int, seed: int) -> Permutation:
    """Takes a row of the new store to its place among the selected rows of the old one."""
    return Permutation(count, derive_key(ORDER_VERSION, _PURPOSE, seed))


class Shuffler:
    def __init__(self, rows: JoinedRows, order: Permutation, scratch: Scratch) -> None:
        self._rows = rows
        self._order = order
        self._scratch = scratch
        self._records = Records(rows.arrays)
        self._buffer_rows = max(1, rows.spare_bytes // (8 * self._records.words + _INDEX_BYTES))
        fan_in = min(_MOST_FAN_IN, max(_LEAST_FAN_IN, rows.spare_bytes // _READ_BYTES))
        self._plan = Plan(self._buffer_rows, fan_in)
        self._last_runs: list[SortedRun] = []

    def prepare(self, key: Mapping[str, Any], team: Team, progress: Progress) -> None:
        """Write the runs of the last merge, or those still missing. Each rank takes a share."""
        count, scratch = self._rows.count, self._scratch
        wanted = self._plan._replace(run_rows=min(self._buffer_rows, -(-count // team.size)))
        plan = together(
            team, lambda: None if team.rank else scratch.take(key, wanted, self._buffer_rows)
        )[0]
        assert plan
        self._plan = plan
        together(team, lambda: scratch.check_shared(plan))
        spans = self._divide(range(count))
        self._last_runs = [self._run(span) for span in spans]
        ours = spans[team.rank :: team.size]

        def write_ours() -> None:
            done, total = 0, sum(map(len, ours))
            with scratch.reporting():
                for span in ours:
                    for rows in self._ensure(span):
                        done += rows
                        progress(done * count // total, count)

        together(team, write_ours)

    def read(self, start: int, stop: int) -> Iterator[Mapping[str, Array]]:
        """Rows `start` to `stop` of the new store."""
        with self._scratch.reporting():
            yield from map(self._records.unpack, self._merge(self._last_runs, start, stop))

    def _divide(self, span: range) -> list[range]:
        """`span` of the source as at most `fan_in` spans, each a whole number of first runs."""
        run_rows, fan_in, _ = self._plan
        size = -(-len(span) // (run_rows * fan_in)) * run_rows
        return [span[at : at + size] for at in range(0, len(span), size)]

    def _run(self, span: range) -> SortedRun:
        path = self._scratch.folder / f"{span.start}-{span.stop}{RUN}"
        return SortedRun(path, len(span), self._rows.count, self._records.words)

    def _ensure(self, span: range) -> Iterator[int]:
        """Write the run of `span` unless it is there. Yields the rows dealt with, as it goes."""
        run = self._run(span)
        inner = self._divide(span) if len(span) > self._plan.run_rows else []
        if run.path.exists():
            yield len(span)
        elif inner:
            for smaller in inner:
                yield from self._ensure(smaller)
            run.write(self._merge(list(map(self._run, inner)), 0, self._rows.count))
        else:
            run.write(self._sorted(span))
            yield len(span)
        for smaller in inner:  # So the runs never take much more room than the rows themselves.
            self._run(smaller).path.unlink(missing_ok=True)

    def _sorted(self, span: range) -> Iterator[Words]:
        places = self._order.inverse(np.arange(span.start, span.stop))
        slots = np.empty(len(span), np.int64)
        slots[np.argsort(places)] = np.arange(len(span))
        records = np.empty((len(span), self._records.words), np.uint64)
        piece = slice(0, 0)
        for rows in self._rows.read(span.start, span.stop):
            piece = slice(piece.stop, piece.stop + len(next(iter(rows.values()))))
            records[slots[piece]] = self._records.pack(places[piece], rows)
        yield records

    def _merge(self, runs: list[SortedRun], start: int, stop: int) -> Iterator[Words]:
        return merge(runs, start, stop, self._buffer_rows, self._rows.piece_rows)
