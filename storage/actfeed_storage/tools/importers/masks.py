"""The names under which records, samples and tensor files mark their padding."""

from collections.abc import Iterable

import numpy as np

from actfeed_storage.base.dtypes import Array

_MARKS_TOKENS = ("attention_mask", "attention_masks")
_MARKS_PADDING = ("key_padding_mask", "src_key_padding_mask")
# Libraries disagree on which value means padding in these, and some use them for the loss.
_UNCLEAR = ("attn_mask", "padding_mask", "pad_mask", "input_mask", "pixel_mask", "mask", "masks")
NAMES = (*_MARKS_TOKENS, *_MARKS_PADDING, *_UNCLEAR)


def mask_name(names: Iterable[str]) -> str | None:
    present = list(names)
    return next((n for n in NAMES if n in present), None)


def kept(name: str, mask: Array) -> Array | None:
    """True where there is no padding. None if the mask's name and values do not settle that."""
    if name in _MARKS_PADDING:
        return np.asarray(mask == 0)
    if name in _MARKS_TOKENS and np.isin(mask, (0, 1)).all():
        return mask.astype(bool)
    return None


def is_clear(name: str) -> bool:
    return name not in _UNCLEAR
