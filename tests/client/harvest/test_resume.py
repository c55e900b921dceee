import pytest

import actfeed
from actfeed_proto.errors import Error
from actfeed_storage.read.opening import open_store
from tests.tiny_models import LAYER, assert_same_store, random_ids, read_store, tiny_gpt

IDS = random_ids(40)
OPTIONS = {"documents": IDS, "hooks": LAYER, "batch_size": 4, "shard_rows": 32}


def count_passes(model, interrupt_at=None):
    """Counts whole batches, and not the smaller trial passes."""
    passes = []

    def count(_, inputs):
        if len(inputs[0]) == OPTIONS["batch_size"]:
            passes.append(1)
            if len(passes) == interrupt_at:
                raise KeyboardInterrupt

    model.register_forward_pre_hook(count)
    return passes


@pytest.mark.parametrize("interrupt_at", [1, 5, 10])
def test_an_interrupted_harvest_resumes_to_the_same_store(model, tmp_path, interrupt_at):
    rows = actfeed.harvest(model, tmp_path / "whole", **OPTIONS)
    passes = count_passes(model, interrupt_at)
    with pytest.raises(KeyboardInterrupt):
        actfeed.harvest(model, tmp_path / "broken", **OPTIONS)
    assert actfeed.harvest(model, tmp_path / "broken", **OPTIONS) == rows
    assert_same_store(tmp_path / "broken", tmp_path / "whole")
    # Ten batches, the interrupted one, the one in flight, and those of one unfinished shard.
    assert len(passes) <= 14


def test_a_finished_harvest_is_not_run_again(model, tmp_path):
    rows = actfeed.harvest(model, tmp_path / "s", **OPTIONS)
    passes = count_passes(model)
    assert actfeed.harvest(model, tmp_path / "s", **OPTIONS) == rows
    assert not passes


@pytest.mark.parametrize(
    ("seed", "change", "named"),
    [
        (1, {}, "weights"),
        (0, {"hooks": f"{LAYER}={LAYER}:input"}, "hooks"),
        (0, {"batch_size": 5}, "batch_size"),
        (0, {"documents": [ids[::-1] for ids in IDS]}, "tokens"),
        (0, {"dtype": "float16"}, "dtype"),
    ],
)
def test_another_harvest_replaces_a_store_only_when_asked(model, tmp_path, seed, change, named):
    path = tmp_path / "s"
    actfeed.harvest(model, path, **OPTIONS)
    before, identity = read_store(path)[LAYER], open_store(path).identity(1)
    with pytest.raises(Error, match=named):
        actfeed.harvest(tiny_gpt(seed), path, **{**OPTIONS, **change})
    assert (read_store(path)[LAYER] == before).all()
    actfeed.harvest(tiny_gpt(seed), path, **{**OPTIONS, **change}, overwrite=True)
    assert open_store(path).identity(1) != identity
