"""Runs batches of sequences through the model."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from actfeed._harvest.axes import TextAxes, Values, find_text_axes
from actfeed._harvest.failures import blaming, decoder_remedy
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


Sources = Callable[[Sequence[Any]], list[tuple[int, Values]]]
"""Makes documents' sources into an encoder's inputs, in runs that each say how many they hold."""


class Batcher(Protocol):
    @property
    def unusual_axes(self) -> Sequence[str]: ...

    def try_out(self, sequences: Sequences) -> None: ...

    def run(self, sequences: Sequences) -> Batch: ...


class TextBatcher:
    """With `sources`, the sequences go to the model's decoder."""

    def __init__(
        self,
        model: torch.nn.Module,
        hooks: Sequence[Hook],
        special: Sequence[int],
        batch_size: int,
        sources: Sources | None = None,
    ) -> None:
        self._sources = sources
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
            longest = int(sequences.lengths.argmax())
            trial = functools.partial(self._trial, sequences, longest)
            with self._blaming(sequences, [longest]):
                found = find_text_axes(
                    self._hooks, trial, sequences.tokens, lengths, self._batch_size
                )
            self._axes, self._tried = found, lengths

    def run(self, sequences: Sequences) -> Batch:
        self.try_out(sequences)
        tokens, lengths = sequences.tokens, sequences.lengths
        kept = np.ones(len(tokens), bool) if sequences.kept is None else sequences.kept
        parts, first = [], 0
        with self._blaming(sequences, range(len(lengths))):
            for count, source in self._runs(sequences):
                span, some = sequences.span(first, first + count), lengths[first : first + count]
                parts.append(self._forward(tokens[span], kept[span], some, source))
                first += count
        rows = parts[0]
        if len(parts) > 1:
            rows = {name: torch.cat([part[name] for part in parts]) for name in rows}
        return Batch(sequences.row, rows, sequences.columns(self._special))

    def _runs(self, sequences: Sequences) -> list[tuple[int, Values]]:
        """How many sequences each forward pass takes, and their sources if they have any."""
        if self._sources:
            return self._sources([cut.pieces[0].document.source for cut in sequences.cuts])
        if self._masks:
            return [(len(sequences.lengths), {})]
        # A model that takes no mask would read the padding, so it gets runs of one length.
        return [(len(list(run)), {}) for _, run in itertools.groupby(sequences.lengths)]

    def _blaming(self, sequences: Sequences, some: Sequence[int]) -> AbstractContextManager[None]:
        def alone(number: int) -> Values:
            ids = sequences.tokens[None, sequences.span(number, number + 1)]
            return self._trial(sequences, number, ids)

        def name(number: int) -> str:
            return f"{sequences.lengths[number]:,} tokens of {sequences.where(number)}"

        remedy = None if self._sources else decoder_remedy(self._model, self._hooks)
        shorter = f"if those are too many for it, lower {option('context')}"
        return blaming(some, alone, name, remedy or shorter)

    def _forward(self, tokens: Array, kept: Array, lengths: Ids, source: Values) -> Values:
        # Padding goes on the right, where it shifts no position. The mask hides it, so any id does.
        real = np.arange(lengths.max()) < lengths[:, None]
        padded = np.zeros(real.shape, np.int64)
        padded[real] = tokens
        stored = self._on_device(np.flatnonzero(real)[kept])

        def to_rows(hook: Hook, value: torch.Tensor) -> torch.Tensor:
            rows = self._axes[hook.array].arrange(hook, value, *real.shape).flatten(0, 1)
            return rows.index_select(0, stored.to(rows.device))

        return self._capture(padded, real, source, to_rows)

    def _trial(self, sequences: Sequences, number: int, ids: Array) -> Values:
        """Each row of `ids` gets the source of that sequence."""
        source: Values = {}
        if self._sources:
            document = sequences.cuts[number].pieces[0].document
            [(_, source)] = self._sources([document.source] * len(ids))
        return self._capture(ids, np.ones(ids.shape, bool), source, copied)

    def _capture(self, padded: Array, real: Array, source: Values, to_rows: ToRows) -> Values:
        ids, mask = self._on_device(padded), self._on_device(real)
        if source:
            inputs = {**source, "decoder_input_ids": ids, "decoder_attention_mask": mask}
            forward = functools.partial(self._model, **inputs, **self._options)
        else:
            options = {**self._options, "attention_mask": mask} if self._masks else self._options
            forward = functools.partial(self._call, ids, **options)
        return capture(self._model, self._hooks, forward, to_rows)

    def _on_device(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device, torch.int64, non_blocking=True)


def _variety(lengths: Ids) -> tuple[int, int, bool]:
    return min(len(lengths), _SURE_SIZE), min(lengths.max(), _SURE_SIZE), bool(np.ptp(lengths))
