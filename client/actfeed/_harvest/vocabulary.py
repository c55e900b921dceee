"""Which tokenizer made a dataset's ids."""

import json
from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError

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
