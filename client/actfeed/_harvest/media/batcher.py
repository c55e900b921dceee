"""Runs images and windows of audio through the model, and says how many rows each will give."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import torch

from actfeed._harvest.axes import Values
from actfeed._harvest.batchers import Batch
from actfeed._harvest.failures import ModelFailure, blaming, decoder_remedy
from actfeed._harvest.hooks import Hook, capture
from actfeed._harvest.media.medium import Medium, Size, Window, joined, shapes
from actfeed._harvest.sample_axes import SampleAxes
from actfeed._harvest.sequences import Sequences
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array

_TRIAL_BATCH = 2
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d)


class MediaBatcher:
    """Attributes:
    context: The most rows that a window gives.
    """

    unusual_axes: Sequence[str] = ()

    def __init__(self, medium: Medium, hooks: Sequence[Hook], feature_axis: int | None) -> None:
        self.hooks, self._medium, model = hooks, medium, medium.model
        self._remedy = decoder_remedy(model, hooks)
        for hook in hooks if feature_axis is None else ():
            if not hook.point and isinstance(model.get_submodule(hook.module), _CONVOLUTIONS):
                raise InvalidArgumentError(
                    f"{hook.module!r} is a convolution, which has its channels first; "
                    f"pass {option('feature_axis=1')}"
                )
        usual = medium.probes[0]
        noise = [medium.made_up(usual, seed) for seed in range(_TRIAL_BATCH)]

        def collate(some: Sequence[int]) -> Values:
            return joined([noise[number] for number in some])

        try:
            self._axes = SampleAxes(
                model, hooks, collate, medium.call, _TRIAL_BATCH, _TRIAL_BATCH, feature_axis
            )
        except ModelFailure as failure:
            remedy = self._remedy or f"check that it is for {medium.tower} inputs"
            raise InvalidArgumentError(f"on a made-up input, {failure}; {remedy}") from failure
        self._axes.base.clear()
        self._places = {shapes(noise[0]): self._axes.places}
        self._measure = functools.lru_cache(1 << 16)(self._measured)
        self._rule = self._find_rule()
        self.context = self._measure(usual) if medium.window_seconds else 1 << 31

    def rows(self, size: Size, where: str) -> int:
        """Those of a window of this size. Every rank must know them before one runs the model."""
        try:
            return self._rule(size)
        except ModelFailure as failure:
            raise InvalidArgumentError(
                f"{where} has the size {list(size)}, at which {failure}; mend or remove it"
            ) from failure

    def try_out(self, sequences: Sequences) -> None:
        """The axes were found with made-up inputs."""

    def run(self, sequences: Sequences) -> Batch:
        pieces = [cut.pieces[0] for cut in sequences.cuts]
        windows: list[Window] = [(p.document.source, p.start // self.context) for p in pieces]
        kept = np.ones(len(sequences.tokens), bool) if sequences.kept is None else sequences.kept

        def forward(first: int, stop: int) -> list[Values]:
            parts = []
            for count, inputs in self._medium.runs(windows[first:stop]):
                stored = kept[sequences.span(first, first + count)]
                parts.append(self._forward(inputs, sequences, range(first, first + count), stored))
                first += count
            return parts

        with blaming(
            range(len(windows)),
            lambda number: forward(number, number + 1),
            sequences.where,
            self._remedy or "mend or remove it",
        ):
            parts = forward(0, len(windows))
        rows = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return Batch(sequences.row, rows, sequences.columns())

    def _forward(self, inputs: Values, sequences: Sequences, some: range, stored: Array) -> Values:
        def to_rows(hook: Hook, value: torch.Tensor) -> torch.Tensor:
            items = self._axes.arranged(hook, value, len(some)).flatten(0, -2)
            places = len(items) // len(some)
            real = _unpadded(inputs, len(some), places)
            if (wrong := np.flatnonzero(real != sequences.lengths[some])).size:
                number = some[wrong[0]]
                raise InvalidArgumentError(
                    f"array {hook.array!r} has {real[wrong[0]]:,} rows for "
                    f"{sequences.where(number)}, and {sequences.lengths[number]:,} were expected; "
                    "harvest hooks of different sizes to separate stores, from whole files"
                )
            chosen = np.flatnonzero(np.arange(places) < real[:, None])[stored]
            return items.index_select(0, torch.from_numpy(chosen).to(items.device))

        return capture(self._medium.model, self.hooks, lambda: self._medium.call(inputs), to_rows)

    def _find_rule(self) -> Callable[[Size], int]:
        """One that holds for every probe saves a trial pass for each new size."""
        probes = self._medium.probes
        for rule in self._medium.rules(self._measure(probes[0])):
            with suppress(InvalidArgumentError):
                if all(rule(size) == self._measure(size) for size in probes):
                    return rule
        return self._measure

    def _measured(self, size: Size) -> int:
        inputs = self._medium.made_up(size)
        if (shape := shapes(inputs)) not in self._places:
            hook, call = self.hooks[0], functools.partial(self._medium.call, inputs)
            arrange = functools.partial(self._axes.arranged, count=1)
            value = capture(self._medium.model, [hook], call, arrange)[hook.array]
            self._places[shape] = math.prod(value.shape[1:-1])
        return int(_unpadded(inputs, 1, self._places[shape])[0])


def _unpadded(inputs: Values, count: int, places: int) -> Array:
    """How many of each window's first rows are real. Its mask may be finer than its rows."""
    for name, mask in inputs.items():
        if name.endswith("attention_mask") and mask.ndim == 2:
            return np.asarray(-(-places * mask.count_nonzero(1) // mask.shape[1]))
    return np.full(count, places)
