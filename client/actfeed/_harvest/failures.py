"""Turns whatever a model raises into a short error that names the input."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option

_LONGEST_CAUSE = 300


class ModelFailure(InvalidArgumentError):
    """A forward pass has raised this error's `__cause__`."""


def brief(error: BaseException) -> str:
    """An exception of another library, on one line."""
    text = textwrap.shorten(str(error), _LONGEST_CAUSE, placeholder=" ...")
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def decoder_remedy(model: torch.nn.Module, hooks: Iterable[Any]) -> str | None:
    """What to do if the model fails, when a decoder is hooked that has been given no input."""
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if has_decoder and any("decoder" in hook.module.split(".") for hook in hooks):
        return f"to give its decoder a text, name that with {option('target_field')}"
    return None


@contextmanager
def blaming(
    inputs: Sequence[int],
    alone: Callable[[int], object],
    name: Callable[[int], str],
    remedy: str = "mend or remove it",
) -> Iterator[None]:
    """If the model fails on a batch of these `inputs`, runs each `alone` to find the one at fault.

    `name` gives the words for an input, such as "document 7".
    """
    try:
        yield
    except ModelFailure as failure:
        cause = failure.__cause__ or failure
        where = f"the batch that has {name(inputs[0])}"
        if isinstance(cause, torch.OutOfMemoryError | MemoryError):
            remedy = (
                f"lower {option('batch_size')}, or spread the model with {option('device_map')}"
            )
        elif "device-side assert" in str(cause):
            # Every later call fails too, so the inputs cannot be tried one by one.
            remedy = f"to see which input and why, run it with {option('device=cpu')}"
        elif found := _first_failure(inputs, alone):
            where, cause = name(found[0]), found[1]
        else:
            remedy = f"it takes each input alone, so try {option('batch_size=1')}"
        raise InvalidArgumentError(
            f"the model fails on {where} ({brief(cause)}); {remedy}"
        ) from cause


def _first_failure(
    inputs: Sequence[int], alone: Callable[[int], object]
) -> tuple[int, BaseException] | None:
    for each in inputs:
        try:
            alone(each)
        except ModelFailure as failure:
            return each, failure.__cause__ or failure
    return None
