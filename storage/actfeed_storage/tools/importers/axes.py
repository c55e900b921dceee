"""Decides which axes of a file's tensors count its rows, and says where that is in doubt."""

import itertools
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array, is_float
from actfeed_storage.tools.importers.deferred import Tensor

Shape = tuple[int, ...]

_MOST_COMPARED_AXES = 6


def lead_axes(
    tensors: Mapping[str, Tensor], guides: Mapping[str, Array], where: Path, *, layers: bool
) -> Shape:
    """The sizes of the axes that count rows. `guides` are the token ids and the masks."""
    row_axes = 2 if layers else 1
    wide = {name: values for name, values in tensors.items() if values.ndim > row_axes}
    if not wide:
        wanted = "[rows, layers, d]" if layers else "[rows, d] or [sequences, tokens, d]"
        raise InvalidArgumentError(
            f"{where} holds no activations: expected a tensor of shape {wanted}, found "
            f"{with_shapes(tensors)}; fix the file, or move it away"
        )
    likely = [v for v in wide.values() if is_float(v.dtype.name)] or list(wide.values())
    main = max(likely, key=lambda values: (values.ndim, values.size))
    lead = main.shape[:-row_axes]
    if guides:
        first = next(iter(guides.values())).shape
        # A token's row may have axes of its own, such as attention heads.
        if first and any(begins(v.shape[:-row_axes], first) for v in likely):
            lead = first
        for name, guide in guides.items():
            if guide.shape != lead:
                raise InvalidArgumentError(
                    f"{where}: {name!r} has shape {list(guide.shape)}, but the activations' "
                    f"rows have shape {list(lead)}; save one for each row"
                )
        return lead
    misfits = {name: v for name, v in wide.items() if not fits(v.shape, lead)}
    for shorter in sorted({v.shape[:-row_axes] for v in likely}, key=len, reverse=True):
        if misfits and len(shorter) > 1 and all(fits(v.shape, shorter) for v in wide.values()):
            return shorter
    for values in misfits.values():
        theirs = values.shape[:-row_axes]
        if (
            values.size > main.size
            or math.prod(theirs) > math.prod(lead)
            or 1 < len(theirs) < len(lead)
        ):
            raise InvalidArgumentError(
                f"{where}: the tensors {with_shapes(wide)} do not have the same rows, and no "
                f"token ids say which are meant; choose those of one store with {option('arrays=')}"
            )
    return lead


def begins(shape: Shape, lead: Shape) -> bool:
    return shape[: len(lead)] == lead


def fits(shape: Shape, lead: Shape) -> bool:
    """Whether such a tensor has something for each row, or one value for each sequence."""
    return begins(shape, lead) or (len(lead) > 1 and shape == lead[:-1])


def in_doubt(shape: Shape, lead: Shape, widths: Iterable[int], *, guided: bool) -> bool:
    """Whether equal sizes let a tensor that fits be matched with the rows in another way too.

    `widths` are the sizes of the activations' last axes.
    """
    if len(shape) > len(lead):
        return guided and _matches(lead, shape[:-1]) > 1
    return any(_matches(shape, (*lead, width)) > 1 for width in widths)


def _matches(wanted: Shape, among: Shape) -> int:
    """In how many ways `wanted` can be picked from `among`. Axes of size 1 move no value."""
    wanted, among = (tuple(n for n in sizes if n > 1) for sizes in (wanted, among))
    picks = itertools.permutations(among[:_MOST_COMPARED_AXES], len(wanted))
    return sum(pick == wanted for pick in picks)


def with_shapes(tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(f"{name!r} {list(v.shape)}" for name, v in tensors.items()) or "none"
