"""What the kernels' property tests share."""

import numpy as np
import pytest

native = pytest.importorskip(
    "actfeed_storage.kernels._native", reason="needs the C kernels, which were not compiled"
)


def noise(seed, rows, width, *, offset=0, gap=0):
    """Random rows that start `offset` bytes off alignment and lie `gap` bytes apart.

    They end where their memory does, so that a sanitizer sees any byte read or written beyond.
    """
    size = max(0, rows * (width + gap) - gap)
    memory = np.random.default_rng(seed).integers(0, 256, offset + size, np.uint8)
    return np.lib.stride_tricks.as_strided(memory[offset:], (rows, width), (width + gap, 1))
