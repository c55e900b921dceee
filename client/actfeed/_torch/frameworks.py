"""What the program that iterates over a feed is about to do with its batches.

A DataLoader, Accelerate, Lightning and transformers' Trainer tell a dataset nothing of how they
will stack, split, read ahead or resume it, and each can lose rows without an error. So a feed looks
for them on the call stack, once a pass. None of them is imported. A release that renames what is
read here goes unrecognised, which `tests/frameworks` shows.
"""

import inspect
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import ChainDataset, default_collate

from actfeed_proto.errors import InvalidArgumentError

_FETCHER = "torch.utils.data._utils.fetch"
_ACCELERATE = "accelerate.data_loader"
_TRAINER = "transformers.trainer"
_LIGHTNING = ("lightning.pytorch.loops", "pytorch_lightning.loops")
_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"

WITHOUT_PREPARE = (
    "iterate over the feed itself, with no DataLoader and no prepare(), and save it with "
    "accelerator.register_for_checkpointing(feed)"
)

_first_epochs: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()
"""For each of Lightning's fit loops, the epoch in which it first trained on each fingerprint."""


def require_batches_intact(feed: Any) -> None:
    """Refuse a loader that would stack the feed's batches, or split a rank's slice again."""
    prepared = _accelerate_loader()
    if prepared is not None and any(_locals(_TRAINER)) and _yields(_given(prepared), feed):
        raise InvalidArgumentError(
            "transformers.Trainer takes each of the feed's batches for one row, and splits them "
            "over the ranks again; return the feed itself from get_train_dataloader and "
            "get_eval_dataloader, as in docs/frameworks.md"
        )
    if prepared is not None and feed.world_size > 1 and _accelerate_processes() > 1:
        raise InvalidArgumentError(
            f"the feed already gives each of {feed.world_size} ranks its slice, and Accelerate "
            f"would split that again, so rows would be lost; {WITHOUT_PREPARE}"
        )
    for fetcher in _objects(_FETCHER):
        stacks = fetcher.auto_collation and fetcher.collate_fn is default_collate
        if stacks and _yields(fetcher.dataset, feed):
            raise InvalidArgumentError(
                "the DataLoader would stack the feed's batches as if each were one row; give it "
                "batch_size=None, and give the size of a batch to the feed"
            )


def missed_state(feed: Any) -> Any:
    """For a feed that has never moved: its state, if the run has resumed and left that unloaded.

    Lightning does so when it counts epochs and resumes from the end of one. A run that has resumed
    with no state for the feed is refused.
    """
    if any(getattr(loader, "next_iter_state", None) for loader in _objects(_TORCHDATA)):
        return None  # Its workers are about to load their states.
    resumed = any(each.get("resume_from_checkpoint") for each in _locals(_TRAINER, "_run_epoch"))
    if resumed and any(_locals(_TRAINER, "get_batch_samples")):
        raise _replay_error("transformers.Trainer", "save it with a callback")
    for package in _LIGHTNING:
        loop = next(_objects(f"{package}.fit_loop"), None)
        fetcher = next(_objects(f"{package}.fetchers"), None)
        if fetcher and getattr(loop, "is_resuming", False) and not lightning_evaluates():
            saved = (
                each for each in fetcher.combined_loader.flattened if hasattr(each, "state_dict")
            )
            states = getattr(loop, "_combined_loader_states_to_load", ())
            for loader, state in zip(saved, states, strict=False):
                if loader is feed:
                    return state
            raise _replay_error("Lightning", "return the feed itself from train_dataloader")
    return None


def refuse_reopened(fingerprint: str, *, untouched: bool) -> None:
    """Lightning can call `train_dataloader` for every epoch, and a new feed starts at step 0."""
    for package in _LIGHTNING:
        loop = next(_objects(f"{package}.fit_loop"), None)
        if loop and any(_locals(f"{package}.fetchers")) and not lightning_evaluates():
            epoch = loop.trainer.current_epoch
            first = _first_epochs.setdefault(loop, {}).setdefault(fingerprint, epoch)
            if untouched and first < epoch:
                raise InvalidArgumentError(
                    f"the feed was opened again for Lightning's epoch {epoch}, and would repeat "
                    f"the batches of epoch {first}; open it once, in setup, and return that feed "
                    "from train_dataloader, or call feed.seek(epoch=self.current_epoch)"
                )


def lightning_evaluates() -> bool:
    """Lightning takes each pass for a whole one, though its sanity check leaves one unfinished."""
    return any(any(_locals(f"{package}.evaluation_loop")) for package in _LIGHTNING)


def reads_one_ahead(feed: Any) -> bool:
    """Whether the caller asks for each batch before it trains on the one before."""
    if (prepared := _accelerate_loader()) is not None:
        # A stateful loader saves the feed's state before it reads ahead.
        plain = not getattr(prepared, "use_stateful_dataloader", False)
        return plain and _given(prepared) is feed and _accelerate_processes() == 1
    # Lightning reads ahead to find the end of a feed that has no length: a follower.
    return any(
        getattr(fetcher, "prefetch_batches", 0) == 1
        and fetcher.length is None
        and any(loader is feed for loader in fetcher.combined_loader.flattened)
        for package in _LIGHTNING
        for fetcher in _objects(f"{package}.fetchers")
    )


def reads_far_ahead(feed: Any) -> bool:
    """Whether Accelerate holds back batches, and the feed cannot tell how many."""
    if (prepared := _accelerate_loader()) is None:
        return False
    stateful = getattr(prepared, "use_stateful_dataloader", False)
    return _accelerate_processes() > 1 or not (stateful or _given(prepared) is feed)


def _replay_error(framework: str, remedy: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{framework} has resumed from a checkpoint, but no state was loaded into the feed, which "
        f"would serve its first rows again; {remedy}, as in docs/frameworks.md, so that "
        "checkpoints hold its state. To carry on from this one, call feed.seek(step) first"
    )


def _accelerate_loader() -> Any:
    return next((each for each in _objects(_ACCELERATE) if hasattr(each, "base_dataloader")), None)


def _accelerate_processes() -> int:
    return int(sys.modules["accelerate"].PartialState().num_processes)


def _given(prepared: Any) -> Any:
    """Without `dispatch_batches`, Accelerate puts a dataset of its own around the user's."""
    dataset = prepared.dataset
    return dataset.dataset if type(dataset).__module__ == _ACCELERATE else dataset


def _yields(dataset: Any, feed: Any) -> bool:
    """Whether its elements are the feed's batches, as those of `feed + other` are too."""
    # A chain may hold a generator of datasets, which a look would use up.
    if type(dataset) is ChainDataset and isinstance(dataset.datasets, Sequence):
        return any(_yields(each, feed) for each in dataset.datasets)
    return dataset is feed


def _objects(module: str) -> Iterator[Any]:
    return (each["self"] for each in _locals(module) if "self" in each)


def _locals(module: str, function: str | None = None) -> Iterator[dict[str, Any]]:
    """The variables of each running call in `module`, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == module and function in (None, frame.f_code.co_name):
            yield frame.f_locals
