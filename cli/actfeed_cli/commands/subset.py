"""`actfeed subset`."""

import sys
from typing import Annotated

import typer

from actfeed_cli.terminal import console, printable, progress_bar
from actfeed_proto.errors import InvalidArgumentError


def command(
    store: Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URL.")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="What feeds will pass as subset=.")],
    where: Annotated[
        str | None, typer.Option(help="The filter, such as 'position > 0 and not special'.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a subset of that name.")
    ] = False,
    delete: Annotated[bool, typer.Option("--delete", help="Remove the subset.")] = False,
) -> None:
    """Keep the rows that pass a filter under a name.

    The subset keeps its rows when the store grows. `actfeed info` lists a store's subsets.
    """
    from actfeed_storage.derived.subsets import check_new_subset, delete_subset, save_subset
    from actfeed_storage.derived.where import evaluate_where, where_key
    from actfeed_storage.read.opening import open_store

    if delete == (where is not None):
        raise InvalidArgumentError("give either --where to make the subset, or --delete")
    if where is None:
        if overwrite:
            print("--overwrite has no effect with --delete.", file=sys.stderr)
        delete_subset(store, name)
        console().print(printable(f"Deleted subset {name!r}."))
        return
    source = open_store(store)
    check_new_subset(source, name, overwrite=overwrite)
    where_key(source, where)
    with progress_bar("Filtering", hidden=not sys.stderr.isatty()) as progress:
        selection = evaluate_where(source, where, source.rows, progress)
    save_subset(store, name, selection, where=where, overwrite=overwrite, source=source)
    console().print(
        printable(
            f"Saved subset {name!r}: {selection.count:,} of {source.rows:,} rows "
            f"({selection.count / source.rows:.1%})."
        )
    )
