import io
import json

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
import torch

import actfeed
from actfeed_proto.errors import ActfeedWarning
from actfeed_storage.read.opening import open_store
from tests.tiny_models import LAYER, WORDS, tiny_tokenizer

COLUMNS = {"w20": [1, 2], "text": ["w5 w6", "w7"]}
PADDED = {"input_ids": [[5, 6], [7, 9]], "attention_mask": [[1, 1], [1, 0]]}


@pytest.mark.parametrize("columns", [COLUMNS, PADDED])
@pytest.mark.parametrize(
    "table",
    [lambda c: pandas.DataFrame(c, index=[1, 0]), pyarrow.table, pyarrow.record_batch],
)
def test_a_table_gives_its_rows(harvested, table, columns):
    store = harvested(documents=table(columns))
    assert (store["token"].tolist(), store["doc"].tolist()) == ([5, 6, 7], [0, 0, 1])


def test_a_column_gives_its_values_by_place(harvested):
    assert harvested(documents=pyarrow.table(COLUMNS)["text"])["token"].tolist() == [5, 6, 7]
    model = torch.nn.Sequential(torch.nn.Identity())
    samples = pandas.Series([np.float32([1]), np.float32([2])], index=[1, 0])
    assert harvested(model, hooks="x=0", samples=samples)["x"].tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ({"w5", "w6"}, "no order"),
        ({"text": {"w5": "w6"}}, r"documents\['text'\] is a dict"),
        (io.BytesIO(b"w5\n"), "files="),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict(COLUMNS)), r"documents\['train'\]"),
    ],
)
def test_a_container_that_does_not_list_documents_is_refused(harvested, documents, message):
    with pytest.raises(actfeed.Error, match=message):
        harvested(documents=documents)


def test_an_open_text_file_is_noted(harvested):
    with pytest.warns(ActfeedWarning, match="with its line ending"):
        harvested(documents=io.StringIO("w5\n"))


@pytest.mark.parametrize(
    ("corpus", "unused"),
    [
        ("documents", {"field": "a", "encoding": "cp1252", "feature_axis": 1}),
        ("documents", {"revision": "v1", "trust_remote_code": True}),
        ("files", {"field": "a", "encoding": "cp1252"}),
        ("samples", {"field": "a", "encoding": "ascii", "context": 2, "bos": True}),
        ("samples", {"tokenizer": "never-loaded"}),
    ],
)
def test_each_option_that_has_no_effect_says_so(harvested, tmp_path, corpus, unused):
    (tmp_path / "c.txt").write_text("w5", "utf-16")
    given = {"documents": ["w5"], "files": tmp_path / "c.txt", "samples": torch.tensor([[5]])}
    with pytest.warns(ActfeedWarning, match="has no effect|is only recorded") as said:
        harvested(**{corpus: given[corpus]}, **unused)
    assert {str(warning.message).partition("=")[0] for warning in said} == unused.keys()


def test_options_that_have_an_effect_say_nothing(harvested, tmp_path):
    (tmp_path / "c.jsonl").write_text('{"body": "café"}', "cp1252")
    store = harvested(files=tmp_path / "c.jsonl", field="body", encoding="cp1252")
    assert store["token"].tolist() == [4]


@pytest.mark.parametrize("saved", [False, True])
def test_ids_are_checked_against_the_tokenizer_that_made_them(model, tmp_path, saved):
    maker, data = tmp_path / "maker", tmp_path / "data"
    tiny_tokenizer(words=[*WORDS[:-1], "other"]).save_pretrained(maker)

    def harvest(ids, name=maker, **options):
        dataset = datasets.Dataset.from_dict({"input_ids": [ids]})
        dataset.save_to_disk(data) if saved else dataset.to_parquet(data / "data" / "0.parquet")
        (data / "sae_lens.json").write_text(json.dumps({"tokenizer_name": str(name)}))
        corpus = {"documents": datasets.load_from_disk(data)} if saved else {"files": data}
        actfeed.harvest(model, tmp_path / "s", hooks=LAYER, overwrite=True, **corpus, **options)
        return open_store(tmp_path / "s").provenance["tokenizer"]

    assert harvest([5, 6], tokenizer=tiny_tokenizer()) == str(maker)
    with pytest.raises(actfeed.Error, match="whose id 49 is not the same token"):
        harvest([5, 49], tokenizer=tiny_tokenizer())
    with pytest.warns(ActfeedWarning, match="pass tokenizer= to have them compared"):
        assert harvest([5, 49]) == str(maker)
    with pytest.warns(ActfeedWarning, match="cannot be loaded"):
        harvest([5], tmp_path / "gone", tokenizer=tiny_tokenizer())
