"""The text that an encoder reads, while its decoder is harvested."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from actfeed._core.arguments import warn
from actfeed._harvest.axes import Values
from actfeed._harvest.corpus import Document
from actfeed._harvest.hooks import Hook
from actfeed._harvest.loading import Loaded
from actfeed._harvest.models import input_device
from actfeed._harvest.settings import Settings
from actfeed._harvest.tokens import Encoder
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option


class TextSources:
    def __init__(self, model: torch.nn.Module, tokenizer: Loaded, settings: Settings) -> None:
        plain = dataclasses.replace(settings, target_field=None, keep_field=())
        self._encoder = Encoder(model, tokenizer.value, plain, tokenizer.fault)
        self._device, self._warned = input_device(model), False

    def __call__(self, documents: Sequence[Document]) -> list[tuple[int, Values]]:
        """One run of them all, padded on the right."""
        sequences, context = [], self._encoder.context
        for where, ids, (prefix, suffix) in (
            (each.where, each.ids.tolist(), each.frame)
            for each in self._encoder.encode(list(enumerate(documents)))
        ):
            room = context - len(prefix) - len(suffix)
            if len(ids) > room and not self._warned:
                self._warned = True
                warn(
                    f"the source of {where} is longer than {option('context')} ({context:,}), so "
                    "the encoder reads only its start, as it will of any other so long"
                )
            sequences.append(torch.tensor([*prefix, *ids[:room], *suffix], dtype=torch.int64))
        padded = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-1)
        inputs = {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}
        return [(len(documents), {name: x.to(self._device) for name, x in inputs.items()})]


def require_decoder_hooks(model: Any, hooks: Sequence[Hook]) -> None:
    if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise InvalidArgumentError(
            f"{option('target_field')} is for an encoder-decoder, which a {type(model).__name__} "
            "is not; leave it out"
        )
    in_encoder = set(model.get_encoder().modules()) if hasattr(model, "get_encoder") else set()
    for hook in hooks:
        if model.get_submodule((hook.point or hook).module) in in_encoder:
            raise InvalidArgumentError(
                f"with {option('target_field')} a row is a token of the target, which "
                f"{hook.module!r} does not see; harvest the encoder without it, to another store"
            )
