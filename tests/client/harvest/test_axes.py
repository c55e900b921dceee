"""Every size here is 4 where it can be, so that no axis can be told by its size."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import actfeed
from actfeed_proto.errors import ActfeedWarning
from actfeed_storage.read.opening import open_store
from tests.tiny_models import hooked, read_store

IDS = torch.randperm(48, generator=torch.Generator().manual_seed(0)).reshape(12, 4)
ORDERS = {
    "batch first": lambda x: x,
    "tokens first": lambda x: x.transpose(0, 1),
    "channels first": lambda x: x.transpose(1, 2),
    "batch last": lambda x: x.permute(1, 2, 0),
    "flat": lambda x: x.flatten(0, 1),
    "flat, tokens first": lambda x: x.transpose(0, 1).flatten(0, 1),
}


class Arranged(nn.Module):
    """`out` sees each token's embedding, with the axes as `order` leaves them."""

    def __init__(self, order, only_length=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.out = nn.Embedding(50, 4), nn.Identity()
        self.order, self.only_length = order, only_length

    def forward(self, ids, attention_mask=None):
        assert self.only_length in (None, ids.shape[1])
        return self.out(self.order(self.embed(ids)))

    def rows(self, ids):
        return self.embed.weight.detach().numpy()[np.asarray(ids).ravel()]


@pytest.fixture
def out(harvested):
    defaults = {"hooks": "x=out", "tokenizer": None, "batch_size": 4}
    return lambda model, **options: harvested(model, **{**defaults, **options})


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("batch_size", [1, 4])
def test_each_row_is_its_tokens_in_any_order_of_axes(out, order, batch_size):
    model, documents = Arranged(ORDERS[order]), [*IDS.tolist(), [5, 6], [7], [8, 9, 10], [4], [5]]
    store = out(model, documents=documents, batch_size=batch_size)
    np.testing.assert_array_equal(store["x"], model.rows(store["token"]))


@pytest.mark.parametrize("order", ORDERS)
def test_a_model_that_takes_one_length_shows_its_axes_by_what_moves(out, order):
    model = Arranged(ORDERS[order], only_length=4)
    np.testing.assert_array_equal(out(model, documents=IDS)["x"], model.rows(IDS))


def test_axes_that_nothing_shows_are_assumed_aloud(out):
    model = Arranged(lambda x: x.mean(1, keepdim=True).expand_as(x), only_length=4)
    with pytest.warns(ActfeedWarning, match="cannot tell which axis holds the tokens"):
        out(model, documents=IDS)


def test_a_model_that_mixes_the_sequences_of_a_batch_is_noted(out):
    with pytest.warns(ActfeedWarning, match="changes with the other inputs of a batch"):
        out(Arranged(lambda x: x.cumsum(0)), documents=IDS)


def test_a_model_that_pads_to_a_block_takes_whole_blocks(out):
    model = Arranged(lambda x: nn.functional.pad(x, (0, 0, 0, 4 - x.shape[1])))
    np.testing.assert_array_equal(out(model, documents=IDS)["x"], model.rows(IDS))
    with pytest.raises(actfeed.Error, match="a vector for each token"):
        out(model, documents=IDS[:, :3])


def test_a_huge_first_token_does_not_hide_the_order(out):
    def order(x):
        return torch.cat([x[:, :1] * 1024, x[:, 1:]], 1).flatten(0, 1)

    model = Arranged(order)
    np.testing.assert_array_equal(out(model, documents=IDS)["x"], model(IDS).detach())


def test_a_module_may_squeeze_a_last_batch_of_one(out):
    model = Arranged(torch.squeeze)
    np.testing.assert_array_equal(out(model, documents=IDS[:5])["x"], model.rows(IDS[:5]))


@pytest.mark.parametrize("folded", [False, True])
def test_heads_stay_in_the_row(out, folded):
    def heads(x):
        stacked = torch.stack([x, x * 2, x * 4, x * 8], 1)
        return stacked.flatten(0, 1) if folded else stacked

    model = Arranged(heads)
    expected = model.rows(IDS)[:, None] * np.float32([[1], [2], [4], [8]])
    np.testing.assert_array_equal(out(model, documents=IDS)["x"], expected)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (lambda x: x.mean(1), "a vector for each token"),
        (lambda x: x.mean(0), "no axis grows with the batch"),
        (lambda x: x.mT @ x, "a vector for each token"),
        (lambda x: x.flatten(0, 1).sort(0).values, "keeps the inputs in order"),
    ],
)
def test_a_value_that_only_looks_like_tokens_is_refused(out, order, message):
    with pytest.raises(actfeed.Error, match=message):
        out(Arranged(order), documents=IDS)


