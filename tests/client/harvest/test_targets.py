"""`target_field=`, and sources of every kind when they are shared among ranks or dropped."""

import json

import numpy as np
import pytest
import torch

import actfeed
from actfeed._harvest import stream
from actfeed.errors import ActfeedWarning, InvalidArgumentError, StoreExistsError
from actfeed_storage.read.opening import open_store
from tests.client.harvest import other_models as other
from tests.client.harvest.support import by_sequence
from tests.daemons import serve
from tests.following import in_background
from tests.ranks import run_ranks
from tests.tiny_models import (
    EOS,
    as_text,
    assert_same_store,
    hooked,
    random_ids,
    read_store,
    tiny_gpt,
    tiny_tokenizer,
)

IDS = [ids[:14] for ids in random_ids(160)]
PAIRS = [
    {"text": a, "answer": b} for a, b in zip(as_text(IDS[::2]), as_text(IDS[1::2]), strict=True)
]
LAYER = "decoder.block.1"


def harvest(path, documents, model=None, **options):
    defaults = {"hooks": f"x={LAYER}", "tokenizer": tiny_tokenizer("$A </s>"), "batch_size": 4}
    options = {**defaults, "target_field": "answer", **options}
    actfeed.harvest(model or other.t5(), path, documents=documents, **options)
    return read_store(path)


def as_in_training(pairs, model=None, layer=LAYER, frame="$A </s>"):
    """The model itself makes its decoder's inputs from the labels."""
    model, tokenizer = model or other.t5(), tiny_tokenizer(frame)
    rows = []
    for pair in pairs:
        ids, labels = (
            tokenizer(pair[f], return_tensors="pt").input_ids for f in ("text", "answer")
        )
        rows.append(hooked(model, layer, input_ids=ids, labels=labels)[0])
    return torch.cat(rows)


@pytest.mark.parametrize(
    ("kind", "frame", "start"),
    [
        ("T5", "$A </s>", [0]),
        ("Bart", "<s> $A </s>", [2, 1]),
        ("MBart", "$A </s> <s>", [1]),
    ],
)
def test_a_decoder_reads_its_target_as_it_does_in_training(tmp_path, kind, frame, start):
    model, layer = other.t5(), LAYER
    if kind != "T5":
        sizes = {**other.SEQ2SEQ, **other.TOKENS, "d_model": 8, "init_std": 0.3}
        model = other.built(f"{kind}ForConditionalGeneration", **sizes)
        layer = "model.decoder.layers.1"
    options = {"hooks": f"x={layer}", "tokenizer": tiny_tokenizer(frame)}
    store = harvest(tmp_path / "s", PAIRS[:9], model, **options)
    np.testing.assert_allclose(
        store["x"], as_in_training(PAIRS[:9], model, layer, frame), atol=1e-4
    )
    assert by_sequence(store, "token")[0] == start + IDS[1] + [EOS] * (kind == "MBart")


def test_parts_of_a_field_and_padded_ids_give_the_rows_of_the_texts(tmp_path):
    expected = as_in_training(PAIRS[:3])
    lines = (json.dumps({"translation": {"en": p["text"], "de": p["answer"]}}) for p in PAIRS[:3])
    (tmp_path / "c.jsonl").write_text("\n".join(lines))
    fields = {"field": "translation.en", "target_field": "translation.de"}
    parts = harvest(tmp_path / "a", None, files=tmp_path / "c.jsonl", **fields)
    records = [
        {"input_ids": [*a, EOS, 9], "attention_mask": [*[1] * len(a), 1, 0], "answer": [*b, -100]}
        for a, b in zip(IDS[:6:2], IDS[1:6:2], strict=True)
    ]
    for store in (parts, harvest(tmp_path / "b", records, tokenizer=None)):
        np.testing.assert_allclose(store["x"], expected, atol=1e-4)


def test_a_long_source_is_cut_with_a_warning(tmp_path):
    with pytest.warns(ActfeedWarning, match="source of document 0 is longer than context"):
        store = harvest(tmp_path / "s", [{"text": "w5 w6 w7 w8", "answer": "w9"}], context=3)
    expected = as_in_training([{"text": "w5 w6", "answer": "w9"}])
    np.testing.assert_allclose(store["x"], expected, atol=1e-5)


