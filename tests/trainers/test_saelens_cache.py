"""`actfeed import` on a cache that SAELens itself wrote."""

import os

import numpy as np
import pytest

from actfeed_storage.read.opening import open_store
from tests.support import run_cli

os.environ.setdefault("WANDB_MODE", "disabled")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
sae_lens = pytest.importorskip("sae_lens", reason="needs the sae-lens package")

HOOK = "transformer.h.0"
SEQUENCES, CONTEXT, WIDTH, WORDS = 24, 8, 16, 50


def save_tiny_model(folder):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=WORDS, n_embd=WIDTH, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w1")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), bos_token="w0", eos_token="w0"
    ).save_pretrained(folder)


def test_every_value_of_a_real_cache_is_imported(tmp_path):
    import datasets

    save_tiny_model(tmp_path / "model")
    tokens = np.random.default_rng(0).integers(1, WORDS, (SEQUENCES, CONTEXT))
    tokens[:, 0] = 0
    config = sae_lens.CacheActivationsRunnerConfig(
        dataset_path="local",
        model_name=str(tmp_path / "model"),
        model_class_name="AutoModelForCausalLM",
        model_batch_size=4,
        hook_name=HOOK,
        d_in=WIDTH,
        training_tokens=tokens.size,
        context_size=CONTEXT,
        new_cached_activations_path=str(tmp_path / "cache"),
        buffer_size_gb=(8 * CONTEXT * WIDTH * 4 + 1) / 1e9,
        device="cpu",
    )
    corpus = datasets.Dataset.from_dict({"tokens": tokens.tolist()})
    sae_lens.CacheActivationsRunner(config, override_dataset=corpus).run()
    assert len(list((tmp_path / "cache").glob("data-*.arrow"))) == 3

    outcome = run_cli("import", tmp_path / "cache", tmp_path / "acts.zarr")

    assert outcome.code == 0, outcome.err
    cache = datasets.load_from_disk(tmp_path / "cache").with_format("numpy")[:]
    store = open_store(tmp_path / "acts.zarr")
    got = {name: store.reader(name).read_rows(0, store.rows) for name in store.arrays}
    np.testing.assert_array_equal(got[HOOK], cache[HOOK].reshape(-1, WIDTH), strict=True)
    np.testing.assert_array_equal(got["token"], tokens.reshape(-1))
    np.testing.assert_array_equal(got["doc"] * CONTEXT + got["position"], np.arange(tokens.size))
    np.testing.assert_allclose(got["norm"], np.linalg.norm(got[HOOK], axis=1), rtol=1e-5)
    assert store.item_ends(store.items).tolist() == list(range(CONTEXT, tokens.size + 1, CONTEXT))
