"""A harvest tokenises as it goes, can grow, and computes dropped rows again."""

import itertools
import json

import numpy as np
import pytest
import torch
import torch.distributed as dist

import actfeed
from actfeed._harvest import stream
from actfeed.errors import Error, InvalidArgumentError, MismatchError, StoreExistsError
from actfeed_storage.read.opening import open_store
from tests.daemons import serve
from tests.following import bytes_on_disk, in_background
from tests.ranks import run_ranks
from tests.support import run_cli
from tests.tiny_models import (
    LAYER,
    as_text,
    assert_same_store,
    random_ids,
    read_store,
    save_tiny_gpt,
    tiny_gpt,
    tiny_tokenizer,
)

IDS = [ids * (1 + number % 3) for number, ids in enumerate(random_ids(90))]
TEXTS = as_text(IDS)
OPTIONS = {"hooks": f"x={LAYER}", "batch_size": 4, "shard_rows": 32}


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    monkeypatch.setattr(stream, "_GROUP_DOCUMENTS", 5)


class Counting:
    """A tokenizer that lists the texts that it is given."""

    def __init__(self):
        self.tokenizer, self.seen = tiny_tokenizer(), []

    def __call__(self, texts, **options):
        self.seen += [text for text in texts if text != "a"]
        return self.tokenizer(texts, **options)

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)


def harvest(path, documents=TEXTS, model=None, **options):
    options = {"tokenizer": tiny_tokenizer(), **OPTIONS, **options}
    return actfeed.harvest(model or tiny_gpt(), path, documents=documents, **options)


def stop_at(rows):
    def progress(done, total):
        if done >= rows:
            raise KeyboardInterrupt

    return progress


def test_an_endless_corpus_is_read_only_as_far_as_its_rows_are_written(tmp_path):
    read = []
    endless = (read.append(text) or text for text in itertools.cycle(TEXTS))
    with pytest.raises(KeyboardInterrupt):
        harvest(tmp_path / "s", endless, progress=stop_at(1))
    assert len(read) <= 10
    assert harvest(tmp_path / "s", itertools.cycle(TEXTS), max_rows=3000) == 3000


def test_a_resume_tokenises_only_from_the_last_stored_batch(tmp_path):
    harvest(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        harvest(tmp_path / "s", progress=stop_at(1000))
    last_document = read_store(tmp_path / "s")["doc"][-1]
    harvest(tmp_path / "s", tokenizer=(tokenizer := Counting()))
    assert_same_store(tmp_path / "s", tmp_path / "whole")
    assert last_document > 40
    assert tokenizer.seen == TEXTS[-len(tokenizer.seen) :]
    assert len(tokenizer.seen) <= len(TEXTS) - last_document + 4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"documents": ["w5", *TEXTS[1:]]}, "tokens"),
        ({"documents": [" ".join(TEXTS[0].split()[::-1]), *TEXTS[1:]]}, "other documents"),
        ({"documents": TEXTS[:20]}, "has only"),
        ({"bos": True}, "tokens differ"),
        ({"max_rows": 100}, "max_rows is only 100"),
    ],
)
def test_a_resume_refuses_another_start_of_the_corpus(tmp_path, change, named):
    with pytest.raises(KeyboardInterrupt):
        harvest(tmp_path / "s", progress=stop_at(1000))
    with pytest.raises(StoreExistsError, match=named):
        harvest(tmp_path / "s", **change)


def test_a_bad_document_keeps_the_rows_before_it_and_can_be_mended(tmp_path):
    with pytest.raises(InvalidArgumentError, match="document 70 has token id 99"):
        harvest(tmp_path / "s", [*IDS[:70], [99], *IDS[71:]])
    assert open_store(tmp_path / "s").rows > 900
    harvest(tmp_path / "s", IDS)
    harvest(tmp_path / "whole", IDS)
    assert_same_store(tmp_path / "s", tmp_path / "whole")
    for name, bad in (("ids", [99]), ("record", {"other": 1})):
        assert harvest(tmp_path / name, [IDS[0], bad], max_rows=1) == 1


