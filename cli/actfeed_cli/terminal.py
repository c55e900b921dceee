"""Terminal output in which names that users chose stay plain text."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text


def printable(value: object) -> str:
    """`value` with control characters spelled out, so that it cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def console() -> Console:
    """Standard output, without markup, and without wrapping when it is a file or a pipe."""
    width = None if sys.stdout.isatty() else 10_000
    return Console(markup=False, emoji=False, highlight=False, width=width)


def table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    grid = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid


def complain(kind: str, message: object) -> None:
    print(f"{kind}: " + "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)


@contextmanager
def progress_bar(
    label: str, *, hidden: bool = False, remark: Callable[[], str] = str
) -> Iterator[Callable[[int, int | None], None]]:
    """A bar on standard error, moved by calling the result with `(done, total)`."""
    remarks = TextColumn(
        "{task.fields[remark]}", markup=False, table_column=Column(overflow="fold")
    )
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), remarks)
    with Progress(*columns, console=Console(stderr=True), disable=hidden) as bar:
        task = bar.add_task(label, total=None, remark="")

        def move(done: int, total: int | None) -> None:
            bar.update(task, completed=done, total=total, remark=printable(remark()))

        yield move
