"""The steps that `actfeed import` and `actfeed convert` share."""

import functools
from typing import TYPE_CHECKING, Annotated

import typer

from actfeed_cli.terminal import complain, printable, progress_bar

if TYPE_CHECKING:
    from actfeed_storage.tools.importers.task import Task

Destination = Annotated[str, typer.Argument(metavar="DST", help="The new store's folder or URL.")]
ViewAs = Annotated[
    str | None,
    typer.Option(
        metavar="TYPE",
        help="Read activations that were saved as integers or raw bytes as the bits of this type, "
        "such as bfloat16.",
    ),
]


def start_task(
    destination: str,
    *,
    dtype: str | None,
    quantize: int | None,
    compression: str,
    chunk_rows: int | None,
    shard_rows: int | None,
    allow_nonfinite: bool,
    overwrite: bool,
) -> "Task":
    """Under torchrun this joins the other ranks, and only rank 0 reports."""
    from actfeed._torch.team import current_team
    from actfeed_storage.io.locations import writable
    from actfeed_storage.tools.importers.task import Task
    from actfeed_storage.write.rows import WriteOptions

    options = WriteOptions(
        dtype=dtype,
        quantize=quantize,
        allow_nonfinite=allow_nonfinite,
        compression=None if compression == "none" else compression,
        chunk_rows=chunk_rows,
        shard_rows=shard_rows,
    )
    root, team = writable(destination), current_team()
    stage = functools.partial(progress_bar, hidden=team.rank > 0)
    return Task(
        root,
        options,
        overwrite,
        team,
        stage,
        lambda note: None if team.rank else complain("note", note),
    )


def summarise(task: "Task") -> None:
    from actfeed_storage.base.arguments import listing
    from actfeed_storage.read.opening import open_store

    if task.team.rank == 0:
        store = open_store(task.root)
        items = f" in {store.items:,} items" if store.items else ""
        print(printable(f"{task.root} holds {store.rows:,} rows{items} of {listing(store.arrays)}"))
