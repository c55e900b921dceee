"""What an import and a conversion both do when they are given several sources."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import Array

DOC = "doc"


class DocRange(NamedTuple):
    least: int
    most: int


def widened(known: DocRange | None, docs: Array) -> DocRange | None:
    if not docs.size:
        return known
    ends = [int(docs.min()), int(docs.max()), *(known or ())]
    return DocRange(min(ends), max(ends))


def doc_offsets(ranges: Iterable[DocRange | None]) -> Iterator[int]:
    """For each source, the least to add to its `doc` so that it passes the earlier sources'."""
    last: int | None = None
    for docs in ranges:
        offset = 0 if docs is None or last is None else max(0, last + 1 - docs.least)
        last = docs.most + offset if docs else last
        if max(offset, last or 0) > np.iinfo(np.int64).max:
            raise InvalidArgumentError(
                f"the sources' {DOC!r} values are too large to be kept distinct in int64; number "
                "the documents from 0, or leave that column out"
            )
        yield offset


def on_offsets(sources: Sequence[str], offsets: Sequence[int]) -> list[str]:
    raised = [f"by {by:,} in {source}" for source, by in zip(sources, offsets, strict=True) if by]
    more = f", and in {len(raised) - 3:,} more" * (len(raised) > 3)
    return [f"{DOC!r} is raised, to stay distinct, {', '.join(raised[:3])}{more}"] * bool(raised)


def refuse_repeats(sources: Iterable[str]) -> None:
    seen: set[str] = set()
    for source in sources:
        if source in seen:
            raise InvalidArgumentError(f"{source} is given twice; give each source once")
        seen.add(source)
