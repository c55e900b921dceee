"""Opens a Hugging Face dataset by its name or folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from actfeed._core.arguments import no_effect
from actfeed._harvest.vocabulary import RECORD, recorded_tokenizer
from actfeed_proto.errors import NotFoundError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.extras import import_extra


class Dataset(NamedTuple):
    records: Any
    made_by: str | None
    local: bool = True
    """It is on disk, so it has an end even if it is streamed."""


def open_dataset(name: str, config: str | None, split: str | None) -> Dataset:
    """One split of a folder that `save_to_disk` wrote, or of a dataset streamed by name."""
    datasets = import_extra("datasets", "datasets")
    wanted = "train" if split is None else split
    try:
        if not any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json")):
            streamed = datasets.load_dataset(name, config, split=wanted, streaming=True)
            return Dataset(streamed, _tokenizer_of(name), os.path.exists(name))
        dataset = datasets.load_from_disk(name)
    except (OSError, ValueError, RuntimeError) as error:
        raise NotFoundError(f"cannot load the dataset {name!r}: {error}") from error
    if config is not None:
        no_effect("dataset_config", f"{name} is a saved dataset, which has no configurations")
    if isinstance(dataset, Mapping):
        if wanted not in dataset:
            raise NotFoundError(
                f"{name} has no split {wanted!r}; it has {listing(dataset)}; "
                f"name one with {option('split=')}"
            )
        dataset = dataset[wanted]
    elif split is not None:
        no_effect("split", f"{name} was saved as a single split")
    return Dataset(dataset, _tokenizer_of(name))


def _tokenizer_of(dataset: str) -> str | None:
    if os.path.exists(dataset):
        return recorded_tokenizer(Path(dataset, RECORD))
    hub = import_extra("huggingface_hub", "datasets")
    errors = import_extra("huggingface_hub.errors", "datasets")
    try:
        return recorded_tokenizer(Path(hub.hf_hub_download(dataset, RECORD, repo_type="dataset")))
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
        return None
