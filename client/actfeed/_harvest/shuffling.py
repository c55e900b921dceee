"""The order in which a harvest takes a corpus's documents."""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from actfeed._harvest.corpus import Corpus, Document
from actfeed._harvest.tokens import Numbered, length_of
from actfeed_proto.errors import StorageError
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.order.permutation import Permutation, derive_key

# How many documents are fetched at a time changes only the speed. Each fetch from files reads them
# all, so it takes more than the last: a short harvest needs little disk, and a long one few passes.
_INDEXED_FETCH, _FIRST_FETCH, _LARGEST_FETCH = 1024, 1 << 17, 1 << 22
_MEMORY_BYTES = 64 << 20

# These two fix a stream's order, so they can never change.
BUFFER_DOCUMENTS = 1 << 16
_BUFFER_LENGTH = 1 << 28


def permuted(corpus: Corpus, count: int, seed: int) -> Iterator[Numbered]:
    """All `count` documents, in an order of which every start is a fair sample."""
    order = Permutation(count, derive_key(seed))
    indexed = corpus.records.indexed
    start, size = 0, _INDEXED_FETCH if indexed else _FIRST_FETCH
    while start < count:
        yield from _fetched(corpus, order(np.arange(start, min(count, start + size))))
        start, size = start + size, size if indexed else min(4 * size, _LARGEST_FETCH)


def buffered(documents: Iterable[Document], seed: int) -> Iterator[Numbered]:
    """For a stream: each is drawn from those that have been read and not yet drawn."""
    buffer: list[Numbered] = []
    length, draws = 0, (derive_key(seed, draw) for draw in itertools.count())

    def draw() -> Numbered:
        place = next(draws) % len(buffer)
        buffer[place], buffer[-1] = buffer[-1], buffer[place]
        return buffer.pop()

    for number, document in enumerate(documents):
        buffer.append((number, document))
        length += length_of(document)
        while len(buffer) >= BUFFER_DOCUMENTS or length >= _BUFFER_LENGTH:
            yield (drawn := draw())
            length -= length_of(drawn[1])
    while buffer:
        yield draw()


def spool(file: IO[bytes], value: object) -> None:
    """Write a document to a temporary file."""
    try:
        file.write(pickle.dumps(value))
    except OSError as error:
        raise StorageError(
            f"cannot keep documents in {tempfile.gettempdir()} ({error}); "
            "set TMPDIR to a folder with more room"
        ) from error


def _fetched(corpus: Corpus, numbers: Ids) -> Iterator[Numbered]:
    """The corpus gives documents in its own order, so they wait in a temporary file."""
    ascending = np.argsort(numbers)
    offsets = np.empty(len(numbers), np.int64)
    with tempfile.SpooledTemporaryFile(_MEMORY_BYTES) as file:
        for place, document in zip(ascending, corpus.take(numbers[ascending]), strict=True):
            offsets[place] = file.tell()
            spool(file, document)
        for number, offset in zip(numbers, offsets, strict=True):
            file.seek(int(offset))
            yield int(number), pickle.load(file)
