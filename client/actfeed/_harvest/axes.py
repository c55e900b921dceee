"""Finds which axes of a hook's value hold the batch and the tokens.

One pass cannot show that, because two sizes may be equal. So trial passes vary one size of the
input at a time and, where sizes cannot tell, change part of the input to see which values move.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from actfeed._core.arguments import warn
from actfeed._harvest.hooks import Hook
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import Array, Ids

T = TypeVar("T")
Values = dict[str, torch.Tensor]

# Rounding can move values that an input does not reach, but by far less than those that it does.
_CLEAR_MARGIN = 4


class BatchAxis(NamedTuple):
    """Where a value keeps the items of a batch, which are sequences or samples."""

    axis: int | None
    """None if there is no such axis, which only a batch of one item can do without."""
    folded: bool = False
    """The axis is two in one, as in `[sequences * tokens, features]`."""
    interleaved: bool = False
    """The items take turns along it, as in `[tokens * sequences, features]`."""

    def first(self, value: torch.Tensor, count: int) -> torch.Tensor:
        """A view with the items on its first axis, and the other axes in their order."""
        if self.axis is None:
            return value[None]
        if not self.folded:
            return value.movedim(self.axis, 0)
        sizes = (-1, count) if self.interleaved else (count, -1)
        return torch.unflatten(value, self.axis, sizes).movedim(self.axis + self.interleaved, 0)

    def moved(self, axis: int) -> int:
        """Where `first` puts another axis of the value."""
        return axis + (self.axis is None or self.folded or axis < self.axis)


class TextAxes(NamedTuple):
    batch: BatchAxis
    token: int | None
    """Counted once the batch is first. None if each sequence is one token, with no axis for it."""
    ndim: int

    def arrange(self, hook: Hook, value: torch.Tensor, count: int, length: int) -> torch.Tensor:
        """The value as `[sequences, tokens, ...]`."""
        with suppress(IndexError, RuntimeError):
            if value.ndim == 2 and self.ndim == 3 and (count == 1 or length == 1):
                # The module squeezed out an axis of size 1.
                items = value.T if self.token == 2 and count == 1 else value
                items = items.unflatten(0, (count, length))
            else:
                items = self.batch.first(value, count)
                items = items[:, None] if self.token is None else items.movedim(self.token, 1)
            if items.ndim > 2 and items.shape[:2] == (count, length):
                return items
        raise _not_by_token(hook, value, count, length)


def attempt(trial: Callable[[T], Values], choices: Iterable[T]) -> tuple[T, Values] | None:
    """The first choice that the model accepts, with the hooks' values. Some take only one size."""
    for choice in choices:
        with suppress(Exception):
            return choice, trial(choice)
    return None


def find_batch_axes(
    hooks: Sequence[Hook], trial: Callable[[int, bool], Values], count: int, base: Values
) -> dict[str, BatchAxis]:
    """`trial(n, changed)` runs `n` items, with another in first place if `changed`.

    `base` holds the values of `trial(count, False)`.
    """
    if count == 1:
        return {name: _lone_axis(value) for name, value in base.items()}
    other = attempt(lambda n: trial(n, False), [n for n in (3, 2, 1) if n != count])
    changed = trial(count, True)
    found = {}
    for hook in hooks:
        value = base[hook.array]
        axes = [axis for axis, size in enumerate(value.shape) if size and size % count == 0]
        varied = other is not None and other[1][hook.array].ndim == value.ndim
        if other and varied:
            shape = other[1][hook.array].shape
            axes = [axis for axis in axes if shape[axis] * count == value.shape[axis] * other[0]]
        options = []
        for axis in axes:
            folded = value.shape[axis] > count
            options += [BatchAxis(axis, folded, turns) for turns in {False, folded}]
        if not options:
            raise InvalidArgumentError(
                f"{described(hook, value)} for a batch of {count}, and no axis grows with the "
                "batch; hook a module that has a vector for each token or sample"
            )
        change = _change(value, changed[hook.array])
        if len(options) > 1 or not varied:
            fits = _clearest({each: _leak(each.first(change, count), 0, 0) for each in options})
            if not fits and not change.any():
                fits = _assumed(hook, value, options, BatchAxis(0, len(value) > count), "batch")
            options = fits
        if len(options) != 1:
            raise InvalidArgumentError(
                f"{described(hook, value)} for a batch of {count}, and changing one input does "
                "not show which rows are its own; hook a module that keeps the inputs in order"
            )
        if change.any() and _leak(options[0].first(change, count), 0, 0) * _CLEAR_MARGIN > 1:
            warn(
                f"the {hook.side} of {hook.module!r} changes with the other inputs of a batch, or "
                "at random; check that the model takes its input with the batch first"
            )
        found[hook.array] = options[0]
    return found


