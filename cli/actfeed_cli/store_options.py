"""Options that say how a store is read or written, for the commands that share them."""

from enum import StrEnum
from typing import Annotated

from typer import Option


class Absent(StrEnum):
    ERROR = "error"
    FILL = "fill"


MissingChunks = Annotated[
    Absent,
    Option(
        envvar="ACTFEED_MISSING_CHUNKS",
        help="What an absent chunk of activations means, in a store that another program wrote.",
    ),
]
Dtype = Annotated[
    str | None, Option(metavar="TYPE", help="Cast activation arrays, as to bfloat16.")
]
Quantize = Annotated[
    int | None, Option(metavar="BITS", help="Store activation arrays in 8, 6 or 4 bits a value.")
]
Compression = Annotated[str, Option(metavar="CODEC", help="zstd, blosc or none.")]
ChunkRows = Annotated[
    int | None, Option(metavar="N", help="Rows in a chunk. Default: 64 to 128 KiB of them.")
]
ShardRows = Annotated[
    int | None, Option(metavar="N", help="Rows in a file, a multiple of --chunk-rows.")
]
AllowNonfinite = Annotated[
    bool, Option("--allow-nonfinite", help="Accept the source's own NaN and infinity.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace the store being written instead of resuming it.")
]