def _on_a_rank(folder):
    stream._GROUP_DOCUMENTS = 5
    harvest(folder / "s", tokenizer=(tokenizer := Counting()), max_rows=701)
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(tokenizer.seen))
    harvest(folder / "s")
    actfeed.harvest(tiny_gpt(), folder / "s", hooks="y=transformer.h.0", add=True)
    with pytest.raises(MismatchError, match="reads other documents"):
        harvest(folder / "apart", TEXTS[dist.get_rank() :])


@pytest.mark.slow
def test_ranks_tokenise_each_document_once_and_give_the_rows_of_one(tmp_path):
    run_ranks(3, _on_a_rank, tmp_path)
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    assert all(seen)
    assert sorted(itertools.chain(*seen)) == sorted(TEXTS[: sum(map(len, seen))])
    harvest(tmp_path / "alone", max_rows=701)
    harvest(tmp_path / "alone")
    actfeed.harvest(tiny_gpt(), tmp_path / "alone", hooks="y=transformer.h.0", add=True)
    assert_same_store(tmp_path / "s", tmp_path / "alone")


def assert_same_rows(path, other):
    """A batch that was short at first may have rounded differently."""
    ours, theirs = read_store(path), read_store(other)
    for name in ours.keys() & theirs.keys() - {"ends"}:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5, err_msg=name)
    return ours, theirs


def test_a_finished_harvest_grows_and_its_saved_states_give_the_same_batches(tmp_path):
    path = tmp_path / "s"
    assert harvest(path, TEXTS[:50], max_rows=301) == 301
    with serve({"s": path}) as daemon:
        options = {"server": daemon.address, "unit": "items", "batch_size": 4}
        with actfeed.Feed("s", **options) as feed:
            state, expected = feed.state_dict(), [batch.feats.tolist() for batch in feed]
        assert 301 < harvest(path, TEXTS[:50]) < harvest(path) == harvest(tmp_path / "whole")
        with actfeed.Feed("s", **options) as feed:
            feed.load_state_dict(state)
            assert [batch.feats.tolist() for batch in feed] == expected
    ours, theirs = assert_same_rows(path, tmp_path / "whole")
    assert ours["ends"].tolist() == sorted([*theirs["ends"], 301])
    assert run_cli("verify", path).code == 0


def test_samples_grow_and_take_new_hooks(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 8))
    samples, options = torch.rand(30, 5, 4), {"batch_size": 4, "shard_rows": 16}
    actfeed.harvest(model, tmp_path / "whole", hooks=["a=0", "b=1"], samples=samples, **options)
    actfeed.harvest(
        model, tmp_path / "s", hooks="a=0", samples=samples[:20], max_rows=33, **options
    )
    with pytest.raises(StoreExistsError, match="samples differ"):
        actfeed.harvest(model, tmp_path / "s", hooks="a=0", samples=samples + 1, **options)
    actfeed.harvest(model, tmp_path / "s", hooks="b=1", samples=samples, add=True)
    assert actfeed.harvest(model, tmp_path / "s", hooks="a=0", samples=samples, **options) == 150
    assert "b_norm" in assert_same_rows(tmp_path / "s", tmp_path / "whole")[0]


@pytest.mark.parametrize("kind", ["documents", "samples"])
def test_a_stopped_harvest_can_be_finished_as_it_stands(tmp_path, kind):
    model = torch.nn.Sequential(torch.nn.Embedding(50, 4))
    options = {"hooks": "x=0", "shard_rows": 16, kind: torch.arange(50).view(10, 5)}
    with pytest.raises(KeyboardInterrupt):
        actfeed.harvest(model, tmp_path / "s", progress=stop_at(32), **options)
    rows = open_store(tmp_path / "s").rows
    assert actfeed.harvest(model, tmp_path / "s", max_rows=rows, **options) == rows < 50
    assert read_store(tmp_path / "s")["ends"].tolist() == [*range(5, rows, 5), rows]


