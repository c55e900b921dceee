"""`actfeed plan`."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from actfeed_cli import feed_options as options
from actfeed_cli.terminal import console, printable, progress_bar

_MODES = {
    "none": "none: rows come in stored order",
    "global": "global: any row can come at any step",
    "window": "windows of up to {window_rows:,} rows in {lanes:,} lanes, blocks of {block_rows:,}",
}
_UNITS = {"stretches": "stretches of 1,024 rows", "documents": "documents"}


def command(
    store: Annotated[str, Argument(metavar="STORE", help="The store's path or URL.")],
    batch_size: Annotated[int, Option(help="Rows in a step, over all ranks.")] = 4096,
    arrays: options.Arrays = None,
    where: options.Where = None,
    subset: options.Subset = None,
    weights: options.Weights = None,
    seed: Annotated[int, Option(help="Picks the order.")] = 0,
    shuffle: options.ShuffleMode = options.Mode.AUTO,
    window_rows: options.WindowRows = None,
    block_rows: options.BlockRows = None,
    lanes: options.Lanes = None,
    memory: Annotated[
        str | None, Option(help="The daemon's budget. Default: a quarter of what is available.")
    ] = None,
    ranks: Annotated[int, Option(help="How many ranks of the job the daemon serves.")] = 1,
    documents: Annotated[
        str | None, Option(metavar="COLUMN", help="Also count this column's values in a batch.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw row id against step, as .png or .svg.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show a feed's shuffle, memory, reads and mixing, without reading activations."""
    from actfeed_cli.planning import Plan
    from actfeed_server.engine.spec import FeedSpec, OutputSpec
    from actfeed_storage.base.arguments import whole_number
    from actfeed_storage.base.host_memory import default_budget
    from actfeed_storage.base.sizes import parse_size

    spec = FeedSpec(
        store=store,
        outputs=tuple(OutputSpec((name,)) for name in dict.fromkeys(arrays or ())),
        batch_size=whole_number("--batch-size", batch_size, 1),
        seed=whole_number("--seed", seed, -(1 << 63), (1 << 64) - 1) % (1 << 64),
        shuffle=options.shuffle_of(shuffle, window_rows, block_rows, lanes),
        subset_name=subset or "",
        where=where or "",
        weights_column=weights or "",
    )
    ranks = whole_number("--ranks", ranks, 1, 1 << 20)
    budget = default_budget() if memory is None else parse_size(memory, "--memory")
    with ExitStack() as stack:
        hidden = not ((where or weights) and sys.stderr.isatty())
        with progress_bar("Reading columns", hidden=hidden) as progress:
            plan = Plan(spec, budget, stack, progress)
        facts = plan.facts(documents, ranks)
        if as_json:
            print(json.dumps(facts, indent=2))
        else:
            _show(facts)
        if plot:
            plan.plot(plot)


def _show(facts: dict[str, Any]) -> None:
    from actfeed_storage.base.sizes import format_size

    size = {key: format_size(facts[key]) for key in facts if key.endswith(("memory", "bytes"))}
    lines = [
        ("Arrays", ", ".join(facts["arrays"])),
        ("Rows", "{rows:,} of {store_rows:,}".format(**facts)),
        ("Epoch", "{steps:,} steps of {batch_size:,} rows".format(**facts)),
        ("Shuffle", _MODES[facts["shuffle"]["mode"]].format(**facts["shuffle"])),
        ("Memory", f"{size['full_memory']} for full speed"),
        ("", f"{size['window_memory']} to read each window once"),
        ("", f"{size['least_memory']} to run at all"),
        (
            "Buffers",
            f"{size['buffer_bytes']} for {facts['ranks']:,} rank{'s' * (facts['ranks'] > 1)}",
        ),
    ]
    if facts["served_bytes"]:
        ratio = facts["read_bytes"] / facts["served_bytes"]
        lines += [
            ("Reads", f"{ratio:,.2f} bytes for each byte served, with --memory {size['memory']}"),
            ("", f"{size['read_bytes']} in the first epoch, before any compression"),
        ]
    for unit, counts in facts["mixing"].items():
        mean, worst, exact = counts["mean"], counts["worst"], counts["exact"]
        lines += [
            ("Mixing", f"{mean:,.0f} {_UNITS[unit]} in a batch; an exact shuffle has {exact:,.0f}"),
            ("", f"{mean / exact:.2f}x, and {worst / exact:.2f}x in the worst window sampled"),
        ]
    out = console()
    for label, value in [*lines, *(("Note", advice) for advice in facts["advice"])]:
        out.print(f"{label:<9}{printable(value)}", soft_wrap=True)
