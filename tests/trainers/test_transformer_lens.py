"""TransformerLens's hook names give the values that its `HookedTransformer` does."""

import numpy as np
import pytest
import torch

import actfeed
from tests.architectures import ARCHITECTURES, EVERY_POINT, POINTS, tiny_model
from tests.tiny_models import read_store, tiny_tokenizer

lens = pytest.importorskip("transformer_lens", reason="needs the transformer-lens package")
loading = pytest.importorskip(
    "transformer_lens.loading_from_pretrained",
    reason="transformer-lens 4 has no HookedTransformer",
    exc_type=ImportError,
)

IDS = torch.randint(3, 50, (3, 11), generator=torch.Generator().manual_seed(0))
# TransformerLens takes only names that it knows. It has Gemma's sizes in its source.
NAMES = {
    "gemma": "google/gemma-2b",
    "gemma2": "google/gemma-2-2b",
    "gemma3": "google/gemma-3-270m",
}
GEMMA_SIZES = {
    "d_model": 16,
    "d_head": 8,
    "n_heads": 4,
    "n_key_value_heads": 2,
    "d_mlp": 24,
    "n_layers": 2,
    "n_ctx": 32,
    "d_vocab": 50,
    "eps": 0.01,
    "rotary_dim": 8,
    "act_fn": "gelu_pytorch_tanh",
}
CENTRED = {"hook_resid_pre", "hook_resid_mid", "hook_resid_post", "hook_mlp_in"}
CENTRED |= {"hook_attn_out", "hook_mlp_out"}


@pytest.fixture(params=ARCHITECTURES)
def compared(request, tmp_path_factory, monkeypatch):
    """The model, and a function that gives our rows and theirs for each hook point."""
    model, folder = tiny_model(request.param), tmp_path_factory.mktemp("lens")
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    if name := NAMES.get(request.param):
        config = loading.convert_hf_model_config(name) | GEMMA_SIZES
    else:
        config = loading.convert_hf_model_config(str(folder))
    config["tokenizer_name"] = str(folder)
    monkeypatch.setattr(loading, "convert_hf_model_config", lambda *_, **__: dict(config))
    actfeed.harvest(model, folder / "s", hooks=EVERY_POINT, documents=IDS)
    store = read_store(folder / "s")

    def pairs(load):
        theirs = load(name or "gpt2", hf_model=model, device="cpu")
        theirs.set_use_hook_mlp_in(True)
        cache = theirs.run_with_cache(IDS)[1]
        for point in POINTS:
            for hook in (f"blocks.0.{point}", f"blocks.1.{point}"):
                assert (hook in store) == (hook in cache), hook
                if hook in store:
                    yield point, store[hook], cache[hook].flatten(0, 1).numpy()

    return model, pairs


def test_values_equal_those_without_processing(compared):
    _, pairs = compared
    found = list(pairs(lens.HookedTransformer.from_pretrained_no_processing))
    assert len(found) >= 16
    for point, ours, theirs in found:
        np.testing.assert_allclose(ours, theirs, atol=2e-5, err_msg=point, strict=True)


def test_default_processing_changes_only_what_the_manual_says(compared):
    model, pairs = compared
    kind = model.config.model_type
    for point, ours, theirs in pairs(lens.HookedTransformer.from_pretrained):
        if point in CENTRED and kind in ("gpt2", "gpt_neox"):
            assert not np.allclose(ours, theirs, atol=1e-3), point
            ours = ours - ours.mean(-1, keepdims=True)
        if point == "attn.hook_z" and kind in ("gpt2", "gpt_neox", "qwen2"):
            assert not np.allclose(ours, theirs, atol=1e-3)
            ours = ours - (ours - theirs)[0]
        np.testing.assert_allclose(ours, theirs, atol=2e-5, err_msg=point)
