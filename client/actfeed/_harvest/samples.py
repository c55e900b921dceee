"""Runs numbered batches of samples, such as images, through the model."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from actfeed._core.arguments import warn
from actfeed._core.arrays import to_numpy
from actfeed._harvest.axes import Values
from actfeed._harvest.batchers import Batch
from actfeed._harvest.corpus import is_table
from actfeed._harvest.failures import blaming
from actfeed._harvest.hooks import Hook, capture, copied
from actfeed._harvest.models import input_device, raw_bytes
from actfeed._harvest.sample_axes import SampleAxes
from actfeed._harvest.settings import Settings
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import Array, Ids
from actfeed_storage.tools.importers import masks

_DIGESTED_SAMPLES = 16


class SampleBatcher:
    """Samples of one shape. Each gives as many rows as the first, less those of its padding."""

    def __init__(
        self, model: torch.nn.Module, hooks: Sequence[Hook], samples: Any, settings: Settings
    ) -> None:
        sized = hasattr(samples, "__len__") and hasattr(samples, "__getitem__")
        if not sized or isinstance(samples, str | Mapping) or is_table(samples) or not len(samples):
            raise InvalidArgumentError(
                "samples must be a tensor, a list or a dataset that has a length and is not empty; "
                "give a table as a list of its rows"
            )
        self._model, self._hooks, self._total = model, hooks, len(samples)
        self._samples = getattr(samples, "iloc", samples)  # pandas indexes by label, not by place.
        self._device = input_device(model)
        _note_mask_as_label(self._samples[0])

        sizes = self._total, settings.batch_size, settings.feature_axis
        self._axes = SampleAxes(model, hooks, self._collate, self._call, *sizes)
        self._rows_each = self._axes.places
        self._mask = masks.mask_name(self._collate([0]))
        self._mask_places = self._find_mask_places()
        self._axes.base.clear()

        self.ends: Ids = np.cumsum(self._lengths(settings.max_rows), dtype=np.int64)
        if not self.ends[-1]:
            raise InvalidArgumentError(f"the samples are all padding; check their {self._mask}")

    def digest(self, count: int) -> str | None:
        """Of a few of the first `count` samples. None if there are not so many."""
        if count > self._total:
            return None
        digest = hashlib.sha256()
        for index in np.unique(np.linspace(0, count - 1, _DIGESTED_SAMPLES, dtype=int)).tolist():
            for name, value in self._collate([index]).items():
                digest.update(raw_bytes(value, f"sample {index} {name}"))
        return digest.hexdigest()[:32]

    def run(self, first: int, last: int) -> Batch:
        count, inputs = last - first, self._collate(range(first, last))
        real = self._real(inputs)
        docs, positions = np.nonzero(real)

        def to_rows(hook: Hook, value: torch.Tensor) -> torch.Tensor:
            items = self._axes.arranged(hook, value, count)
            if (each := math.prod(items.shape[1:-1])) != self._rows_each:
                raise InvalidArgumentError(
                    f"array {hook.array!r} has {each:,} rows for sample {first}, "
                    f"but {self._hooks[0].array!r} has {self._rows_each:,} for sample 0; give "
                    "samples of one shape, and harvest hooks of different sizes to separate stores"
                )
            rows = items.clone(memory_format=torch.contiguous_format).flatten(0, -2)
            return rows if real.all() else rows[torch.from_numpy(real.ravel()).to(rows.device)]

        def alone(index: int) -> None:
            sample = self._collate([index])
            capture(self._model, self._hooks, lambda: self._call(sample), copied)

        with blaming(range(first, last), alone, "sample {}".format):
            activations = capture(self._model, self._hooks, lambda: self._call(inputs), to_rows)
        columns: dict[str, Array] = {"doc": docs + first, "position": positions.astype(np.int32)}
        return Batch(int(self.ends[first - 1]) if first else 0, activations, columns)

    def _collate(self, indices: Sequence[int]) -> Values:
        """The model's keyword arguments, or under "" its one positional argument."""
        loaded = [self._samples[index] for index in indices]
        inputs = [sample[0] if isinstance(sample, tuple) else sample for sample in loaded]
        try:
            named = [dict(x) if isinstance(x, Mapping) else {"": x} for x in inputs]
            with torch.device("cpu"):  # Arrays and numbers would go to torch's default device.
                batch: Values = default_collate(named)
            if not all(isinstance(value, torch.Tensor) for value in batch.values()):
                raise TypeError("found a value that is not a tensor")
        except (TypeError, RuntimeError, KeyError) as error:
            raise InvalidArgumentError(
                f"cannot stack samples {min(indices)} to {max(indices)} ({error}); each must be a "
                "tensor or a dict of tensors, of one shape. Text goes in documents="
            ) from error
        return batch

    def _call(self, inputs: Values) -> object:
        named = {name: value.to(self._device, non_blocking=True) for name, value in inputs.items()}
        positional = [named.pop("")] if "" in named else []
        return self._model(*positional, **named)

    def _find_mask_places(self) -> Ids | None:
        """For each of a sample's rows, its place in the mask, if all the hooks agree on one."""
        if self._mask is None or (mask := self._collate([0])[self._mask]).ndim != 2:
            return None
        length, cropped, found = mask.shape[1], self._axes.cropped(self._mask, 1), []
        for hook in self._hooks:
            grid = self._axes.arranged(hook, self._axes.base[hook.array], self._axes.tried).shape[
                1:-1
            ]
            axes = [axis for axis, size in enumerate(grid) if size == length]
            if cropped:
                smaller = self._axes.arranged(hook, cropped[hook.array], self._axes.tried).shape[
                    1:-1
                ]
                axes = [axis for axis in axes if smaller[axis] == (length + 1) // 2]
            if len(axes) != 1:
                return None
            found.append(np.indices(grid)[axes[0]].ravel())
        return found[0] if all(np.array_equal(found[0], other) for other in found) else None

    def _real(self, inputs: Values) -> Array:
        """`[samples, rows]`: False for the rows of padding."""
        shape = len(next(iter(inputs.values()))), self._rows_each
        if self._mask is None or self._rows_each == 1:
            return np.ones(shape, bool)
        if self._mask not in inputs:
            raise InvalidArgumentError(f"only some samples have {self._mask!r}; give it to all")
        mask = to_numpy(inputs[self._mask], self._mask)
        keep = masks.kept(self._mask, mask)
        if masks.is_clear(self._mask) and self._mask_places is not None:
            if keep is None:
                raise InvalidArgumentError(f"a sample's {self._mask} must hold only zeros and ones")
            return keep[:, self._mask_places]
        if mask.min() != mask.max():
            fault = (
                "it is not known which of its values mean padding"
                if keep is None
                else "its entries do not match the hooks' rows one to one"
            )
            warn(
                f"the samples have {self._mask!r}, but {fault}, so any padding is stored; give "
                "samples without padding, or leave those rows out of a feed with subset="
            )
            self._mask = None
        return np.ones(shape, bool)

    def _lengths(self, max_rows: int | None) -> Ids:
        """The rows of each sample, up to the one that reaches `max_rows`."""
        if self._mask is None or self._mask_places is None or not masks.is_clear(self._mask):
            needed = self._total if max_rows is None else -(-max_rows // self._rows_each)
            return np.full(min(self._total, needed), self._rows_each)
        lengths, rows = [], 0
        for index in range(self._total):
            lengths.append(int(self._real(self._collate([index])).sum()))
            rows += lengths[-1]
            if max_rows is not None and rows >= max_rows:
                break
        return np.array(lengths, np.int64)


def _note_mask_as_label(sample: Any) -> None:
    """`TensorDataset(input_ids, attention_mask)` looks like inputs with labels."""
    if not (isinstance(sample, tuple) and isinstance(ids := sample[0], torch.Tensor)):
        return
    if ids.ndim != 1 or ids.is_floating_point():
        return
    for label in sample[1:]:
        alike = isinstance(label, torch.Tensor) and label.shape == ids.shape
        if alike and set(label.tolist()) <= {0, 1}:
            warn(
                "all but the first part of each sample is ignored, though one looks like a mask, "
                "so any padding is stored; give dicts with input_ids and attention_mask"
            )
            return
