"""Decodes audio with libsndfile, a window at a time, as one channel at the model's rate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actfeed._core.arguments import warn
from actfeed._harvest.corpus import Media
from actfeed._harvest.media.medium import Medium, Size, shapes
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array
from actfeed_storage.base.extras import import_extra
from actfeed_storage.tools.importers.files import reading

_WINDOW_SECONDS = 30
_AST_HOP, _AST_FRAME = 160, 400


class Audio(Medium):
    tower, loader, part = "audio", "AutoFeatureExtractor", "feature_extractor"
    suffixes = frozenset({".aif", ".aiff", ".au", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav"})

    def __init__(self, model: torch.nn.Module, processor: Any) -> None:
        super().__init__(model, processor)
        self._soundfile = import_extra("soundfile", "harvest")
        self._soxr = import_extra("soxr", "harvest")
        if not (rate := getattr(self._processor, "sampling_rate", None)):
            raise InvalidArgumentError(
                f"a {type(self._processor).__name__} has no sampling rate, so it is not for "
                f"{option('audio')}; name the model's own {option('processor')}"
            )
        self._rate: int = rate
        self._window = _window(self._processor)
        self.window_seconds = self._window / rate
        self.probes = [(self._window,), (self._window // 7,), (rate + 1,), (rate,), (rate - 1,)]
        full, part = (self.made_up(size) for size in self.probes[:2])
        if shapes(full) == shapes(part) and "attention_mask" not in full:
            warn(
                f"the processor makes any audio {self.window_seconds:g} seconds long, and gives no "
                "mask, so the rows of its padding are stored too"
            )

    def sizes(self, media: Media) -> list[Size]:
        with self._opened(media) as sound:
            frames = sound.frames
            if getattr(sound, "format", None) == "MP3":  # Its header may have only an estimate.
                frames = sum(iter(lambda: len(sound.read(1 << 20, "float32")), 0))
            whole, rest = divmod(frames * self._rate // sound.samplerate, self._window)
        return [(self._window,)] * whole + [(rest,)] * bool(rest)

    def rules(self, usual_rows: int) -> list[Callable[[Size], int]]:
        rules = [*super().rules(usual_rows), lambda size: -(-usual_rows * size[0] // self._window)]
        if own := getattr(self.model, "_get_feat_extract_output_lengths", None):
            rules.append(lambda size: max(0, int(own(torch.tensor(size[0])))))
        return rules

    def _decoded(self, media: Media, window: int) -> Array:
        with self._opened(media) as sound:
            rate = sound.samplerate
            start = window * self._window * rate // self._rate
            sound.seek(start)
            wave = sound.read(-(-self._window * rate // self._rate) + 1, "float32", always_2d=True)
        count = min(self._window, (start + len(wave)) * self._rate // rate - window * self._window)
        wave = wave.mean(1)
        if rate != self._rate:
            wave = self._soxr.resample(wave, rate, self._rate)
        return np.pad(wave, (0, 1))[: max(0, count)]  # Resampling may round the length down.

    def _noise(self, size: Size, seed: int) -> Array:
        return np.random.default_rng(seed).uniform(-0.5, 0.5, size).astype(np.float32)

    def _process(self, decoded: Any) -> Any:
        return self._processor(
            [decoded], sampling_rate=self._rate, return_attention_mask=True, return_tensors="pt"
        )

    @contextmanager
    def _opened(self, media: Media) -> Iterator[Any]:
        if not media.is_encoded:
            yield _Samples(media)
            return
        with reading(Path(media.where)), media.open() as file:
            try:
                with self._soundfile.SoundFile(file) as sound:
                    yield sound
            except self._soundfile.LibsndfileError as error:
                raise InvalidArgumentError(
                    f"cannot decode {media.where} ({error.error_string}); save it as WAV, FLAC, "
                    "Ogg or MP3, or remove it"
                ) from error


class _Samples:
    """An array, read as a `SoundFile` is."""

    def __init__(self, media: Media) -> None:
        values = np.asarray(media.data)
        if not media.rate or values.ndim != 1 or values.dtype.kind != "f":
            raise InvalidArgumentError(
                f"{media.where} is not a file; give it as a dict with a sampling_rate, and an "
                "array of floats for one channel"
            )
        self._values, self._at = values, 0
        self.frames, self.samplerate = len(values), int(media.rate)

    def seek(self, frame: int) -> None:
        self._at = frame

    def read(self, frames: int, dtype: str, always_2d: bool) -> Array:
        return self._values[self._at : self._at + frames, None].astype(dtype)


def _window(processor: Any) -> int:
    """The most samples that the processor takes without cutting any off."""
    if type(processor).__name__ == "ASTFeatureExtractor":
        return int(_AST_HOP * (processor.max_length - 1) + _AST_FRAME)
    limit = getattr(processor, "n_samples", None) or getattr(processor, "nb_max_samples", None)
    return int(limit or _WINDOW_SECONDS * processor.sampling_rate)
