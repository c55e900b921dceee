"""The manual's commands for hook points, images, audio and targets, on the models they name."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.client.harvest.other_models import RATE, save_pictures, save_sounds, sound
from tests.client.harvest.support import by_sequence
from tests.recipes import run_recipe
from tests.tiny_models import hooked, read_store

pytestmark = pytest.mark.slow

PAGE, WHISPER = "other-models.md", "openai/whisper-tiny"


def assert_rows(rows, expected):
    expected = torch.cat(expected).numpy()
    np.testing.assert_allclose(rows, expected, atol=1e-4 * np.abs(expected).max())


def test_hook_points_of_distilgpt2(tmp_path):
    (tmp_path / "corpus.txt").write_text("A first line.\nAnd a rather longer second one.\n")
    store = read_store(run_recipe("hooks.md", "resid.zarr", tmp_path))
    model = transformers.AutoModel.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
    passes = [
        model(torch.tensor([x]), output_hidden_states=True) for x in by_sequence(store, "token")
    ]
    for n in (2, 3):
        assert_rows(store[f"blocks.{n}.hook_resid_pre"], [x.hidden_states[n][0] for x in passes])


def test_images_through_dinov2(tmp_path):
    images = list(map(Image.open, save_pictures(tmp_path / "photos", 3)))
    store = read_store(run_recipe(PAGE, "dino.zarr", tmp_path))
    name = "facebook/dinov2-small"
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    expected = hooked(transformers.AutoModel.from_pretrained(name), "encoder.layer.8", **inputs)
    assert_rows(store["resid"], list(expected))


def test_audio_and_transcripts_through_whisper(tmp_path):
    save_sounds(tmp_path / "clips", [RATE, 32 * RATE])
    (tmp_path / "speech.jsonl").write_text('{"file": "clips/0.wav", "text": " Only noise."}')
    heard = read_store(run_recipe(PAGE, "whisper.zarr", tmp_path))
    read = read_store(run_recipe(PAGE, "transcripts.zarr", tmp_path))
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    waves = [sound(0, RATE), *np.split(sound(1, 32 * RATE), [30 * RATE])]
    features = processor(audio=waves, sampling_rate=RATE, return_tensors="pt").input_features
    expected = hooked(model.model.encoder, "layers.2", features)
    assert_rows(heard["resid"], [expected[0, :50], expected[1], expected[2, :100]])
    labels = processor.tokenizer(" Only noise.", return_tensors="pt").input_ids[:, 1:]
    expected = hooked(model, "model.decoder.layers.2", features[:1], labels=labels)
    assert_rows(read["resid"], list(expected))


def test_pairs_through_t5(tmp_path):
    pairs = [("translate English to German: Good day.", "Guten Tag."), ("cola: Yes", "fine by me")]
    lines = (json.dumps({"source": source, "target": target}) for source, target in pairs)
    (tmp_path / "pairs.jsonl").write_text("\n".join(lines))
    store = read_store(run_recipe(PAGE, "t5.zarr", tmp_path))
    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    inputs = (tokenizer(a, text_target=b, return_tensors="pt") for a, b in pairs)
    assert_rows(store["resid"], [hooked(model, "decoder.block.3", **x)[0] for x in inputs])
