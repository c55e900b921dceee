"""What every format is reduced to: file sets in order, each with tensors over the same tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import DTYPES, Array, Ids
from actfeed_storage.tools.importers import masks as known_masks
from actfeed_storage.tools.importers.axes import begins, fits, in_doubt, lead_axes
from actfeed_storage.tools.importers.bits import LIKELY_TYPES, holds_bits, viewed
from actfeed_storage.tools.importers.deferred import Deferred, Tensor, layer_of, whole
from actfeed_storage.tools.importers.files import Entries, Unusable, by_name
from actfeed_storage.tools.importers.padding import unpadded

TOKEN = "token"
TOKEN_NAMES = (TOKEN, "tokens", "token_ids", "input_ids")
PADDING_MASK = "attention_mask"
MASK = "mask"
MASK_NAMES = (PADDING_MASK, MASK)
SEQUENCES = "the sequences' lengths"
"""The key of an entry that is `Sequences`."""

_T = TypeVar("_T")


class Sequences(NamedTuple):
    """Says that the tensors' first axis counts rows, in which sequences lie end to end."""

    starts: Ids
    """The first row of each, and then the number of rows."""


class Join(Enum):
    """Which files of a folder hold one another's further rows. The others hold other hooks."""

    ALL = "all"
    NUMBERED = "numbered"
    NONE = "none"


@dataclass(frozen=True)
class Settings:
    """What the user says about a source that its files do not."""

    arrays: Sequence[str] = ()
    """The tensors to keep beside the token ids. All of them if empty."""
    join: Join | None = None
    layers: bool = False
    """The axis before the last of the activations counts layers, not tokens."""
    pad_token: int | None = None
    pad_left: bool = False
    view_as: str | None = None
    """The float type whose bits the activations are, where they are integers or raw bytes."""
    raw_shape: tuple[int, ...] = ()
    """The files have no header, and these are the axes after the first. `view_as` is their type."""


class FileSet(NamedTuple):
    files: Sequence[Path]
    map: Callable[[], Entries]
    """Maps the files afresh, so that dropping the result releases their pages."""


@dataclass(frozen=True)
class Input:
    format: str
    file_sets: Sequence[FileSet]
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Kept in the store's provenance."""
    notes: Sequence[str] = ()
    metadata: Sequence[Path] = ()
    """The files that belong to the format but hold no rows."""
    model: str | None = None
    key: Mapping[str, Any] = field(default_factory=dict)
    """What fixes the rows besides the files and the settings."""
    axes_known: bool = True
    pads: bool = False
    """Whether the format's writer pads its sequences."""
    rows: int | None = None
    """How many there are, if the metadata says."""


@dataclass(frozen=True)
class Contents:
    """A file set's tensors by role. All of `arrays` and `masks` begin with the axes `lead`."""

    lead: tuple[int, ...]
    """`(rows,)`, or the batch axes and then the tokens of a sequence."""
    starts: Ids | None
    """As in `Sequences`, if there are such."""
    arrays: Mapping[str, Tensor]
    masks: Mapping[str, Array]
    left_out: Sequence[str]
    doubtful: Sequence[str]
    """The tensors whose axes could be matched with `lead` in another way."""
    others: Entries
    """Whatever is not a tensor."""
    split_layers: bool
    viewed: bool
    """Whether `Settings.view_as` made a difference."""
    mapped: bool
    """Whether all its tensors are in memory or mapped, and none is `Deferred`."""

    @property
    def has_sequences(self) -> bool:
        return len(self.lead) > 1 or self.starts is not None

    def describe(self) -> dict[str, str]:
        """What must be the same in every file set."""
        axes = len(self.lead)
        unit = "in sequences" if self.has_sequences else "in rows"
        return {
            name: f"text {unit}"
            if is_text(values)
            else f"{values.dtype.name}{list(values.shape[axes:]) or ''} {unit}"
            for name, values in self.arrays.items()
        }


