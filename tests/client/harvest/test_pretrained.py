import numpy as np
import pytest
import torch
import transformers

import actfeed
from actfeed_storage.read.opening import open_store
from tests.tiny_models import hooked, read_store


def pretrained(loader, name):
    try:
        return loader.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot load {name}: {error}")


def test_distilgpt2_by_name(tmp_path):
    name, layer, path = "distilbert/distilgpt2", "transformer.h.2", tmp_path / "s"
    model = pretrained(transformers.AutoModelForCausalLM, name)
    text = "A naïve 鱻 test."
    rows = actfeed.harvest(name, path, hooks=layer, documents=[text], device="cpu")
    store = read_store(path)
    expected = hooked(model, layer, torch.from_numpy(store["token"]).long()[None])
    np.testing.assert_array_equal(store[layer], expected[0])
    provenance = open_store(path).provenance
    assert provenance["model"] == provenance["tokenizer"] == name
    assert len(provenance["revision"]) == 40
    # The rare character takes several tokens, and each of them shows all of it.
    excerpts = actfeed.text_around(path, range(rows), after=12)
    assert {"".join(excerpt) for excerpt in excerpts} == {text}
    assert sum("鱻" in excerpt.token for excerpt in excerpts) > 1
