import json
import os
import signal
import subprocess
import sys

import datasets
import pytest

from actfeed_storage.read.opening import open_store
from tests.ranks import LOOPBACK
from tests.support import run_cli
from tests.tiny_models import (
    LAYER,
    WORDS,
    as_text,
    assert_same_store,
    random_ids,
    read_store,
    save_tiny_gpt,
    tiny_gpt,
    tiny_tokenizer,
)

IDS = random_ids(120)

# Loading transformers takes seconds, so one process does it, and forks the victim and the ranks.
KILLED_AND_RESUMED = """
import os, signal, socket, sys
from transformers import AutoConfig, AutoTokenizer, GPT2LMHeadModel
import actfeed
from actfeed_cli.main import main
from actfeed_storage.read.opening import open_store

_, model, _, hook, _, path, *_, text = sys.argv[1:]
os.fsync = os.fstat  # A kill loses nothing that is in the page cache.

def die_after_a_commit(done, total):
    if done and open_store(path).rows:
        os.kill(os.getpid(), signal.SIGKILL)

if not os.fork():
    sizes = {"batch_size": 4, "shard_rows": 32}
    actfeed.harvest(model, path, hooks=hook, files=text, progress=die_after_a_commit, **sizes)
    sys.exit()
ended_by = os.waitstatus_to_exitcode(os.wait()[1])
if not os.fork():  # A process that has read a bucket cannot fork one that does.
    sys.exit(print(ended_by, open_store(path).rows))
os.wait()

with socket.create_server(("127.0.0.1", 0)) as probe:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
for rank in "01":
    if not os.fork():
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
        sys.exit(main(sys.argv[1:]))
sys.exit(any([os.wait()[1], os.wait()[1]]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a model, a corpus, and the store of one unbroken harvest."""
    folder = tmp_path_factory.mktemp("harvest")
    save_tiny_gpt(folder / "model")
    (folder / "c.txt").write_text("\n".join(as_text(IDS)), "utf-8")
    outcome = run_cli(*arguments(folder, folder / "whole"), "--text", folder / "c.txt")
    assert outcome.out == f"{folder / 'whole'} holds {sum(map(len, IDS)):,} rows\n"
    return folder


def arguments(folder, store):
    sizes = ["--batch-size", "4", "--shard-rows", "32"]
    return ["harvest", folder / "model", "--hook", LAYER, "-o", store, *sizes]


def test_the_store_holds_the_corpus_and_says_where_it_came_from(folder):
    store = read_store(folder / "whole")
    assert store.keys() == {LAYER, "norm", "token", "doc", "position", "special", "ends"}
    assert store["token"].tolist() == [token for ids in IDS for token in ids]
    assert open_store(folder / "whole").provenance == {
        "model": str(folder / "model"),
        "tokenizer": str(folder / "model"),
        "hooks": {LAYER: f"{LAYER}:output"},
        "context": 16,
        "corpus": [str(folder / "c.txt")],
    }


@pytest.mark.slow
@pytest.mark.parametrize("place", ["tmp_path", "bucket_url"])
def test_a_killed_harvest_resumes_under_two_ranks_to_the_same_store(folder, place, request):
    store, text = f"{request.getfixturevalue(place)}/s", folder / "c.txt"
    ranks = subprocess.run(
        [sys.executable, "-c", KILLED_AND_RESUMED, *arguments(folder, store), "--text", text],
        capture_output=True,
        text=True,
        env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"},
    )
    assert ranks.returncode == 0, ranks.stderr
    ended_by, rows = map(int, ranks.stdout.split()[:2])
    assert ended_by == -signal.SIGKILL
    assert 0 < rows < open_store(folder / "whole").rows / 2
    assert ranks.stdout.count("holds") == 1
    assert open_store(store).finished
    assert_same_store(store, folder / "whole")


