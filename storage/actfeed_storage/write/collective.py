"""Appends pieces of global tensors, from one rank or from all of a team's at once."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from actfeed_proto.errors import InvalidArgumentError, MismatchError, StorageError
from actfeed_storage.dtypes import DTYPES, Array, Ids
from actfeed_storage.io.durable import local_root, partial_path, writing
from actfeed_storage.manifest import Manifest
from actfeed_storage.write.appender import Appender
from actfeed_storage.write.assembly import Assembly, Held, Outline, checked_cover, slabs
from actfeed_storage.write.folder import shared_fence
from actfeed_storage.write.items import COORDS
from actfeed_storage.write.parts import Part, PartWriter
from actfeed_storage.write.rows import WriteOptions, checked_array, checked_rows, common_length
from actfeed_storage.write.team import Team, together
from actfeed_storage.write.unused import warn_overruled

T = TypeVar("T")

Given = tuple[Mapping[str, Array | Held], Array | None]
"""One rank's arrays and item lengths."""


class _Told(NamedTuple):
    """What one rank tells the others of an append."""

    outlines: dict[str, Outline]
    lengths: Array | None


class TeamAppender:
    """Every rank makes the same calls. Rank 0 holds the store, and its options count."""

    def __init__(self, path: str | Path, mode: str, options: WriteOptions, team: Team) -> None:
        self._root = local_root(path)
        self._team = team
        self._appender: Appender | None = None
        self._rows = 0
        self._closed = False

        def open_store() -> tuple[str, int, WriteOptions] | None:
            if team.rank:
                return None
            self._appender = Appender(self._root, mode, options)
            return self._appender.fence.token, self._appender.rows, options

        try:
            opened = self._all("open", open_store)[0]
            assert opened
            token, self._rows, self._options = opened
            self._fence = self._all("open", lambda: shared_fence(self._root, token))[team.rank]
            if team.rank:
                warn_overruled(self._root, team.rank, options, self._options)
        except BaseException:
            self.leave()
            raise

    @property
    def rows(self) -> int:
        return self._appender.rows if self._appender else self._rows

    @property
    def closed(self) -> bool:
        return self._appender.closed if self._appender else self._closed

    def append(self, take: Callable[[], Given]) -> None:
        """Add what `take` returns on all ranks. It is called here so that all see its errors."""
        self._check_open()
        held: dict[str, Held] = {}
        if self._appender and self._team.size == 1:
            arrays, lengths = given = take()
            plain = {name: v for name, v in arrays.items() if not isinstance(v, Held)}
            if len(plain) == len(arrays):
                return self._appender.append(plain, lengths)

        def tell() -> _Told:
            arrays, lengths = given if self._team.size == 1 else take()
            held.update({n: v if isinstance(v, Held) else Held.whole(v) for n, v in arrays.items()})
            return _Told({name: each.outline for name, each in held.items()}, lengths)

        return self._append(self._all("append", tell), held)

    def commit(self) -> None:
        self._check_open()
        try:
            self._all("commit", lambda: self._appender.commit() if self._appender else None)
        except BaseException:
            self.leave()
            raise

    def close(self) -> None:
        if not self.closed:
            try:
                self._all("close", lambda: None)  # Finished only if all ranks say so.
                self._all("close", lambda: self._appender.close() if self._appender else None)
            finally:
                self.leave()

    def leave(self) -> None:
        """Commit and let go without the other ranks, and without calling the store finished."""
        self._closed = True
        if self._appender:
            self._appender.close(finished=False)

    def _append(self, told: list[_Told], held: Mapping[str, Held]) -> None:
        outlines = [each.outlines for each in told]
        cover = checked_cover(outlines)
        first, appender = self.rows, self._appender
        lengths = _agreed_lengths(told)
        coords = self._all("append", lambda: self._check_own(held, lengths is not None))
        count = common_length({name: _hollow(outline) for name, outline in cover.items()}, first)

        def plan() -> tuple[Manifest, Ids, str] | None:
            if not appender:
                return None
            empty = {name: _hollow(outline)[:0] for name, outline in cover.items()}
            manifest = appender.laid_out(
                checked_rows(empty, appender.manifest, self._options, first)
            )
            ends = appender.item_ends(count, lengths, _joined(coords))
            return manifest, ends, partial_path(self._root).name

        planned = self._all("append", plan)[0]
        assert planned
        manifest, ends, scratch = planned
        if not count and not len(ends):
            return
        span = range(first, first + count)
        assembly = Assembly(
            outlines, held, self._team.rank, span, manifest.shard_rows, self._root / scratch
        )
        try:
            with contextlib.closing(assembly):
                self._write(assembly, manifest, ends)
        except BaseException:
            self.leave()
            raise
        self._rows = span.stop

    def _check_own(self, held: Mapping[str, Held], items: bool) -> Held | None:
        """Refuse this rank's bad values. Returns its coordinates, which rank 0 checks whole."""
        for name, each in held.items():
            for box, values in zip(each.outline.boxes, each.values, strict=True):
                if box.sizes and box.volume:
                    for rows in slabs(range(len(values)), values[:1].nbytes):
                        start = self.rows + box.offsets[0] + rows.start
                        checked_array(name, values[rows.start : rows.stop], self._options, start)
        coords = held.get(COORDS) if items else None
        return coords if coords and coords.outline.shape[1:] == (3,) else None

    def _write(self, assembly: Assembly, manifest: Manifest, ends: Ids) -> None:
        appender, first = self._appender, self.rows
        with contextlib.ExitStack() as adding:

            def begin() -> None:
                if appender:
                    adding.enter_context(appender.adding(manifest, ends))
                assembly.send()

            def write_edge(rows: range) -> None:
                if appender:
                    for slab, arrays in assembly.read(rows):
                        appender.write(
                            checked_rows(arrays, manifest, self._options, first + slab.start)
                        )

            def write_shards() -> list[Part]:
                write_edge(assembly.head)
                with contextlib.closing(PartWriter(self._fence, manifest, self._options)) as writer:
                    for shard in assembly.shards:
                        for slab, arrays in assembly.read(shard):
                            writer.write(first + slab.start, arrays, last=slab.stop == shard.stop)
                    parts = writer.durable(first + assembly.tail.stop)
                    writer.check()
                    return parts

            def end() -> None:
                if appender:
                    for part in sorted(parts, key=lambda part: part.start):
                        appender.adopt(part)
                    write_edge(assembly.tail)
                    adding.close()

            self._all("append", begin)
            parts = [part for parts in self._all("append", write_shards) for part in parts]
            self._all("append", end)

    def _all(self, call: str, work: Callable[[], T]) -> list[T]:
        def named() -> tuple[str, T]:
            with writing(self._root):
                return call, work()

        results = together(self._team, named)
        for rank, (other, _) in enumerate(results):
            if other != call:
                self.leave()
                raise MismatchError(
                    f"rank {self._team.rank} called {call} while rank {rank} called {other}; "
                    "make the same calls on every rank, with append({}) where one has no pieces"
                )
        return [result for _, result in results]

    def _check_open(self) -> None:
        if self._appender:
            self._appender.check_open()
        elif self._closed:
            raise StorageError(
                f'the writer of {self._root} is closed; open a new one with mode="a"'
            )


def _hollow(outline: Outline) -> Array:
    """An array of this shape and type that takes no memory."""
    return np.broadcast_to(np.zeros((), DTYPES.get(outline.dtype, object)), outline.shape)


def _joined(parts: list[Held | None]) -> Array | None:
    given = [part for part in parts if part]
    if not given:
        return None
    whole = _hollow(given[0].outline).copy()
    for part in given:
        for box, values in zip(part.outline.boxes, part.values, strict=True):
            whole[box.slices] = values
    return whole


def _agreed_lengths(told: list[_Told]) -> Array | None:
    given = [(rank, each.lengths) for rank, each in enumerate(told) if each.lengths is not None]
    for rank, lengths in given:
        floats = lengths.dtype.kind == given[0][1].dtype.kind == "f"
        if not np.array_equal(lengths, given[0][1], equal_nan=floats):
            raise InvalidArgumentError(
                f"ranks {given[0][0]} and {rank} gave different lengths; "
                "give the items of the global tensor, from one rank or the same from all"
            )
    return given[0][1] if given else None
