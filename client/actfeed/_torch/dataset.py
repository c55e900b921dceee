"""What `Feed`, `Mixture` and `Aligned` add to the core's steps: torch's DataLoader and devices."""

import copy
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch.utils.data import IterableDataset, get_worker_info

from actfeed._core.reader import S, elsewhere_error
from actfeed._core.steps import Cursor, Steps
from actfeed._torch import frameworks, workers
from actfeed._torch.device import hand_over
from actfeed._torch.opening import TensorOpener
from actfeed._torch.pieces import Pieces
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.order.rows import Position, Share


class Dataset(Steps[S], IterableDataset[Any]):
    """In a DataLoader's worker it is a copy, which gets its batches from the original."""

    _sought: Position | None = None
    _resumed: workers.Progress | None = None
    _progress = workers.Progress()
    _ahead_at = 0
    """The cursor's `moves` when Accelerate last read far ahead."""

    def __init__(self, source: S, opener: TensorOpener) -> None:
        self._device = device = opener.device
        on_device = functools.partial(hand_over, device) if device else None
        super().__init__(source, opener.ranks, opener.drop_last, opener.restart, on_device)
        self._original = workers.Original(self._cursor, self._reader, device)
        self._address = self._original.address

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch, with its partial batch unless `drop_last`.

        With `restart`, it is the whole first epoch, wherever the feed is.
        """
        frameworks.require_batches_intact(self)
        if self._cursor.position.batch and frameworks.lightning_evaluates():
            self.seek(epoch=self.epoch)
        return super().__iter__() if self._is_copy else self._in_step(super().__iter__())

    def seek(self, step: int | None = None, *, epoch: int | None = None) -> None:
        """Go to just before full batch `step`, or to the start of `epoch`. Nothing is replayed."""
        super().seek(step, epoch=epoch)
        if self._is_copy:
            self._sought = self._cursor.position

    def state_dict(self) -> dict[str, Any]:
        """The position and all that fixes the order: JSON-safe, and the same on every rank."""
        if self._is_copy:
            _require_worker("save its state")
            return (self._resumed or self._progress).to_dict()
        with self._reader.lock:
            self._original.require_between_passes()
            if self._ahead_at == self._cursor.moves:
                raise InvalidArgumentError(
                    "Accelerate has read ahead of the training loop, so a state saved before the "
                    f"end of the pass would skip batches; {frameworks.WITHOUT_PREPARE}"
                )
            return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Carry on from a saved state, under any world size, over the rows that it pinned."""
        if self._is_copy:
            _require_worker("load a state")
            self._resumed = workers.Progress.from_dict(state_dict)
        else:
            super().load_state_dict(state_dict)

    def as_global(self, batch: Any) -> Any:
        """The batch just received, marked as this rank's piece of the batch over all ranks.

        Each tensor gains the fields of `Pieces`, so torch.distributed.checkpoint saves the whole
        batch once and loads it under any world size. The memory is shared with `batch`.
        """
        if isinstance(batch, Mapping):
            return {key: self.as_global(value) for key, value in batch.items()}
        epoch, taken = self._cursor.epoch, self._cursor.taken
        if epoch.unit != "rows" or not isinstance(batch, torch.Tensor) or not batch.ndim:
            raise InvalidArgumentError(
                f"cannot place a {type(batch).__name__} of {epoch.unit} in the global batch; give "
                "a tensor of rows, or a dict of them. For items, save the step's number instead"
            )
        size = epoch.size_of(taken) if taken else epoch.batch_size
        rows = Share(self.rank, self.rank + 1, self.world_size).of(size)
        if len(batch) != len(rows):
            raise InvalidArgumentError(
                f"the tensor has {len(batch):,} rows, but rank {self.rank} holds {len(rows):,} of "
                f"this batch of {size:,}; give the batch just received"
            )
        rest, zeros = batch.shape[1:], (0,) * (batch.ndim - 1)
        shape, offset = (size, *rest), (rows.start, *zeros)
        return Pieces(batch, shape, [offset], [(0, *zeros)], [batch.shape]).as_tensor()

    def __reduce__(self) -> tuple[Any, ...]:
        """A DataLoader pickles its dataset for workers that do not fork."""
        workers.refuse_follower(self._cursor)
        frameworks.require_batches_intact(self)
        self._catch_up()
        address = workers.listening(self._address)
        return _Copy, (self.rank, self.world_size, copy.copy(self._cursor), address)

    @property
    def _is_copy(self) -> bool:
        return self._address.pid != os.getpid()

    @property
    def _untouched(self) -> bool:
        return self._cursor.moves == 1 and not self._cursor.restart

    def _catch_up(self) -> None:
        if self._untouched and (state := frameworks.missed_state(self)):
            self.load_state_dict(state)

    def _in_step(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Keep the feed's state in step with the training loop of a caller that reads ahead."""
        self._catch_up()  # Not in `iter`, which Lightning tries before it loads the state.
        frameworks.refuse_reopened(self.fingerprint, untouched=self._untouched)
        cursor = self._cursor
        if frameworks.reads_one_ahead(self):
            for batch in batches:
                # The batch counts only once the next is asked for, which is when its step begins.
                taken, after = cursor.taken, cursor.position
                assert taken is not None
                cursor.move_to(taken)
                moves = cursor.moves
                yield batch
                if cursor.moves == moves:
                    cursor.move_to(after, taken)
        elif frameworks.reads_far_ahead(self):
            for batch in batches:
                self._ahead_at = cursor.moves
                yield batch
            self._ahead_at = 0
        else:
            yield from batches

    def _steps(self, left: int | None, until: int | None) -> Iterator[Any]:
        frameworks.require_batches_intact(self)
        if self._is_copy:
            return self._relayed(False, left, until)
        return self._in_step(super()._steps(left, until))

    def _rest_of_epoch(self) -> Iterator[Any]:
        return self._relayed(True, None, None) if self._is_copy else super()._rest_of_epoch()

    def _whole_pass(self) -> Iterator[Any]:
        if not self._is_copy:
            return super()._whole_pass()
        self._sought = Position(0, 0)
        return self._rest_of_epoch()

    def _relayed(self, epoch: bool, n_steps: int | None, until: int | None) -> Iterator[Any]:
        self._catch_up()
        request = workers.PassRequest(epoch, n_steps, until, self._sought, self._resumed)
        self._progress = workers.Progress(taken=self._resumed.taken if self._resumed else 0)
        self._sought = self._resumed = None
        return workers.join_pass(self._address, request, self._progress)


def _require_worker(action: str) -> None:
    if get_worker_info() is None:
        raise elsewhere_error(action)


class _Copy(Dataset[Any]):
    """An unpickled feed. It holds no connection and no secret, only the way to the original."""

    def __init__(
        self, rank: int, world_size: int, cursor: Cursor, address: workers.Address
    ) -> None:
        self.rank, self.world_size, self._cursor, self._address = rank, world_size, cursor, address

    @property
    def _is_copy(self) -> bool:
        return True

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(str(elsewhere_error(f"use {name!r}")))

    def __repr__(self) -> str:
        return f"<copy of a feed that process {self._address.pid} opened>"

    def close(self) -> None:
        """Only the original has anything to close."""
