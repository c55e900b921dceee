"""Subsets and weights that clients upload. When many ranks lack one, only one is asked for it."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import cast

import numpy as np

from actfeed_proto.errors import InvalidArgumentError, SubsetMissingError
from actfeed_server.engine.spec import TICK_SECONDS, Caller
from actfeed_server.memory.budget import Reserve
from actfeed_server.memory.results import Progress, ResultCache
from actfeed_storage.order.selection import Selection, decode
from actfeed_storage.order.weights import WEIGHT_FORMS, GivenWeights

Upload = Selection | GivenWeights

_START_SECONDS = 2.0  # For a client that was asked for a subset to begin sending it.
_SUBSET, _WEIGHTS = "the subset", "the list of weights"


class Uploads:
    def __init__(self, results: ResultCache, reserve: Reserve) -> None:
        self._results = results
        self._reserve = reserve
        self._changed = threading.Condition()
        self._asked: dict[tuple[str, str], float] = {}
        self._under_way: list[tuple[str, float]] = []
        """Each upload's store and start. Its digest is known only at its end."""

    def subset(self, store: str, digest: str, caller: Caller) -> Selection:
        return cast(Selection, self._use(_SUBSET, store, digest, caller))

    def weights(self, store: str, digest: str, caller: Caller) -> GivenWeights:
        return cast(GivenWeights, self._use(_WEIGHTS, store, digest, caller))

    def put(self, store: str, form: str, size: int, pieces: Iterator[bytes]) -> str:
        """Keep the upload of `size` bytes that `pieces` make up. Returns its digest."""
        what = _WEIGHTS if form in WEIGHT_FORMS else _SUBSET
        with self._counted_as_under_way(store):
            upload = self._received(what, form, size, pieces)
            key = store, upload.digest
            with self._results.use((what, *key), what, 0, lambda _: upload, lambda *_: None):
                with self._changed:
                    self._asked.pop(key, None)
                return upload.digest

    def _use(self, what: str, store: str, digest: str, caller: Caller) -> Upload:
        """It is held until the caller is done. `SubsetMissingError` asks the caller to send it."""
        key = store, digest

        def missing(_: Progress) -> Upload:
            raise SubsetMissingError(f"the daemon does not hold {what}; upload it")

        while True:
            # Under the lock, so that an upload cannot end between the look and the decision.
            with self._changed:
                try:
                    found = self._results.use((what, *key), what, 0, missing, caller.progress)
                    return caller.stack.enter_context(found)
                except SubsetMissingError:
                    self._asked = {k: at for k, at in self._asked.items() if self._is_due(k[0], at)}
                    if key not in self._asked:
                        self._asked[key] = time.monotonic()
                        raise
                self._changed.wait(TICK_SECONDS)
            caller.progress()

    def _received(self, what: str, form: str, size: int, pieces: Iterator[bytes]) -> Upload:
        # A subset has an index, which is built beside it.
        reservation = self._reserve(size if form in WEIGHT_FORMS else size * 9 // 4, what)
        try:
            payload, filled = np.empty(size, np.uint8), 0
            for piece in pieces:
                filled += len(piece)
                if filled > size:
                    break
                payload[filled - len(piece) : filled] = np.frombuffer(piece, np.uint8)
            if filled != size:
                raise InvalidArgumentError(
                    f"the pieces of {what} do not add up to the {size:,} bytes that it announced"
                )
            return (GivenWeights.decode if form in WEIGHT_FORMS else decode)(form, payload)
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
