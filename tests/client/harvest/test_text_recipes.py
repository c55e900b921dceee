"""The manual's commands for text, on the models that they name."""

import functools
import json

import numpy as np
import pytest
import torch
import transformers

import actfeed
from actfeed_storage.read.opening import open_store
from tests.client.harvest.support import assert_forward_pass, by_sequence, chat
from tests.recipes import run_recipe
from tests.tiny_models import hooked, read_store

pytestmark = pytest.mark.slow

GPT2, LAYER = "distilbert/distilgpt2", "transformer.h.3"
LINES = [f"Ship {n} carried {'tea, ' * (n % 7)}and a naïve 鱻." for n in range(60)]


@functools.cache
def load(name, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(name).eval(), transformers.AutoTokenizer.from_pretrained(name)


def run(output, folder):
    (folder / "corpus.txt").write_text("\n".join(LINES), "utf-8")
    return read_store(run_recipe("harvest.md", output, folder))


def write_records(path, records):
    path.write_text("\n".join(map(json.dumps, records)))


def packed_by_hand(order):
    """Each token of the documents in that order, as its id, its `doc` and its activation."""
    model, tokenizer = load(GPT2)
    bos, tokens = tokenizer.bos_token_id, []
    for doc in order:
        for place, token in enumerate(tokenizer(LINES[doc]).input_ids):
            if place == 0 and len(tokens) % 128:
                tokens.append((bos, doc))
            if len(tokens) % 128 == 0:
                tokens.append((bos, doc))
            tokens.append((token, doc))
    ids, docs = np.array(tokens).T
    values = [hooked(model, LAYER, part[None])[0] for part in torch.tensor(ids).split(128)]
    return ids, docs, torch.cat(values).numpy()


def assert_rows(store, passes, ids, docs, values):
    np.testing.assert_array_equal(store["source_row"], np.flatnonzero(passes))
    np.testing.assert_array_equal(store["token"], ids[passes])
    np.testing.assert_array_equal(store["doc"], docs[passes])
    np.testing.assert_allclose(store["resid"], values[passes], rtol=1e-4, atol=1e-3)


def test_packed_and_shuffled_documents_without_special_tokens(tmp_path):
    store = run("packed.zarr", tmp_path)
    order = list(dict.fromkeys(store["doc"]))
    assert sorted(order) == list(range(len(LINES))) != order
    ids, docs, values = packed_by_hand(order)
    assert_rows(store, ids != load(GPT2)[1].bos_token_id, ids, docs, values)
    [excerpt] = actfeed.text_around(tmp_path / "packed.zarr", [1], after=100)
    assert "".join(excerpt) == LINES[order[0]]


def test_a_validation_set_holds_whole_documents(tmp_path):
    store = run("validation.zarr", tmp_path)
    assert 0 < len(set(store["doc"])) < 10
    ids, docs, values = packed_by_hand(range(len(LINES)))
    assert_rows(store, np.isin(docs, store["doc"]), ids, docs, values)


def test_what_the_assistant_says(tmp_path):
    chats = [
        chat(
            "user", "assistant", "assistant", "Paris, of course.", "user", "Why?", "assistant", "鱻"
        ),
        chat("system", "Be brief.", "user", "Say hello.", "assistant", "Say hello.\n\nHello!"),
    ]
    sharegpt = [
        {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": content}
        for role, content in map(dict.values, chats[1])
    ]
    write_records(
        tmp_path / "chats.jsonl",
        [{"messages": chats[0], "source": "quiz"}, {"conversations": sharegpt, "source": "talk"}],
    )
    store = run("assistant.zarr", tmp_path)
    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    names = open_store(tmp_path / "assistant.zarr").names["source"]
    for doc, (turns, source) in enumerate(zip(chats, ["quiz", "talk"], strict=True)):
        rows = {name: store[name][store["doc"] == doc] for name in store.keys() - {"ends"}}
        said = "".join(turn["content"] for turn in turns if turn["role"] == "assistant")
        assert tokenizer.decode(rows["token"]) == said
        assert {names[code] for code in rows["source"]} == {source}
        ids = torch.tensor(tokenizer.apply_chat_template(turns, return_dict=False))
        np.testing.assert_array_equal(rows["token"], ids[rows["position"]])
        expected = hooked(model, "model.layers.8", ids[None])[0, rows["position"]].float().numpy()
        # The checkpoint is bfloat16, whose rounding depends on the shape of the batch.
        error = np.linalg.norm(rows["resid"].astype(np.float32) - expected, axis=1)
        assert (error < 0.05 * np.linalg.norm(expected, axis=1)).all()


def test_a_label_for_each_token(tmp_path):
    records = [
        {"input_ids": [40, 1842], "tags": ["PRON", "VERB"]},
        {"input_ids": [20451, 318, 3024], "tags": ["NOUN", "VERB", "ADJ"]},
    ]
    write_records(tmp_path / "tagged.jsonl", records)
    store = run("tagged.zarr", tmp_path)
    assert_forward_pass(store, load(GPT2)[0], LAYER, "resid", atol=0.01)
    options = {"arrays": "token", "where": "tag == 'VERB'", "batch_size": 2}
    with actfeed.Feed(tmp_path / "tagged.zarr", **options) as feed:
        assert [sorted(batch.tolist()) for batch in feed] == [[318, 1842]]


def test_text_as_it_is(tmp_path):
    store = run("bare.zarr", tmp_path)
    model, tokenizer = load("distilbert/distilbert-base-uncased", transformers.AutoModel)
    assert by_sequence(store, "token") == [ids[1:-1] for ids in tokenizer(LINES).input_ids]
    assert_forward_pass(store, model, "transformer.layer.2", "resid", atol=1e-3)
