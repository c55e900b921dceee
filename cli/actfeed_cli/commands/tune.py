"""`actfeed tune`."""

import dataclasses
import json
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from typer import Argument, Option

import actfeed
from actfeed_cli import feed_options as options
from actfeed_cli.terminal import console, progress_bar, table
from actfeed_proto.errors import Error, InvalidArgumentError
from actfeed_proto.spelling import option


def command(
    store: Annotated[
        str, Argument(metavar="STORE", help="A path or URL; with --server, the store's name.")
    ],
    min_size: Annotated[int, Option(help="The first batch size to try.")] = 256,
    max_size: Annotated[int, Option(help="Double it up to this.")] = 65_536,
    max_memory: Annotated[
        str | None, Option(help="A cap for the batches and the step. Default: what is free.")
    ] = None,
    train_step: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="Call it with each batch.")
    ] = None,
    seconds: Annotated[float, Option(help="How long to time each size.")] = 1.0,
    server: Annotated[
        str | None, Option(help="A daemon's address. Default: start a private one.")
    ] = None,
    memory: Annotated[str | None, Option(help="The private daemon's budget.")] = None,
    arrays: options.Arrays = None,
    where: options.Where = None,
    subset: options.Subset = None,
    weights: options.Weights = None,
    shuffle: options.ShuffleMode = options.Mode.AUTO,
    window_rows: options.WindowRows = None,
    block_rows: options.BlockRows = None,
    lanes: options.Lanes = None,
    prefetch: Annotated[int, Option(help="Batches to keep ready.")] = 4,
    device: Annotated[str | None, Option(help="Where to put batches, such as cuda.")] = None,
    dtype: Annotated[str | None, Option(help="The type to cast activations to.")] = None,
    as_json: options.Json = False,
) -> None:
    """Time a doubling range of batch sizes, and recommend one."""
    from actfeed_storage.base.sizes import format_size

    bar = progress_bar("Timing batch sizes", hidden=not sys.stderr.isatty())
    with _daemon_errors_with_flags(), bar as progress:
        tuning = actfeed.tune_batch_size(
            store,
            min_size=min_size,
            max_size=max_size,
            max_memory=max_memory,
            train_step=None if train_step is None else _imported(train_step),
            seconds=seconds,
            progress=progress,
            server=server,
            memory=memory,
            arrays=arrays[0] if arrays and len(arrays) == 1 else arrays or None,
            where=where,
            subset=subset,
            weights=weights,
            shuffle=options.shuffle_of(shuffle, window_rows, block_rows, lanes),
            prefetch=prefetch,
            device=device,
            dtype=dtype,
        )
    if as_json:
        print(json.dumps(dataclasses.asdict(tuning), indent=2))
        return
    lines = (
        (f"{t.batch_size:,}", f"{t.rows_per_second:,.0f}", format_size(t.memory_bytes))
        for t in tuning.trials
    )
    out = console()
    out.print(table(("Batch size", "Rows a second", "Memory"), lines))
    out.print(f"\nRecommended: {tuning.recommended}, the smallest within 5% of the fastest.")
    out.print(f"Memory {'cut' if tuning.memory_limited else 'did not cut'} the search short.")


@contextmanager
def _daemon_errors_with_flags() -> Iterator[None]:
    """A daemon is another process, so it names a feed's arguments as Python spells them."""
    try:
        yield
    except Error as error:
        named = r"(?<= )(?:arrays|where|subset)=(?![^\s,;)])"
        error.args = (re.sub(named, lambda found: option(found[0]), str(error)),)
        raise


def _imported(name: str) -> Any:
    sys.path.append(os.getcwd())  # Where the user's own training script is likely to be.
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidArgumentError(
            f"cannot load --train-step {name!r} ({error}); for `def step(batch)` in train.py, "
            "give train:step"
        ) from error
