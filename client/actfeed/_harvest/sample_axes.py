"""Finds the batch and the features in the values that samples, such as images, give."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from actfeed._harvest.axes import BatchAxis, Values, attempt, described, find_batch_axes
from actfeed._harvest.hooks import Hook, capture, copied
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option

_SEARCHED_SAMPLES = 256


class SampleAxes:
    """`collate` makes some of the `total` samples into the inputs that `call` takes.

    Attributes:
        base: The hooks' values for the first `tried` samples.
        places: The rows that the first hook has for each of those.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        hooks: Sequence[Hook],
        collate: Callable[[Sequence[int]], Values],
        call: Callable[[Values], object],
        total: int,
        batch_size: int,
        feature_axis: int | None,
    ) -> None:
        self._model, self._hooks, self._total = model, hooks, total
        self._collate, self._call = collate, call
        most = min(batch_size, total)
        small = attempt(self._trial, [2] if most > 2 else [])
        self.tried, self.base = small or (most, self._trial(most))
        self._batch = find_batch_axes(hooks, self._trial, self.tried, self.base)
        self._features = {hook.array: self._feature_axis(hook, feature_axis) for hook in hooks}
        first = self.arranged(hooks[0], self.base[hooks[0].array], self.tried)
        self.places = math.prod(first.shape[1:-1])

    def _trial(self, count: int, changed: bool = False) -> Values:
        indices = [index % self._total for index in range(count)]
        if changed:
            indices[0] = self._unlike_the_first()
        inputs = self._collate(indices)
        return capture(self._model, self._hooks, lambda: self._call(inputs), copied)

    def _unlike_the_first(self) -> int:
        first = self._collate([0])
        for index in range(1, min(self._total, _SEARCHED_SAMPLES)):
            if any(not torch.equal(first[n], v) for n, v in self._collate([index]).items()):
                return index
        return 0

    def cropped(self, name: str, axis: int) -> Values | None:
        """The hooks' values with this axis of an input halved, if the model accepts that."""
        inputs = self._collate(range(self.tried))
        size = inputs[name].shape[axis]
        for key, value in inputs.items():
            if key == name or value.shape[axis : axis + 1] == (size,):
                inputs[key] = value.narrow(axis, 0, (size + 1) // 2).contiguous()
        # A module must run before it can reject its input.
        ran = [h._replace(array=f"{h.array}/ran", side="output") for h in self._hooks]
        run = functools.partial(capture, self._model, [*self._hooks, *ran], to_rows=copied)
        result = attempt(run, [lambda: self._call(inputs)])
        return result[1] if result else None

    @functools.cached_property
    def _cropped_shapes(self) -> list[dict[str, torch.Size]]:
        inputs = self._collate([0])
        name = max(inputs, key=lambda name: inputs[name].numel())
        trials = (self.cropped(name, axis) for axis in range(1, inputs[name].ndim))
        return [{n: value.shape for n, value in values.items()} for values in trials if values]

    def _feature_axis(self, hook: Hook, given: int | None) -> int:
        """Counted once the batch is first."""
        value, batch = self.base[hook.array], self._batch[hook.array]
        if value.ndim < 2 or not value.numel():
            raise InvalidArgumentError(
                f"{described(hook, value)}, with no vector for a sample; hook another module"
            )
        others = [axis for axis in range(value.ndim) if axis != batch.axis]
        axis, doubt = given, ""
        if given is None and len(others) == 1:
            axis = others[0]
        elif given is None and len(others) == 2:
            shapes = [s[hook.array] for s in self._cropped_shapes]
            shapes = [shape for shape in shapes if len(shape) == value.ndim]
            grows = [a for a in others if any(shape[a] != value.shape[a] for shape in shapes)]
            if grows == others[1:]:
                doubt = ", and its last axis grows with the input, as features do not"
            else:
                axis = others[1]
        if axis is None or not -value.ndim <= axis < value.ndim or axis % value.ndim not in others:
            raise InvalidArgumentError(
                f"{described(hook, value)}{doubt}; say which axis holds the features: "
                f"{option('feature_axis=1')} for channels first, or -1 for channels last"
            )
        return batch.moved(axis % value.ndim)

    def arranged(self, hook: Hook, value: torch.Tensor, count: int) -> torch.Tensor:
        """The value as `[samples, ..., features]`."""
        batch: BatchAxis = self._batch[hook.array]
        try:
            items = batch.first(value, count).movedim(self._features[hook.array], -1)
        except (IndexError, RuntimeError):
            items = None
        if items is None or len(items) != count:
            raise InvalidArgumentError(
                f"{described(hook, value)} for {count} samples, which does not fit the axes that "
                "it had for other batches; hook another module"
            )
        return items
