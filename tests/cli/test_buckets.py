"""Each command that writes a store gives a bucket what it gives a folder."""

import json

import numpy as np
import pytest

import actfeed
from actfeed_storage.read.opening import open_store
from tests.daemons import serve
from tests.support import ids_of, rows_for, run_cli, write_store
from tests.tiny_models import LAYER, as_text, assert_same_store, random_ids, save_tiny_gpt

pytestmark = pytest.mark.filterwarnings("ignore::actfeed_proto.errors.ActfeedWarning")
QUANTIZED_OR_NOT = pytest.mark.parametrize("bits", [[], ["--quantize", 8]], ids=["exact", "8"])


@pytest.fixture
def places(bucket_url, tmp_path, monkeypatch):
    """A URL taken for a path would leave a folder named `s3:` in the working directory."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield bucket_url, tmp_path / "folder"
    assert not list((tmp_path / "cwd").iterdir())


def run(*arguments):
    outcome = run_cli(*arguments)
    assert not outcome.code, outcome.err
    return outcome.out


@pytest.mark.slow
@QUANTIZED_OR_NOT
def test_harvest(places, tmp_path, bits):
    save_tiny_gpt(tmp_path / "model")
    (tmp_path / "c.txt").write_text("\n".join(as_text(random_ids(30))), "utf-8")
    command = ["harvest", tmp_path / "model", "--text", tmp_path / "c.txt", *bits]
    for place in places:
        for _ in range(2):  # The second finds it finished.
            said = run(*command, "--hook", LAYER, "-o", place, "--shard-rows", 128)
            assert said.startswith(f"{place} holds")
        run(*command, "--hook", "transformer.h.0", "-o", place, "--add")
    assert_same_store(*places)
    assert "transformer.h.0" in open_store(places[0]).arrays
    run("verify", places[0])


@QUANTIZED_OR_NOT
def test_import(places, tmp_path, bits):
    np.save(tmp_path / "x.npy", rows_for(range(300)))
    for place in places:
        run("import", tmp_path / "x.npy", place, "--shard-rows", 128, *bits)
    assert_same_store(*places)
    assert json.loads(run("info", places[0], "--json"))["rows"] == 300


@pytest.mark.parametrize("options", [[], ["--shuffle"], ["--quantize", 4]], ids=str)
def test_convert(places, store, options):
    for place in places:
        run("convert", store, place, "--shard-rows", 512, *options)
    assert_same_store(*places)
    assert "--overwrite" in run_cli("convert", store, places[0], "--dtype", "float16").err
    run("convert", store, places[0], "--overwrite")
    assert_same_store(places[0], store)


def test_convert_from_a_bucket_to_a_bucket_but_not_onto_itself(places, store):
    url, _ = places
    run("convert", store, f"{url}/a")
    run("subset", f"{url}/a", "low", "--where", "token < 10")
    run("convert", f"{url}/a", f"{url}/ab")
    assert_same_store(f"{url}/ab", store)
    assert "low" in run("info", f"{url}/ab")
    for target in (f"{url}/a/", f"{url}/a/inside", url):
        assert run_cli("convert", f"{url}/a", target, "--overwrite").code
    assert_same_store(f"{url}/a", store)


def test_add_column_and_subset(places):
    for place in places:
        write_store(place, shard_rows=512)
        for values in (np.zeros(1000), np.ones(1000), np.arange(1000) % 2):
            actfeed.add_column(place, "odd", values, overwrite=True)
        run("subset", place, "some", "--where", "odd == 1")
        assert "already has a subset" in run_cli("subset", place, "some", "--where", "odd == 0").err
        run("subset", place, "some", "--where", "odd == 1 and token < 20", "--overwrite")
        run("subset", place, "other", "--where", "odd == 0")
        run("subset", place, "other", "--delete")
    assert_same_store(*places)
    assert "other" not in run("info", places[0])
    run("verify", places[0])
    with serve({"s": places[0]}) as daemon:
        options = {"server": daemon.address, "arrays": ["x", "row_id"], "batch_size": 11}
        with actfeed.Feed("s", subset="some", **options) as feed:
            served = sorted(row for batch in ids_of(feed) for row in batch)
    assert served == [*range(1, 20, 2), 997, 999]
