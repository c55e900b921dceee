"""Small random models, a corpus for them, and a plain forward hook to compare a harvest with."""

import random

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from actfeed_storage.read.opening import open_store

PAD, BOS, EOS, UNK = range(4)
WORDS = ["<pad>", "<s>", "</s>", "<unk>", "café", *(f"w{n}" for n in range(5, 50))]
CONTEXT = 16
LAYER = "transformer.h.1"


def tiny_tokenizer(template="$A", words=WORDS, **options):
    """Reads the word `w7` as token 7."""
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    roles = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), WORDS, strict=False))
    return PreTrainedTokenizerFast(tokenizer_object=core, **roles, **options)


def tiny_gpt(seed=0):
    torch.manual_seed(seed)
    sizes = {"n_positions": CONTEXT, "n_embd": 8, "n_layer": 3, "n_head": 2}
    special = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    return GPT2LMHeadModel(GPT2Config(vocab_size=len(WORDS), **sizes, **special)).eval()


def save_tiny_gpt(folder):
    tiny_gpt().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def random_ids(count):
    """Documents of unequal lengths, each of which fits the context."""
    draw = random.Random(0)
    return [draw.choices(range(4, len(WORDS)), k=draw.randint(1, CONTEXT)) for _ in range(count)]


def as_text(documents):
    return [" ".join(WORDS[token] for token in ids) for ids in documents]


def hooked(model, module, *args, side="output", **kwargs):
    """What an ordinary hook sees in a whole forward pass."""
    seen = []

    def keep(_, inputs, output):
        value = inputs if side == "input" else output
        seen.append((value[0] if isinstance(value, tuple) else value).clone())

    with model.get_submodule(module).register_forward_hook(keep), torch.no_grad():
        model(*args, **kwargs)
    return seen[0]


def read_store(path):
    """Every array of a store, and its item boundaries under "ends"."""
    store = open_store(path)
    arrays = {name: store.reader(name).read_rows(0, store.rows) for name in store.arrays}
    return {**arrays, "ends": store.item_ends(store.items)}


def assert_same_store(path, other):
    np.testing.assert_equal(read_store(path), read_store(other))
