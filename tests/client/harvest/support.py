"""What the tests of a harvest's options for text share."""

import numpy as np
import torch

import actfeed
from tests.tiny_models import LAYER, WORDS, hooked, read_store, tiny_gpt, tiny_tokenizer

# The roles are words of the vocabulary, so that a message can say them too.
CHAT_WORDS = [*WORDS[:46], "system", "user", "assistant", "tool"]
TEMPLATE = "{% for m in messages %}<s> {{ m.role }} {{ m.content | trim }} </s> {% endfor %}"


def chat_tokenizer(template=TEMPLATE, frame="$A"):
    return tiny_tokenizer(frame, words=CHAT_WORDS, chat_template=template)


def chat(*turns):
    """From roles and contents in turn."""
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return [{"role": role, "content": content} for role, content in pairs]


def harvest(path, documents, model=None, **options):
    """The arrays of the store."""
    options = {"hooks": f"x={LAYER}", "tokenizer": chat_tokenizer(), **options}
    actfeed.harvest(model or tiny_gpt(), path, documents=documents, **options)
    return read_store(path)


def by_sequence(store, name):
    return [part.tolist() for part in np.split(store[name], store["ends"][:-1])]


def assert_forward_pass(store, model=None, layer=LAYER, array="x", atol=1e-5):
    """Each stored sequence has the values that the model gives it alone."""
    model = model or tiny_gpt()
    expected = [hooked(model, layer, torch.tensor([ids]))[0] for ids in by_sequence(store, "token")]
    np.testing.assert_allclose(store[array], torch.cat(expected), atol=atol)
