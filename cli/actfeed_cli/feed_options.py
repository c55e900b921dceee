"""A feed's arguments as options, for the commands that describe or try a feed."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Option

from actfeed_proto.errors import InvalidArgumentError

if TYPE_CHECKING:
    from actfeed_storage.order.shuffle import Shuffle


class Mode(StrEnum):
    AUTO = "auto"
    GLOBAL = "global"
    WINDOW = "window"
    NONE = "none"


Arrays = Annotated[
    list[str] | None,
    Option(
        "--array",
        metavar="NAME",
        help="An array to read; repeat it. Default: the only activations.",
    ),
]
Where = Annotated[str | None, Option(help="A filter, such as 'position > 0'.")]
Subset = Annotated[str | None, Option(metavar="NAME", help="A stored subset.")]
Weights = Annotated[
    str | None, Option(metavar="COLUMN", help="Serve rows in proportion to this column.")
]
ShuffleMode = Annotated[Mode, Option(help="auto is global if the rows fit the default window.")]
WindowRows = Annotated[int | None, Option(help="Rows in a window. Default: the store's.")]
BlockRows = Annotated[int | None, Option(help="Stored rows in a block. Default: the store's.")]
Lanes = Annotated[int | None, Option(help="Lanes in a window. Default: 8.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def shuffle_of(
    mode: Mode, rows: int | None, block_rows: int | None, lanes: int | None
) -> "Shuffle":
    """What `shuffle=` would be. Any of a window's fields asks for a window."""
    from actfeed_storage.base.arguments import MAX_COUNT, whole_number
    from actfeed_storage.order.shuffle import MAX_LANES, Window, shuffle_from_fields

    if (rows, block_rows, lanes) == (None, None, None):
        return shuffle_from_fields(mode.value, 0, 0, 0)
    if mode in (Mode.GLOBAL, Mode.NONE):
        raise InvalidArgumentError(
            f"--shuffle {mode.value} has no window; leave out --window-rows, --block-rows and "
            "--lanes, or use --shuffle window"
        )
    for name, value in {"window_rows": rows, "block_rows": block_rows, "lanes": lanes}.items():
        if value is not None:  # A Window's own check would name its field, not the flag.
            whole_number(name, value, 1, MAX_LANES if name == "lanes" else MAX_COUNT)
    return Window(rows=rows, block_rows=block_rows, lanes=lanes)
