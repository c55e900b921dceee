"""The shuffle settings, and how the defaults are filled in."""

from dataclasses import dataclass
from typing import Literal

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.arguments import MAX_COUNT, whole_number

DEFAULT_LANES = 8
MAX_LANES = 1024


@dataclass(frozen=True, kw_only=True)
class Window:
    """Shuffle blocks over the whole store, then rows within a window of them.

    Attributes:
        rows: Rows in a window, over all lanes. More mix better and need more memory.
        block_rows: Stored rows in a block. Fewer mix better and make smaller reads.
        lanes: Separate streams of blocks, each filling its own stretch of every batch.

    A field left as None takes the store's default.
    """

    rows: int | None = None
    block_rows: int | None = None
    lanes: int | None = None

    def __post_init__(self) -> None:
        for name, most in (("rows", MAX_COUNT), ("block_rows", MAX_COUNT), ("lanes", MAX_LANES)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(f"Window.{name}", value, 1, most))


def resolved_fields(window: Window) -> tuple[int, int, int]:
    """`(rows, block_rows, lanes)` of a window that has all three."""
    if not (window.rows and window.block_rows and window.lanes):
        raise TypeError(f"{window} was not resolved")
    return window.rows, window.block_rows, window.lanes


Shuffle = bool | Literal["global"] | Window
"""Once resolved it is False, "global" or a `Window` with every field set."""


def checked_shuffle(shuffle: object) -> Shuffle:
    if isinstance(shuffle, bool | Window):
        return shuffle
    if isinstance(shuffle, str) and shuffle == "global":
        return "global"
    raise InvalidArgumentError(
        f'shuffle ({shuffle!r}) must be True, False, "global" or an actfeed.Window'
    )


def resolve_shuffle(shuffle: Shuffle, selected_rows: int, default: Window) -> Shuffle:
    """Fill in what `shuffle` leaves open from the store's `default`."""
    if shuffle is True:
        shuffle = "global" if selected_rows <= (default.rows or 0) else Window()
    if isinstance(shuffle, Window):
        return Window(
            rows=shuffle.rows or default.rows,
            block_rows=shuffle.block_rows or default.block_rows,
            lanes=shuffle.lanes or DEFAULT_LANES,
        )
    return shuffle


def shuffle_to_fields(shuffle: Shuffle) -> tuple[str, int, int, int]:
    """`(mode, rows, block_rows, lanes)`, as requests and saved states hold it. 0 is the default."""
    if isinstance(shuffle, Window):
        return "window", shuffle.rows or 0, shuffle.block_rows or 0, shuffle.lanes or 0
    return {True: "auto", False: "none", "global": "global"}[shuffle], 0, 0, 0


def shuffle_from_fields(mode: str, rows: int, block_rows: int, lanes: int) -> Shuffle:
    if mode == "window":
        return Window(rows=rows or None, block_rows=block_rows or None, lanes=lanes or None)
    return checked_shuffle({"auto": True, "none": False}.get(mode, mode))
