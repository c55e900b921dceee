"""Reads many chunks of open files, and says which of them arrived intact."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np

from actfeed_storage.base.dtypes import Bytes, Ids
from actfeed_storage.kernels.reference.checks import check_indices

_CHECKSUM_BYTES, _MOST_TAG_BYTES, _MOST_TAIL_BYTES = 4, 28, 4096
_SECTOR = 512


class Chunks(NamedTuple):
    """Some chunks of one file: where each lies, the buffer that it fills, and its tag's bytes."""

    offsets: Ids
    buffers: Sequence[Bytes]
    tags: Bytes


def read_chunks(
    files: Sequence[tuple[int, int, Chunks]], tail_bytes: int, queue: int, /
) -> tuple[bytes, float]:
    """A byte for each chunk, which is 1 if it arrived intact; and the seconds spent checking.

    A file is a descriptor, another with `O_DIRECT` or else -1, and its chunks. The second is used
    for chunks that lie on sectors. If there are `tail_bytes`, so many follow each chunk, and they
    must start with its crc32c and then its tag. A read that fails is not repeated or explained.

    `queue` is 0 or from `new_queue`, and serves one call at a time. If the queue itself fails, it
    is gone, none of its reads is still running, and the error is a `BrokenPipeError`.
    """
    if not 0 <= tail_bytes <= _MOST_TAIL_BYTES:
        raise ValueError(f"a tail has at most {_MOST_TAIL_BYTES} bytes")
    tag_room = min(_MOST_TAG_BYTES, tail_bytes - _CHECKSUM_BYTES) if tail_bytes else 0
    for *_, (offsets, buffers, tags) in files:
        check_indices(offsets, 1 << 62)
        if not len(offsets) == len(buffers) == len(tags) or tags.shape[1] > tag_room:
            raise ValueError("each chunk needs an offset, a buffer and a tag that fits")
    tail = np.empty(tail_bytes + _SECTOR, np.uint8)
    tail = tail[-tail.ctypes.data % _SECTOR :][:tail_bytes]
    good, seconds = [], 0.0
    for buffered, direct, (offsets, buffers, tags) in files:
        for offset, buffer, tag in zip(offsets.tolist(), buffers, tags, strict=True):
            edges = buffer.ctypes.data | len(buffer) | offset | tail_bytes
            descriptor = buffered if direct < 0 or edges % _SECTOR else direct
            try:
                count = os.preadv(descriptor, [buffer.data, tail.data], offset)
            except OSError:
                count = -1
            began = time.perf_counter()
            good.append(count == len(buffer) + tail_bytes and _is_intact(buffer, tail, tag))
            seconds += time.perf_counter() - began
    return bytes(good), seconds


def new_queue() -> int:
    """A queue through which direct reads run together, or 0 if there is none to be had."""
    return 0


def _is_intact(chunk: Bytes, tail: Bytes, tag: Bytes) -> bool:
    return not len(tail) or tail.tobytes().startswith(
        google_crc32c.value(chunk).to_bytes(_CHECKSUM_BYTES, "little") + tag.tobytes()
    )