def test_a_store_grows_and_takes_hooks_only_from_the_same_sources(tmp_path):
    harvest(tmp_path / "s", PAIRS[:6], max_rows=20)
    with pytest.raises(StoreExistsError, match="other documents"):
        harvest(tmp_path / "s", [{**PAIRS[0], "text": "w5"}, *PAIRS[1:6]])
    with pytest.raises(InvalidArgumentError, match="does not hold the sources"):
        actfeed.harvest(other.t5(), tmp_path / "s", hooks="y=decoder.block.0", add=True)
    harvest(tmp_path / "s", PAIRS[:6], hooks="y=decoder.block.0", add=True)
    store = harvest(tmp_path / "s", PAIRS[:6])
    for name, layer in (("x", LAYER), ("y", "decoder.block.0")):
        np.testing.assert_allclose(store[name], as_in_training(PAIRS[:6], layer=layer), atol=1e-4)


def test_whispers_decoder_reads_a_transcript(tmp_path):
    (model, processor), layer = other.whisper(), "model.decoder.layers.1"
    paths = other.save_sounds(tmp_path, [3000, 9000, 2 * other.RATE + 1])
    records = [{"clip": path, **pair} for path, pair in zip(paths, PAIRS, strict=False)]
    options = {"audio": "clip", "processor": processor, "hooks": f"x={layer}"}
    options["tokenizer"] = tiny_tokenizer("<s> $A </s>")
    store = harvest(tmp_path / "s", records[:2], model, **options)
    expected = []
    for n, samples in enumerate([3000, 9000]):
        inputs = processor(other.sound(n, samples), sampling_rate=other.RATE, return_tensors="pt")
        labels = torch.tensor([[*IDS[2 * n + 1], EOS]])
        expected.append(hooked(model, layer, **inputs, labels=labels)[0])
    np.testing.assert_allclose(store["x"], torch.cat(expected), atol=1e-5)
    with pytest.raises(InvalidArgumentError, match=r"2\.wav is .*longer than the 2 seconds"):
        harvest(tmp_path / "t", records, model, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_field": None}, "document .*name that with target_field"),
        ({"target_field": "reply"}, "no field 'reply'.*with target_field="),
        ({"hooks": "encoder.block.0"}, "harvest the encoder without it"),
        ({"hooks": "decoder.block.0.layer.1.EncDecAttention.k"}, "a vector for each token"),
        ({"model": tiny_gpt(), "hooks": "lm_head"}, "is for an encoder-decoder"),
    ],
)
def test_what_cannot_be_harvested_is_refused(tmp_path, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        harvest(tmp_path / "s", [{"text": "w5 w6", "answer": "w7"}] * 3, **options)


def _write(path, kind, keep=None):
    stream._GROUP_DOCUMENTS = 5
    model, options = (
        other.t5(),
        {"documents": PAIRS, "target_field": "answer", "hooks": f"x={LAYER}"},
    )
    if kind == "text":
        options["tokenizer"] = tiny_tokenizer("$A </s>")
    else:
        model, processor = other.dino(crop=False) if kind == "images" else other.whisper()
        hook = "x=encoder.layer.1" if kind == "images" else "x=model.encoder.layers.1"
        options = {kind: path.parent / kind, "processor": processor, "hooks": hook}
    sizes = {"batch_size": 3, "shard_rows": 16, "max_rows": 600}
    actfeed.harvest(model, path, keep=keep, shuffle_documents=1, **sizes, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "images", "audio"])
def test_ranks_give_the_rows_of_one_and_compute_dropped_ones_again(tmp_path, kind):
    other.save_pictures(tmp_path / "images", 50)
    other.save_sounds(tmp_path / "audio", [1000 + n**3 * 9 for n in range(20)])
    run_ranks(2, _write, tmp_path / "shared", kind)
    run_ranks(1, _write, tmp_path / "whole", kind)
    assert_same_store(tmp_path / "shared", tmp_path / "whole")
    with serve({name: tmp_path / name for name in ("live", "whole")}) as daemon:
        reading = {"server": daemon.address, "follow": True, "batch_size": 40, "span_rows": 48}
        with actfeed.Feed("whole", **reading) as feed:
            expected = [x.tolist() for x in feed.iter_steps(15)]
        harvesting = in_background(run_ranks, 2, _write, tmp_path / "live", kind, 9_000)
        with actfeed.Feed("live", **reading) as feed:
            assert [x.tolist() for x in feed.iter_steps(9)] == expected[:9]
            assert open_store(tmp_path / "live").manifest.dropped[0].stop > 80
            feed.seek(1)
            assert [x.tolist() for x in feed.iter_steps(14)] == expected[1:]
            harvesting.result(120)
