"""`actfeed.add_column`."""

import os
from collections.abc import Sequence
from typing import Any

from actfeed._write.writer import exact_array
from actfeed_storage.write.column import write_column
from actfeed_storage.write.rows import WriteOptions


def add_column(
    store: str | os.PathLike[str],
    name: str,
    values: Any,
    *,
    names: Sequence[str] | None = None,
    allow_nonfinite: bool = False,
    overwrite: bool = False,
) -> None:
    """Add a column with one of `values` for each row of the store, all at once or not at all.

    No other array is rewritten, and running feeds and their saved states are not disturbed.
    `values` may be text, or the places in `names` of their names.

    With `overwrite`, they replace any column of that name. A feed or a state that used its old
    values is never given the new ones: where it would be, it raises `MismatchError`.
    """
    options = WriteOptions(
        allow_nonfinite=allow_nonfinite, names={} if names is None else {name: names}
    )
    values = exact_array(values, f"column {name!r}")
    write_column(os.fspath(store), name, values, options, overwrite=overwrite)