class Averaging(torch.nn.Module):
    """Each row depends on the later tokens too."""

    def __init__(self):
        super().__init__()
        self.embedding, self.out = torch.nn.Embedding(50, 4), torch.nn.Identity()

    def forward(self, input_ids, attention_mask=None):
        rows = self.embedding(input_ids)
        return self.out(rows + rows.mean(1, keepdim=True))


def test_an_added_hook_sees_all_of_a_sequence_that_was_cut(tmp_path):
    model, ids = Averaging(), torch.arange(30).view(6, 5)
    actfeed.harvest(model, tmp_path / "s", hooks="x=out", documents=ids, max_rows=13)
    actfeed.harvest(model, tmp_path / "s", hooks="y=out", add=True)
    np.testing.assert_array_equal(*(read_store(tmp_path / "s")[name] for name in "xy"))


def test_growth_keeps_an_empty_sample_at_the_old_end(tmp_path):
    masks = torch.arange(5) < torch.tensor([4, 3, 0, 5, 2])[:, None]
    samples = [{"input_ids": torch.arange(5), "attention_mask": mask} for mask in masks]
    model = Averaging()
    for most in (7, None):
        actfeed.harvest(model, tmp_path / "s", hooks="x=out", samples=samples, max_rows=most)
    assert read_store(tmp_path / "s")["ends"].tolist() == [4, 7, 7, 12, 14]


def test_an_added_hook_must_have_the_stored_rows_of_each_sample(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2, 2), torch.nn.Conv2d(4, 4, 2, 2))
    options = {"samples": torch.rand(12, 3, 8, 8), "feature_axis": 1}
    actfeed.harvest(model, tmp_path / "s", hooks="late=1", **options)
    with pytest.raises(MismatchError, match="other rows for each sample"):
        actfeed.harvest(model, tmp_path / "s", hooks="early=0", add=True, **options)
    with pytest.raises(InvalidArgumentError, match="feature_axis 1"):
        actfeed.harvest(
            model, tmp_path / "s", hooks="y=1", add=True, **{**options, "feature_axis": -1}
        )


def test_a_writer_that_died_on_a_finished_harvest_can_open_it_again(tmp_path):
    harvest(tmp_path / "s", max_rows=20)
    rows = {
        name: values[:2] for name, values in read_store(tmp_path / "s").items() if name != "ends"
    }
    writer = actfeed.Writer(tmp_path / "s", "a")
    writer.append(rows, lengths=[2])
    writer._appender._release()  # As `kill -9` does, this commits nothing.
    with actfeed.Writer(tmp_path / "s", "a") as writer:
        assert writer.num_rows == 20


def test_the_layout_does_not_depend_on_how_many_documents_the_ranks_read_at_once(
    tmp_path, monkeypatch
):
    def shard_rows(name, ranks):
        def fill(self, group):
            group.extend(itertools.islice(self._documents, 5 * ranks))
            self.ended = len(group) < 5 * ranks

        monkeypatch.setattr(stream.TokenStream, "_fill", fill)
        harvest(tmp_path / name, iter(IDS[:12]), shard_rows=None)
        return open_store(tmp_path / name).manifest.shard_rows

    assert shard_rows("one", 1) == shard_rows("four", 4)


