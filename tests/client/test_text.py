import numpy as np
import pytest
import torch
import zarr

import actfeed
from actfeed_proto.errors import ActfeedWarning
from tests.daemons import serve
from tests.support import run_cli
from tests.tiny_models import LAYER, WORDS, save_tiny_gpt, tiny_tokenizer


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    documents = ["w5 w6 w7 w8 w9", "w10 w11"]
    actfeed.harvest(
        save_tiny_gpt(folder / "model"), folder / "s", hooks=LAYER, documents=documents, context=3
    )
    return folder / "s"


def test_excerpts_stop_where_the_models_view_did(store):
    assert actfeed.text_around(store, torch.tensor([3, 5, 0, 6]), before=2, after=2) == [
        ("", "w8", " w9"),
        ("", "w10", " w11"),
        ("", "w5", " w6 w7"),
        ("w10", " w11", ""),
    ]
    assert actfeed.text_around(store, []) == []


def test_a_store_of_bare_tokens_needs_a_tokenizer(tmp_path):
    with actfeed.Writer(tmp_path / "s") as writer:
        writer.append({"token": np.arange(5, 10)})
    with pytest.raises(actfeed.Error, match="pass tokenizer="):
        actfeed.text_around(tmp_path / "s", [3])
    excerpts = actfeed.text_around(tmp_path / "s", [3], tokenizer=tiny_tokenizer())
    assert excerpts == [("w5 w6 w7", " w8", " w9")]


def test_a_feed_gives_the_text_of_rows_that_it_does_not_select(store):
    with (
        serve({"acts": store}) as daemon,
        actfeed.Feed("acts", server=daemon.address, subset=[3], batch_size=1) as feed,
    ):
        assert actfeed.text_around(feed, range(7)) == actfeed.text_around(store, range(7))


@pytest.mark.parametrize("ids", [[7], [-1], [0.5]])
def test_ids_that_are_not_rows_are_refused(store, ids):
    with pytest.raises(actfeed.Error, match="row_ids"):
        actfeed.text_around(store, ids)


def test_a_filtered_copy_shows_no_text_across_a_gap(store, tmp_path):
    assert run_cli("convert", store, tmp_path / "s", "--where", "row_id != 1").code == 0
    assert actfeed.text_around(tmp_path / "s", [0, 1]) == [("", "w5", ""), ("", "w7", "")]
    # These two rows have one `doc` and positions 0 and 1, but are from different sequences.
    assert run_cli("convert", store, tmp_path / "t", "--where", "row_id in [0, 4]").code == 0
    assert actfeed.text_around(tmp_path / "t", [0, 1]) == [("", "w5", ""), ("", "w9", "")]


def test_position_shows_where_a_writer_left_rows_out(tmp_path):
    with actfeed.Writer(tmp_path / "s") as writer:
        writer.append({"token": [5, 6, 8, 9, 10], "position": np.uint8([0, 1, 3, 4, 0])})
    excerpts = actfeed.text_around(tmp_path / "s", [1, 2], tokenizer=tiny_tokenizer())
    assert excerpts == [("w5", " w6", ""), ("", "w8", " w9")]


@pytest.mark.parametrize(
    "conversions",
    [
        ["--shuffle"],
        ["--shuffle", "--where=row_id>0"],
        ["--where=row_id!=1", "--where=row_id<5"],
        ["--where=row_id!=1", "--array=token"],
    ],
)
def test_a_copy_that_cannot_tell_its_neighbours_is_refused(store, tmp_path, conversions):
    for number, option in enumerate(conversions):
        assert run_cli("convert", store, tmp_path / str(number), option).code == 0
        store = tmp_path / str(number)
    with serve({"acts": store}) as daemon:
        feed = actfeed.Feed("acts", server=daemon.address, arrays="token", batch_size=1)
        with feed:
            for source in (store, feed):
                with pytest.raises(actfeed.Error, match=r"call text_around on .* 'source_row'"):
                    actfeed.text_around(source, [0])


def test_a_feed_of_a_view_keeps_to_each_sequence(tmp_path):
    group = zarr.create_group(tmp_path / "s")
    group.create_array("acts", data=np.ones((2, 3, 4), "f4"))
    group.create_array("token", data=np.arange(5, 11).reshape(2, 3))
    with (
        serve({"acts": tmp_path / "s"}) as daemon,
        actfeed.Feed("acts", server=daemon.address, arrays="acts[*]", batch_size=1) as feed,
    ):
        excerpts = actfeed.text_around(feed, [2, 3], tokenizer=tiny_tokenizer())
    assert excerpts == [("w5 w6", " w7", ""), ("", "w8", " w9 w10")]
    with pytest.raises(actfeed.Error, match=r"feed of a \[\*\] view"):
        actfeed.text_around(tmp_path / "s", [0], tokenizer=tiny_tokenizer())


def test_mixtures_and_aligned_stores_give_each_rows_text(store, tmp_path):
    with actfeed.Writer(
        tmp_path / "other", provenance={"tokenizer": str(store.parent / "model")}
    ) as writer:
        writer.append({"token": np.arange(20, 27, dtype=np.int32)})
    with serve({"a": store, "b": tmp_path / "other"}) as daemon:
        options = {"server": daemon.address, "batch_size": 4, "arrays": ["token", "row_id"]}
        with actfeed.Mixture(["a", "b"], weights=[1, 1], **options) as mixture:
            tokens = next(iter(mixture))["token"]
            excerpts = actfeed.text_around(mixture, mixture.row_ids(0))
            assert [excerpt.token.strip() for excerpt in excerpts] == [WORDS[t] for t in tokens]
            with pytest.raises(actfeed.Error, match="source_id"):
                actfeed.text_around(mixture, [0, 1])
        with actfeed.Aligned({"x": "a", "y": "a"}, **options) as aligned:
            assert actfeed.text_around(aligned, [3, 5]) == actfeed.text_around(store, [3, 5])
        with (
            actfeed.Aligned({"x": "a", "y": "b"}, match=None, **options) as aligned,
            pytest.raises(actfeed.Error, match="different tokens"),
        ):
            actfeed.text_around(aligned, [3])


def test_a_tokenizer_that_disagrees_with_the_stores_is_noted(store):
    assert actfeed.text_around(store, [0], tokenizer=tiny_tokenizer())[0].token == "w5"
    with pytest.warns(ActfeedWarning, match="reads them differently"):
        actfeed.text_around(store, [0], tokenizer=tiny_tokenizer(words=[*WORDS[:5], *WORDS[:4:-1]]))


def test_a_shuffled_copy_still_gives_each_rows_own_token(store, tmp_path):
    assert run_cli("convert", store, tmp_path / "s", "--shuffle").code == 0
    excerpts = actfeed.text_around(tmp_path / "s", range(7), before=0, after=0)
    assert sorted(excerpts) == sorted(actfeed.text_around(store, range(7), before=0, after=0))
