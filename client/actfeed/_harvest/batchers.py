"""Runs batches of sequences through the model."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch

from actfeed._harvest.axes import TextAxes, Values, find_text_axes
from actfeed._harvest.failures import blaming
from actfeed._harvest.hooks import Hook, ToRows, capture, copied
from actfeed._harvest.models import entry, input_device
from actfeed._harvest.sequences import Sequences
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array, Ids

_SURE_SIZE = 3  # A trial with more sequences, or longer ones, tells no more about the axes.


class Batch(NamedTuple):
    row: int
    """Where its first row is stored."""
    activations: dict[str, torch.Tensor]
    columns: dict[str, Array]


class TextBatcher:
    def __init__(
        self,
        model: torch.nn.Module,
        hooks: Sequence[Hook],
        special: Sequence[int],
        batch_size: int,
    ) -> None:
        self._model, self._hooks, self._special = model, hooks, special
        self._device = input_device(model)
        # Wrappers such as torch.compile's hide the signature, but pass on the configuration.
        self._call = entry(model, "text")
        accepted = inspect.signature(getattr(self._call, "forward", self._call)).parameters
        self._masks = "attention_mask" in accepted or hasattr(model, "name_or_path")
        self._options = {"use_cache": False} if "use_cache" in accepted else {}
        self._batch_size = batch_size
        self._axes: dict[str, TextAxes] = {}
        self._tried = np.empty(0, np.int64)

    @property
    def unusual_axes(self) -> list[str]:
        """The arrays whose values are not `[sequences, tokens, ...]`, where that can matter."""
        return [
            name
            for name, (batch, token, _) in self._axes.items()
            if (batch.axis or batch.interleaved or token != 1) and self._tried.max() > 1
        ]

    def try_out(self, sequences: Sequences) -> None:
        """Find the hooks' axes, or find them again if these sequences allow a surer trial."""
        lengths = np.concatenate([self._tried, sequences.lengths])
        if not self._axes or _variety(lengths) != _variety(self._tried):
            with self._blaming(sequences, [int(sequences.lengths.argmax())]):
                found = find_text_axes(
                    self._hooks, self._trial, sequences.tokens, lengths, self._batch_size
                )
            self._axes, self._tried = found, lengths

    def run(self, sequences: Sequences) -> Batch:
        self.try_out(sequences)
        with self._blaming(sequences, range(len(sequences.lengths))):
            return self._run(sequences)

    def _blaming(self, sequences: Sequences, some: Sequence[int]) -> AbstractContextManager[None]:
        def alone(number: int) -> Values:
            return self._trial(sequences.tokens[None, sequences.span(number, number + 1)])

        def name(number: int) -> str:
            return f"{sequences.lengths[number]:,} tokens of {sequences.where(number)}"

        remedy = f"if those are too many for it, lower {option('context')}"
        return blaming(some, alone, name, remedy)

    def _run(self, sequences: Sequences) -> Batch:
        row, tokens, lengths = sequences.row, sequences.tokens, sequences.lengths
        columns = sequences.columns(self._special)
        kept = np.ones(len(tokens), bool) if sequences.kept is None else sequences.kept
        # A model that takes no mask would read the padding, so it gets runs of one length.
        cuts = np.flatnonzero(np.diff(lengths)) + 1
        if self._masks or not cuts.size:
            return Batch(row, self._forward(tokens, kept, lengths), columns)
        ends = np.cumsum(lengths)[cuts - 1]
        runs = np.split(tokens, ends), np.split(kept, ends), np.split(lengths, cuts)
        parts = list(map(self._forward, *runs))
        joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return Batch(row, joined, columns)

    def _forward(self, tokens: Array, kept: Array, lengths: Ids) -> dict[str, torch.Tensor]:
        # Padding goes on the right, where it shifts no position. The mask hides it, so any id does.
        real = np.arange(lengths.max()) < lengths[:, None]
        padded = np.zeros(real.shape, np.int64)
        padded[real] = tokens
        stored = self._on_device(np.flatnonzero(real)[kept])

        def to_rows(hook: Hook, value: torch.Tensor) -> torch.Tensor:
            rows = self._axes[hook.array].arrange(hook, value, *real.shape).flatten(0, 1)
            return rows.index_select(0, stored.to(rows.device))

        return self._capture(padded, real, to_rows)

    def _trial(self, ids: Array) -> Values:
        return self._capture(ids, np.ones(ids.shape, bool), copied)

    def _capture(self, padded: Array, real: Array, to_rows: ToRows) -> Values:
        ids, mask = self._on_device(padded), self._on_device(real)
        options = {**self._options, "attention_mask": mask} if self._masks else self._options
        return capture(self._model, self._hooks, lambda: self._call(ids, **options), to_rows)

    def _on_device(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device, torch.int64, non_blocking=True)


def _variety(lengths: Ids) -> tuple[int, int, bool]:
    return min(len(lengths), _SURE_SIZE), min(lengths.max(), _SURE_SIZE), bool(np.ptp(lengths))