def find_text_axes(
    hooks: Sequence[Hook],
    run: Callable[[Array], Values],
    tokens: Array,
    lengths: Ids,
    batch_size: int,
) -> dict[str, TextAxes]:
    """`run` gives the hooks' values for a matrix of ids. `tokens` and `lengths` are the corpus."""
    length, most = int(lengths.max()), min(batch_size, len(lengths))
    known = np.unique(tokens[:4096])
    known = known if len(known) > 1 else np.union1d(known, [0, 1])

    def trial(count: int, length: int, changed: tuple[int | slice, ...] | None = None) -> Values:
        picks = np.random.default_rng(0).integers(len(known), size=(count, length))
        if changed is not None:
            picks[changed] += 1
        return run(known[picks % len(known)])

    small = attempt(lambda count: trial(count, length), [2] if most > 2 else [])
    count, base = small or (most, trial(most, length))
    batches = find_batch_axes(
        hooks, lambda n, changed: trial(n, length, (0,) if changed else None), count, base
    )
    shorter = attempt(lambda n: trial(count, n), [n for n in (length - 1, length // 2) if n])
    last_changed = functools.cache(lambda: trial(count, length, (slice(None), -1)))
    found = {}
    for hook in hooks:
        batch, value = batches[hook.array], base[hook.array]
        items = batch.first(value, count)
        axes = [axis for axis in range(1, items.ndim) if items.shape[axis] == length]
        if length == 1:
            found[hook.array] = TextAxes(
                batch, axes[0] if axes and items.ndim > 2 else None, value.ndim
            )
            continue
        varied = shorter is not None and shorter[1][hook.array].ndim == value.ndim
        unsure = not varied
        if shorter and varied:
            shape = batch.first(shorter[1][hook.array], count).shape
            following = [axis for axis in axes if shape[axis] == shorter[0]]
            # A model that pads to a block size has no axis that follows the length.
            axes, unsure = following or axes, not following
        if not axes or items.ndim < 3 or (varied and len(axes) > 1 and lengths.min() < length):
            raise _not_by_token(hook, value, count, length)
        if len(axes) > 1 or unsure:
            change = batch.first(_change(value, last_changed()[hook.array]), count)
            fits = _clearest({axis: _leak(change, axis, -1) for axis in axes})
            axes = fits or ([] if varied else _assumed(hook, value, axes, 1, "tokens"))
        if len(axes) != 1:
            raise _not_by_token(hook, value, count, length)
        found[hook.array] = TextAxes(batch, axes[0], value.ndim)
    return found


def described(hook: Hook, value: torch.Tensor) -> str:
    return f"the {hook.side} of {hook.module!r} has shape {list(value.shape)}"


def _lone_axis(value: torch.Tensor) -> BatchAxis:
    """Every row belongs to the one item, so any axis of size 1 will do."""
    sizes = value.shape if value.ndim > 2 else value.shape[:1]
    return BatchAxis(sizes.index(1) if 1 in sizes else None)


def _change(value: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if value.shape != other.shape:
        return torch.ones_like(value, dtype=torch.float32)
    return (value.float() - other.float()).abs().nan_to_num(0, 0)


def _leak(change: torch.Tensor, axis: int, index: int) -> float:
    """How far the values moved elsewhere along the axis, over how far they moved at this index."""
    largest = change.movedim(axis, 0).reshape(change.shape[axis], -1).amax(1).tolist()
    inside = largest.pop(index)
    return float(max(largest) / inside) if inside else math.inf


def _clearest(leaks: dict[T, float]) -> list[T]:
    """The option that confines a change far better than any other, if there is one.

    A wrong one can leak little too, since a first token's values may dwarf the rest.
    """
    best, *others = sorted(leaks, key=leaks.__getitem__)
    bar = min([1.0, *(leaks[other] for other in others)])
    return [best] if leaks[best] * _CLEAR_MARGIN < bar else []


def _assumed(hook: Hook, value: torch.Tensor, options: list[T], usual: T, what: str) -> list[T]:
    if usual not in options:
        return []
    warn(
        f"{described(hook, value)}, and trial passes cannot tell which axis holds the {what}; "
        "it is stored as [batch, tokens, features], so check that this is its order"
    )
    return [usual]


def _not_by_token(hook: Hook, value: torch.Tensor, count: int, length: int) -> Exception:
    return InvalidArgumentError(
        f"{described(hook, value)} for {count} sequences of {length} tokens, and not exactly one "
        "axis follows the tokens; hook a module that has a vector for each token"
    )
