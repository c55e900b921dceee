"""`actfeed verify`."""

import sys
from typing import Annotated

import typer

from actfeed_cli import store_options as options
from actfeed_cli.terminal import complain, printable, progress_bar


def command(
    store: Annotated[str, typer.Argument(metavar="STORE", help="The store's path or URL.")],
    missing_chunks: options.MissingChunks = options.Absent.ERROR,
) -> None:
    """Check every chunk of a store, and list the bad ones with their rows.

    Exits with status 1 if anything is bad.
    """
    from actfeed_storage.read.advice import idle_fill
    from actfeed_storage.read.opening import ReadOptions, open_store
    from actfeed_storage.tools.verify import verify

    opened = open_store(store, ReadOptions(missing_chunks.value, direct_io=True))
    if missing_chunks.value == "fill" and opened.has_commits:
        complain("note", idle_fill(opened.files.location))
    checked = bad_chunks = other_faults = unchecked = 0
    output = sys.stdout  # While the bar shows, rich sends sys.stdout to standard error.
    with progress_bar("Verifying", hidden=not sys.stderr.isatty()) as move_bar:

        def progress(done: int, total: int) -> None:
            nonlocal checked
            checked = done
            move_bar(done, total)

        for finding in verify(opened, progress):
            if finding.harmless:
                unchecked += 1
                complain("not checked", finding.fault)
                continue
            bad_chunks += finding.chunks
            other_faults += not finding.chunks
            rows = f", rows {finding.rows[0]:,} to {finding.rows[-1]:,}" if finding.rows else ""
            where = f"{finding.file}: array {finding.array!r}{rows}: " if finding.array else ""
            print(printable(where + finding.fault), file=output)
    summary = f"{checked:,} chunks checked, {bad_chunks:,} bad"
    summary += f"; other faults: {other_faults:,}" if other_faults else ""
    summary += f"; arrays not checked: {unchecked:,}" if unchecked else ""
    if dropped := sum(map(len, opened.manifest.dropped)) if opened.manifest else 0:
        summary += f"; rows dropped under the disk limit: {dropped:,}"
    print(summary)
    if bad_chunks or other_faults:
        raise typer.Exit(1)
