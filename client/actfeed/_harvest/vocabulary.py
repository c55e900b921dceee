"""Which tokenizer made a dataset's ids, and whether another gives them the same meaning."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.dtypes import Ids

RECORD = "sae_lens.json"
"""SAELens writes this file at the top of a dataset that it has tokenised."""


def recorded_tokenizer(record: Path) -> str | None:
    if not record.is_file():
        return None
    try:
        name = json.loads(record.read_bytes()).get("tokenizer_name")
    except (OSError, ValueError, AttributeError) as error:
        raise InvalidArgumentError(
            f"cannot read which tokenizer {record} names ({error}); mend or remove the file"
        ) from error
    return name if isinstance(name, str) and name else None


def tokenizer_beside(file: Path) -> str | None:
    """The record lies in the file's folder or, as on the hub, in the one above."""
    names = (recorded_tokenizer(folder / RECORD) for folder in file.absolute().parents[:2])
    return next(filter(None, names), None)


def disputed_ids(maker: Any, reader: Any) -> Ids:
    """The ids of `maker` that stand for another token, or for none, in `reader`."""
    known = reader.get_vocab()
    return np.array([n for word, n in maker.get_vocab().items() if known.get(word) != n], np.int64)
