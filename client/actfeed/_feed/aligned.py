"""`actfeed.Aligned`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from actfeed._feed.combined import WHOLE_ONLY, Combined, Member, blaming, member_arguments
from actfeed._feed.feed import Feed
from actfeed._feed.matching import require_match
from actfeed._feed.normalize import Factors
from actfeed._feed.stream import Stats
from actfeed_proto.errors import InvalidArgumentError, MismatchError
from actfeed_storage.order.rows import Position
from actfeed_storage.order.shuffle import Shuffle
from actfeed_storage.store import listing

_WHOLE_ONLY = WHOLE_ONLY | {"seed", "shuffle", "store_rows"}


class Aligned(Combined):
    """Stores whose rows belong to the same tokens, read together under one order.

    A batch is a dict that holds each store's batch under its key. It iterates, seeks and saves
    as a `Feed` does.

    Args:
        stores: For each key, a feed's `source`, or a dict of `Feed`'s arguments for that store.
        match: The column, or columns, that must be equal in every row of all the stores. They
            are compared in full on opening. None takes the alignment on trust.
        batch_size: Rows in a step, over all ranks.
        **options: `Feed`'s arguments, for every store.
    """

    def __init__(
        self,
        stores: Mapping[str, Member],
        *,
        match: str | Sequence[str] | None = "token",
        batch_size: int = 4096,
        **options: Any,
    ) -> None:
        super().__init__(batch_size, options)
        if not (isinstance(stores, Mapping) and stores and all(isinstance(k, str) for k in stores)):
            raise InvalidArgumentError(
                f"stores ({stores!r}) must be a dict such as {{'base': 'a.zarr', 'chat': 'b.zarr'}}"
            )
        columns = [match] if isinstance(match, str) else match
        if columns is not None and not (isinstance(columns, list | tuple) and columns):
            raise InvalidArgumentError(
                f"match ({match!r}) must name one column or more, or be None"
            )
        self._stores: dict[str, Feed] = {}
        arguments: dict[str, dict[str, Any]] = {}
        try:
            for key, store in stores.items():
                with blaming(f"store {key!r}"):
                    own = arguments[key] = member_arguments(store, self._shared, _WHOLE_ONLY)
                    if isinstance(own["source"], Mapping):
                        raise InvalidArgumentError("a dict names no store; give a name or a path")
                    if self._stores:  # The default window differs with a store's width.
                        own["shuffle"] = self.shuffle
                    self._stores[key] = Feed(**own, batch_size=batch_size)
            self._note_overridden(stores.values(), options)
            _require_one_order({key: feed.state_dict() for key, feed in self._stores.items()})
            if columns:
                require_match(arguments, columns, self._first._source.spec.store_rows)
        except BaseException:
            self.close()
            raise

    @property
    def num_rows(self) -> int:
        """The selected rows: those in one epoch, over all ranks."""
        return self._first.num_rows

    @property
    def shuffle(self) -> Shuffle:
        """The shuffle in use, which the first store resolves."""
        return self._first.shuffle

    @property
    def factors(self) -> dict[str, dict[str, Factors]]:
        """Each store's `Feed.factors`."""
        return {key: feed.factors for key, feed in self._stores.items()}

    def row_ids(self, step: int) -> torch.Tensor:
        """The row ids of a step, over all ranks, which are the same in every store."""
        return self._first.row_ids(step)

    def gather(self, row_ids: Any) -> dict[str, Any]:
        """These rows of every store, in the form of a batch."""
        return {key: feed.gather(row_ids) for key, feed in self._stores.items()}

    def stats(self) -> dict[str, Stats]:
        """Each store's `Feed.stats`."""
        return {key: feed.stats() for key, feed in self._stores.items()}

    @property
    def _members(self) -> list[Feed]:
        return list(self._stores.values())

    @property
    def _first(self) -> Feed:
        return next(iter(self._stores.values()))

    @property
    def _count(self) -> int:
        return self._first._count

    def _batch_at(self, position: Position) -> dict[str, Any]:
        return {key: feed._batch_at(position) for key, feed in self._stores.items()}

    def _saved_at(self, position: Position) -> dict[str, Any]:
        states = [feed._saved_at(position) for feed in self._members]
        return {**self._header(), "keys": list(self._stores), "stores": states}

    def _restorer(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        keys, states = self._read_state(state_dict, "keys", "stores")
        if keys != list(self._stores):
            raise MismatchError(
                f"the state was saved with stores {keys!r}, not {list(self._stores)!r}; "
                "give the same keys in the same order"
            )
        restore_stores = self._members_restorer([f"store {key!r}" for key in keys], states)
        _require_one_order(dict(zip(keys, states, strict=True)))

        def restore() -> None:
            restore_stores()
            self._position = self._first._position

        return restore


def _require_one_order(states: Mapping[str, Mapping[str, Any]]) -> None:
    (first_key, first), *others = states.items()
    for key, state in others:
        pair = f"stores {listing([first_key])} and {listing([key])}"
        if state["store_rows"] != first["store_rows"]:
            raise MismatchError(
                f"{pair} have {first['store_rows']:,} and {state['store_rows']:,} rows; "
                "give store_rows to read a prefix that they share"
            )
        if state["selection"] != first["selection"]:
            raise MismatchError(
                f"{pair} select different rows ({first['selected']:,} and {state['selected']:,}); "
                "filter on columns that they share, or give one mask as subset"
            )
        for name in ("order_version", "shuffle"):
            if state[name] != first[name]:
                raise MismatchError(
                    f"{pair} have {name} {first[name]} and {state[name]}; serve both with one "
                    "release of actfeed, and pass a state unchanged"
                )
