"""Collects what a scan learns about an input's file sets, to tell the user and the provenance."""

from collections.abc import Iterator, Sequence

import numpy as np

from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import is_float
from actfeed_storage.tools.importers import masks
from actfeed_storage.tools.importers.bits import on_bits
from actfeed_storage.tools.importers.inputs import PADDING_MASK, TOKEN, Contents, Input, Settings
from actfeed_storage.tools.importers.padding import likely_padding

# The keys under which a file may name what made it, the surest first.
_ORIGINS = {"tokenizer": ("tokenizer", "tokenizer_name"), "model": ("model", "model_name")}


class Findings:
    def __init__(self, sources: Sequence[Input], settings: Settings) -> None:
        self._axes_known = all(source.axes_known for source in sources)
        self._settings = settings
        self._left_out: set[str] = set()
        self._others: set[str] = set()
        self._doubtful: set[str] | None = None
        self._padding: set[tuple[int, bool]] = set()
        self._origins = {role: set[str]() for role in _ORIGINS}
        self._origins["model"].update(source.model for source in sources if source.model)
        self._has_tokens = self._guided = self._sequences = self._split = False
        self._unmasked = self._viewed = False
        self._perhaps_bits: set[str] = set()
        self._unapplied: set[str] = set()
        self._starts_padded: set[bool] = set()

    def add(self, contents: Contents, source: Input) -> None:
        self._left_out.update(contents.left_out)
        # A file in which the sizes differ settles the axes for all.
        doubtful = set(contents.doubtful)
        self._doubtful = doubtful if self._doubtful is None else self._doubtful & doubtful
        for key, value in contents.others.items():
            role = next((r for r, keys in _ORIGINS.items() if key.split(".")[-1] in keys), None)
            if role and value and isinstance(value, str):
                self._origins[role].add(value)
            else:
                self._others.add(key)
        tokens = contents.arrays.get(TOKEN)
        self._has_tokens |= tokens is not None
        self._guided |= tokens is not None or bool(contents.masks)
        self._unmasked |= source.pads and not contents.masks
        self._unapplied.update(n for n in contents.arrays if n.split(".")[-1] in masks.NAMES)
        self._sequences |= contents.has_sequences
        self._split |= contents.split_layers
        self._viewed |= contents.viewed
        wide = {n: v.dtype for n, v in contents.arrays.items() if v.ndim > len(contents.lead)}
        if not any(is_float(dtype.name) for dtype in wide.values()):
            self._perhaps_bits.update(n for n, dtype in wide.items() if dtype.itemsize == 2)
        if isinstance(tokens, np.ndarray) and tokens.shape == contents.lead and tokens.ndim > 1:
            if not contents.masks:
                self._padding |= likely_padding(tokens, np.broadcast_to(True, tokens.shape))
            elif self._settings.pad_token is not None:
                self._padding |= likely_padding(tokens, contents.masks[PADDING_MASK])
                firsts = tokens[..., :1][contents.masks[PADDING_MASK][..., :1]]
                self._starts_padded.update((firsts == self._settings.pad_token).tolist())

    @property
    def tokenizer(self) -> str | None:
        """A model's name stands for its tokenizer, unless that is named too."""
        names = self._origins["tokenizer"] or self._origins["model"]
        return next(iter(names)) if len(names) == 1 and self._has_tokens else None

    @property
    def model(self) -> str | None:
        names = self._origins["model"]
        return next(iter(names)) if len(names) == 1 else None

    def notes(self, masked_rows: int) -> Iterator[str]:
        if self._left_out:
            yield (
                f"left out, for want of one value a row or a sequence: {listing(self._left_out)}; "
                f"import such a tensor by itself with {option('arrays=')}"
            )
        if self._others:
            yield f"left out, since they are not tensors: {listing(self._others)}"
        for role, names in self._origins.items():
            if len(names) > 1:
                yield f"the files name more than one {role}, so none is recorded: {listing(names)}"
        viewed = self._viewed or bool(self._settings.raw_shape)
        yield from on_bits(self._settings.view_as, viewed, self._perhaps_bits)
        yield from self._on_padding(masked_rows)
        if not self._axes_known:
            yield from self._on_axes()

    def _on_padding(self, masked_rows: int) -> Iterator[str]:
        if masked_rows:
            yield f"{masked_rows:,} masked rows are dropped"
        elif self._settings.pad_token is not None:
            yield f"{option('pad_token=')} has no effect: no sequence is padded with that id"
        if self._unapplied:
            yield (
                f"{listing(self._unapplied)} is stored, not applied, so any padding that it marks "
                "is imported; leave those rows out with a filter, or save it as 'attention_mask', "
                "with 0 for padding"
            )
        if self._padding:
            left = any(starts for _, starts in self._padding)
            ids = ", ".join(map(str, sorted({token for token, _ in self._padding})[:5]))
            yield (
                f"no mask covers the runs of one token id ({ids}) with which sequences "
                f"{'start' if left else 'end'}, so they are imported; if they are padding, give "
                f"its id with {option('pad_token=')}" + f" and {option('pad_left=True')}" * left
            )
        elif len(self._starts_padded) > 1:  # A BOS of that id would start every sequence.
            yield (
                f"some sequences start with token {self._settings.pad_token}, which is imported "
                f"there; if it is padding, pass {option('pad_left=True')}"
            )
        elif self._unmasked:
            yield (
                "the files have no mask, so any padding is imported; to drop it, give its token "
                f"id with {option('pad_token=')}"
            )

    def _on_axes(self) -> Iterator[str]:
        layers = option("layers=True")
        if self._settings.layers and not self._split:
            yield f"{layers} has no effect: no tensor has rows of shape [layers, d]"
        if self._sequences and not (self._settings.layers or self._guided):
            yield f"the axis before the last is read as tokens; pass {layers} if it counts layers"
        if self._doubtful:
            yield (
                f"equal sizes leave the axes of {listing(self._doubtful)} in doubt; they are taken "
                "to start with the axes that count rows, sequences before tokens. If they do not, "
                f"save them in that order, or choose the other tensors with {option('arrays=')}"
            )
