"""Runs numbered batches of sequences through the model."""

import hashlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from actfeed._harvest.axes import Values, find_text_axes
from actfeed._harvest.hooks import Hook, ToRows, capture, copied
from actfeed._harvest.models import input_device
from actfeed._harvest.tokens import Sequences, Splitter
from actfeed_storage.base.dtypes import Array, Ids


class Batch(NamedTuple):
    activations: dict[str, torch.Tensor]
    columns: dict[str, Array]


class Batcher(Protocol):
    ends: Ids
    """The row after each item, which is a sequence or a sample."""
    facts: Mapping[str, Any]
    """What fixes the rows, besides the model, the hooks and the batch size."""

    def run(self, first: int, last: int) -> Batch:
        """The rows of the items from `first` to just before `last`, as one batch."""


class TextBatcher:
    def __init__(
        self,
        model: torch.nn.Module,
        hooks: Sequence[Hook],
        splitter: Splitter,
        corpus: Sequences,
        batch_size: int,
    ) -> None:
        self._model, self._hooks, self._corpus = model, hooks, corpus
        self._special = splitter.special
        self._device = input_device(model)
        # Wrappers such as torch.compile's hide the signature, but pass on the configuration.
        accepted = inspect.signature(model.forward).parameters
        self._masks = "attention_mask" in accepted or hasattr(model, "name_or_path")
        self._options = {"use_cache": False} if "use_cache" in accepted else {}
        self.ends = corpus.ends
        lengths = np.diff(self.ends, prepend=0)
        self._axes = find_text_axes(hooks, self._trial, corpus.tokens, lengths, batch_size)
        facts: dict[str, Any] = {
            "context": splitter.context,
            "tokens": corpus.digest,
            "special_tokens": hashlib.sha256(str(self._special).encode()).hexdigest()[:32],
        }
        # A store whose key has no axes holds each value as if it were [sequences, tokens, ...].
        # Leaving that order out lets such a store resume if, and only if, its rows are right.
        unusual = {
            name: f"batch {batch.axis}{' interleaved' * batch.interleaved}, tokens {token}"
            for name, (batch, token, _) in self._axes.items()
            if (batch.axis or batch.interleaved or token != 1) and lengths.max() > 1
        }
        self.facts: Mapping[str, Any] = {**facts, "axes": unusual} if unusual else facts

    def run(self, first: int, last: int) -> Batch:
        start, ends = int(self.ends[first - 1]) if first else 0, self.ends[first:last]
        lengths = np.diff(ends, prepend=start)
        tokens = np.array(self._corpus.tokens[start : ends[-1]])
        columns = {
            "token": tokens,
            **_places(self._corpus.docs[first:last], lengths),
            "special": np.isin(tokens, self._special),
        }
        # A model that takes no mask would read the padding, so it gets runs of one length.
        cuts = np.flatnonzero(np.diff(lengths)) + 1
        if self._masks or not cuts.size:
            return Batch(self._forward(tokens, lengths), columns)
        runs = np.split(tokens, ends[cuts - 1] - start), np.split(lengths, cuts)
        parts = list(map(self._forward, *runs))
        return Batch({name: torch.cat([p[name] for p in parts]) for name in parts[0]}, columns)

    def _forward(self, tokens: Array, lengths: Ids) -> dict[str, torch.Tensor]:
        # Padding goes on the right, where it shifts no position. The mask hides it, so any id does.
        real = np.arange(lengths.max()) < lengths[:, None]
        padded = np.zeros(real.shape, np.int64)
        padded[real] = tokens
        kept = self._on_device(np.flatnonzero(real))

        def to_rows(hook: Hook, value: torch.Tensor) -> torch.Tensor:
            rows = self._axes[hook.array].arrange(hook, value, *real.shape).flatten(0, 1)
            return rows.index_select(0, kept.to(rows.device))

        return self._capture(padded, real, to_rows)

    def _trial(self, ids: Array) -> Values:
        return self._capture(ids, np.ones(ids.shape, bool), copied)

    def _capture(self, padded: Array, real: Array, to_rows: ToRows) -> Values:
        ids, mask = self._on_device(padded), self._on_device(real)
        options = {**self._options, "attention_mask": mask} if self._masks else self._options
        return capture(self._model, self._hooks, lambda: self._model(ids, **options), to_rows)

    def _on_device(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device, torch.int64, non_blocking=True)


def _places(docs: Ids, lengths: Ids) -> dict[str, Array]:
    starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
    positions = np.arange(len(starts)) - starts
    return {"doc": np.repeat(docs, lengths), "position": positions.astype(np.int32)}
