"""The commands of docs/corpora.md."""

import json

import numcodecs
import pandas
import pytest
import transformers

from tests.recipes import run_recipe
from tests.tiny_models import read_store

pytestmark = pytest.mark.slow

TEXTS = ["Rain, at the café.", 'She said "no".\nHe left.', "007"]


@pytest.mark.parametrize("output", ["pile.zarr", "reviews.zarr", "download.zarr"])
def test_the_stored_tokens_spell_the_documents(tmp_path, output):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
    (tmp_path / "pile.jsonl.zst").write_bytes(numcodecs.Zstd().encode(lines.encode()))
    pandas.DataFrame({"review": TEXTS, "stars": [5, 1, 3]}).to_csv(tmp_path / "reviews.csv")
    (tmp_path / "download/data").mkdir(parents=True)
    (tmp_path / "download/dataset_infos.json").write_text("{}")
    pandas.DataFrame({"text": TEXTS}).to_parquet(tmp_path / "download/data/train-0.parquet")
    got = read_store(run_recipe("corpora.md", output, tmp_path))
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    assert [tokenizer.decode(got["token"][got["doc"] == doc]) for doc in range(3)] == TEXTS
    if output == "reviews.zarr":
        assert got["stars"].tolist() == [[5, 1, 3][doc] for doc in got["doc"]]
