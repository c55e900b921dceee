import numpy as np
import pytest

import actfeed
from actfeed_proto.errors import ActfeedWarning
from tests.tiny_models import BOS, EOS, PAD, as_text, random_ids, tiny_tokenizer

IDS = random_ids(7)


def test_columns_describe_each_row(harvested):
    store = harvested(documents=["w5 w6", " ", "w7 <s> w8"], tokenizer=tiny_tokenizer("<s> $A"))
    assert store["token"].tolist() == [BOS, 5, 6, BOS, 7, BOS, 8]
    assert store["doc"].tolist() == [0, 0, 0, 2, 2, 2, 2]
    assert store["position"].tolist() == [0, 1, 2, 0, 1, 2, 3]
    assert np.flatnonzero(store["special"]).tolist() == [0, 3, 5]
    assert store["ends"].tolist() == [3, 7]


def test_a_long_document_is_split_and_each_part_is_framed(harvested):
    tokenizer = tiny_tokenizer("<s> $A </s>", model_max_length=5)
    store = harvested(documents=as_text([range(5, 12)]), tokenizer=tokenizer)
    parts = [part.tolist() for part in np.split(store["token"], store["ends"][:-1])]
    assert parts == [[BOS, 5, 6, 7, EOS], [BOS, 8, 9, 10, EOS], [BOS, 11, EOS]]
    assert not store["doc"].any()


@pytest.mark.parametrize("template", ["$A", "<s> $A"])
@pytest.mark.parametrize("document", ["w5 w6 w7", [5, 6, 7], [BOS, 5, 6, 7]])
def test_bos_starts_every_sequence_once(harvested, template, document):
    store = harvested(documents=[document], tokenizer=tiny_tokenizer(template), bos=True, context=3)
    assert store["token"].tolist() == [BOS, 5, 6, BOS, 7]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_never_stored(harvested, side):
    expected = harvested(documents=IDS)
    assert expected["token"].tolist() == [token for ids in IDS for token in ids]
    tokenizer = tiny_tokenizer(padding_side=side)
    padded = tokenizer(as_text(IDS), padding=True, return_tensors="pt")
    assert (padded.input_ids == PAD).any()
    for documents in (as_text(IDS), padded, padded.input_ids):
        np.testing.assert_equal(harvested(documents=documents, tokenizer=tokenizer), expected)


def test_padding_that_is_also_the_end_token_needs_a_mask(harvested):
    tokenizer, ids = tiny_tokenizer(), [5, EOS, EOS, EOS]
    tokenizer.pad_token = tokenizer.eos_token
    record = {"input_ids": ids, "attention_mask": [1, 1, 0, 0]}
    assert harvested(documents=[record], tokenizer=tokenizer)["token"].tolist() == [5, EOS]
    with pytest.warns(ActfeedWarning, match="attention_mask"):
        assert harvested(documents=[ids], tokenizer=tokenizer)["token"].tolist() == ids


def test_max_rows_ends_an_endless_corpus_exactly(harvested):
    store = harvested(documents=iter(lambda: "w5 w6 w7", None), max_rows=7)
    assert store["token"].tolist() == [5, 6, 7, 5, 6, 7, 5]
    assert store["ends"].tolist() == [3, 6, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"documents": [[5], [50]]}, "document 1 has token id 50"),
        ({"documents": [[5, -100]]}, "token id -100"),
        ({"documents": [[1.5]]}, "neither text nor a list of token ids"),
        ({"documents": [{"input_ids": [5, 6], "attention_mask": [1]}]}, "as many zeros and ones"),
        ({"documents": ["", []]}, "holds no tokens"),
        ({"documents": "corpus.txt"}, "files="),
        ({"documents": ["w5"], "tokenizer": None}, "no tokenizer"),
        ({"documents": ["w5"], "context": 17}, "the model's 16 positions"),
        ({"documents": ["w5"], "context": 1, "bos": True}, "leaves no room"),
    ],
)
def test_bad_documents_are_refused_before_a_store_is_made(harvested, tmp_path, options, message):
    with pytest.raises(actfeed.Error, match=message):
        harvested(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("template", "bos"), [("$A", True), ("<s> $A", False), ("<s> $A", True)])
@pytest.mark.parametrize("text", ["<s> w5 w6 w7", "w5 w6 <s> w7"])
def test_text_that_has_a_bos_gets_no_second(harvested, template, bos, text):
    store = harvested(documents=[text], tokenizer=tiny_tokenizer(template), bos=bos, context=3)
    assert store["token"].tolist() == [BOS, 5, 6, BOS, 7]


def test_text_that_is_already_framed_is_framed_once(harvested):
    documents = ["<s> w5 w6 </s>", "w7 </s> w8", "<s>"]
    store = harvested(documents=documents, tokenizer=tiny_tokenizer("<s> $A </s>"), context=4)
    parts = [part.tolist() for part in np.split(store["token"], store["ends"][:-1])]
    assert parts == [[BOS, 5, 6, EOS], [BOS, 7, EOS], [BOS, 8, EOS], [BOS, EOS]]


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("attention_masks", [1, 1, 0, 0]),
        ("src_key_padding_mask", [False, False, True, True]),
        ("key_padding_mask", [0, 0, -np.inf, -np.inf]),
        ("padding_mask", [1, 1, 0, 0]),
        ("padding_mask", [0, 0, 1, 1]),
        ("mask", [True, True, False, False]),
    ],
)
def test_masks_under_other_names_remove_padding(harvested, name, mask):
    store = harvested(documents=[{"input_ids": [5, EOS, EOS, EOS], name: mask}])
    assert store["token"].tolist() == [5, EOS]


def test_a_mask_of_the_loss_removes_nothing(harvested):
    with pytest.warns(ActfeedWarning, match="'mask' that does not single out the padding"):
        store = harvested(documents=[{"input_ids": [5, 6, 7], "mask": [0, 0, 1]}])
    assert store["token"].tolist() == [5, 6, 7]


def test_a_tokenizer_need_not_list_its_added_tokens(harvested):
    class LikeMistrals:
        all_special_ids = (BOS,)

        def __call__(self, texts, **options):
            return tiny_tokenizer()(texts, **options)

        def added_tokens_decoder(self):
            raise NotImplementedError

    store = harvested(documents=["<s> w5"], tokenizer=LikeMistrals())
    assert store["special"].tolist() == [True, False]
