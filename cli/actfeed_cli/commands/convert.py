"""`actfeed convert`."""

from pathlib import Path
from typing import Annotated

import typer

from actfeed_cli import copying
from actfeed_cli import store_options as options
from actfeed_proto.errors import InvalidArgumentError


def command(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...", help="A Zarr store's path or URL. Several are joined in this order."
        ),
    ],
    destination: copying.Destination,
    arrays: Annotated[
        list[str] | None,
        typer.Option("--array", metavar="NAME", help="Keep only this array. Repeat it for more."),
    ] = None,
    subset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Keep only this stored subset's rows.")
    ] = None,
    where: Annotated[
        str | None, typer.Option(metavar="FILTER", help="Keep only the rows that pass this filter.")
    ] = None,
    shuffle: Annotated[
        bool, typer.Option("--shuffle", help="Write the rows in an exact global shuffle.")
    ] = False,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The shuffle's seed. Default: 0.")
    ] = None,
    memory: Annotated[str, typer.Option(metavar="SIZE", help="The budget of each rank.")] = "1GiB",
    scratch: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Where the shuffle keeps its files. Default: beside DST, or here if DST is a URL.",
        ),
    ] = None,
    missing_chunks: options.MissingChunks = options.Absent.ERROR,
    view_as: copying.ViewAs = None,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    compression: options.Compression = "none",
    chunk_rows: options.ChunkRows = None,
    shard_rows: options.ShardRows = None,
    allow_nonfinite: options.AllowNonfinite = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Copy stores: rechunk, recompress, cast, quantise, choose rows, shuffle or join.

    Run the same command again to resume. Under torchrun the ranks share the work.
    """
    from actfeed_storage.base.sizes import parse_size
    from actfeed_storage.read.opening import ReadOptions
    from actfeed_storage.tools.convert.converting import convert_store
    from actfeed_storage.tools.convert.sources import Conversion

    if not shuffle and (seed is not None or scratch is not None):
        raise InvalidArgumentError("--seed and --scratch apply to a shuffle; add --shuffle")
    conversion = Conversion(
        sources,
        arrays=arrays or (),
        subset=subset,
        where=where,
        seed=(seed or 0) if shuffle else None,
        memory=parse_size(memory, "--memory"),
        scratch=scratch and scratch.expanduser().absolute(),
        reading=ReadOptions(missing_chunks=missing_chunks.value),
        view_as=view_as,
    )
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
    convert_store(conversion, task)
    copying.summarise(task)
