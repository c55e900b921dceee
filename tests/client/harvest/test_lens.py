"""tests/trainers/test_transformer_lens.py compares these names with TransformerLens itself."""

import numpy as np
import pytest
import torch
import transformers

import actfeed
from tests.architectures import ARCHITECTURES, EVERY_POINT, tiny_model
from tests.tiny_models import assert_same_store, read_store

IDS = torch.tensor([[5, 9, 7, 30, 11], [8, 8, 41, 6, 12]])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_points_add_up_to_the_models_own_hidden_states(harvested, architecture):
    model = tiny_model(architecture)
    store = harvested(model, hooks=EVERY_POINT, documents=IDS, tokenizer=None)
    at = {name[9:]: rows for name, rows in store.items() if name.startswith("blocks.0.")}
    with torch.no_grad():
        states = model(IDS, output_hidden_states=True).hidden_states
    np.testing.assert_array_equal(at["hook_resid_pre"], states[0].flatten(0, 1))
    np.testing.assert_array_equal(at["hook_resid_post"], states[1].flatten(0, 1))
    middle = at["hook_resid_pre"] + at["hook_attn_out"]
    np.testing.assert_allclose(at["hook_resid_post"], middle + at["hook_mlp_out"], atol=1e-5)
    if architecture == "neox":
        assert "hook_resid_mid" not in at
        np.testing.assert_array_equal(at["hook_mlp_in"], at["hook_resid_pre"])
    else:
        np.testing.assert_allclose(at["hook_resid_mid"], middle, atol=1e-5)
        np.testing.assert_array_equal(at["hook_mlp_in"], at["hook_resid_mid"])

    layer_norm = architecture.startswith(("gpt2", "neox"))
    centred = at["hook_mlp_in"] - layer_norm * at["hook_mlp_in"].mean(1, keepdims=True)
    epsilon = getattr(model.config, "layer_norm_eps", 0.01)
    scale = np.sqrt((centred**2).mean(1, keepdims=True) + epsilon)
    np.testing.assert_allclose(at["ln2.hook_normalized"], centred / scale, atol=1e-5)
    assert at["attn.hook_z"].shape == (10, 4, getattr(model.config, "head_dim", None) or 4)
    assert at["mlp.hook_post"].shape == (10, 64 if architecture == "gpt2" else 24)


def test_names_can_be_renamed_added_and_extended(model, tmp_path):
    first, more = "r*=blocks.[01].hook_resid_post", "blocks.2.ln2.hook_normalized"
    for name, steps in {"whole": [None], "grown": [5, None]}.items():
        actfeed.harvest(model, tmp_path / name, hooks=first, documents=IDS, max_rows=steps[0])
        actfeed.harvest(model, tmp_path / name, hooks=more, add=True)
        actfeed.harvest(model, tmp_path / name, hooks=first, documents=IDS, max_rows=steps[-1])
    assert {"r0", "r1", more} < read_store(tmp_path / "grown").keys()
    assert_same_store(tmp_path / "grown", tmp_path / "whole")


def test_a_glob_over_modules_takes_no_hook_point(harvested):
    model = torch.nn.ModuleDict({"a": tiny_model("gpt2").transformer})
    model.forward = lambda ids: model["a"](ids)
    store = harvested(model, hooks="*.*.[h0]*", documents=IDS, tokenizer=None)
    assert [name for name, rows in store.items() if rows.ndim == 2] == ["a.h.0"]


@pytest.mark.parametrize(
    ("architecture", "hook", "message"),
    [
        ("neox", "blocks.0.hook_resid_mid", "both read hook_resid_pre"),
        ("llama", "blocks.2.hook_resid_pre", "under blocks.0 to blocks.1 it has hook_resid_pre, "),
        ("llama", "blocks.0.attn.hook_pattern", "attn.hook_z"),
    ],
)
def test_a_point_that_the_model_lacks_is_explained(harvested, architecture, hook, message):
    with pytest.raises(actfeed.Error, match=message):
        harvested(tiny_model(architecture), hooks=hook, documents=IDS)


def test_an_unknown_architecture_is_refused_though_its_modules_are_named_as_llamas(harvested):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.Olmo2Config(vocab_size=50, num_hidden_layers=1, eos_token_id=2, **sizes)
    with pytest.raises(actfeed.Error, match=r"known for GPT-2, .* not for Olmo2Model"):
        harvested(transformers.Olmo2Model(config), hooks="blocks.0.hook_mlp_out", documents=IDS)
