"""Publishes parts. Every change to a store's manifest is made here."""

import collections
import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from actfeed_proto.errors import Error, InvalidArgumentError, StoreExistsError
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.format.layout import Layout
from actfeed_storage.format.manifest import (
    ATTRIBUTE,
    GROUP,
    ITEM_ENDS,
    METADATA,
    MOST_ENDS,
    End,
    Loss,
    Manifest,
)
from actfeed_storage.format.spans import with_dropped, without_dropped
from actfeed_storage.write.losses import MOST_QUIET_LOSS, warn_of_loss
from actfeed_storage.write.metadata import (
    discard_uncommitted,
    existing_manifest,
    write_metadata,
    write_private_group,
    write_shapes,
)
from actfeed_storage.write.paging import pack_moments, write_pages
from actfeed_storage.write.shards import Part, check_shards
from actfeed_storage.write.sink import Sink
from actfeed_storage.write.sums import load_sums, new_sums, save_sums


class Committer:
    """Claims a store and leaves in it exactly the committed rows.

    `mode` is "x" to create a store, "a" to append to one or create it, and "w" to replace one.
    `vet` may refuse a store with commits before it is appended to.

    An old store is replaced only at the first `create` or `commit`, so a writer that fails before
    it has rows costs nothing. A new store that never gets any is removed by `close`.
    """

    committed: Manifest
    """What readers see."""
    manifest: Manifest
    """What the next commit will publish."""

    def __init__(
        self, sink: Sink, mode: str, vet: Callable[[Manifest], None], provenance: Mapping[str, Any]
    ) -> None:
        if mode not in ("x", "a", "w"):
            raise InvalidArgumentError(
                f'unknown mode {mode!r}; use "x" to create, "a" to append or "w" to overwrite'
            )
        existing_manifest(sink)  # Refuse someone else's folder before putting a lock in it.
        self._sink = sink
        self._replacing = False
        self._warned: set[str] = set()
        self._digests: dict[str, Any] = collections.defaultdict(hashlib.sha256)
        self.committed = Manifest()
        self.token = sink.claim()
        try:
            existing = existing_manifest(sink)
            if existing and existing.commits and mode == "x":
                raise StoreExistsError(
                    f"{sink.files.location} already holds {existing.head.rows:,} rows; "
                    'pass mode="a" to append to it or mode="w" to overwrite it'
                )
            if existing is None:
                self._publish(self.committed)
            elif existing.commits and mode == "a":
                vet(existing)
                self.committed = existing
                discard_uncommitted(sink, existing)
            else:
                self._replacing = True
            self.sums = load_sums(sink, self.committed)
        except BaseException:
            self.close()
            raise
        self.manifest = self.committed
        self.rows = self.committed.head.rows
        self.change(provenance={**self.committed.provenance, **provenance})

    def change(self, **fields: Any) -> None:
        self.manifest = dataclasses.replace(self.manifest, **fields)

    def lay_out(self, manifest: Manifest) -> None:
        """Give a store with no arrays the layout that its first rows call for."""
        self.manifest = manifest
        self.sums = new_sums(manifest)
        for info in manifest.arrays.values():
            self.create(info)

    def create(self, info: ArrayInfo) -> None:
        """Make an empty array, for a later commit to name."""
        check_shards(self._sink, self.manifest, [info])
        self._replace_old()
        sink = self._sink
        if sink.names(info.name):
            sink.check_claim()  # It may be the array of a writer that has taken over.
            raise StoreExistsError(
                f"{sink.files.name(info.name)} is in the way of a new array; move it elsewhere"
            )
        if info == ITEM_ENDS:
            write_private_group(sink)
        write_metadata(sink, f"{info.name}/{METADATA}", Layout.of(self.manifest, info).metadata(0))

    def add(self, parts: Iterable[Part]) -> None:
        """Count these parts, each of which follows the last, towards the next commit."""
        for part in parts:
            if ITEM_ENDS.name not in part.checksums:  # That array has a row for each item.
                assert part.start == self.rows
                self.rows = part.stop
            for name, checksums in part.checksums.items():
                self._digests[name].update(checksums)
            for name in self.sums.keys() & part.sums:
                self.sums[name].merge(part.sums[name])
            self.count_losses(part)

    def count_losses(self, part: Part) -> None:
        known = self.manifest.losses
        if new := {n: known.get(n, Loss()).joined(x) for n, x in part.losses.items() if x.rows}:
            self.change(losses={**known, **new})

    def warn_of_losses(self) -> None:
        """Once for each array. Call it on the user's thread, where a warning can be caught."""
        manifest = self.committed
        for name, loss in manifest.losses.items():
            if loss.share > MOST_QUIET_LOSS and name not in self._warned:
                self._warned.add(name)
                warn_of_loss(self._sink.files.location, manifest.arrays[name], loss)

    def hash_parts(self, items: int) -> None:
        """Chain the parts added so far into the store's identity. They make `items` items whole."""
        if (self.rows, items) != self.manifest.head[:2]:
            names = sorted({*self.manifest.arrays, *self._digests})
            digests = [self._digests[name].hexdigest() for name in names]
            head = self.manifest.head.followed_by(self.rows, items, digests)
            self.change(commits=(*self.committed.commits, head))
            self._digests.clear()

    def commit(self) -> None:
        """Publish `manifest`. Its own file goes last, since that is all that readers go by."""
        self._replace_old()
        sink, old, new = self._sink, self.committed, self.manifest
        end, known = End(*old.head[:2]), [0, *(end.rows for end in old.earlier_ends)]
        if old.finished and not new.finished and end.rows not in known:
            self.change(earlier_ends=(*old.earlier_ends, end)[-MOST_ENDS:])
            new = self.manifest
        if new.head != old.head or new.arrays != old.arrays:
            write_shapes(sink, new)
        if new.head.rows != old.head.rows or (new.head.rows and new.arrays != old.arrays):
            save_sums(sink, new, self.sums)
        if new.head != old.head:
            self.manifest = write_pages(sink, new)
        spare = pack_moments(sink, new, self.manifest)
        if new != old:
            self._publish(self.manifest)
        sink.remove(*spare)

    def drop(self, spans: Sequence[range]) -> None:
        """The manifest goes first, so that no reader takes a missing file for damage."""
        self._set_dropped(with_dropped(self.committed.dropped, spans))
        arrays, size = self.committed.arrays.values(), self.committed.shard_rows
        shards = [start // size for span in spans for start in span[::size]]
        self._sink.remove(*(f"{a.name}/c/{n}" for a in arrays if a.is_activation for n in shards))

    def restore(self, span: range) -> None:
        """A dropped span's shards are durable again."""
        self._set_dropped(without_dropped(self.committed.dropped, span))

    def discard(self) -> None:
        """Remove what was written and never committed, if the store is still this writer's."""
        with contextlib.suppress(OSError, Error):  # The next claim does it otherwise.
            if self._sink.is_claimed() and (found := existing_manifest(self._sink)):
                discard_uncommitted(self._sink, found)

    def close(self) -> None:
        try:
            # The failure that left the store empty is the one to report.
            with contextlib.suppress(OSError, Error):
                self._remove_if_empty()
        finally:
            self._sink.release()

    def _publish(self, manifest: Manifest) -> None:
        attributes = {ATTRIBUTE: manifest.to_attribute()}
        write_metadata(self._sink, METADATA, {**GROUP, "attributes": attributes})
        self.committed = manifest

    def _set_dropped(self, dropped: tuple[range, ...]) -> None:
        self._publish(dataclasses.replace(self.committed, dropped=dropped))
        self.change(dropped=dropped)

    def _replace_old(self) -> None:
        if self._replacing:
            self._publish(self.committed)
            discard_uncommitted(self._sink, self.committed)
            self._replacing = False

    def _remove_if_empty(self) -> None:
        # The sink is asked, because a commit can take effect and then report a failure.
        found = existing_manifest(self._sink) if self._sink.is_claimed() else None
        if found and found.id == self.committed.id and not (found.commits or found.finished):
            discard_uncommitted(self._sink, found)
            # Beside a user's files the manifest stays, or the next writer would refuse the folder.
            if self._sink.is_empty(apart_from=[METADATA]):
                self._sink.remove(METADATA)
