"""`where=`, and every option for text together: resumed, shared among ranks, and under `keep`."""

import numpy as np
import pytest

import actfeed
from actfeed._harvest import stream
from actfeed._harvest.replay import with_mark
from actfeed.errors import ActfeedWarning, Error, MismatchError, StoreExistsError
from actfeed_storage.read.opening import open_store
from tests.client.harvest.support import assert_forward_pass, chat, chat_tokenizer, harvest
from tests.daemons import serve
from tests.following import in_background
from tests.ranks import run_ranks
from tests.support import run_cli
from tests.tiny_models import (
    LAYER,
    as_text,
    assert_same_store,
    random_ids,
    read_store,
    tiny_gpt,
    tiny_tokenizer,
)

TEXTS = as_text([[4 + token % 40 for token in ids] for ids in random_ids(90)])
RECORDS = [
    {"messages": chat("user", text, "assistant", TEXTS[-n]), "topic": f"t{n // 9}"}
    for n, text in enumerate(TEXTS)
]
UNFILTERED = {"pack": True, "shuffle_documents": 1, "keep_field": "topic", "batch_size": 4}
EVERY = {**UNFILTERED, "where": "role == 'assistant' and topic != 't3'", "shard_rows": 16}


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    monkeypatch.setattr(stream, "_GROUP_DOCUMENTS", 5)


def test_the_rows_that_pass_are_those_of_a_whole_harvest(tmp_path):
    whole = harvest(tmp_path / "whole", RECORDS, **UNFILTERED)
    assert_forward_pass(whole)
    assert (
        run_cli("convert", tmp_path / "whole", tmp_path / "copy", "--where", EVERY["where"]).code
        == 0
    )
    expected = read_store(tmp_path / "copy")
    for most in (101, None):
        store = harvest(tmp_path / "s", RECORDS, **EVERY, max_rows=most)
        assert store.keys() == expected.keys()
        assert 100 < len(store["x"]) < len(whole["x"]) / 2
        for name in store.keys() - {"ends"}:
            np.testing.assert_allclose(store[name], expected[name][:most], atol=1e-5, err_msg=name)


def test_a_split_by_hash_is_the_feeds_and_keeps_documents_whole(tmp_path):
    split = "hash(doc) < 0.3"
    held_out, training = (
        harvest(tmp_path / name, TEXTS, pack=True, where=where)["doc"]
        for name, where in (("a", split), ("b", f"not ({split})"))
    )
    assert sorted([*set(held_out), *set(training)]) == list(range(len(TEXTS)))
    harvest(tmp_path / "s", TEXTS, pack=True)
    options = {"arrays": "doc", "batch_size": len(held_out), "where": split}
    with (
        serve({"s": tmp_path / "s"}) as daemon,
        actfeed.Feed("s", server=daemon.address, **options) as feed,
    ):
        assert [sorted(batch.tolist()) for batch in feed] == [held_out.tolist()]


def test_text_never_joins_rows_of_two_sequences(tmp_path):
    harvest(tmp_path / "s", ["w5 w6 w7 w8 w9"], context=3, where="token in [5, 9]")
    excerpts = actfeed.text_around(tmp_path / "s", [0, 1], tokenizer=tiny_tokenizer())
    assert excerpts == [("", "w5", ""), ("", "w9", "")]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("norm < 3", "before the model runs"),
        ("position < median(position)", "known only once the rows are stored"),
        ("positon > 0", "positon"),
        ("position > 99", "no row has passed where"),
        ("role == 'asistant'", "no row has passed where.*asistant"),
    ],
)
def test_a_filter_that_cannot_choose_rows_is_refused(tmp_path, where, message):
    with pytest.raises(Error, match=message):
        harvest(tmp_path / "s", RECORDS[:3], where=where)


def test_a_name_that_no_document_has_is_pointed_out(tmp_path):
    with pytest.warns(ActfeedWarning, match="'usr'"):
        harvest(tmp_path / "s", RECORDS[:3], where="role != 'usr'")