def test_xlnet_and_gemma(harvested):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 4, "hidden_size": 8}
    gemma = transformers.Gemma3TextConfig(
        vocab_size=50, num_hidden_layers=1, intermediate_size=8, **sizes
    )
    xlnet = transformers.XLNetConfig(vocab_size=50, d_model=8, n_layer=1, n_head=2, d_inner=8)
    for config, module, axes in [
        (xlnet, "layer.0", (0, 1)),
        (gemma, "layers.0.self_attn.q_norm", (1, 2)),
    ]:
        model = transformers.AutoModel.from_config(config).eval()
        documents = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
        store = harvested(model, hooks=f"x={module}", documents=documents, batch_size=4)
        expected = hooked(model, module, IDS).transpose(*axes).flatten(0, 1)
        np.testing.assert_allclose(store["x"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("order", "right"),
    [("batch first", True), ("flat", True), ("tokens first", False), ("flat, tokens first", False)],
)
def test_a_store_of_release_1_resumes_only_if_batch_first(tmp_path, order, right):
    model = Arranged(ORDERS[order])
    options = {"hooks": "x=out", "documents": IDS, "batch_size": 4, "shard_rows": 16}

    def interrupt(done, total):
        if done >= 32:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        actfeed.harvest(model, tmp_path / "s", **options, progress=interrupt)
    metadata = json.loads((tmp_path / "s/zarr.json").read_text())
    manifest = metadata["attributes"]["actfeed"]
    manifest["job"]["key"]["tokens"] = manifest.pop("bookmark")["digest"]
    (tmp_path / "s/zarr.json").write_text(json.dumps(metadata))
    assert 0 < open_store(tmp_path / "s").rows < IDS.numel()
    if right:
        actfeed.harvest(model, tmp_path / "s", **options)
        np.testing.assert_array_equal(read_store(tmp_path / "s")["x"], model.rows(IDS))
    else:
        with pytest.raises(actfeed.Error, match="axes"):
            actfeed.harvest(model, tmp_path / "s", **options)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("batch_size", [1, 4])
def test_samples_in_any_order_of_axes(out, order, batch_size):
    model = Arranged(ORDERS[order])
    axis = 1 if order == "channels first" else None
    store = out(model, samples=IDS, feature_axis=axis, batch_size=batch_size)
    np.testing.assert_array_equal(store["x"], model.rows(IDS))
    assert store["doc"].tolist() == np.repeat(range(12), 4).tolist()


@pytest.mark.parametrize("hook", ["x=0", "x=0:input"])
def test_a_signals_length_is_not_taken_for_its_features(out, hook):
    with pytest.raises(actfeed.Error, match=r"grows with the input.*feature_axis=1"):
        out(nn.Sequential(nn.Conv1d(4, 4, 1)), hooks=hook, samples=torch.rand(4, 4, 4))


@pytest.mark.parametrize("order", ["batch first", "tokens first", "flat"])
def test_a_samples_mask_removes_its_padding(out, order):
    model = Arranged(ORDERS[order])
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1], [1, 0, 0, 0]])
    samples = [{"ids": ids, "attention_mask": m} for ids, m in zip(IDS, mask, strict=False)]
    store = out(model, samples=samples)
    np.testing.assert_array_equal(store["x"], model.rows(IDS[:5][mask.bool()]))
    assert store["doc"].tolist() == [0, 0, 0, 0, 1, 1, 3, 3, 3, 4]
    assert store["position"].tolist() == [0, 1, 2, 3, 0, 1, 1, 2, 3, 0]
    assert store["ends"].tolist() == [4, 6, 6, 9, 10]
    assert out(model, samples=samples, max_rows=7)["doc"].tolist() == store["doc"][:7].tolist()


def test_a_mask_that_cannot_be_applied_is_noted(out):
    mask = torch.tensor([1, 1, 0, 0])
    with pytest.warns(ActfeedWarning, match="do not match the hooks' rows"):
        out(Arranged(lambda x: x[:, ::2]), samples=[{"ids": IDS[0], "attention_mask": mask}])
    with pytest.warns(ActfeedWarning, match="looks like a mask"):
        out(Arranged(lambda x: x), samples=[(IDS[0], mask)])
