import itertools

import pytest
import torch
from torch.utils.data import DataLoader

import actfeed
from tests.following import LAYOUT, append
from tests.frameworks.recipe import Spy
from tests.support import ids_of

L = pytest.importorskip("lightning.pytorch")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:lightning")]


def fit(train, held_out=None, *, saves=None, resume=None, package=L, **options):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.sae = Spy()

        def training_step(self, batch):
            return self.sae(batch["x"])

        def validation_step(self, batch):
            self.sae(batch["x"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    module, quiet = Module(), {"enable_progress_bar": False, "enable_model_summary": False}
    saving = {"callbacks": saves, "enable_checkpointing": bool(saves)}
    trainer = package.Trainer(accelerator="cpu", logger=False, **quiet, **saving, **options)
    trainer.fit(module, train, held_out, ckpt_path=resume)
    return module.sae


def every_step(folder, package=L):
    return package.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


@pytest.mark.parametrize("validates", [False, True])
def test_a_checkpoint_from_any_step_resumes_exactly(open_feed, tmp_path, validates):
    def feeds():
        return open_feed(batch_size=220), open_feed() if validates else None

    plain = open_feed(batch_size=220)
    expected = ids_of(itertools.chain(plain, plain, plain))
    unbroken = fit(*feeds(), saves=every_step(tmp_path), max_epochs=3)
    assert unbroken.trained == expected
    for step in range(1, 15):
        resumed = fit(*feeds(), resume=tmp_path / f"step={step}.ckpt", max_epochs=3)
        assert resumed.trained == expected[step:], step
        assert resumed.weight == unbroken.weight


def test_a_checkpoint_from_the_end_of_an_epoch_resumes_exactly(open_feed, tmp_path):
    plain, saves = open_feed(), L.callbacks.ModelCheckpoint(tmp_path, "end")
    assert fit(open_feed(), saves=saves, max_epochs=1).trained == ids_of(plain)
    resumed = fit(open_feed(), resume=tmp_path / "end.ckpt", max_epochs=3)
    assert resumed.trained == ids_of(plain) + ids_of(plain)
    with pytest.raises(ValueError, match="return the feed itself"):
        fit(DataLoader(open_feed(), batch_size=None), resume=tmp_path / "end.ckpt", max_epochs=3)


def test_a_feed_that_is_opened_for_each_epoch_does_not_repeat_the_first(open_feed):
    def trained(feed_for):
        class Data(L.LightningDataModule):
            def train_dataloader(self):
                return feed_for(self.trainer.current_epoch)

        return fit(Data(), max_epochs=2, reload_dataloaders_every_n_epochs=1).trained

    def sought(epoch):
        (feed := open_feed()).seek(epoch=epoch)
        return feed

    with pytest.raises(ValueError, match="repeat the batches of epoch 0"):
        trained(lambda _: open_feed())
    plain, kept = open_feed(), open_feed()
    assert trained(sought) == trained(lambda _: kept) == ids_of(plain) + ids_of(plain)
    reseeded = ids_of(open_feed(seed=0)) + ids_of(open_feed(seed=1))
    assert trained(lambda epoch: open_feed(seed=epoch)) == reseeded


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_the_sanity_check_takes_no_rows_from_validation(open_feed, workers):
    held_out = open_feed(shuffle=False)
    if workers is not None:
        held_out = DataLoader(held_out, batch_size=None, num_workers=workers)
    whole = ids_of(open_feed(shuffle=False))
    assert fit(open_feed(), held_out, max_epochs=2).validated == whole[:2] + whole + whole


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("workers", [0, 1])
def test_resuming_without_the_feeds_state_stops_with_the_remedy(open_feed, tmp_path, name, workers):
    def run(feed, **options):
        loader = DataLoader(feed, batch_size=None, num_workers=workers)
        return fit(loader, package=package, **options).trained

    package = pytest.importorskip(name)
    first = run(open_feed(), saves=every_step(tmp_path, package), max_steps=3)
    feed, resuming = open_feed(), {"resume": tmp_path / "step=3.ckpt", "max_steps": 8}
    with pytest.raises(ValueError, match=r"return the feed itself.*feed.seek\(step\)"):
        run(feed, **resuming)
    feed.seek(3)
    assert first + run(feed, **resuming) == ids_of(open_feed().iter_steps(8))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_stateful_loader_with_workers_resumes(open_feed, tmp_path, method):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def loader():
        return stateful(open_feed(), batch_size=None, num_workers=2, multiprocessing_context=method)

    first = fit(loader(), saves=every_step(tmp_path), max_steps=3).trained
    rest = fit(loader(), resume=tmp_path / "step=3.ckpt", max_epochs=1).trained
    assert first + rest == ids_of(open_feed())


def test_a_follower_resumes_though_it_is_read_ahead(tmp_path):
    def follower():
        options = {"arrays": ["x", "row_id"], "batch_size": 20, "span_rows": 64}
        return actfeed.Feed(tmp_path / "live.zarr", follow=True, **options)

    with actfeed.Writer(tmp_path / "live.zarr", **LAYOUT) as writer:
        append(writer, 640)
        writer.commit()
        with follower() as plain, follower() as first, follower() as second:
            trained = fit(first, saves=every_step(tmp_path), max_steps=4).trained
            trained += fit(second, resume=tmp_path / "step=4.ckpt", max_steps=9).trained
            assert trained == ids_of(plain.iter_steps(9))
