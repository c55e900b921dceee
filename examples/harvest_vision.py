"""Harvests DINOv2's residual stream: a row for each image's class token and each of its patches.

    python examples/harvest_vision.py dino.zarr --images photos/

It needs the `harvest` extra and Pillow. Without `--images` it draws a few pictures of its own.
"""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from transformers import AutoModel

import actfeed

MODEL = "facebook/dinov2-small"
LAYER = "encoder.layer.8"
SIZE = (224, 224)
# DINOv2 was trained on pixels scaled by ImageNet's statistics.
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Images:
    """The pictures below a folder. A row's `doc` is its picture's index in `paths`."""

    def __init__(self, folder: Path) -> None:
        suffixes = (".jpg", ".jpeg", ".png", ".webp")
        self.paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in suffixes)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        with Image.open(self.paths[index]) as image:
            square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), SIZE)
        return ((torch.from_numpy(np.array(square)) / 255 - MEAN) / STD).permute(2, 0, 1)


def draw_images(folder: Path, count: int) -> None:
    """Coloured discs on coloured grounds."""
    folder.mkdir(exist_ok=True)
    choose = random.Random(0)
    for number in range(count):
        ground, disc = (tuple(choose.randbytes(3)) for _ in range(2))
        x, y = choose.randrange(144), choose.randrange(144)
        image = Image.new("RGB", SIZE, ground)
        ImageDraw.Draw(image).ellipse((x, y, x + 80, y + 80), disc)
        image.save(folder / f"{number:03}.png")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Harvest DINOv2's activations for some images.")
    parser.add_argument("store", help="the store to write")
    parser.add_argument("--images", type=Path, help="a folder of pictures")
    options = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as scratch:
        if options.images is None:
            draw_images(Path(scratch), 32)
        images = Images(options.images or Path(scratch))
        if not len(images):
            parser.error(f"{options.images} holds no JPEG, PNG or WebP file")
        model = AutoModel.from_pretrained(MODEL)
        rows = actfeed.harvest(
            model, options.store, hooks=f"resid={LAYER}", samples=images, device="auto"
        )
    print(f"{options.store} holds {rows:,} rows from {len(images):,} images")
    print('Feed it with where="position > 0" to leave out the class tokens.')


if __name__ == "__main__":
    main()