def contents_of(file_set: FileSet, settings: Settings) -> Contents:
    where, entries = file_set.files[0], dict(file_set.map())
    ragged = entries.pop(SEQUENCES, None)
    starts = ragged.starts if isinstance(ragged, Sequences) else None
    found = {n: v for n, v in entries.items() if isinstance(v, np.ndarray | Deferred | Unusable)}
    others = {name: v for name, v in entries.items() if name not in found}
    if settings.arrays:
        found = _chosen(found, settings.arrays, where)
    stored = {name: _usable(name, v, settings.view_as, where) for name, v in found.items()}
    masks = {name: whole(stored.pop(name)) for name in MASK_NAMES if name in stored}
    token = next((n for n in TOKEN_NAMES if n in stored and stored[n].dtype.kind in "iu"), None)
    guides = ({token: whole(stored.pop(token))} if token else {}) | masks
    texts = {name: whole(stored.pop(name)) for name in list(stored) if is_text(stored[name])}
    tensors = {name: viewed(values, settings.view_as) for name, values in stored.items()}
    # Sequences that lie end to end leave no doubt about the rows, as token ids leave none.
    marks = guides if starts is None else {SEQUENCES: np.broadcast_to(0, starts[-1])} | guides
    lead = lead_axes(tensors, marks, where, layers=settings.layers)
    # Only activations can be bits. A column of integers, such as labels, stays what it is.
    tensors |= {n: v for n, v in stored.items() if v.ndim <= len(lead) and v.dtype.name in DTYPES}
    tensors |= texts
    for name, mask in masks.items():
        if mask.size and not float(mask.min()) >= 0:
            raise InvalidArgumentError(
                f"{where}: {name!r} has negative values, as an additive mask does, or NaN; "
                "save 1 for a token and 0 for padding"
            )
    masks = masks or _take_other_mask(tensors, lead)
    if settings.pad_token is not None:
        if masks or not token or len(lead) < 2:
            fault = "has a mask of its own" if masks else "has no sequences of token ids to unpad"
            raise InvalidArgumentError(f"{where} {fault}; leave out {option('pad_token=')}")
        masks = {PADDING_MASK: unpadded(guides[token], settings.pad_token, left=settings.pad_left)}
    kept = {
        name: values
        for name, values in tensors.items()
        if fits(values.shape, lead) and not (name in texts and values.ndim > len(lead))
    }
    widths = {values.shape[-1] for values in kept.values() if values.ndim > len(lead)}
    doubtful = [n for n, v in kept.items() if in_doubt(v.shape, lead, widths, guided=bool(guides))]
    split = [name for name, v in kept.items() if settings.layers and v.ndim == len(lead) + 2]
    named: list[tuple[str, Tensor]] = []
    for name, values in kept.items():
        if name in split:
            named += [(f"{name}_{n}", layer_of(values, n)) for n in range(values.shape[-2])]
        elif begins(values.shape, lead):
            named.append((name, values))
        else:  # One value a sequence, as a label.
            named.append((name, np.broadcast_to(whole(values)[..., None], lead)))
    named += [(TOKEN, guides[token])] if token else []
    return Contents(
        lead,
        starts,
        by_name(named, where),
        masks,
        left_out=[name for name in tensors if name not in kept],
        doubtful=doubtful,
        others=others,
        split_layers=bool(split),
        viewed=any(v.dtype != stored.get(name, v).dtype for name, v in kept.items()),
        mapped=not any(isinstance(values, Deferred) for values in found.values()),
    )


def is_text(values: Tensor) -> bool:
    """The readers give no objects but text."""
    return values.dtype.kind in "UO"


def _usable(name: str, values: Tensor | Unusable, view_as: str | None, where: Path) -> Tensor:
    others = f"choose the other tensors with {option('arrays=')}"
    if isinstance(values, Unusable):
        raise InvalidArgumentError(f"{where}: {name!r} {values.fault}; save it again, or {others}")
    if viewed(values, view_as).dtype.name in DTYPES or is_text(values):
        return values
    if holds_bits(values.dtype) and (likely := LIKELY_TYPES.get(values.dtype.itemsize)):
        flag = option(f'view_as="{likely}"')
        raise InvalidArgumentError(
            f"{where}: {name!r} holds raw bytes ({values.dtype.str}), as NumPy saves {likely} and "
            f"its like; if that is their type, pass {flag}"
        )
    raise InvalidArgumentError(
        f"{where}: {name!r} has type {values.dtype}; save it as one of {', '.join(DTYPES)}, or "
        + others
    )


def _take_other_mask(tensors: dict[str, Tensor], lead: tuple[int, ...]) -> dict[str, Array]:
    """Removes a mask of another name from `tensors`, if it is certain what it marks."""
    name = known_masks.mask_name(tensors)
    if name and tensors[name].shape == lead:
        kept = known_masks.kept(name, whole(tensors[name]))
        if kept is not None:
            del tensors[name]
            return {PADDING_MASK: kept}
    return {}


def _chosen(tensors: Mapping[str, _T], names: Sequence[str], where: Path) -> dict[str, _T]:
    if missing := set(names) - tensors.keys():
        raise InvalidArgumentError(
            f"{where} has no tensor {listing(missing)}; give {option('arrays=')} one of "
            f"{listing(tensors)}"
        )
    return {n: v for n, v in tensors.items() if n in (*names, *TOKEN_NAMES, *known_masks.NAMES)}
