"""Rows like a model's, and what the format's formula says that they become when quantised."""

import numpy as np

import actfeed
from actfeed_storage.read.opening import open_store

LAYOUT = {"chunk_rows": 16, "shard_rows": 1024}


def activations(rows, shape=(70,), dtype="float16", seed=0):
    """Dimensions differ in mean and spread, and every hundredth row is 300 times as large."""
    random = np.random.default_rng(seed)
    mean, spread = random.normal(0, 5, shape), random.uniform(0.5, 2, shape)
    values = random.normal(mean, spread, (rows, *shape))
    values[::100] *= 300
    return values.astype(dtype)


def served(rows, bits, centre_rows=4096):
    """It shares no code with the product."""
    flat = rows.reshape(len(rows), -1).astype(np.float32)
    first = np.sort(flat[:centre_rows], axis=0)
    centre, values = first[(len(first) - 1) // 2], []
    for start in range(0, flat.shape[1], 32):
        own = centre[start : start + 32]
        gaps = flat[:, start : start + 32] - own
        least = np.abs(gaps).max(1, keepdims=True) / np.float32(2 ** (bits - 1) - 1)
        fraction, exponent = np.frexp(np.maximum(least, np.float32(2.0**-100)))
        scale = np.ldexp(np.ceil(fraction * 256) / 256, exponent)
        values.append(own + scale * (np.rint(gaps * (1 / scale)) + 0))
    return np.concatenate(values, axis=1).astype(rows.dtype).reshape(rows.shape)


def write(path, arrays, bits, mode="x", lengths=None, **options):
    with actfeed.Writer(path, mode, quantize=bits, **{**LAYOUT, **options}) as writer:
        writer.append(arrays, lengths=lengths)
    return path


def read(path, name="x"):
    store = open_store(path)
    return store.reader(name).read_rows(0, store.rows)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()
