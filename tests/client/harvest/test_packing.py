"""`pack=`, `no_special_tokens=` and `shuffle_documents=`."""

import itertools
import json

import numpy as np
import pytest
import torch

import actfeed
from actfeed._harvest import shuffling
from actfeed.errors import InvalidArgumentError, StoreExistsError
from tests.client.harvest.support import assert_forward_pass, by_sequence, harvest
from tests.tiny_models import BOS, EOS, as_text, random_ids, tiny_tokenizer

TEXTS = ["w5 w6", "", "w7 w8 w9 w10 w11", "w12", "w13"]


@pytest.mark.parametrize(
    ("frame", "options", "tokens", "docs"),
    [
        ("$A", {}, "5 6 S 7 8 | 9 10 11 S 12 | 13", "0 0 2 2 2 | 2 2 2 3 3 | 4"),
        (
            "$A",
            {"bos": True},
            "S 5 6 S 7 | S 8 9 10 11 | S 12 S 13",
            "0 0 0 2 2 | 2 2 2 2 2 | 3 3 4 4",
        ),
        ("<s> $A", {}, "S 5 6 S 7 | S 8 9 10 11 | S 12 S 13", "0 0 0 2 2 | 2 2 2 2 2 | 3 3 4 4"),
        (
            "<s> $A </s>",
            {},
            "S 5 6 S E | S 7 8 9 E | S 10 11 S E | S 12 S 13 E",
            "0 0 0 2 2 | 2 2 2 2 2 | 2 2 2 3 3 | 3 3 4 4 4",
        ),
        (
            "<s> $A </s>",
            {"no_special_tokens": True},
            "5 6 S 7 8 | 9 10 11 S 12 | 13",
            "0 0 2 2 2 | 2 2 2 3 3 | 4",
        ),
    ],
)
def test_packed_sequences_are_full_and_each_token_keeps_its_doc(
    tmp_path, frame, options, tokens, docs
):
    def parsed(text):
        text = text.replace("S", str(BOS)).replace("E", str(EOS))
        return [list(map(int, part.split())) for part in text.split("|")]

    tokenizer = tiny_tokenizer(frame)
    store = harvest(tmp_path / "s", TEXTS, tokenizer=tokenizer, pack=True, context=5, **options)
    assert by_sequence(store, "token") == parsed(tokens)
    assert by_sequence(store, "doc") == parsed(docs)
    assert by_sequence(store, "position") == [list(range(len(ids))) for ids in parsed(tokens)]
    assert_forward_pass(store)


def test_a_document_with_a_separator_of_its_own_gets_no_second(tmp_path):
    store = harvest(tmp_path / "s", [[5], [BOS, 6, BOS], [7]], pack=True)
    assert store["token"].tolist() == [5, BOS, 6, BOS, 7]


def test_the_separator_is_the_eos_if_there_is_no_bos_and_is_never_guessed(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = None
    store = harvest(tmp_path / "s", ["w5", "w6"], tokenizer=tokenizer, pack=True)
    assert store["token"].tolist() == [5, EOS, 6]
    model = torch.nn.Sequential(torch.nn.Embedding(50, 4))
    with pytest.raises(InvalidArgumentError, match="pack needs a BOS, EOS or SEP"):
        actfeed.harvest(model, tmp_path / "t", hooks="x=0", documents=[[5]], pack=True)


def test_text_without_special_tokens_is_left_as_it_is(tmp_path):
    options = {"tokenizer": tiny_tokenizer("<s> $A </s>"), "context": 2, "no_special_tokens": True}
    store = harvest(tmp_path / "s", ["w5 w6 w7", "<s> w8"], **options)
    assert by_sequence(store, "token") == [[5, 6], [7], [BOS, 8]]


def test_text_around_shows_all_of_a_packed_sequence_and_no_other(tmp_path):
    harvest(tmp_path / "s", TEXTS, pack=True, context=5)
    assert actfeed.text_around(tmp_path / "s", [3, 5], tokenizer=tiny_tokenizer()) == [
        ("w5 w6 <s>", " w7", " w8"),
        ("", "w9", " w10 w11 <s> w12"),
    ]


def test_a_packed_harvest_fills_its_last_sequence_when_it_grows(tmp_path):
    texts, options = as_text(random_ids(20)), {"pack": True, "batch_size": 2}
    short = len(harvest(tmp_path / "s", texts[:9], **options)["doc"])
    harvest(tmp_path / "s", texts, **options)
    grown = harvest(tmp_path / "s", None, hooks="y=transformer.h.1", tokenizer=None, add=True)
    whole = harvest(tmp_path / "whole", texts, **options)
    assert short % 16
    assert grown["ends"].tolist() == sorted([*whole["ends"], short])
    np.testing.assert_array_equal(grown["doc"], whole["doc"])
    for name in "xy":
        np.testing.assert_allclose(grown[name], whole["x"], atol=1e-5)


def test_shuffled_documents_keep_their_numbers_from_a_list_or_from_files(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffling, "_FIRST_FETCH", 7)
    ids = random_ids(60)
    for part in range(2):
        lines = map(json.dumps, ids[30 * part : 30 * part + 30])
        (tmp_path / f"{part}.jsonl").write_text("\n".join(lines))
    store = harvest(tmp_path / "list", ids, shuffle_documents=0)
    order = [docs[0] for docs in by_sequence(store, "doc")]
    assert sorted(order) == list(range(60)) != order
    assert by_sequence(store, "token") == [ids[doc] for doc in order]
    assert_forward_pass(store)
    files = sorted(tmp_path.glob("*.jsonl"))
    np.testing.assert_equal(harvest(tmp_path / "f", None, files=files, shuffle_documents=0), store)
    assert (harvest(tmp_path / "other", ids, shuffle_documents=1)["doc"] != store["doc"]).any()
    with pytest.raises(StoreExistsError, match="corpus_size is 60 there and 120 here"):
        harvest(tmp_path / "list", ids * 2, shuffle_documents=0)


def test_the_first_rows_of_a_shuffled_corpus_come_from_all_over_it(tmp_path):
    store = harvest(
        tmp_path / "s", [[5]] * 100_000, shuffle_documents=3, max_rows=400, batch_size=400
    )
    assert np.bincount(store["doc"] // 25_000, minlength=4).min() > 70


def test_an_endless_stream_is_shuffled_in_a_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffling, "BUFFER_DOCUMENTS", 50)

    def run(name, rows):
        endless = ([5 + number % 40] for number in itertools.count())
        return harvest(tmp_path / name, endless, shuffle_documents=0, max_rows=rows)

    run("grown", 96)
    store = run("s", 200)
    np.testing.assert_equal(run("grown", 200), store)
    np.testing.assert_array_equal(store["token"], 5 + store["doc"] % 40)
    assert len(set(store["doc"])) == 200
    assert 20 < store["doc"][:10].max() < 60


@pytest.mark.parametrize("seed", [True, -1, 0.5, "0"])
def test_a_seed_must_be_an_integer(tmp_path, seed):
    with pytest.raises(InvalidArgumentError, match="is a seed"):
        harvest(tmp_path / "s", TEXTS, shuffle_documents=seed)
