"""What each of a model's hooks would store."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from actfeed._harvest import lens, models
from actfeed._harvest.hooks import Hook, resolve_hooks, watch
from actfeed._harvest.loading import Loading
from actfeed._harvest.media import MEDIA
from actfeed._harvest.media.medium import joined

# The batch size and the length of two passes. An axis that follows either has no other reading.
_PASSES = ((2, 7), (3, 11))
_AXES = {(2, 3): "batch", (7, 11): "tokens", (14, 33): "batch * tokens"}
_MEDIA = {"pixel_values": "images", "input_features": "audio", "input_values": "audio"}
_UNITS = {"images": "an image", "audio": "a window"}


class Listed(NamedTuple):
    name: str
    shape: list[int | str]
    dtype: str
    size: str
    """Its bytes for a token, an image or a window of audio. Empty if it cannot be harvested."""


def list_hooks(loading: Loading, specs: Sequence[str], medium: str | None) -> list[Listed]:
    """Those that a forward pass reaches: TransformerLens's names, and then the modules."""
    model = loading.load_model().value
    points = lens.hook_points(model)
    every = [Hook(name, name, "output", point) for name, point in points.items()]
    every += [Hook(name, name, "output") for name, _ in model.named_modules() if name]
    hooks = resolve_hooks(model, specs) if specs else every
    medium = medium or _MEDIA.get(getattr(model, "main_input_name", ""))
    seen: dict[str, list[torch.Tensor]] = {hook.array: [] for hook in hooks}
    with loading.running(model):
        for done, forward in enumerate(_passes(loading, model, medium)):

            def see(hook: Hook, value: torch.Tensor | None, done: int = done) -> None:
                if value is not None and len(seen[hook.array]) == done:
                    seen[hook.array].append(value.to("meta"))

            watch(model, hooks, forward, see)
    both = {name: values for name, values in seen.items() if len(values) == len(_PASSES)}
    return [_listed(name, medium, *values) for name, values in both.items()]


def _passes(
    loading: Loading, model: torch.nn.Module, medium: str | None
) -> list[Callable[[], object]]:
    kind = MEDIA[medium] if medium else None
    front = kind(model, loading.load_processor(model, kind.loader)) if kind else None
    has_decoder = getattr(model.config, "decoder_start_token_id", None) is not None
    has_decoder = has_decoder and getattr(model.config, "is_encoder_decoder", False)

    def forward(count: int, length: int) -> object:
        ids = torch.full((count, length), 5, device=models.input_device(model))
        target = {"decoder_input_ids": ids} if has_decoder else {}
        if front:
            return front.call(joined([front.made_up(front.probes[0])] * count) | target)
        return models.entry(model, "text")(ids, **target)

    return [functools.partial(forward, *sizes) for sizes in _PASSES]


def _listed(name: str, medium: str | None, first: torch.Tensor, second: torch.Tensor) -> Listed:
    pairs = zip(first.shape, second.shape, strict=False)
    shape: list[int | str] = [a if a == b else _AXES.get((a, b), "?") for a, b in pairs]
    size = math.prod(n for n in shape if isinstance(n, int)) * first.element_size()
    varying = " * ".join(sorted(axis for axis in shape if isinstance(axis, str)))
    unit = {"batch * tokens": "a token", "batch": _UNITS.get(medium or "")}.get(varying)
    dtype = str(first.dtype).removeprefix("torch.")
    return Listed(name, shape, dtype, f"{size:,} {unit}" if unit else "")
