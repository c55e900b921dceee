"""Subsets that clients upload. When many ranks lack the same one, only one is asked for it."""

import contextlib
import threading
import time
from collections.abc import Iterator

import numpy as np

from actfeed_proto.errors import InvalidArgumentError, SubsetMissingError
from actfeed_server.engine.spec import TICK_SECONDS, Caller
from actfeed_server.memory.budget import Reserve
from actfeed_server.memory.results import Progress, ResultCache
from actfeed_storage.order.selection import Selection, decode

_START_SECONDS = 2.0  # For a client that was asked for a subset to begin sending it.


class Uploads:
    def __init__(self, results: ResultCache, reserve: Reserve) -> None:
        self._results = results
        self._reserve = reserve
        self._changed = threading.Condition()
        self._asked: dict[tuple[str, str], float] = {}
        self._under_way: list[tuple[str, float]] = []
        """Each upload's store and start. Its digest is known only at its end."""

    def use(self, store: str, digest: str, caller: Caller) -> Selection:
        """The subset, held until the caller is done. `SubsetMissingError` asks it for an upload."""

        def missing(_: Progress) -> Selection:
            raise SubsetMissingError("the daemon does not hold that subset; upload it")

        key = store, digest
        while True:
            # Under the lock, so that an upload cannot end between the look and the decision.
            with self._changed:
                try:
                    found = self._results.use(
                        ("upload", *key), "the subset", 0, missing, caller.progress
                    )
                    return caller.stack.enter_context(found)
                except SubsetMissingError:
                    self._asked = {k: at for k, at in self._asked.items() if self._is_due(k[0], at)}
                    if key not in self._asked:
                        self._asked[key] = time.monotonic()
                        raise
                self._changed.wait(TICK_SECONDS)
            caller.progress()

    def put(self, store: str, form: str, size: int, pieces: Iterator[bytes]) -> str:
        """Keep the subset of `size` bytes that `pieces` make up. Returns its digest."""
        with self._counted_as_under_way(store):
            selection = self._received(form, size, pieces)
            key = "upload", store, selection.digest
            with self._results.use(key, "the subset", 0, lambda _: selection, lambda *_: None):
                with self._changed:
                    self._asked.pop((store, selection.digest), None)
                return selection.digest

    def _received(self, form: str, size: int, pieces: Iterator[bytes]) -> Selection:
        # The upload, and then the index that is built beside it.
        reservation = self._reserve(size * 9 // 4, "the subset")
        try:
            payload, filled = np.empty(size, np.uint8), 0
            for piece in pieces:
                filled += len(piece)
                if filled > size:
                    break
                payload[filled - len(piece) : filled] = np.frombuffer(piece, np.uint8)
            if filled != size:
                raise InvalidArgumentError(
                    f"the subset's pieces do not add up to the {size:,} bytes that it announced"
                )
            return decode(form, payload)
        finally:
            reservation.release()

    @contextlib.contextmanager
    def _counted_as_under_way(self, store: str) -> Iterator[None]:
        upload = store, time.monotonic()
        with self._changed:
            self._under_way.append(upload)
        try:
            yield
        finally:
            with self._changed:
                self._under_way.remove(upload)
                self._changed.notify_all()

    def _is_due(self, store: str, asked_at: float) -> bool:
        """Whether the client that was asked then may still send its subset."""
        deadline = asked_at + _START_SECONDS
        starts = (at for name, at in self._under_way if name == store)
        return time.monotonic() < deadline or any(asked_at <= at < deadline for at in starts)