def test_added_hooks_disturb_no_feed_and_grow_with_the_rest(tmp_path):
    path, model = tmp_path / "s", save_tiny_gpt(tmp_path / "model")
    harvest(path, model=model, max_rows=301)
    harvest(path, model=model, max_rows=700)
    with serve({"s": path}) as daemon:
        with actfeed.Feed("s", server=daemon.address, batch_size=50, prefetch=0) as feed:
            state, expected = feed.state_dict(), [x.tolist() for x in feed]
            feed.seek(0)
            served = [x.tolist() for x in feed.iter_steps(3)]
            for _ in range(2):
                outcome = run_cli(
                    "harvest", model, "--hook", "y=transformer.h.0", "--add", "-o", path
                )
                assert (outcome.code, "700 rows" in outcome.out) == (0, True)
            assert served + [x.tolist() for x in feed] == expected
        with actfeed.Feed("s", server=daemon.address, batch_size=50) as feed:
            feed.load_state_dict(state)
            assert [x.tolist() for x in feed] == expected
    assert json.loads(run_cli("info", path, "--json").out)["arrays"][-2]["mean_norm"] > 0
    harvest(path, model=model)
    harvest(tmp_path / "whole", hooks=[f"x={LAYER}", "y=transformer.h.0"])
    assert {"y", "y_norm"} < assert_same_rows(path, tmp_path / "whole")[0].keys()


def test_hooks_are_added_all_at_once_or_not_at_all(tmp_path):
    path = tmp_path / "s"
    harvest(path)
    before = sorted(path.rglob("*")), (path / "zarr.json").read_text()
    for model, options, error, named in [
        (tiny_gpt(), {"progress": stop_at(500)}, KeyboardInterrupt, None),
        (tiny_gpt(1), {}, MismatchError, "other weights"),
        (tiny_gpt(), {"hooks": "x=transformer.h.0"}, StoreExistsError, "already has an array 'x'"),
        (tiny_gpt(), {"dtype": "float16"}, InvalidArgumentError, "dtype"),
    ]:
        with pytest.raises(error, match=named):
            actfeed.harvest(model, path, **{"hooks": "y*=transformer.h.*", **options}, add=True)
        assert (sorted(path.rglob("*")), (path / "zarr.json").read_text()) == before
    actfeed.add_column(path, "score", np.zeros(open_store(path).rows))
    with pytest.raises(Error, match="no values for 'score'"):
        harvest(path, TEXTS * 2)
    assert open_store(path).finished


def _kept(path):
    stream._GROUP_DOCUMENTS = 5
    harvest(path, shard_rows=16, keep=12_000, max_rows=1000)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_a_harvest_computes_dropped_spans_again(tmp_path, ranks):
    def start():
        return (
            in_background(run_ranks, ranks, _kept, live)
            if ranks > 1
            else in_background(_kept, live)
        )

    def steps(feed, count):
        for x in feed.iter_steps(count):
            assert bytes_on_disk(live) <= 12_000
            yield x.tolist()

    live = tmp_path / "live"
    harvest(tmp_path / "whole", shard_rows=16, max_rows=1000)
    with serve({"live": live, "whole": tmp_path / "whole"}) as daemon:
        options = {"server": daemon.address, "follow": True, "batch_size": 50, "span_rows": 64}
        options.update(where="position > 0", normalize="standardize")
        with actfeed.Feed("whole", **options) as feed:
            expected = [x.tolist() for x in feed.iter_steps(len(feed) - 1)]
        harvesting = start()
        with actfeed.Feed("live", **options) as feed:
            assert list(steps(feed, 5)) == expected[:5]
            state = feed.state_dict()
            assert list(steps(feed, 9)) == expected[5:14]
        columns = {file: file.stat().st_ino for file in live.glob("norm/c/?")}
        assert open_store(live).manifest.dropped[0].stop > 5 * 64
        with actfeed.Feed("live", **options) as feed:
            feed.load_state_dict(state)
            assert list(steps(feed, len(expected) - 5)) == expected[5:]
            harvesting.result(60)
            feed.seek(11)  # The harvest has ended, and is started again for these rows.
            rest = in_background(list, steps(feed, len(expected) - 11))
            while not rest.done():
                start().result(60)
            assert rest.result() == expected[11:]
    assert run_cli("verify", live).code == 0
    assert columns == {file: file.stat().st_ino for file in live.glob("norm/c/?")} != {}
