"""Decodes images with Pillow."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actfeed._core.arguments import warn
from actfeed._harvest.corpus import Media
from actfeed._harvest.media.medium import Medium, Size
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.extras import import_extra
from actfeed_storage.tools.importers.files import reading

_ORIENTATION = 0x0112  # An EXIF tag.
_SIDEWAYS = (5, 6, 7, 8)


class Images(Medium):
    tower, loader, part = "image", "AutoImageProcessor", "image_processor"
    suffixes = frozenset(
        {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif"}
        | {".tiff", ".webp"}
    )

    def __init__(self, model: torch.nn.Module, processor: Any) -> None:
        super().__init__(model, processor)
        self._pil = import_extra("PIL.Image", "harvest")
        self._operations = import_extra("PIL.ImageOps", "harvest")
        side = getattr(getattr(model, "config", None), "image_size", None)
        side = side if isinstance(side, int) else 224
        self.probes = [(side, side), (90, 60), (150, 500), (1600, 1200)]
        self._warned = False

    def sizes(self, media: Media) -> list[Size]:
        with self._opened(media) as image:
            # A phone's JPEG may hold a preview or a depth map as further frames.
            if getattr(image, "is_animated", False) and image.format != "MPO" and not self._warned:
                self._warned = True
                warn(f"{media.where} has several frames; of any such file, only the first is read")
            is_sideways = image.getexif().get(_ORIENTATION) in _SIDEWAYS
            return [image.size[::-1] if is_sideways else image.size]

    def _decoded(self, media: Media, window: int) -> Any:
        with self._opened(media) as image:
            upright = self._operations.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Pillow would clip these values, not scale them.
                upright = self._pil.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            elif upright.mode in ("I", "F"):
                raise InvalidArgumentError(
                    f"{media.where} has 32-bit pixels, whose range is not known; save it with 8 "
                    "or 16 bits"
                )
            return upright.convert("RGB")

    def _noise(self, size: Size, seed: int) -> Any:
        pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
        return self._pil.fromarray(pixels)

    def _process(self, decoded: Any) -> Any:
        return self._processor(images=[decoded], return_tensors="pt")

    @contextmanager
    def _opened(self, media: Media) -> Iterator[Any]:
        with reading(Path(media.where)), ExitStack() as stack:
            if media.is_encoded:
                yield self._pil.open(stack.enter_context(media.open()))
            else:
                is_array = isinstance(media.data, np.ndarray)
                yield self._pil.fromarray(media.data) if is_array else media.data
