"""`actfeed top`"""

import contextlib
import dataclasses
import json
import sys
import time
from collections import deque
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from actfeed_cli.terminal import console, printable, table
from actfeed_proto.errors import InvalidArgumentError, UnavailableError

if TYPE_CHECKING:
    from actfeed_cli.activity import Activity

_SPAN = 3  # Intervals that the live view averages over, because clients report in bursts.
_WAITS = {"run": "it, for the writer", "writer": "the writer, for it", "neither": "-"}


def command(
    address: Annotated[
        str, typer.Argument(help="The daemon's --metrics address.")
    ] = "127.0.0.1:7441",
    interval: Annotated[float, typer.Option(help="Seconds between samples.")] = 2.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one sample as JSON.")] = False,
) -> None:
    """Watch a daemon's stores and runs, and what limits each run.

    Prints one sample when the output is not a terminal.
    """
    from actfeed_cli.activity import Activity
    from actfeed_cli.scrape import scrape

    if not 0.1 <= interval <= 3600:
        raise InvalidArgumentError(f"--interval ({interval:g}) must be 0.1 to 3,600 seconds")
    scrapes = deque([scrape(address)], _SPAN + 1)

    def sample() -> Activity:
        time.sleep(interval)
        scrapes.append(scrape(address))
        return Activity.between(scrapes[0], scrapes[-1])

    if as_json:
        return print(json.dumps(dataclasses.asdict(sample()), indent=2))
    if not sys.stdout.isatty():
        return console().print(_view(address, sample()))
    live = Live(Text("Measuring..."), console=console(), screen=True, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), live:
        while True:
            live.refresh()
            try:
                live.update(_view(address, sample()))
            except UnavailableError as error:  # The daemon may be restarting.
                live.update(Text(printable(f"{error}. Trying again; Ctrl-C quits.")))
    return None


def _view(address: str, activity: "Activity") -> Group:
    from actfeed_storage.base.sizes import format_size

    used = activity.memory_used_bytes
    uses = ", ".join(f"{use} {format_size(count)}" for use, count in used.items())
    heading = (
        f"{address}  memory {format_size(sum(used.values()))} of "
        f"{format_size(activity.memory_budget_bytes)} ({uses})  "
        f"refusals {sum(activity.refusals.values()):,}"
    )
    stores = table(
        ("Store", "Streams", "Rows/s", "Served/s", "Read/s", "Cache hits", "Checksum failures"),
        (
            (
                store.store,
                store.streams,
                f"{store.rows_per_second:,.0f}",
                format_size(store.served_bytes_per_second),
                format_size(store.read_bytes_per_second),
                _shown(store.cache_hit_share, ".0%"),
                f"{store.checksum_failures:,}",
            )
            for store in activity.stores
        ),
    )
    runs = table(
        ("Run", "Store", "Streams", "Via", "Step", "Rows/s", "Ready", "Waiting", "Limit"),
        (
            (
                run.run,
                run.store,
                run.streams,
                "+".join(run.transports),
                _shown(run.step, ","),
                f"{run.rows_per_second:,.0f}",
                _shown(run.ready_batches, ","),
                f"{run.waiting_share:.0%}",
                run.limit,
            )
            for run in activity.runs
        ),
    )
    for column in runs.columns[:2]:
        column.overflow = "fold"  # In a narrow terminal the names give way, not the figures.
    for column in runs.columns[2:]:
        column.no_wrap = True
    followers = table(
        ("Follower", "Store", "Lead in rows", "On disk", "Keep", "Who waits"),
        (
            (
                each.run,
                each.store,
                f"{each.lead_rows:,}",
                format_size(each.disk_bytes),
                format_size(each.keep_bytes) if each.keep_bytes else "-",
                _WAITS[each.waits],
            )
            for each in activity.followers
        ),
    )
    parts = [Text(printable(heading)), "", stores, "", runs if activity.runs else "No runs."]
    return Group(*parts, *(("", followers) if activity.followers else ()))  # type: ignore[arg-type]


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
