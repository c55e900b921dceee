import re

import pytest

from tests.client.harvest import other_models
from tests.support import run_cli
from tests.tiny_models import tiny_gpt


def listed(folder, parts, *arguments):
    for part in parts:
        part.save_pretrained(folder)
    outcome = run_cli("hooks", folder, *arguments)
    assert outcome.code == 0, outcome.err
    lines = (re.split(r" {2,}", line.strip()) for line in outcome.out.splitlines()[1:])
    return {name: rest for name, *rest in lines}


def test_a_language_model_has_hook_points_and_modules(tmp_path):
    hooks = listed(tmp_path, [tiny_gpt()])
    assert hooks["blocks.2.attn.hook_z"] == ["[batch, tokens, 2, 4]", "float32", "32 a token"]
    assert hooks["transformer.h.0.mlp.c_fc"] == ["[batch, tokens, 32]", "float32", "128 a token"]
    assert hooks["transformer.wpe"] == ["[1, tokens, 8]", "float32"]
    assert "transformer.h" not in hooks
    some = listed(tmp_path, [], "blocks.*.hook_mlp_out", "--model-dtype", "bfloat16")
    assert list(some.values()) == [["[batch, tokens, 8]", "bfloat16", "16 a token"]] * 3


@pytest.mark.parametrize(
    ("parts", "hook", "size"),
    [
        (other_models.dino, "encoder.layer.1", "320 an image"),
        (other_models.whisper, "model.encoder.layers.1", "3,200 a window"),
        (other_models.whisper, "model.decoder.layers.1", "32 a token"),
        (lambda: [other_models.t5()], "decoder.block.1", "32 a token"),
    ],
)
def test_other_models_get_inputs_of_their_kind(tmp_path, parts, hook, size):
    assert listed(tmp_path, parts())[hook][-1] == size