def test_hooks_are_added_to_a_filtered_harvest_from_its_corpus(tmp_path):
    path, adding = tmp_path / "s", {"hooks": f"y={LAYER}", "add": True}
    options = {name: value for name, value in EVERY.items() if name != "shard_rows"}
    harvest(path, RECORDS, **EVERY, max_rows=150)
    with pytest.raises(Error, match="give that harvest's corpus and options again"):
        harvest(path, None, tokenizer=None, **adding)
    with pytest.raises(MismatchError, match="pack"):
        harvest(path, RECORDS, **{**options, "pack": False}, **adding)
    with pytest.raises(MismatchError, match="another corpus"):
        harvest(path, RECORDS[::-1], **options, **adding)
    store = harvest(path, RECORDS, **options, **adding)
    np.testing.assert_array_equal(store["x"], store["y"])


def stop_after(rows):
    def progress(done, total):
        if done >= rows:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("options", [EVERY, {**EVERY, "where": None}, {**EVERY, "pack": False}])
def test_a_resume_gives_the_rows_and_names_of_an_unbroken_run(tmp_path, options):
    records, path = RECORDS[:30], tmp_path / "s"
    rows = len(harvest(tmp_path / "whole", records, **options)["x"])
    for stop in (rows // 4, rows // 2, rows - 20):
        with pytest.raises(KeyboardInterrupt):
            harvest(path, records, **options, progress=stop_after(stop))
    with pytest.raises(StoreExistsError, match="shuffle_documents is 1 there and 2 here"):
        harvest(path, records, **{**options, "shuffle_documents": 2})
    harvest(path, records, **options)
    assert_same_store(path, tmp_path / "whole")
    assert open_store(path).names == open_store(tmp_path / "whole").names


def _on_a_rank(path):
    stream._GROUP_DOCUMENTS = 5
    with pytest.raises((KeyboardInterrupt, Error)):
        harvest(path, RECORDS, **EVERY, progress=stop_after(200))
    harvest(path, RECORDS, **EVERY)


@pytest.mark.slow
def test_ranks_give_the_rows_and_names_of_one(tmp_path):
    run_ranks(3, _on_a_rank, tmp_path / "s")
    harvest(tmp_path / "alone", RECORDS, **EVERY)
    assert_same_store(tmp_path / "s", tmp_path / "alone")
    assert open_store(tmp_path / "s").names == open_store(tmp_path / "alone").names


def _kept(path, options, once, keep=9_000):
    stream._GROUP_DOCUMENTS = 5
    documents = iter(RECORDS) if once else RECORDS
    actfeed.harvest(
        tiny_gpt(),
        path,
        hooks=f"x={LAYER}",
        documents=documents,
        tokenizer=chat_tokenizer(),
        keep=keep,
        max_rows=600,
        **options,
    )


@pytest.mark.parametrize(
    ("ranks", "options", "once"),
    [(2, EVERY, False), (1, EVERY, True), (1, {**EVERY, "where": None}, False)],
)
@pytest.mark.slow
def test_dropped_spans_are_computed_again(tmp_path, ranks, options, once):
    def start():
        work = (run_ranks, ranks, _kept) if ranks > 1 else (_kept,)
        return in_background(*work, live, options, once)

    def steps(feed, count):
        return [x.tolist() for x in feed.iter_steps(count)]

    live = tmp_path / "live"
    _kept(tmp_path / "whole", options, once, keep=None)
    with serve({"live": live, "whole": tmp_path / "whole"}) as daemon:
        reading = {"server": daemon.address, "follow": True, "batch_size": 40, "span_rows": 48}
        with actfeed.Feed("whole", **reading) as feed:
            expected = steps(feed, 15)
        harvesting = start()
        with actfeed.Feed("live", **reading) as feed:
            assert steps(feed, 9) == expected[:9]
            assert open_store(live).manifest.dropped[0].stop > 80
            feed.seek(1)
            assert steps(feed, 14) == expected[1:]
            harvesting.result(120)
            feed.seek(6)  # The harvest has ended, and is started again for these rows.
            rest = in_background(steps, feed, 9)
            while not rest.done():
                start().result(120)
            assert rest.result() == expected[6:]


def test_marks_stay_few_and_one_lies_near_any_row():
    marks = []
    for row in range(0, 10_000, 10):
        marks = with_mark(marks, stream.Start(row=row))
    rows = [0, *(stream.Start(*mark).row for mark in marks)]
    assert len(rows) < 30
    for row in range(0, 9_990, 7):
        assert row - max(each for each in rows if each <= row) <= 10_000 - row
