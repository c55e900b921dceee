"""Views of arrays, such as `acts[3]` and `acts[*]`.

Each bracket takes the next axis after the first: a number picks one index of it, and `*` folds
it into the rows.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from actfeed_proto.errors import Error, InvalidArgumentError, NotFoundError
from actfeed_storage.base.arguments import listing
from actfeed_storage.format.arrays import ROW_ID

_MAX_PICKS = 3
_LAST_PICK = re.compile(r"(.*)\[(\*|-?\d{1,18})\]", re.S | re.A)

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class View:
    """With no picks, the array itself."""

    array: str
    shape: tuple[int, ...]
    """The whole array's."""
    picks: tuple[int | None, ...] = ()
    """For axis 1 and on: an index, or None for `*`."""

    @cached_property
    def fan(self) -> int:
        """The view's rows for each index of the array's first axis."""
        sizes = zip(self.shape[1:], self.picks, strict=False)
        return math.prod(size for size, pick in sizes if pick is None)

    @property
    def rows(self) -> int:
        return self.shape[0] * self.fan

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[1 + len(self.picks) :]

    @property
    def is_layer(self) -> bool:
        return any(pick is not None for pick in self.picks)

    @property
    def name(self) -> str:
        return self.array + "".join(f"[{'*' if pick is None else pick}]" for pick in self.picks)


def with_same_rows(named: Sequence[View]) -> list[View]:
    """The views of one feed. Beside `acts[*]`, a plain `tokens` means `tokens[*]`."""
    views = list(named)
    lead = max(views, key=lambda view: view.rows)
    for index, view in enumerate(views):
        if view.rows != lead.rows and not view.picks and len(view.shape) > 1:
            views[index] = View(view.array, view.shape, (None,))
            if views[index].rows == lead.rows and not same_sequences(views[index], lead):
                raise InvalidArgumentError(
                    f"{view.name!r} has shape {list(view.shape)}, but {lead.name!r} is "
                    f"{lead.shape[0]:,} sequences of {lead.fan:,} rows; if its values are in that "
                    f"order all the same, name it as {views[index].name!r}"
                )
        if views[index].rows != lead.rows:
            raise InvalidArgumentError(
                f"{view.name!r} has {view.rows:,} rows and {lead.name!r} has {lead.rows:,}; "
                "the arrays of one feed need the same rows, so use a feed for each"
            )
    return views


def same_sequences(one: View, other: View) -> bool:
    """For views with equal rows: false for `[tokens, batch]` beside `[batch, tokens]`."""
    return 1 in (one.fan, other.fan) or one.fan == other.fan


def parse_view(name: str, shapes: Shapes, unreadable: Mapping[str, Error]) -> View:
    array, picks = name, list[str]()
    while array not in shapes:
        if error := unreadable.get(array):
            raise type(error)(str(error))
        match = _LAST_PICK.fullmatch(array)
        if not match or len(picks) == _MAX_PICKS:
            raise NotFoundError(
                f"the store has no array {name!r}; it has {listing([*shapes, ROW_ID])}"
            )
        array, picks = match[1], [match[2], *picks]
    shape = shapes[array]
    sizes = list(zip(picks, shape[1:], strict=False))
    if len(sizes) < len(picks) or any(p != "*" and not -n <= int(p) < n for p, n in sizes):
        raise InvalidArgumentError(
            f"{name!r} does not fit {array!r}, whose shape is {list(shape)}; each bracket takes "
            "an index, or *, for the next axis after the first"
        )
    return View(array, shape, tuple(None if p == "*" else int(p) % n for p, n in sizes))


def views_with_rows(shapes: Shapes, rows: int) -> Iterator[View]:
    """For each array, the simplest view that has so many rows, if any has."""
    for array, shape in sorted(shapes.items()):
        for depth in range(min(_MAX_PICKS + 1, len(shape))):
            views = (View(array, shape, p) for p in itertools.product((None, 0), repeat=depth))
            if view := next((view for view in views if view.rows == rows), None):
                yield view
                break
