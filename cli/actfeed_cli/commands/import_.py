"""`actfeed import`."""

import re
from enum import Enum
from typing import Annotated

import typer

from actfeed_cli import copying
from actfeed_cli import store_options as options
from actfeed_proto.errors import InvalidArgumentError


class Joining(Enum):
    ALL = "all"
    NUMBERED = "numbered"
    NONE = "none"


def command(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...",
            help="A tensor file, a folder of them, or a cache. Several are joined in this order.",
        ),
    ],
    destination: copying.Destination,
    arrays: Annotated[
        list[str] | None,
        typer.Option(
            "--array",
            metavar="NAME",
            help="Keep only this tensor, and the token ids. Repeat it for more.",
        ),
    ] = None,
    join: Annotated[
        Joining | None,
        typer.Option(
            help="Which files of a folder continue one another's rows: all, those whose names "
            "differ only in a number, or none. The others become arrays side by side."
        ),
    ] = None,
    layers: Annotated[
        bool,
        typer.Option(
            "--layers",
            help="In tensor files, the axis before the last counts layers, not tokens: "
            "store an array for each.",
        ),
    ] = False,
    pad_token: Annotated[
        int | None,
        typer.Option(
            metavar="ID", help="Where there is no mask, drop this token from the sequences' ends."
        ),
    ] = None,
    pad_left: Annotated[
        bool, typer.Option("--pad-left", help="Drop it from their starts too.")
    ] = False,
    view_as: copying.ViewAs = None,
    raw_shape: Annotated[
        str | None,
        typer.Option(
            metavar="SIZES",
            help="For files with no header, the axes after the first, such as 768 or 128,768. "
            "--view-as gives their type.",
        ),
    ] = None,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    compression: options.Compression = "none",
    chunk_rows: options.ChunkRows = None,
    shard_rows: options.ShardRows = None,
    allow_nonfinite: options.AllowNonfinite = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Make a store from tensor files, or from another tool's cache.

    Reads NumPy, safetensors, torch, HDF5, Parquet and raw files, and the caches of SAELens, saev,
    Llamascopium, Activault, crosslayer-coding, crosscoder_learning and vLLM. Run the same command
    again to resume. Under torchrun the ranks share the work.
    """
    from actfeed._torch.files import load_torch_file
    from actfeed_storage.tools.importers.importing import import_store
    from actfeed_storage.tools.importers.inputs import Join, Settings

    shape = () if raw_shape is None else _sizes(raw_shape)
    task = copying.start_task(
        destination,
        dtype=dtype,
        quantize=quantize,
        compression=compression,
        chunk_rows=chunk_rows,
        shard_rows=shard_rows,
        allow_nonfinite=allow_nonfinite,
        overwrite=overwrite,
    )
    settings = Settings(
        arrays or (),
        Join(join.value) if join else None,
        layers,
        pad_token,
        pad_left,
        view_as,
        shape,
    )
    import_store(sources, task, load_torch_file, settings)
    copying.summarise(task)


def _sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]*( *, *[1-9][0-9]*)*", text):
        raise InvalidArgumentError(
            f"--raw-shape ({text!r}) must be sizes with commas between, such as 128,768; leave "
            "out the first axis, which the file's size gives"
        )
    return tuple(map(int, text.split(",")))
