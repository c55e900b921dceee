"""The model and the tokenizer of a harvest, loaded and placed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from actfeed._core.arguments import no_effect, warn
from actfeed._harvest import models
from actfeed._harvest.failures import brief
from actfeed._hub import load_tokenizer, loading, origin
from actfeed_proto.errors import InvalidArgumentError, NotFoundError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import float_name
from actfeed_storage.base.extras import import_extra


class Loaded(NamedTuple):
    value: Any
    commit: str | None
    """Only what is loaded here is known to be at the commit that the hub's cache points to."""
    fault: NotFoundError | None = None
    """Why there is no `value`, which only matters once one is needed."""


@dataclass(frozen=True)
class Loading:
    """`actfeed.harvest` describes each field."""

    model: torch.nn.Module | str | os.PathLike[str]
    tokenizer: Any
    device: torch.device | str | None
    revision: str | None
    model_dtype: object
    trust_remote_code: bool
    device_map: Any = None
    processor: Any = None

    @property
    def name(self) -> str | None:
        """Of a model that is given by name."""
        return None if isinstance(self.model, torch.nn.Module) else os.fspath(self.model)

    def load_model(self) -> Loaded:
        self._note_unused()
        if (name := self.name) is None:
            if self.model_dtype is not None:
                raise InvalidArgumentError(
                    "model_dtype is for a model given by name; cast the module"
                )
            if self.device_map is not None:
                raise InvalidArgumentError(
                    "device_map is for a model given by name; pass it to from_pretrained"
                )
            return Loaded(self.model, self.revision)
        if self.device_map is not None and self.device is not None:
            raise InvalidArgumentError(f"give either {option('device')} or {option('device_map')}")
        dtype = None if self.model_dtype is None else float_name(self.model_dtype, "model_dtype")
        model = models.load_model(
            name, self.revision, dtype, self.trust_remote_code, self.device_map
        )
        return Loaded(model, models.cached_commit(name, self.revision))

    def load_tokenizer(self) -> Loaded:
        """The one that was given, or else that of a model given by name."""
        own = self.tokenizer is None
        tokenizer, revision = (self.name, self.revision) if own else (self.tokenizer, None)
        if not isinstance(tokenizer, str | os.PathLike):
            return Loaded(tokenizer, None)
        name = os.fspath(tokenizer)
        try:
            tokenizer = load_tokenizer(name, revision, self.trust_remote_code)
        except NotFoundError as error:
            if not own:
                raise
            if models.loaded_file(name, revision, "tokenizer_config.json", "tokenizer.json"):
                warn(
                    f"the model's tokenizer cannot be loaded ({brief(error.__cause__ or error)}), "
                    "so only token ids can be read, and its configuration says which are special"
                )
            return Loaded(None, None, error)
        return Loaded(tokenizer, models.cached_commit(name, revision))

    def load_processor(self, model: torch.nn.Module, loader: str) -> Any:
        """The one that was given, or else the model's own. `loader` is a class of transformers."""
        own = self.processor is None
        processor = self.name or origin(model) if own else self.processor
        if processor is None:
            raise InvalidArgumentError(
                f"the model does not say where it was loaded from; pass {option('processor=')}"
            )
        if not isinstance(processor, str | os.PathLike):
            return processor
        name, revision = os.fspath(processor), self.revision if own else None
        with loading("processor", name):
            return getattr(import_extra("transformers", "harvest"), loader).from_pretrained(
                name, revision=revision, trust_remote_code=self.trust_remote_code
            )

    @contextmanager
    def running(self, model: torch.nn.Module) -> Iterator[None]:
        """Places the model and turns dropout off. Each module is left in the mode that it had."""
        if self.device is not None or (self.name is not None and self.device_map is None):
            models.place(model, "auto" if self.device is None else self.device)
        device = models.input_device(model)
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            # Pinned memory and tensors made for plain "cuda" go to the thread's current GPU.
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                yield
        finally:
            for module, training in modes:
                module.training = training

    def _note_unused(self) -> None:
        if self.name is not None:
            if self.revision is not None and os.path.isdir(self.name):
                no_effect("revision", "the model is a folder")
            return
        if self.revision is not None:
            warn(
                "revision= is only recorded, as the model is already loaded; give the model by "
                "name to load that revision, or record it with provenance="
            )
        named = any(isinstance(x, str | os.PathLike) for x in (self.tokenizer, self.processor))
        if self.trust_remote_code and not named:
            no_effect("trust_remote_code", "nothing is loaded by name")
