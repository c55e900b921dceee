"""What images and audio have in common: a processor makes each into the model's inputs."""

import hashlib
import inspect
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import torch

from actfeed._harvest.axes import Values
from actfeed._harvest.corpus import Media
from actfeed._harvest.failures import brief
from actfeed._harvest.models import entry, input_device
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option

Size = tuple[int, ...]
"""An image's width and height, or the samples of some audio."""

Window = tuple[Media, int]
"""What the model takes at once: an image, or a numbered part of a recording."""


class Medium(ABC):
    """Attributes:
    probes: Sizes that show how the rows depend on the size. The first is the most usual.
    window_seconds: The length of a window, if a document can have several.
    """

    tower: ClassVar[str]
    """As in the model's `get_image_features`."""
    loader: ClassVar[str]
    """The class of `transformers` that loads the processor."""
    part: ClassVar[str]
    """Its name in a processor that has a tokenizer too."""
    suffixes: ClassVar[frozenset[str]]
    probes: Sequence[Size]
    window_seconds: float | None = None

    def __init__(self, model: torch.nn.Module, processor: Any) -> None:
        self.model, self._processor = model, getattr(processor, self.part, processor)
        self._device = input_device(model)
        floats = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
        self._dtype = next(floats, torch.float32)

    @abstractmethod
    def sizes(self, media: Media) -> list[Size]:
        """That of each window. It decodes as little as it can."""

    @abstractmethod
    def _decoded(self, media: Media, window: int) -> Any: ...

    @abstractmethod
    def _noise(self, size: Size, seed: int) -> Any:
        """As `_decoded` gives it."""

    @abstractmethod
    def _process(self, decoded: Any) -> Any: ...

    def rules(self, usual_rows: int) -> list[Callable[[Size], int]]:
        """Ways in which the rows may follow from the size, given those of the first probe."""
        return [lambda _: usual_rows]

    @property
    def digest(self) -> str:
        """Of the processor's settings."""
        settings: dict[str, Any] = getattr(self._processor, "to_dict", dict)()
        kept = {name: value for name, value in settings.items() if not name.endswith("_type")}
        text = json.dumps(kept, sort_keys=True, default=lambda value: type(value).__name__)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def made_up(self, size: Size, seed: int = 0) -> Values:
        return self._inputs(self._noise(size, seed), f"a made-up input of size {list(size)}")

    def runs(self, windows: Sequence[Window]) -> list[tuple[int, Values]]:
        """Neighbours of one shape, counted and joined. Padding would change some models' values."""

        def prepare(window: Window) -> Values:
            return self._inputs(self._decoded(*window), window[0].where)

        with ThreadPoolExecutor() as threads:
            prepared = list(threads.map(prepare, windows))
        runs = (list(run) for _, run in itertools.groupby(prepared, shapes))
        return [(len(run), joined(run)) for run in runs]

    def sources(self, documents: Sequence[Media]) -> list[tuple[int, Values]]:
        """As `runs`, for the encoder of a model whose decoder is harvested."""
        for media in documents if self.window_seconds else ():
            if len(self.sizes(media)) != 1:
                raise InvalidArgumentError(
                    f"{media.where} is empty, or longer than the {self.window_seconds:g} seconds "
                    f"that the model hears at once; for {option('target_field')}, cut it and its "
                    "text into shorter records"
                )
        runs = self.runs([(media, 0) for media in documents])
        return [(count, self._arguments(self.model, inputs)) for count, inputs in runs]

    def call(self, inputs: Values) -> object:
        tower = entry(self.model, self.tower)
        arguments = self._arguments(tower, inputs)
        return tower(arguments.pop(next(iter(arguments))), **arguments)

    def _arguments(self, tower: Callable[..., object], inputs: Values) -> Values:
        """A processor may also give what only post-processing needs, such as the original size."""
        named = inspect.signature(getattr(tower, "forward", tower)).parameters
        main, *others = sorted(inputs, key=lambda name: -inputs[name].numel())
        return {
            name: value.to(self._device, self._dtype if value.is_floating_point() else None)
            for name in (main, *(name for name in others if name in named or main not in named))
            for value in [inputs[name]]
        }

    def _inputs(self, decoded: Any, where: str) -> Values:
        try:
            with torch.device("cpu"):  # Not torch's default device.
                found = dict(self._process(decoded))
        except Exception as error:
            raise InvalidArgumentError(
                f"the processor fails on {where} ({brief(error)}); remove that input, or name "
                f"another {option('processor')}"
            ) from error
        return {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}


def shapes(inputs: Values) -> tuple[torch.Size, ...]:
    return tuple(value.shape for value in inputs.values())


def joined(inputs: Sequence[Values]) -> Values:
    """A processor gives a batch of one, or else an image's patches, along the first axis."""
    return {name: torch.cat([each[name] for each in inputs]) for name in inputs[0]}
