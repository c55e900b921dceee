"""Checkpoints that are not a plain language model with its tokenizer, and models that fail."""

import numpy as np
import pytest
import torch
import transformers

import actfeed
from actfeed._harvest import models
from actfeed.errors import ActfeedWarning, InvalidArgumentError, NotFoundError
from tests.architectures import tiny_model
from tests.client.harvest.support import assert_forward_pass
from tests.support import run_cli
from tests.tiny_models import (
    LAYER,
    assert_same_store,
    hooked,
    random_ids,
    read_store,
    save_tiny_gpt,
    tiny_gpt,
)

IDS = random_ids(6)
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


def test_token_ids_need_no_tokenizer_and_text_says_that_it_does(tmp_path):
    tiny_gpt().save_pretrained(tmp_path / "model")
    actfeed.harvest(tmp_path / "model", tmp_path / "s", hooks=f"x={LAYER}", documents=[[1, 7, 2]])
    assert_forward_pass(store := read_store(tmp_path / "s"))
    assert store["special"].tolist() == [True, False, True]
    with pytest.raises(NotFoundError, match="tokenizer"):
        actfeed.harvest(tmp_path / "model", tmp_path / "t", hooks=LAYER, documents=["w7"])


def test_a_tokenizer_that_is_there_but_does_not_load_is_pointed_out(tmp_path):
    (save_tiny_gpt(tmp_path / "model") / "tokenizer.json").write_text("{}")
    with pytest.warns(ActfeedWarning, match="tokenizer cannot be loaded"):
        assert actfeed.harvest(tmp_path / "model", tmp_path / "s", hooks=LAYER, documents=[[7]])


def test_damaged_weights_are_a_short_error(tmp_path):
    (save_tiny_gpt(tmp_path / "model") / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(NotFoundError, match="cannot load the model"):
        actfeed.harvest(tmp_path / "model", tmp_path / "s", hooks=LAYER, documents=IDS)


def test_a_harvest_goes_on_under_a_device_map_that_leaves_layers_on_disk(tmp_path):
    tiny_model("llama").save_pretrained(folder := tmp_path / "model")
    parts = ("model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head")
    spread = {**dict.fromkeys(parts, "cpu"), "model.layers.0": "disk"}
    assert (
        models.load_model(str(folder), None, None, False, spread)
        .model.layers[0]
        .mlp.up_proj.weight.is_meta
    )
    job = {"hooks": "blocks.*.hook_mlp_out", "documents": IDS, "batch_size": 1}
    actfeed.harvest(folder, tmp_path / "whole", **job)
    actfeed.harvest(folder, tmp_path / "s", max_rows=len(IDS[0]), device_map="auto", **job)
    actfeed.harvest(folder, tmp_path / "s", device_map=spread, **job)
    assert_same_store(tmp_path / "s", tmp_path / "whole")


def test_ranks_divide_their_hosts_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (100 + gpu, 200))
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    memory = models._own_memory()
    assert memory.pop("cpu") > 0
    assert memory == {2: 102, 3: 103}
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "9")
    with pytest.raises(InvalidArgumentError, match="9 ranks and 8 GPUs"):
        models._own_memory()


def test_a_device_map_excludes_a_device(tmp_path):
    flags = ["--hook", LAYER, "-o", tmp_path / "s", "--add", "--device", "cpu"]
    outcome = run_cli("harvest", tmp_path, *flags, "--device-map", "auto")
    assert outcome.err.endswith("error: give either --device or --device-map\n")


def test_clip_runs_its_text_tower_alone(harvested):
    text = {**SMALL, "vocab_size": 50, "num_hidden_layers": 1, "bos_token_id": 1, "eos_token_id": 2}
    vision = {**SMALL, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    store = harvested(model, hooks="x=text_model.encoder.layers.0", documents=IDS[:1])
    inputs = {"input_ids": torch.tensor(IDS[:1]), "pixel_values": torch.rand(1, 3, 8, 8)}
    expected = hooked(model.eval(), "text_model.encoder.layers.0", **inputs)
    np.testing.assert_allclose(store["x"], expected[0], atol=1e-6)


def test_gemma_3_with_a_vision_tower_has_its_text_towers_hook_points(tmp_path):
    text = tiny_model("gemma3").config.to_dict()
    vision = {**SMALL, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(folder := tmp_path / "model")
    actfeed.harvest(folder, tmp_path / "s", hooks="x=blocks.1.hook_resid_post", documents=IDS)
    assert_forward_pass(read_store(tmp_path / "s"), model, "model.language_model.layers.1")


@pytest.mark.skipif(transformers.utils.is_timm_available(), reason="timm loads the whole of it")
def test_gemma_3n_gives_its_text_tower_without_the_packages_of_the_others(tmp_path):
    sizes = {"vocab_size": 50, "vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 4}
    layers = {"num_hidden_layers": 2, "num_kv_shared_layers": 0, "num_key_value_heads": 1}
    layers |= {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
    text = transformers.Gemma3nTextConfig(**SMALL, **sizes, **layers, laurel_rank=2)
    tower = transformers.Gemma3nTextModel(text).eval()
    saved_as = ["Gemma3nForConditionalGeneration"]
    whole = transformers.Gemma3nConfig(text_config=text.to_dict(), architectures=saved_as)
    whole.save_pretrained(tmp_path)
    weights = {f"model.language_model.{name}": w for name, w in tower.state_dict().items()}
    weights["model.vision_tower.timm_model.conv_stem.conv.weight"] = torch.ones(1)
    torch.save(weights, tmp_path / "pytorch_model.bin")
    with pytest.warns(ActfeedWarning, match="only the text tower .*timm"):
        actfeed.harvest(tmp_path, tmp_path / "s", hooks="x=model.layers.1", documents=IDS)
    # Its residual stream is four streams, on an axis before the batch.
    expected = [hooked(tower, "layers.1", torch.tensor([ids]))[:, 0].movedim(0, 1) for ids in IDS]
    np.testing.assert_allclose(read_store(tmp_path / "s")["x"], torch.cat(expected), atol=1e-4)


def test_a_sequence_that_is_too_long_for_the_model_is_named(tmp_path):
    config = transformers.RobertaConfig(**SMALL, num_hidden_layers=1, max_position_embeddings=34)
    (tmp_path / "c.jsonl").write_text(f'{{"tokens": [7]}}\n{{"tokens": {[7] * 50}}}\n')
    job = {"hooks": "encoder.layer.0", "files": tmp_path / "c.jsonl"}
    with pytest.raises(InvalidArgumentError, match=r"34 tokens of .*c.jsonl.*2 \(.*lower context"):
        actfeed.harvest(transformers.RobertaModel(config), tmp_path / "s", **job)
    assert actfeed.harvest(transformers.RobertaModel(config), tmp_path / "s", context=32, **job)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (KeyError("no\n" * 999), r"on 2 tokens of document 301 \(KeyError: .{,300}\); if"),
        (
            torch.OutOfMemoryError("full"),
            "batch that has 16 tokens of document 288 .* lower batch_",
        ),
    ],
)
def test_whatever_a_model_raises_names_the_input_and_the_cause(model, harvested, error, message):
    def fail(_, inputs):
        if (inputs[0] == 49).any():
            raise error

    model.transformer.wte.register_forward_pre_hook(fail)
    with pytest.raises(InvalidArgumentError, match=message) as raised:
        harvested(model, documents=[[7, 8] * 8] * 300 + [[7], [8, 49], [7]])
    assert raised.value.__cause__ is error
