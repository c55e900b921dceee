"""Loading from Hugging Face, as a harvest and `text_around` both do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from actfeed_proto.errors import Error, NotFoundError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.base.extras import import_extra


def load_tokenizer(
    name: str, revision: str | None, trust_remote_code: bool = False, *, download: bool = True
) -> Any:
    transformers = import_extra("transformers", "harvest")
    with loading("tokenizer", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name,
            revision=revision,
            trust_remote_code=trust_remote_code,
            local_files_only=not download,
        )
    # Given a folder without tokenizer files, transformers 5 builds one that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise NotFoundError(f"{name!r} has no tokenizer; name one with {option('tokenizer=')}")
    return tokenizer


def origin(loaded: Any) -> str | None:
    """The hub name or the folder that a model or a tokenizer was loaded from."""
    name = str(getattr(loaded, "name_or_path", None) or "")
    return os.path.abspath(name) if os.path.isdir(name) else name or None


def disputed_ids(maker: Any, reader: Any) -> Ids:
    """The ids of `maker` that stand for another token, or for none, in `reader`."""
    known = reader.get_vocab()
    return np.array([n for word, n in maker.get_vocab().items() if known.get(word) != n], np.int64)


@contextmanager
def loading(kind: str, name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Each file has a parser, with errors of its own.
        # transformers names its own argument, which is a flag in a command.
        cause = str(error).replace("trust_remote_code=True", option("trust_remote_code=True"))
        raise NotFoundError(
            f"cannot load the {kind} {name!r}; give a Hugging Face name or a folder. {cause}"
        ) from error
