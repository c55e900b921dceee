"""Finds the padding of sequences whose source has no mask, or one that hides more than padding."""

import numpy as np

from actfeed_storage.base.dtypes import Array

_LEAST_RUN = 3


def unpadded(tokens: Array, pad_token: int, *, left: bool) -> Array:
    """False for the run of `pad_token` that ends a sequence and, with `left`, that starts it."""
    real = tokens != pad_token
    return _until_last(real) & _from_first(real) if left else _until_last(real)


def with_bos(kept: Array) -> Array:
    """The mask of padding alone, from one that hides every BOS too.

    A batch's longest sequence has no padding before it. So if no sequence starts with a kept
    token, each one has a BOS before its first.
    """
    started = _from_first(kept)
    if not kept[..., :1].any():
        started[..., :-1] = started[..., 1:].copy()
    mask: Array = started & _until_last(kept)
    return mask


def likely_padding(tokens: Array, kept: Array) -> set[tuple[int, bool]]:
    """Each id with which a sequence starts or ends several times over, and whether it starts."""
    found: set[tuple[int, bool]] = set()
    if tokens.shape[-1] > _LEAST_RUN:
        for left, edge in ((True, np.s_[..., :_LEAST_RUN]), (False, np.s_[..., -_LEAST_RUN:])):
            ids = tokens[edge]
            repeats = ((ids == ids[..., :1]) & kept[edge]).all(axis=-1)
            found.update((int(token), left) for token in np.unique(ids[repeats]))
    return found


def _from_first(mask: Array) -> Array:
    return np.logical_or.accumulate(mask, axis=-1)


def _until_last(mask: Array) -> Array:
    return _from_first(mask[..., ::-1])[..., ::-1]
