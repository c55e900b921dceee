"""Chats, their roles, and the fields that records bring with them."""

import datetime
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import actfeed
from actfeed._harvest import chats
from actfeed.errors import ActfeedWarning, InvalidArgumentError, StoreExistsError
from actfeed_storage.read.opening import open_store
from tests.client.harvest.support import (
    CHAT_WORDS,
    TEMPLATE,
    assert_forward_pass,
    by_sequence,
    chat,
    chat_tokenizer,
    harvest,
)
from tests.daemons import serve
from tests.tiny_models import BOS, PAD, read_store, tiny_tokenizer

CHAT = chat("user", " user w5 ", "assistant", "w6 w7\n", "tool", "w8")


def named(path, column):
    return [open_store(path).names[column][code] for code in read_store(path)[column]]


def words_of(path, role):
    pairs = zip(read_store(path)["token"], named(path, "role"), strict=True)
    return " ".join(CHAT_WORDS[token] for token, name in pairs if name == role)


def test_a_chat_has_its_templates_tokens_and_says_whose_each_is(tmp_path):
    path, tokenizer = tmp_path / "s", chat_tokenizer(frame="<s> $A </s>")
    store = harvest(path, [{"messages": CHAT}], tokenizer=tokenizer)
    assert store["token"].tolist() == tokenizer.apply_chat_template(CHAT, return_dict=False)
    assert_forward_pass(store)
    said = [words_of(path, role) for role in ("user", "assistant", "tool", "template")]
    assert said == ["user w5", "w6 w7", "w8", "<s> user </s> <s> assistant </s> <s> tool </s>"]
    options = {"arrays": "token", "batch_size": 2, "where": "role == 'assistant'"}
    with serve({"s": path}) as daemon, actfeed.Feed("s", server=daemon.address, **options) as feed:
        assert [sorted(batch.tolist()) for batch in feed] == [[6, 7]]


def test_sharegpt_parquet_and_lists_of_parts_give_the_same_rows(tmp_path):
    turns = chat("user", "w5 w6", "assistant", "w7")
    expected = harvest(tmp_path / "plain", [turns])
    sharegpt = [{"from": "human", "value": "w5 w6"}, {"from": "gpt", "value": "w7"}]
    parts = chat("user", [{"type": "text", "text": t} for t in ("w5 ", "w6")], "assistant", "w7")
    (tmp_path / "sharegpt.jsonl").write_text(json.dumps({"conversations": sharegpt}))
    (tmp_path / "parts.jsonl").write_text(json.dumps({"messages": parts}))
    pq.write_table(
        pa.table({"messages": [[{**turns[0], "name": "a"}, turns[1]]]}), tmp_path / "a.parquet"
    )
    (tmp_path / "string.jsonl").write_text(json.dumps({"messages": json.dumps(turns)}))
    for name in ("string.jsonl", "sharegpt.jsonl", "parts.jsonl", "a.parquet"):
        store = harvest(tmp_path / f"{name}.zarr", None, files=tmp_path / name)
        np.testing.assert_equal(store, expected)


def test_a_long_chat_goes_on_with_the_bos_that_its_model_expects(tmp_path):
    path, tokenizer = tmp_path / "s", chat_tokenizer(frame="<s> $A")
    store = harvest(path, [chat("user", "w5 w6 w7 w8"), "w9"], tokenizer=tokenizer, context=4)
    assert by_sequence(store, "token") == [[BOS, 47, 5, 6], [BOS, 7, 8, 2], [BOS, 9]]
    assert (words_of(path, "user"), words_of(path, "text")) == ("w5 w6 w7 w8", "<s> w9")


def test_words_that_a_template_adds_or_drops_are_not_a_speakers(tmp_path):
    template = "w9 w7 " + TEMPLATE.replace("m.content", "m.content.split('w10')[-1]")
    turns = chat("user", "w9", "assistant", "w5 w10 w7 w8")
    harvest(tmp_path / "s", [turns], tokenizer=chat_tokenizer(template))
    assert named(tmp_path / "s", "role") == [
        *["template"] * 4, "user", *["template"] * 3, "assistant", "assistant", "template"
    ]  # fmt: skip


THINKING = """{% for m in messages %}<|{{ m.role }}|>{% set parts = m.content.split('</think>') %}
{%- set thought = m.reasoning or parts[:-1] | join | replace('<think>', '') %}
{%- if loop.last %}<think>\n{{ thought | trim }}\n</think>\n{% endif %}{{ parts[-1] | trim }}
{%- endfor %}"""
EACH = "{%% for m in messages %%}[{{ m.role }}]%s{%% endfor %%}"