def test_a_saved_dataset_gives_the_rows_of_its_text(folder, tmp_path):
    splits = datasets.DatasetDict(test=datasets.Dataset.from_dict({"body": as_text(IDS)}))
    splits.save_to_disk(tmp_path / "data")
    command = [*arguments(folder, tmp_path / "s"), "--dataset", tmp_path / "data"]
    assert "no split 'train'; it has 'test'" in run_cli(*command).err
    assert run_cli(*command, "--split", "test", "--field", "body").code == 0
    assert_same_store(tmp_path / "s", folder / "whole")


def test_a_dataset_of_token_ids_is_streamed(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "data").mkdir()
    records = "\n".join(json.dumps({"input_ids": ids}) for ids in IDS)
    (tmp_path / "data" / "train.jsonl").write_text(records)
    assert run_cli(*arguments(folder, tmp_path / "s"), "--dataset", tmp_path / "data").code == 0
    assert_same_store(tmp_path / "s", folder / "whole")


@pytest.mark.filterwarnings("always::actfeed_proto.errors.ActfeedWarning")
def test_dataset_options_that_have_no_effect_say_so(folder, tmp_path):
    datasets.Dataset.from_dict({"text": ["w5"]}).save_to_disk(tmp_path / "data")
    command = [*arguments(folder, tmp_path / "s"), "--overwrite", "--max-rows", "1"]
    unused = ["--split", "train", "--dataset-config", "en", "--revision", "v1"]
    for corpus in (["--text", folder / "c.txt"], ["--dataset", tmp_path / "data"]):
        assert "no effect" not in run_cli(*command, *corpus).err
        outcome = run_cli(*command, *corpus, *unused)
        assert outcome.code == 0
        for flag in unused[::2]:
            assert f"{flag} has no effect" in outcome.err


def test_a_dataset_made_by_another_tokenizer_is_refused(folder, tmp_path):
    tiny_tokenizer(words=[*WORDS[:5], *WORDS[:4:-1]]).save_pretrained(tmp_path / "other")
    datasets.Dataset.from_dict({"input_ids": IDS}).save_to_disk(tmp_path / "data")
    record = {"tokenizer_name": str(tmp_path / "other")}
    (tmp_path / "data" / "sae_lens.json").write_text(json.dumps(record))
    outcome = run_cli(*arguments(folder, tmp_path / "s"), "--dataset", tmp_path / "data")
    assert outcome.code == 1
    assert "not the same token" in outcome.err


def test_mistakes_get_a_message(folder, tmp_path):
    tiny_gpt().save_pretrained(tmp_path / "bare")
    (tmp_path / "empty").mkdir()
    text = ["--text", folder / "c.txt"]
    for model, extra, message in [
        (folder / "model", [], "either --text FILE or --dataset NAME"),
        (folder / "model", ["--text", tmp_path / "no.txt"], "there is no file"),
        (folder / "model", [*text, "--dtype", "int8"], "not a floating-point type"),
        (folder / "model", [*text, "--batch-size", "0"], "--batch-size (0)"),
        (folder / "model", [*text, "--context", "99"], "--context (99)"),
        (tmp_path / "empty", text, "cannot load the model"),
        (tmp_path / "bare", text, "tokenizer"),
    ]:
        outcome = run_cli("harvest", model, "--hook", LAYER, "-o", tmp_path / "s", *extra)
        assert outcome.code == 1
        assert message in outcome.err
    assert not (tmp_path / "s").exists()


def test_a_models_own_code_is_not_run_unasked(folder, tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    outcome = run_cli(
        "harvest", tmp_path, "--hook", LAYER, "--text", folder / "c.txt", "-o", tmp_path / "s"
    )
    assert "--trust-remote-code" in outcome.err
    assert not (tmp_path / "ran").exists()


def test_a_wrong_model_type_names_its_own_flag(folder, tmp_path):
    corpus = ["--text", tmp_path / "a.txt"]
    corpus[1].write_text("w5")
    outcome = run_cli(*arguments(folder, tmp_path / "s"), *corpus, "--model-dtype=int8")
    assert "--model-dtype 'int8' is not" in outcome.err
