"""Tiny random models for images, audio and pairs of texts, and inputs for them."""

import numpy as np
import soundfile
import torch
import transformers
from PIL import Image

from tests.tiny_models import BOS, EOS, PAD, WORDS

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
SEQ2SEQ = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 8}.items()
}
RATE = 16_000


def built(kind, **config):
    torch.manual_seed(0)
    return getattr(transformers, kind)(getattr(transformers, kind).config_class(**config)).eval()


def dino(crop=True):
    """With its processor. Without `crop`, an image's shape decides its rows."""
    sizes = {"size": {"shortest_edge": 12}, "crop_size": {"height": 12, "width": 12}}
    processor = transformers.BitImageProcessor(do_center_crop=crop, **sizes)
    return built("Dinov2Model", **SMALL, image_size=12, patch_size=4), processor


def whisper():
    """With its processor. It hears two seconds at once, as 100 rows."""
    sizes = {"d_model": 8, "max_source_positions": 100, "max_target_positions": 16}
    start = {"decoder_start_token_id": BOS, "begin_suppress_tokens": None}
    model = built("WhisperForConditionalGeneration", **SEQ2SEQ, **TOKENS, **sizes, **start)
    return model, transformers.WhisperFeatureExtractor(chunk_length=2)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    return built("T5ForConditionalGeneration", **TOKENS, **sizes, decoder_start_token_id=PAD)


def picture(seed, size=(20, 20)):
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def sound(seed, samples):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, samples).astype(np.float32)


def save_pictures(folder, count):
    """Of several shapes, in two folders. Returns their paths, in the order of a harvest."""
    paths = [folder / ("cat" if n < count / 2 else "dog") / f"{n}.png" for n in range(count)]
    for n, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(n, (20 + n // 2 % 3 * 9, 20)).save(path)
    return paths


def save_sounds(folder, lengths):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{n}.wav" for n in range(len(lengths))]
    for n, (path, samples) in enumerate(zip(paths, lengths, strict=True)):
        soundfile.write(path, sound(n, samples), RATE, "FLOAT")
    return paths