@pytest.mark.parametrize(
    ("template", "turns", "words"),
    [
        (THINKING, chat("a", "<think>x</think>y", "b", "<think>z</think> w"), ["y", "z", "w"]),
        (THINKING, [{"role": "a", "content": "y", "reasoning": "x"}], ["x", "y"]),
        (EACH % "{{ m.content | tojson }}", chat("tool", '{"a": 1}'), [r"{\"a\": 1}"]),
        (EACH % "{{ m.content }}", chat("a", " <think> x\n"), [" <think> x\n"]),
        (EACH % "{{ m.content.split('|')[0] }}", chat("a", "x y|z", "b", "w"), ["x y", "w"]),
        (EACH % "{{ m.content }}{{ m.content }}", chat("a", "x"), ["x", "x"]),
        (EACH % "{% for p in m.content %}{{ p.text }}{% endfor %}", chat("a", "x"), ["x"]),
        (EACH % "{{ '!' if m.content == 'x' }}{{ m.content }}", chat("a", "x", "b", "y"), [*"xy"]),
    ],
)
def test_words_are_found_however_a_template_writes_them(template, turns, words):
    text, spans = chats.ChatTemplate(chat_tokenizer(template)).render("chat", turns, None)
    assert [text[start:stop] for _, start, stop in spans] == words


def test_a_speaker_that_the_template_leaves_out_is_pointed_out(tmp_path):
    tokenizer = chat_tokenizer(TEMPLATE.replace("messages", "messages if m.role != 'tool'"))
    with pytest.warns(ActfeedWarning, match="leaves out what 'tool' says, first in document 0"):
        harvest(tmp_path / "s", [CHAT], tokenizer=tokenizer)


def test_tools_and_their_calls_reach_the_template_from_json_or_pandas(tmp_path):
    template = "{{ tools[0].name if tools }} {{ messages[0].tool_calls[0].name }} " + TEMPLATE
    turns = [{"role": "assistant", "content": "w7", "tool_calls": [{"name": "w6"}]}]
    records = [{"messages": turns, "tools": tools} for tools in ([{"name": "w5"}] * 2, None)]
    as_json = [{**record, "tools": json.dumps(record["tools"])} for record in records]
    for name, documents in enumerate([records, as_json, pa.Table.from_pylist(records).to_pandas()]):
        store = harvest(tmp_path / str(name), documents, tokenizer=chat_tokenizer(template))
        assert [ids[:2] for ids in by_sequence(store, "token")] == [[5, 6], [6, BOS]]


def test_a_template_that_writes_the_date_resumes_on_another_day(tmp_path, monkeypatch):
    class Date(datetime.date):
        @classmethod
        def today(cls):
            return cls(2030, 1, day)

    monkeypatch.setattr(chats.datetime, "date", Date)
    tokenizer = chat_tokenizer("w{{ strftime_now('%d') }} " + TEMPLATE)
    for day in (11, 12):
        store = harvest(tmp_path / "s", [chat("user", "w5")] * (day - 10), tokenizer=tokenizer)
    assert [ids[0] for ids in by_sequence(store, "token")] == [11, 11]


@pytest.mark.parametrize(
    ("documents", "tokenizer", "message"),
    [
        ([CHAT], tiny_tokenizer(), "document 0 is a chat, and the tokenizer has no chat template"),
        ([CHAT, [{"role": "user"}]], chat_tokenizer(), "document 1, message 1 is"),
        ([chat("user", [{"type": "image"}])], chat_tokenizer(), "a content that is text"),
        ([CHAT], chat_tokenizer("{{ raise_exception('no tools') }}"), r"document 0 \(no tools\)"),
        ([{"messages": CHAT, "tools": "f()"}], chat_tokenizer(), "the tools of document 0 are"),
        ([*[""] * 1023, "w5", CHAT], chat_tokenizer(), "document 1024 is a chat, but"),
    ],
)
def test_a_chat_that_cannot_be_read_is_named(tmp_path, documents, tokenizer, message):
    with pytest.raises(InvalidArgumentError, match=message):
        harvest(tmp_path / "s", documents, tokenizer=tokenizer)


def test_chats_may_follow_much_text_if_the_role_is_kept(tmp_path):
    harvest(tmp_path / "s", [*["w5"] * 1024, chat("user", "w6")], keep_field="role", pack=True)
    assert (words_of(tmp_path / "s", "text").count("w5"), words_of(tmp_path / "s", "user")) == (
        1024,
        "w6",
    )


