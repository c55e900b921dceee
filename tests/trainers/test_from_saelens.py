"""docs/from-saelens.md, against SAELens itself."""

import contextlib

import pytest
import torch

import actfeed
from tests.docs import ROOT, python_blocks
from tests.recipes import run_recipe
from tests.support import run_cli

sae_lens = pytest.importorskip("sae_lens", reason="needs the sae-lens package")

MODEL, HOOK, SEQUENCES = "distilbert/distilgpt2", "blocks.3.hook_resid_post", 3
LINES = [f"Line {n} of the corpus" + " goes on" * (n * 7 % 23) + "." for n in range(20)]


@pytest.fixture(scope="module")
def harvested(tmp_path_factory):
    folder = tmp_path_factory.mktemp("from-saelens")
    (folder / "corpus.txt").write_text("\n".join(LINES))
    path = run_recipe("from-saelens.md", "acts.zarr", folder)
    outcome = run_cli("harvest", MODEL, "--add", "--hook=z=blocks.3.attn.hook_z", "-o", path)
    assert outcome.code == 0, outcome.err
    return path


@pytest.fixture(scope="module")
def model(harvested):
    return sae_lens.load_model.load_model("TransformerBridge", MODEL, "cpu")


@pytest.mark.parametrize(
    ("width", "theirs", "ours"),
    [
        (768, {}, {}),
        (768, {"exclude_special_tokens": True}, {"where": "not special"}),
        (768, {"exclude_special_tokens": [13, 319]}, {"where": "token not in [13, 319]"}),
        (768, {"seqpos_slice": (8, 64)}, {"where": "8 <= position < 64"}),
        (768, {"hook_name": "blocks.3.attn.hook_z"}, {"arrays": "z"}),
        (64, {"hook_name": "blocks.3.attn.hook_z", "hook_head_index": 2}, {"arrays": "z[2]"}),
    ],
    ids=str,
)
def test_the_settings_give_the_rows_that_saelens_computes(harvested, model, width, theirs, ours):
    import datasets

    config = sae_lens.LanguageModelSAERunnerConfig(
        sae=sae_lens.TopKTrainingSAEConfig(d_in=width, d_sae=width),
        store_batch_size_prompts=SEQUENCES,
        **{"model_name": MODEL, "hook_name": HOOK, **theirs},
    )
    corpus = datasets.Dataset.from_dict({"text": LINES})
    expected = sae_lens.ActivationsStore.from_config(model, config, corpus).get_filtered_llm_batch()
    with actfeed.Feed(harvested, shuffle=False, subset=range(SEQUENCES * 128), **ours) as feed:
        [rows] = feed
    torch.testing.assert_close(rows.flatten(1), expected, rtol=1e-4, atol=1e-3)


def test_the_pages_code_trains_an_sae_that_saelens_loads(harvested):
    [code] = python_blocks(ROOT / "docs/from-saelens.md", runnable=False)
    names = {}
    with contextlib.chdir(harvested.parent):
        exec(code.replace("1000, 4096", "5, 64"), names)
    assert names["feed"].step == 5
    sae = sae_lens.SAE.load_from_disk(harvested.parent / "sae")
    assert sae.cfg.metadata.hook_name == HOOK
    with actfeed.Feed(harvested, dtype=torch.float32) as feed:
        assert actfeed.top_examples(feed, sae.encode, k=2).row_ids.shape == (6144, 2)
