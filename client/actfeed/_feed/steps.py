"""Iteration by steps and by epochs, for anything that can give the batch at a position."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Self

import torch
from torch.utils.data import IterableDataset

from actfeed._feed import workers
from actfeed._pieces import Pieces
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.order.rows import Position, Share
from actfeed_storage.order.shuffle import whole_number


def require_full_batch(batch_size: int, count: int, unit: str = "rows") -> None:
    if batch_size > count:
        raise InvalidArgumentError(
            f"{option('batch_size')} ({batch_size}) is larger than the {count:,} {unit} that are "
            "selected; lower it or widen the subset"
        )


class Steps(IterableDataset[Any], ABC):
    """`_position` is the next batch. An epoch's partial batch has a position, but is no step.

    `_lock` keeps the caller apart from the threads that serve a DataLoader's workers.
    """

    def __init__(
        self, batch_size: int, drop_last: bool, unit: str, rank: int, world_size: int
    ) -> None:
        self.rank, self.world_size = rank, world_size
        self._batch_size, self._drop_last, self._unit = batch_size, drop_last, unit
        self._position = Position(0, 0)
        self._last_size = batch_size
        self._lock = threading.RLock()
        self._pass: workers.Pass | None = None
        self._sought: Position | None = None
        self._ticket = workers.register(self)

    @property
    @abstractmethod
    def _count(self) -> int:
        """The rows, or items, in an epoch."""

    @abstractmethod
    def _batch_at(self, position: Position) -> Any: ...

    @abstractmethod
    def _saved_at(self, position: Position) -> dict[str, Any]: ...

    @abstractmethod
    def _restorer(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        """Check a state, changing nothing, and return what loads it."""

    @abstractmethod
    def _check_lendable(self) -> None:
        """Raise unless a DataLoader's workers can be given the batches."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def step(self) -> int:
        """The full batches handed to the caller, so the batch just received is `step - 1`."""
        return self._step_at(self._position)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.epoch

    def iter_steps(self, n_steps: int | None = None, *, until: int | None = None) -> Iterator[Any]:
        """The next `n_steps` full batches, or those before step `until`, or else no end of them.

        Each epoch is shuffled afresh, and its partial batch is skipped.
        """
        if n_steps is not None and until is not None:
            raise InvalidArgumentError("give either n_steps or until, not both")
        require_full_batch(self._batch_size, self._count, self._unit)
        n_steps = None if n_steps is None else whole_number("n_steps", n_steps, 0)
        until = None if until is None else whole_number("until", until, 0)
        return (
            self._borrowed(False, n_steps, until) if self._is_copy else self._steps(n_steps, until)
        )

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch, with its partial batch unless `drop_last`."""
        if self._drop_last:
            require_full_batch(self._batch_size, self._count, self._unit)
        return self._borrowed(True) if self._is_copy else self._rest_of_epoch()

    def __len__(self) -> int:
        """The batches in a whole epoch of `for x in feed`."""
        return self._full_batches if self._drop_last else -(-self._count // self._batch_size)

    def seek(self, step: int | None = None, *, epoch: int | None = None) -> None:
        """Go to just before full batch `step`, or to the start of `epoch`. Nothing is replayed."""
        if (step is None) == (epoch is None):
            raise InvalidArgumentError("give either a step or epoch=, and not both")
        if step is None or (step == 0 and not self._full_batches):
            position = Position(whole_number("epoch", epoch or 0, 0), 0)
        else:
            position = self._position_of(step)
        self._moved_to(position)
        if self._is_copy:
            self._sought = position

    def state_dict(self) -> dict[str, Any]:
        """The position and all that fixes the order: JSON-safe, and the same on every rank."""
        if self._is_copy:
            raise workers.elsewhere_error("save its state")
        with self._lock:
            if self._pass and self._pass.unfinished:
                raise InvalidArgumentError(
                    "a DataLoader's workers are part of the way through the feed, which cannot "
                    "tell how many batches they have passed on; save between passes, count the "
                    "steps yourself and seek(step) to resume, or use num_workers=0"
                )
            return self._saved_at(self._position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Carry on from a saved state, under any world size, over the rows that it pinned."""
        if self._is_copy:
            raise workers.elsewhere_error("load a state")
        with self._lock:
            self._restorer(state_dict)()
            self._moved_to(self._position)

    def as_global(self, batch: Any) -> Any:
        """The batch just received, marked as this rank's piece of the batch over all ranks.

        Each tensor gains the fields of `Pieces`, so torch.distributed.checkpoint saves the whole
        batch once and loads it under any world size. The memory is shared with `batch`.
        """
        if isinstance(batch, Mapping):
            return {key: self.as_global(value) for key, value in batch.items()}
        if self._unit != "rows" or not isinstance(batch, torch.Tensor) or not batch.ndim:
            raise InvalidArgumentError(
                f"cannot place a {type(batch).__name__} of {self._unit} in the global batch; give "
                "a tensor of rows, or a dict of them. For items, save the step's number instead"
            )
        rows = Share(self.rank, self.rank + 1, self.world_size).of(self._last_size)
        if len(batch) != len(rows):
            raise InvalidArgumentError(
                f"the tensor has {len(batch):,} rows, but rank {self.rank} holds {len(rows):,} of "
                f"this batch of {self._last_size:,}; give the batch just received"
            )
        rest, zeros = batch.shape[1:], (0,) * (batch.ndim - 1)
        shape, offset = (self._last_size, *rest), (rows.start, *zeros)
        return Pieces(batch, shape, [offset], [(0, *zeros)], [batch.shape]).as_tensor()

    def __reduce__(self) -> tuple[Any, ...]:
        """A DataLoader pickles its dataset for workers that do not fork."""
        settings = (self._batch_size, self._drop_last, self._unit, self.rank, self.world_size)
        return _Copy, (settings, self._count, self._position, workers.lend(self._ticket))

    @property
    def _is_copy(self) -> bool:
        return self._ticket.pid != os.getpid()

    def _moved_to(self, position: Position) -> None:
        self._position, self._pass, self._last_size = position, None, self._batch_size

    def _step_at(self, position: Position) -> int:
        return position.epoch * self._full_batches + position.batch

    @property
    def _full_batches(self) -> int:
        return self._count // self._batch_size

    def _position_of(self, step: int) -> Position:
        require_full_batch(self._batch_size, self._count, self._unit)
        return Position(*divmod(whole_number("step", step, 0), self._full_batches))

    def _steps(self, left: int | None, until: int | None) -> Iterator[Any]:
        while left != 0 and (until is None or self.step < until):
            left = left and left - 1
            yield self._advance(self._position.advanced(0, self._full_batches), self._full_batches)

    def _rest_of_epoch(self) -> Iterator[Any]:
        epoch = self.epoch
        self._position = self._position.advanced(0, len(self))
        while self.epoch == epoch:
            yield self._advance(self._position, len(self))

    def _advance(self, position: Position, epoch_batches: int) -> Any:
        if self._is_copy:
            raise workers.elsewhere_error("carry on an iterator")
        with self._lock:
            batch = self._batch_at(position)
            self._moved_to(position.advanced(1, epoch_batches))
        self._last_size = min(self._batch_size, self._count - position.batch * self._batch_size)
        return batch

    def _borrowed(
        self, epoch: bool, n_steps: int | None = None, until: int | None = None
    ) -> Iterator[Any]:
        sought, self._sought = self._sought, None
        return workers.borrow(self._ticket, workers.Wish(epoch, n_steps, until, sought))

    def _begin_pass(self, wish: workers.Wish, size: int) -> workers.Pass:
        """Give `size` workers these batches, and move past them all at once.

        How far they have read depends on timing. Ranks agree only if the position does not.
        """
        self._check_lendable()
        if wish.start is None and self._pass and self._pass.length is None:
            raise InvalidArgumentError(
                "earlier workers read an endless iter_steps(), so the feed cannot tell where "
                "they stopped; call seek(step) first"
            )
        epoch_batches = len(self) if wish.epoch else self._full_batches
        position = wish.start or self._position
        start = position.advanced(0, epoch_batches)
        length = wish.n_steps
        if wish.epoch:
            length = epoch_batches - position.batch
        elif wish.until is not None:
            length = max(0, wish.until - self._step_at(start))
        self._moved_to(start.advanced(length or 0, epoch_batches))
        self._pass = workers.Pass(start, length, epoch_batches, size)
        return self._pass


class _Copy(Steps):
    """An unpickled feed. It holds no connection and no secret, only the way to the original."""

    def __init__(
        self, settings: tuple[Any, ...], count: int, position: Position, ticket: workers.Ticket
    ) -> None:
        super().__init__(*settings)
        self._rows, self._position, self._ticket = count, position, ticket

    @property
    def _count(self) -> int:
        return self._rows

    @property
    def _is_copy(self) -> bool:
        return True

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(str(workers.elsewhere_error(f"use {name!r}")))

    def close(self) -> None:
        """Only the original has anything to close."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise workers.elsewhere_error("read")

    _batch_at = _saved_at = _restorer = _check_lendable = _refuse