def test_kept_fields_have_a_value_for_each_document(tmp_path):
    records = [
        {"text": "w5 w6", "id": 2**40, "score": 1, "ok": True, "meta": {"set": "wiki"}},
        {"text": "w7", "id": -1, "score": 0.1, "ok": False, "meta": None},
    ]
    fields = ["id", "score", "ok", "source=meta.set"]
    store = harvest(tmp_path / "s", records, keep_field=fields, pack=True)
    assert store["id"].tolist() == [2**40, 2**40, -1, -1]
    assert store["score"].tolist() == [1, 1, 0.1, 0.1]
    assert store["ok"].tolist() == [True, True, False, False]
    assert named(tmp_path / "s", "source") == ["wiki", "wiki", "", ""]
    records[0]["id"] = 3
    with pytest.raises(StoreExistsError, match="values of 'id' differ from row 0"):
        harvest(tmp_path / "s", records, keep_field=fields, pack=True)


def test_kept_fields_have_a_value_for_each_token_but_the_padding(tmp_path):
    records = [
        {"input_ids": [PAD, 5, 6], "attention_mask": [0, 1, 1], "n": [0, 1, 2], "tag": [*"xab"]},
        {"input_ids": [7, 8, 9, PAD], "n": [3, 4, 5, 0], "tag": [*"bcax"]},
    ]
    store = harvest(tmp_path / "s", records, keep_field=["n", "tag"], bos=True, context=3)
    assert by_sequence(store, "token") == [[BOS, 5, 6], [BOS, 7, 8], [BOS, 9]]
    assert by_sequence(store, "n") == [[-1, 1, 2], [-1, 3, 4], [-1, 5]]
    assert named(tmp_path / "s", "tag") == ["", "a", "b", "", "b", "c", "", "a"]


def test_a_tables_nulls_are_missing_values_and_a_batch_of_one_is_its_list(tmp_path):
    table = pd.DataFrame(
        {
            "input_ids": [[[5, 6]], [[7]]],
            "nan": [np.nan, "a"],
            "na": pd.array(["b", None], dtype="string"),
            "score": pd.array([None, 0.5], dtype="Float64"),
            "tag": [[["c", None]], [["d"]]],
        }
    )
    path, fields = tmp_path / "s", ["nan", "na", "score", "tag"]
    with pytest.raises(InvalidArgumentError, match=r"'score', row 0 holds NaN.*allow_nonfinite"):
        harvest(path, table, keep_field=fields)
    store = harvest(path, table, keep_field=fields, allow_nonfinite=True, overwrite=True)
    np.testing.assert_equal(store["score"], [np.nan, np.nan, 0.5])
    names = [named(path, field) for field in ("nan", "na", "tag")]
    assert names == [["", "", "a"], ["b", "b", ""], ["c", "", "d"]]


@pytest.mark.parametrize(
    ("values", "field", "message"),
    [
        ([1], "other", "has a field 'other'"),
        ([1], "doc=v", "two arrays would be named 'doc'"),
        ([1], ["a=v", "a=w"], "would both be named 'a'"),
        ([1], "a=", r"\[NAME=\]FIELD"),
        ([1, None], "v", "document 1 is missing"),
        ([1, "a"], "v", "document 1 is text"),
        ([[1, 2, 3]], "v", "3 values for 2 tokens"),
        ([{"a": 1}], "v", "name a part of it"),
        ([1 << 64], "v", "numbers of 64 bits"),
    ],
)
def test_a_field_that_cannot_be_kept_is_named(tmp_path, values, field, message):
    with pytest.raises(InvalidArgumentError, match=message):
        harvest(tmp_path / "s", [{"text": "w5 w6", "v": v} for v in values], keep_field=field)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_table_may_have_texts_chats_and_system_prompts(tmp_path, suffix):
    chats = [chat("user", "w6"), chat("system", "w7", "user", "w8"), chat("user", "w10")]
    table = pd.DataFrame(
        {
            "text": ["w5", None, None, None],
            "conversations": [None, *map(json.dumps, chats)],
            "system": ["w20", "w9", "w7", None],
        }
    )
    getattr(table, f"to_{suffix}")(file := tmp_path / f"corpus.{suffix}")
    harvest(tmp_path / "s", None, files=file)
    said = [words_of(tmp_path / "s", role) for role in ("text", "system", "user")]
    assert said == ["w5", "w9 w7", "w6 w8 w10"]


@pytest.mark.parametrize(("first", "added"), [(0.5, 0), (3, -1)])
def test_an_added_token_gets_the_value_for_its_columns_type(tmp_path, first, added):
    records = [{"input_ids": [5], "v": [value]} for value in (first, 2, True)]
    store = harvest(tmp_path / "s", records, keep_field="v", bos=True)
    assert store["v"].tolist() == [added, first, added, 2, added, 1]
