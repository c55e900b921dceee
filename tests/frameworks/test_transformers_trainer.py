import contextlib

import pytest

from tests.frameworks.recipe import Spy, StoppedError, recipe
from tests.support import ids_of

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


@pytest.fixture
def start(open_feed, tmp_path):
    """Makes a trainer from the recipe's classes, and gives its spy too."""

    def made(steps=None, *, plain=False, saves_feed=True, held_out=None, **options):
        feed, sae = open_feed(arrays=["x"], batch_size=200), Spy(steps)
        names = {"sae": sae, "feed": feed}
        exec(recipe("FeedTrainer").partition("\nargs =")[0], names)
        options = {"use_cpu": True, "save_steps": 1, "disable_tqdm": True, **options}
        args = transformers.TrainingArguments(tmp_path, **options)
        kind = transformers.Trainer if plain else names["FeedTrainer"]
        callbacks = [names["FeedState"]()] * saves_feed
        data = {"train_dataset": feed, "eval_dataset": held_out}
        return kind(names["Model"](), args, callbacks=callbacks, **data), sae

    return made


@pytest.mark.parametrize("added", [False, True])
def test_a_plain_trainer_stops_with_the_remedy(start, open_feed, added):
    trainer, sae = start(plain=True, max_steps=3)
    if added:
        trainer.train_dataset += open_feed(arrays=["x"], batch_size=200)
    with pytest.raises(ValueError, match="return the feed itself from get_train_dataloader"):
        trainer.train()
    assert sae.trained == []


@pytest.mark.parametrize(
    ("accumulation", "batches_done"), [(1, range(1, 15)), (2, [2, 4, 5, 7, 9, 10, 12, 14])]
)
def test_every_checkpoint_resumes_exactly(start, open_feed, tmp_path, accumulation, batches_done):
    expected = ids_of(open_feed(batch_size=200).iter_steps(15))
    options = {"num_train_epochs": 3, "gradient_accumulation_steps": accumulation}
    trainer, unbroken = start(**options)
    trainer.train()
    assert unbroken.trained == expected
    for step, done in enumerate(batches_done, 1):
        trainer, sae = start(**options, save_strategy="no")
        trainer.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
        assert sae.trained == expected[done:], step
        assert sae.weight == unbroken.weight


def test_resuming_without_the_feeds_state_is_refused(start):
    with contextlib.suppress(StoppedError):
        start(7, saves_feed=False, max_steps=20)[0].train()
    trainer, sae = start(saves_feed=False, max_steps=20)
    with pytest.raises(ValueError, match=r"has resumed.*save it with a callback"):
        trainer.train(resume_from_checkpoint=True)
    assert sae.trained == []


def test_each_evaluation_is_whole(start, open_feed):
    held_out = open_feed(arrays=["x"], restart=True, drop_last=True)
    trainer, sae = start(held_out=held_out, max_steps=4, eval_strategy="steps", eval_steps=2)
    trainer.train()
    assert sae.validated == ids_of(open_feed(drop_last=True)) * 2
    assert sum("eval_loss" in entry for entry in trainer.state.log_history) == 2


def test_a_resumed_run_may_evaluate_on_a_new_feed(start, open_feed):
    start(max_steps=2)[0].train()
    held_out = open_feed(arrays=["x"], drop_last=True)
    trainer, sae = start(held_out=held_out, max_steps=3, eval_strategy="steps", eval_steps=1)
    trainer.train(resume_from_checkpoint=True)
    assert sae.validated == ids_of(open_feed(drop_last=True))
